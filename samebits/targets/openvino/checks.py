"""OpenVINO's outputs against the training forward pass. Only those under the exact settings are judged."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from samebits.layers.slots import slots, static_sites
from samebits.models.base import LanguageModel
from samebits.models.whisper import Whisper
from samebits.targets import clients, programs, static_checks
from samebits.targets.base import Batch, Check
from samebits.targets.openvino import fake_quantize, recorded
from samebits.targets.openvino.graph import WhisperIR, graph_files
from samebits.targets.openvino.ir import Ir
from samebits.targets.openvino.runtime import Compiled


def check_outputs(path: Path, model: Any, batches: Sequence[Batch]) -> list[Check]:
    xml, decoder = graph_files(path)
    if isinstance(model, LanguageModel):
        return _check_language(xml, model, [row for batch in batches for row in np.asarray(batch["ids"])])
    reference, checks = clients.Reference.of_first_graph(model, recorded.record_of(Ir(xml)), batches), []
    if decoder is not None and not (model.has_head and _holds_decoder(decoder, model)):
        decoder = None
    for limit in (clients.LIMIT, None):
        graph = Compiled(xml, exact=limit is not None, float_inputs=True)
        checks.append(reference.check(f"{reference.part} in {graph.label}", graph, judged=limit is not None))
        if decoder is not None:
            start = Compiled(decoder, exact=limit is not None, float_inputs=True).decoding
            states = np.concatenate([outputs[programs.STATES] for outputs in reference.outputs])
            checks.append(
                clients.check_whisper_decoder(f"decoder in {graph.label}", start, model, states, limit)
            )
    return checks + reference.check_rounded(f"{reference.part} in {graph.name}", lambda: Compiled(xml))


def _check_language(xml: Path, model: LanguageModel, rows: Sequence[np.ndarray]) -> list[Check]:
    checks, plain = [], clients.without_sites(model) if static_sites(model) else model
    for limit in (clients.LIMIT, None):
        graph = Compiled(xml, exact=limit is not None, float_inputs=True)
        found = clients.check_language(graph.decoding, plain, rows if limit else rows[:1], limit)
        checks += [dataclasses.replace(check, name=f"{check.name} in {graph.label}") for check in found]
    name = f"prompt in {graph.name}"
    return checks + clients.check_rounded_language(name, lambda: Compiled(xml).decoding, model, rows)


def _holds_decoder(xml: Path, model: Whisper) -> bool:
    """False where the decoder was left as --like had it. If it should be the model's, its tensors fail."""
    by_path, contents = slots(model), recorded.contents([xml])
    tensors = WhisperIR(xml, "decoder").tensors() if contents is None else contents.tensors
    return all(
        path in by_path and np.array_equal(t.decode(), by_path[path].value()) for path, t in tensors.items()
    )


def check_fusion(path: Path) -> list[Check]:
    """Counts the integer kernels that the CPU plugin makes of the graphs that have static activations."""
    counts = []
    for xml in filter(None, graph_files(path)):
        if any(products := fake_quantize.count_products(Ir(xml))):
            graph = Compiled(xml)
            counts.append(static_checks.Kernels(graph.name, graph.integer_products(), *products))
    return static_checks.check_fusion(counts)
