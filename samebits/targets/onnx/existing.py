"""Reads the model in an existing ONNX graph, and puts another model's weights into one."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from samebits import models, schema
from samebits.errors import InputError, at, some
from samebits.layers.apply import adopt
from samebits.layers.slots import Slot, sites, slots
from samebits.models.assets import Assets
from samebits.models.base import Model
from samebits.quant import format as formats
from samebits.quant.format import Encoded, Format, are_copies
from samebits.quant.ort import ORTActivations, ORTInt
from samebits.quant.recipe import Recipe, Rule, rules_for
from samebits.targets.onnx.datafile import rewrite
from samebits.targets.onnx.graph import Constant, OnnxFile
from samebits.targets.onnx.names import ADAPTER, ADAPTER_PATH
from samebits.targets.onnx.presets import input_site
from samebits.targets.onnx.qdq_import import Quantized
from samebits.targets.onnx.survey import HEAD, Survey, survey
from samebits.targets.record import KEY, Record
from samebits.targets.safetensors.reading import config_from
from samebits.targets.safetensors.tensors import Tensors
from samebits.targets.sizes import declare

_NOT_IN_THE_NODES = (
    "embedding_size",
    "eos_token_id",
    "full_attention_interval",
    "max_position_embeddings",
    "max_seq_len",
    "n_inner",
    "pad_token_id",
    "tie_word_embeddings",
)
"""Fields in which a model may differ from the graph that it goes into, as long as its shapes fit."""


def read(graph: OnnxFile) -> Model:
    graph = (quantized := Quantized(graph)).plain
    found, assets = survey(graph), Assets.read(graph.path.parent)
    with at(graph.path.parent):
        fields = assets.json("config.json") | found.config
    if not {"num_attention_heads", "n_head"} & fields.keys():
        raise InputError(f"{graph.path}: does not show its number of heads; put its config.json beside it")
    tensors = {path: weight.read(graph) for path, weight in found.weights.items()}
    roundings = quantized.restore(tensors, {path: x.parts["codes"].name for path, x in found.weights.items()})
    if hasattr(models.family(found.family).config_type, "tie_word_embeddings"):
        tied = fields.get("tie_word_embeddings", True) and _tie(tensors, found.table)
        fields["tie_word_embeddings"] = tied
    else:
        adapter = graph.path.with_name(ADAPTER)
        if adapter.exists():
            tensors |= {path: Encoded(None, values) for path, values in Tensors([adapter]).items()}
        fields["embedding_size"] = tensors[ADAPTER_PATH].codes.shape[-1] if ADAPTER_PATH in tensors else None
    family = models.family(found.family)
    with at(graph.path):
        model = declare(family, config_from(family.config_type, fields))
        for path, slot in slots(model).items():
            if path in found.weights and slot.shape != found.weights[path].shape:
                raise InputError(
                    f"{path} has shape {list(found.weights[path].shape)}, not {list(slot.shape)}"
                )
        adopt(model, tensors, Recipe(activations=_activation_rules(found, model)), roundings.by_site(model))
    model.assets = assets
    return model


def _tie(tensors: dict[str, Encoded], path: str) -> bool:
    """Whether one latent array gives both the table and the head. A head that is a copy is removed."""
    table, head = tensors[path], tensors[HEAD]
    if are_copies(table, head):
        del tensors[HEAD]
        return True
    if head.format is None or table.codes.shape != head.codes.shape:
        return False
    return formats.same_bits(formats.encode(head.format, table.decode(), head.state), head.codes)


def _activation_rules(found: Survey, model: nnx.Module) -> list[Rule]:
    by_site: dict[str, Format | None] = dict.fromkeys(sites(model))
    for path, weight in found.weights.items():
        if weight.rounds_inputs and isinstance(weight.format, ORTInt) and input_site(path) in by_site:
            by_site[input_site(path)] = ORTActivations(block_size=weight.format.block_size)
    return rules_for(by_site)


def recipe(graph: OnnxFile, model: nnx.Module) -> Recipe:
    """The graph's formats, for a model with its weights."""
    found, by_path = survey(graph), slots(model)
    _check_paths(graph, found, by_path)
    by_weight = dict.fromkeys(by_path) | {path: weight.format for path, weight in found.weights.items()}
    if by_path[HEAD].is_head and found.weights[HEAD].is_shared_with(found.weights[found.table]):
        by_weight[HEAD] = None
    return Recipe(rules_for(by_weight), _activation_rules(found, model))


def fill(graph: OnnxFile, model: Model, out: Path) -> None:
    """Saves the graph with the model's weights."""
    found, by_path = survey(graph), slots(model)
    _check_paths(graph, found, by_path)
    with at(graph.path):
        for path, weight in found.weights.items():
            weight.check_fits(by_path[path])
        _check_config(found.config, schema.plain(model.config))
        if not rounds_alike(found, model):
            raise InputError(
                "its accuracy levels round other activations than the model's recipe does; "
                "give this file as --recipe too, or leave out --like"
            )
    for entry in graph.proto.metadata_props:
        if entry.key == KEY:
            config = schema.plain(model.config) | {
                k: v for k, v in found.config.items() if k == "max_seq_len"
            }
            entry.value = Record(model.family, config).dump()

    def values() -> Iterator[tuple[Constant, np.ndarray]]:
        yield from _missing_rotary(graph, found.rotary, model.config)
        for path, weight in found.weights.items():
            yield from weight.values(by_path[path])

    rewrite(graph, values(), out)


def rounds_alike(found: Survey, model: nnx.Module) -> bool:
    """Whether the graph rounds the very activations that the model does."""
    return rules_for({path: site.format for path, site in sites(model).items()}) == _activation_rules(
        found, model
    )


def _check_paths(graph: OnnxFile, found: Survey, by_path: Mapping[str, Slot]) -> None:
    if differing := sorted((by_path.keys() - {ADAPTER_PATH}) ^ found.weights.keys()):
        raise InputError(
            f"{graph.path}: only one of this {found.family} graph and the model has {some(differing, 3)}; "
            "give a graph of the same architecture"
        )


def _check_config(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
    for name in sorted(theirs.keys() & ours.keys() - set(_NOT_IN_THE_NODES)):
        a, b = (
            "gelu_new" if value in ("gelu_fast", "gelu_pytorch_tanh") else value
            for value in (theirs[name], ours[name])
        )
        if not (
            math.isclose(a, b, rel_tol=1e-4) if isinstance(a, float) and isinstance(b, float) else a == b
        ):
            raise InputError(
                f"{name} is {theirs[name]} here and {ours[name]} in the model; give this model's own graph, "
                "or leave out --like"
            )


def _missing_rotary(
    graph: OnnxFile, rotary: Mapping[str, Constant], config: Any
) -> Iterator[tuple[Constant, np.ndarray]]:
    """Computes again what went with the graph's weight file."""
    for kind, constant in rotary.items():
        if graph.has_data(constant.tensor):
            continue
        if kind == "frequencies":
            yield constant, config.rotary.frequencies()
        else:
            yield constant, config.rotary.tables(constant.shape[0])[kind == "sin"]
