"""ONNX Runtime's logits against the training forward pass, for whole prompts and through the cache."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
from flax import nnx
from jax import Array
from onnx import TensorProto

from samebits.layers.compiled import compiled
from samebits.layers.slots import sites
from samebits.models.base import LanguageModel
from samebits.targets.base import Batch, Check, compare_outputs
from samebits.targets.onnx.graph import Graph, attribute
from samebits.targets.onnx.session import Session
from samebits.targets.onnx.survey import survey

_LIMIT = 1e-5
_HALF_LIMIT = 5e-3
"""For a graph that computes in float16, where each result is off by up to 5e-4."""
_STEPS = (1, 1, 3, 1, 1, 1)
"""The tokens in each call after the prefix, counted from the end."""


def check(graph: Graph, model: LanguageModel, batches: Sequence[Batch]) -> list[Check]:
    """Int8 activations turn the last bit of a float into a whole step, so they are off for what is judged."""
    rounds = any(attribute(node, "accuracy_level") == 4 for node in graph.nodes)
    max_length = min(model.max_positions, survey(graph).config.get("max_seq_len", model.max_positions))
    session = Session(graph, max_length, float_inputs=rounds)
    rows = [row[: session.max_length] for batch in batches for row in np.asarray(batch["ids"])]
    in_float32 = graph.proto.graph.output[0].type.tensor_type.elem_type == TensorProto.FLOAT
    limit = _LIMIT if in_float32 and not _narrows(graph) else _HALF_LIMIT
    plain, prompts, steps = _without_sites(model), [], []
    for row in rows:
        expected = np.asarray(_forward(plain, row[None]))[0]
        prompts.append(compare_outputs("prompt", session.logits(row[None])[0], expected, limit))
        if session.has_cache:
            found = _in_steps(session, row)
            steps.append(compare_outputs("cached steps", found, expected[-len(found) :], limit))
    no_cache = Check("cached steps", None, "not run: the graph has no cache")
    checks = [_worst(prompts), _worst(steps) if steps else no_cache]
    if rounds:
        session, name = Session(graph, max_length), "prompt with int8 activations"
        pairs = ((session.logits(row[None]), np.asarray(_forward(model, row[None]))) for row in rows)
        checks.append(_worst([compare_outputs(name, *pair, None) for pair in pairs]))
    return [dataclasses.replace(c, detail=f"{c.detail}, in {session.name}") if c.error else c for c in checks]


@compiled
def _forward(model: LanguageModel, ids: Array) -> Array:
    return model(ids)


def _narrows(graph: Graph) -> bool:
    """Whether a graph with float32 inputs and outputs computes in float16 between them."""
    return any(
        node.op_type == "Cast" and attribute(node, "to") == TensorProto.FLOAT16 for node in graph.nodes
    )


def _without_sites(model: LanguageModel) -> LanguageModel:
    copy = nnx.clone(model)
    for site in sites(copy).values():
        site.set_format(None)
    return copy


def _in_steps(session: Session, row: np.ndarray) -> np.ndarray:
    """The logits of the row's last tokens, fed a few at a time after a prefix."""
    cuts = sorted(len(row) - taken for taken in itertools.accumulate(_STEPS) if taken < len(row))
    cache, pieces = session.new_cache(), []
    for ids in np.split(row, cuts):
        logits, cache = session.extend(ids, cache)
        pieces.append(logits)
    return np.concatenate(pieces[1:] or pieces)


def _worst(checks: Sequence[Check]) -> Check:
    return max(checks, key=lambda check: (check.passed is False, check.error))
