"""ONNX Runtime's logits against the training forward pass, for whole prompts and through the cache."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from samebits.models.base import LanguageModel
from samebits.targets import clients
from samebits.targets.base import Batch, Check
from samebits.targets.onnx.graph import Graph, attribute
from samebits.targets.onnx.presets import is_float16
from samebits.targets.onnx.session import Session
from samebits.targets.onnx.survey import survey

_LIMIT = 1e-5
_HALF_LIMIT = 5e-3
"""For a float16 model, where each result is off by up to 5e-4."""


def check(graph: Graph, model: LanguageModel, batches: Sequence[Batch]) -> list[Check]:
    """Int8 activations turn the last bit of a float into a whole step, so they are off for what is judged."""
    rounds = any(attribute(node, "accuracy_level") == 4 for node in graph.nodes)
    max_length = min(model.max_positions, survey(graph).config.get("max_seq_len", model.max_positions))
    session = Session(graph, max_length, float_inputs=rounds)
    rows = [row[: session.max_length] for batch in batches for row in np.asarray(batch["ids"])]
    limit = _HALF_LIMIT if is_float16(model) and _narrows(graph) else _LIMIT
    plain = clients.without_sites(model)
    checks = clients.check_language(session.decoding, plain, rows, limit, cached=session.has_cache)
    if rounds:
        rounded = clients.check_language(Session(graph, max_length).decoding, model, rows, None, cached=False)
        checks.append(dataclasses.replace(rounded[0], name="prompt with int8 activations"))
    return [dataclasses.replace(c, detail=f"{c.detail}, in {session.name}") if c.error else c for c in checks]


def _narrows(graph: Graph) -> bool:
    """Whether the graph computes in float16. A float16 model in a float32 graph keeps the tight limit."""
    casts = (attribute(node, "to") for node in graph.nodes if node.op_type == "Cast")
    return TensorProto.FLOAT16 in (graph.proto.graph.output[0].type.tensor_type.elem_type, *casts)
