"""OpenVINO's outputs against the training forward pass. Only those under the exact settings are judged."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from flax import nnx

from samebits.layers.slots import slots, static_sites
from samebits.models.base import LanguageModel
from samebits.models.conformer import Conformer
from samebits.models.whisper import Whisper
from samebits.targets import clients, programs, static_checks
from samebits.targets.base import Batch, Check
from samebits.targets.openvino import fake_quantize, recorded
from samebits.targets.openvino.graph import WhisperIR, graph_files
from samebits.targets.openvino.ir import Ir
from samebits.targets.openvino.runtime import Compiled, OpenVinoRuntime
from samebits.targets.record import Record


def check_outputs(path: Path, model: nnx.Module, batches: Sequence[Batch]) -> list[Check]:
    xml = graph_files(path)[0]
    if isinstance(model, Whisper):
        return _check_whisper(path, model, batches)
    if isinstance(model, LanguageModel):
        return _check_language(xml, model, [row for batch in batches for row in np.asarray(batch["ids"])])
    if isinstance(model, Conformer):
        part, program, inputs = (
            "encoder",
            programs.nemo_encoder(model),
            list(map(clients.nemo_inputs, batches)),
        )
    else:
        arguments = (recorded.record_of(Ir(xml)) or Record()).arguments
        part, program = "outputs", programs.own_model(arguments)
        inputs = clients.own_inputs(arguments, batches)
    reference, checks = clients.Reference(model, program, inputs), []
    for exact in (True, False):
        graph = Compiled(xml, exact=exact, float_inputs=True)
        checks.append(reference.check(f"{part} in {graph.label}", graph, judged=exact))
    return checks + reference.check_rounded(f"{part} in {graph.name}", lambda: Compiled(xml))


def _check_language(xml: Path, model: LanguageModel, rows: Sequence[np.ndarray]) -> list[Check]:
    checks, plain = [], clients.without_sites(model) if static_sites(model) else model
    for limit in (clients.LIMIT, None):
        graph = Compiled(xml, exact=limit is not None, float_inputs=True)
        found = clients.check_language(graph.decoding, plain, rows if limit else rows[:1], limit)
        checks += [dataclasses.replace(check, name=f"{check.name} in {graph.label}") for check in found]
    name = f"prompt in {graph.name}"
    return checks + clients.check_rounded_language(name, lambda: Compiled(xml).decoding, model, rows)


def _check_whisper(path: Path, model: Whisper, batches: Sequence[Batch]) -> list[Check]:
    (encoder, decoder), checks = graph_files(path), []
    inputs = list(map(clients.whisper_inputs, batches))
    reference = clients.Reference(model, programs.whisper_encoder(model), inputs)
    states = np.concatenate([outputs[programs.STATES] for outputs in reference.outputs])
    with_decoder = decoder is not None and model.has_head and _holds_decoder(decoder, model)
    for limit in (clients.LIMIT, None):
        runtime = OpenVinoRuntime(encoder, decoder, model, exact=limit is not None, float_inputs=True)
        label = runtime.encoder.label
        checks.append(reference.check(f"encoder in {label}", runtime.run, judged=limit is not None))
        if with_decoder:
            checks.append(clients.check_whisper_decoder(f"decoder in {label}", runtime, model, states, limit))
    return checks + reference.check_rounded(f"encoder in {runtime.name}", lambda: Compiled(encoder))


def _holds_decoder(xml: Path, model: Whisper) -> bool:
    """False where the decoder was left as --like had it. If it should be the model's, its tensors fail."""
    by_path, contents = slots(model), recorded.contents([xml])
    tensors = WhisperIR(xml, "decoder").tensors() if contents is None else contents.tensors
    return all(
        path in by_path and np.array_equal(t.decode(), by_path[path].value()) for path, t in tensors.items()
    )


def check_fusion(path: Path) -> list[Check]:
    """Counts the integer kernels that the CPU plugin makes of the graphs that have static activations."""
    counts, name = [], ""
    for xml in filter(None, graph_files(path)):
        if any(products := fake_quantize.count_products(Ir(xml))):
            name = (graph := Compiled(xml)).name
            counts.append((graph.integer_products(), *products))
    return [static_checks.check_fusion(name, *map(sum, zip(*counts, strict=True)))] if counts else []
