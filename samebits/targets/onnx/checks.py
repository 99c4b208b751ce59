"""Verifies an ONNX export: its logits in ONNX Runtime, its integer kernels, and its clients' settings."""

import dataclasses
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx
from onnx import TensorProto

from samebits import files
from samebits.errors import some
from samebits.layers.slots import sites
from samebits.models.base import LanguageModel, SpeechModel
from samebits.quant.ort import ORTActivations
from samebits.targets import clients, static_checks
from samebits.targets.base import Batch, Check
from samebits.targets.onnx import existing, language, qdq, recorded, speech
from samebits.targets.onnx.graph import OnnxFile, attribute
from samebits.targets.onnx.names import GENAI_CONFIG
from samebits.targets.onnx.presets import is_float16
from samebits.targets.onnx.session import Loaded, Session
from samebits.targets.onnx.survey import survey, token_input
from samebits.targets.record import KEY

_INTEGER_PRODUCTS = ("MatMulIntegerToFloat", "QLinearMatMul", "QGemm")
_LIMIT = 1e-5
_HALF_LIMIT = 5e-3
"""For a float16 model, where each result is off by up to 5e-4."""


def check(path: Path, graphs: Sequence[OnnxFile], model: Any, batches: Sequence[Batch]) -> list[Check]:
    """Runs the graphs in ONNX Runtime, and compares them and the files beside them with the model."""
    if isinstance(model, LanguageModel):
        outputs = _check_language(graphs[0], model, batches)
    else:
        reference = clients.Reference.of_first_graph(model, recorded.record_of(graphs[0]), batches)
        name = f"{reference.part} in {(run := Loaded(graphs[0], float_inputs=True)).name}"
        outputs = [reference.check(name, run), *reference.check_rounded(name, lambda: Loaded(graphs[0]))]
        if len(graphs) > 1 and model.head_reads_tokens:
            outputs.append(speech.family(model).check_decoder(graphs, model, reference))
    kernels = [_count_kernels(graph) for graph in graphs if qdq.has_pairs(graph)]
    return outputs + static_checks.check_fusion(kernels) + _check_settings(path, graphs, model)


def _check_language(graph: OnnxFile, model: LanguageModel, batches: Sequence[Batch]) -> list[Check]:
    """Compares a language model's logits in ONNX Runtime with the training forward pass.

    Rounding activations to int8 would turn a difference in the last bit into a whole step. So the check that
    is judged runs without that rounding, and the error with it is only reported.
    """
    rounds = any(attribute(node, "accuracy_level") == 4 for node in graph.nodes)
    stated = {} if qdq.has_pairs(graph) else survey(graph).config
    max_length = min(model.max_positions, stated.get("max_seq_len", model.max_positions))
    session = Session(graph, max_length, float_inputs=True)
    rows = [row[: session.max_length] for batch in batches for row in np.asarray(batch["ids"])]
    limit = _HALF_LIMIT if is_float16(model) and _narrows(graph) else _LIMIT
    plain = clients.without_sites(model)
    checks = clients.check_language(session.decoding, plain, rows, limit, cached=session.has_cache)
    if rounds:
        rounded = clients.check_language(Session(graph, max_length).decoding, model, rows, None, cached=False)
        checks.append(dataclasses.replace(rounded[0], name="prompt with int8 activations"))
    checks += clients.check_rounded_language(
        "prompt", lambda: Session(graph, max_length).decoding, model, rows
    )
    return [dataclasses.replace(c, detail=f"{c.detail}, in {session.name}") if c.error else c for c in checks]


def _count_kernels(graph: OnnxFile) -> static_checks.Kernels:
    """Looks at the graph that the runtime makes of this one."""
    with tempfile.TemporaryDirectory() as folder:
        name = Loaded(graph, optimized=(path := Path(folder) / "optimized.onnx")).name
        fused = sum(node.op_type in _INTEGER_PRODUCTS for node in OnnxFile(path).all_nodes)
    return static_checks.Kernels(name, fused, *qdq.count_products(graph))


def _narrows(graph: OnnxFile) -> bool:
    """Whether the graph computes in float16. A float16 model in a float32 graph keeps the tight limit."""
    casts = (attribute(node, "to") for node in graph.nodes if node.op_type == "Cast")
    return TensorProto.FLOAT16 in (graph.proto.graph.output[0].type.tensor_type.elem_type, *casts)


def _check_settings(path: Path, graphs: Sequence[OnnxFile], model: nnx.Module) -> list[Check]:
    """Checks the settings that clients read beside the graph, and the graph's accuracy levels.

    These change a client's results without showing in the logits. It returns one failed check, or none.
    """
    faults = list(_client_faults(path, graphs[0], model)) if path.is_dir() else []
    if isinstance(model, LanguageModel) and not qdq.has_pairs(graphs[0]):
        alike = existing.rounds_alike(survey(graphs[0]), model)
    else:
        ours = {place for place, site in sites(model).items() if isinstance(site.format, ORTActivations)}
        alike = ours == {rule.match for rule in recorded.activation_rules(graphs)}
    faults += ["its accuracy levels round other activations than the model does"] * (not alike)
    return [Check("settings", False, some(faults, separator="; "))] if faults else []


def _client_faults(folder: Path, graph: OnnxFile, model: nnx.Module) -> Iterator[str]:
    if isinstance(model, LanguageModel) and KEY in graph.metadata and token_input(graph) == "input_ids":
        expected = language.genai_config(model)
        # Providers are the app's choice, and the client's tokenizer is asked for the special ids.
        del expected["model"]["decoder"]["session_options"], expected["model"]["pad_token_id"]
        del expected["model"]["bos_token_id"]
        if "tokenizer.json" in model.assets:
            del expected["model"]["eos_token_id"]
        yield from _differences(folder / GENAI_CONFIG, expected)
    if isinstance(model, SpeechModel):
        yield from _differences(folder / "config.json", speech.family(model).client_config(model))
        for name, text in speech.vocabulary_files(model).items():
            if not (folder / name).is_file() or files.read_text(folder / name) != text:
                yield f"{name} is missing or does not have the model's tokens"


def _differences(path: Path, expected: dict[str, Any]) -> Iterator[str]:
    def walk(theirs: Any, ours: dict[str, Any]) -> Iterator[str]:
        for key, value in ours.items():
            found = theirs.get(key) if isinstance(theirs, dict) else None
            if isinstance(value, dict):
                yield from walk(found, value)
            elif found != value:
                yield f"{path.name} has {key} = {found}, and the model {value}"

    return walk(files.read_json(path) if path.exists() else {}, expected)
