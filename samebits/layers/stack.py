"""The repeated block of a model: the unit that is compiled once, or computed again instead of stored."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from samebits.layers.placement import step_mesh

COSTLY = "costly"


class Layer(nnx.Module):
    """Base class of a model's repeated block. A subclass writes `forward`.

    `model.set_attributes(recompute=True)` turns rematerialization on.
    """

    recompute: bool | None = None
    """None leaves it to the model."""
    compiled_alone = False
    """Outside `jit`, call a compiled function that all layers of this structure share."""
    scanned = False
    """`run_layers` makes a loop of the layers that repeat, so that their body is compiled once."""

    forward: Callable[..., Any]

    def __call__(self, x: Array, *rest: Any) -> Any:
        if self.recompute or self.compiled_alone:
            return traced_once(self, x, *rest, recompute=bool(self.recompute))
        return self.forward(_by_example(x), *rest)


def _by_example(x: Array) -> Array:
    """Holds the examples to the mesh's first axis, lest XLA follow the weights and split the features."""
    if (mesh := step_mesh.value) is None:
        return x
    return lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P(mesh.axis_names[0])))


def traced_once(layer: Layer, *inputs: Any, recompute: bool) -> Any:
    """`layer.forward(*inputs)`, with one trace for all layers of the same structure."""
    return (_recomputed if recompute else _stored)(*nnx.split(layer), *inputs)


def _layer_forward(structure: nnx.GraphDef[Any], state: nnx.State, x: Array, *rest: Any) -> Any:
    return nnx.merge(structure, state).forward(_by_example(x), *rest)


_stored = jax.jit(_layer_forward, static_argnums=0)
_recomputed = jax.jit(jax.checkpoint(_layer_forward, static_argnums=0), static_argnums=0)


def run_layers(
    layers: Sequence[Layer],
    x: Array,
    *shared: Any,
    each: Sequence[Sequence[Any]] = (),
    call: Callable[..., Any] = Layer.__call__,
) -> tuple[Array, list[Any]]:
    """`x, extra = layer(x, *shared, *own)` for each layer in turn. Returns the last `x` and all the extras.

    Each sequence in `each` has one argument for each layer, such as its cache.
    """
    own = list(zip(*each, strict=True)) if each else [()] * len(layers)
    extras = []
    if not layers or not layers[0].scanned:
        for layer, arguments in zip(layers, own, strict=True):
            x, extra = call(layer, x, *shared, *arguments)
            extras.append(extra)
        return x, extras
    structures, states = zip(*map(nnx.split, layers), strict=True)
    inputs = list(zip(states, own, strict=True))
    kinds = [
        (
            structure,
            jax.tree.structure(arrays),
            [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(arrays)],
        )
        for structure, arrays in zip(structures, inputs, strict=True)
    ]
    # A loop would store every intermediate that XLA otherwise fuses away, so the cheap ones are made again.
    policy = None if layers[0].recompute else _is_costly
    forward = jax.checkpoint(_packed_forward, static_argnums=0, policy=policy)
    for start, period, count in _repeats(kinds):

        def body(x: Array, group: Any, start: int = start) -> tuple[Array, list[Any]]:
            found = []
            for structure, (state, arguments) in zip(structures[start:], group, strict=False):
                x, extra = forward(structure, state, x, *shared, *arguments)
                found.append(extra)
            return x, found

        groups = [inputs[start + turn * period :][:period] for turn in range(count)]
        stacks = jax.tree.map(lambda *leaves: jnp.stack(leaves), *groups)
        stacks = [(_Packed.of(state), arguments) for state, arguments in stacks]
        # The first layer may widen the dtype, which a loop cannot.
        x = x.astype(jax.eval_shape(body, x, jax.tree.map(lambda leaf: leaf[0], stacks))[0].dtype)
        x, stacked = lax.scan(body, x, stacks)
        for turn in range(count):
            extras += jax.tree.map(lambda leaf, turn=turn: leaf[turn], stacked)
    return x, extras


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Packed:
    """Stacked layers' arrays, with all their vectors side by side in one.

    A loop launches a kernel to read each of its arrays, and another to write that one's gradient.
    """

    vectors: Array | None
    others: list[Array]
    structure: Any = dataclasses.field(metadata={"static": True})
    sizes: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    """For each array, its length if it is among the vectors, or else 0."""

    @classmethod
    def of(cls, stacks: Any) -> "_Packed":
        leaves, structure = jax.tree.flatten(stacks)
        sizes = tuple(x.shape[1] if x.ndim == 2 and x.dtype == jnp.float32 else 0 for x in leaves)
        vectors = [_on_every_device(x) for x, size in zip(leaves, sizes, strict=True) if size]
        others = [x for x, size in zip(leaves, sizes, strict=True) if not size]
        return cls(jnp.concatenate(vectors, axis=1) if vectors else None, others, structure, sizes)

    def of_one_layer(self) -> Any:
        """The original tree, inside the loop."""
        vectors = iter(() if self.vectors is None else lax.split(self.vectors, [*filter(None, self.sizes)]))
        others = iter(self.others)
        return self.structure.unflatten([next(vectors if size else others) for size in self.sizes])


def _on_every_device(x: Array) -> Array:
    mesh = step_mesh.value
    return x if mesh is None else lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P()))


def _packed_forward(structure: nnx.GraphDef[Any], state: _Packed, x: Array, *rest: Any) -> Any:
    return _layer_forward(structure, state.of_one_layer(), x, *rest)


def _repeats(kinds: Sequence[Any]) -> Iterator[tuple[int, int, int]]:
    """Cuts the sequence into runs of a repeated pattern: each one's start, period and count."""
    numbers, start = [kinds.index(kind) for kind in kinds], 0
    while rest := numbers[start:]:
        best = 1, 1
        for period in range(1, len(rest) // 2 + 1):
            count = 1
            while rest[count * period :][:period] == rest[:period]:
                count += 1
            if count > 1 and period * count > best[0] * best[1]:
                best = period, count
        yield start, *best
        start += best[0] * best[1]


def costly(x: Any) -> Any:
    """Marks arrays that the backward pass of scanned layers should keep, and not compute again."""
    return checkpoint_name(x, COSTLY)


def _is_costly(primitive: Any, *arguments: Any, **parameters: Any) -> bool:
    policies = jax.checkpoint_policies
    usual = policies.dots_with_no_batch_dims_saveable, policies.save_only_these_names(COSTLY)
    is_cudnn = primitive.name.startswith("dot_product_attention_fwd")
    return is_cudnn or any(policy(primitive, *arguments, **parameters) for policy in usual)
