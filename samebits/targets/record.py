"""What a graph that samebits wrote says about itself: which model it is, and which tensor holds which weight.

With it, reading an export back needs no pattern matching. It is JSON, in the graph's own metadata.
"""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx

from samebits import files, models, schema
from samebits.errors import InputError, some
from samebits.layers import foreign
from samebits.layers.apply import adopt
from samebits.layers.slots import plain_parameters, slots
from samebits.layers.stacks import layer_paths, unstacked
from samebits.models.base import Model
from samebits.quant.format import Encoded, Format, State
from samebits.quant.recipe import Recipe
from samebits.quant.stacked import stacked
from samebits.quant.static import ChannelInt
from samebits.targets.sizes import declare
from samebits.targets.static_import import Roundings

KEY = "samebits"


@dataclasses.dataclass(frozen=True)
class Tensor:
    path: str
    shape: tuple[int, ...]
    format: Format | None
    parts: dict[str, str]
    """The names of its constants in the graph, by what they hold."""
    transposed: bool = False


def site(path: str, format: Format, state: State, name: str) -> Tensor:
    """Records a static site. `name` is the pattern of its constants' names, with `{path}` and `{part}`."""
    parts = {part: name.format(path=path, part=part) for part in state}
    return Tensor(path, np.shape(state.get("factors")), format, parts)


def floats(tensor: Tensor, stored: np.ndarray) -> Encoded:
    """Reads a float tensor from its one constant, which has 32 or 16 bits and may have another shape."""
    if stored.size != math.prod(tensor.shape):
        raise InputError(f"has {stored.size} values, not shape {list(tensor.shape)}; the file is damaged")
    values = np.ascontiguousarray(stored).reshape(tensor.shape)
    return (
        Encoded(None, values) if tensor.format is None else Encoded(tensor.format, values.view(np.uint16), {})
    )


@dataclasses.dataclass(frozen=True)
class Argument:
    """An input of a user's own model. A first size of `batch` is free."""

    name: str
    shape: tuple[int | str, ...]
    dtype: str
    keyword: bool = False
    range: tuple[float, float] | None = None
    """The least and the largest value of the example, within which `verify` draws its inputs."""


@dataclasses.dataclass(frozen=True)
class Record:
    family: str | None = None
    """None for a user's own model."""
    config: dict[str, Any] = dataclasses.field(default_factory=dict)
    tensors: tuple[Tensor, ...] = ()
    sites: tuple[Tensor, ...] = ()
    """The static sites. The shape is that of any factors."""
    arguments: tuple[Argument, ...] = ()
    all_slots: bool = False
    """False in the exports of earlier releases, in which some of Flax's layers have plain kernels."""

    @property
    def is_static(self) -> bool:
        """Whether samebits wrote the graph for integer kernels."""
        return bool(self.sites) or any(isinstance(x.format, ChannelInt) for x in self.tensors)

    @classmethod
    def of_own(cls, model: nnx.Module, arguments: tuple[Argument, ...]) -> "Record":
        return cls(arguments=arguments, all_slots=foreign.has_all_slots(model))

    @classmethod
    def of(cls, model: nnx.Module, **changes: Any) -> "Record":
        """`changes` are the fields of the config in which the export differs from the model."""
        if not isinstance(model, Model):
            return cls()
        if any(slot.is_float_head for slot in slots(model).values()):
            changes["tie_word_embeddings"] = False
        return cls(model.family, schema.plain(model.config) | changes)

    @classmethod
    def parse(cls, text: str) -> "Record":
        return schema.build(cls, files.parse_json(text, "its metadata"))

    def dump(self) -> str:
        return json.dumps({key: value for key, value in schema.plain(self).items() if value})


@dataclasses.dataclass(frozen=True)
class Contents:
    """An export as it was read: the record of its last graph, and the tensors of all of them."""

    record: Record
    tensors: Mapping[str, Encoded]
    extras: Recipe = dataclasses.field(default_factory=Recipe)
    """The formats of any activations that the graph rounds at each call."""
    sites: Mapping[str, Encoded] = dataclasses.field(default_factory=dict)
    """The format and the state of each static site, or of each of its layers."""
    roundings: Sequence[Roundings] = ()
    """Those that another quantizer has added to each graph."""

    def _static(self, model: nnx.Module) -> dict[str, Encoded]:
        return {**self.sites, **{k: x for found in self.roundings for k, x in found.by_site(model).items()}}

    def model(self) -> Model:
        if self.record.family is None:
            raise InputError(
                "this is a model of your own class; build it, then call load(folder, into=model)"
            )
        family = models.family(self.record.family)
        model = declare(family, schema.build(family.config_type, self.record.config))
        adopt(model, self.tensors, self.extras, self._static(model))
        return model

    def fill(self, model: nnx.Module) -> None:
        """Puts the tensors into a user's own model. Those that its forward pass never used are kept."""
        foreign.keep_as_stored(model, () if self.record.all_slots else None)
        foreign.add_slots(model)
        layers, plain = slots(unstacked(model)), plain_parameters(model)
        shapes = {path: x.shape for path, x in (layers | plain).items()}
        if odd := [path for path, x in self.tensors.items() if x.decode().shape != shapes.get(path)]:
            raise InputError(f"the model and the export differ in {some(odd)}; build it as it was built")
        unused = {
            path: slot for path, slot in layers.items() if not slot.is_alias and path not in self.tensors
        }
        known = {**self.tensors, **{path: slot.encoded() for path, slot in unused.items()}}
        tensors = {
            path: stacked([known[x] for x in layer_paths(slot)], slot.weight.stack)
            for path, slot in slots(model).items()
            if slot.weight.stack or path in known
        }
        adopt(model, tensors, self.extras, self._static(model))
        for path in plain.keys() & self.tensors.keys():
            plain[path].set_value(jnp.asarray(self.tensors[path].decode(), plain[path].dtype))
