"""The default optimizer, and what the trainer needs to know about any other."""

import dataclasses
import hashlib
import re
from collections.abc import Callable, Collection
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from samebits.errors import InputError
from samebits.layers.variables import Tree, is_key, to_storable


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    """The fields of `TrainConfig` that shape the default optimizer, with their usual values."""

    steps: int = 200
    learning_rate: float = 3e-5
    state_learning_rate: float = 3e-4
    warmup: float
    schedule: Literal["cosine", "linear", "constant"]
    weight_decay: float
    clip_norm: float


def schedule_of(options: OptimizerOptions) -> optax.Schedule:
    """The share of the peak rates, by the number of finished updates. No step of the run has a rate of 0."""
    rising = int(options.warmup * options.steps) + 1
    falling = options.steps + 2 - rising
    after = {
        "cosine": optax.cosine_decay_schedule(1, falling),
        "linear": optax.linear_schedule(1, 0, falling),
        "constant": optax.constant_schedule(1.0),
    }
    joined = optax.join_schedules([optax.linear_schedule(0, 1, rising), after[options.schedule]], [rising])
    return lambda count: joined(count + 1)


class _TakesNorm(optax.GradientTransformationExtraArgs):
    """An optimizer that is given the gradient's norm as `grad_norm`, which optax's line searches refuse."""


def default_optimizer(
    options: OptimizerOptions, state_paths: Collection[str]
) -> optax.GradientTransformation:
    """Clipping and AdamW. The scales and tables in `state_paths` have a rate of their own, and no decay."""

    def where(wanted: Callable[[bool, Any], bool]) -> Callable[[Tree], Tree]:
        return lambda params: {path: wanted(path in state_paths, x) for path, x in params.items()}

    decay = optax.add_decayed_weights(options.weight_decay, where(lambda state, x: x.ndim > 1 and not state))
    chain = optax.chain(
        _clip_by_given_norm(options.clip_norm),
        optax.scale_by_adam(),
        decay if options.weight_decay else optax.identity(),
        optax.masked(optax.scale(options.learning_rate), where(lambda state, _: not state)),
        optax.masked(optax.scale(options.state_learning_rate), where(lambda state, _: state)),
        optax.scale_by_learning_rate(schedule_of(options)),
    )
    return _TakesNorm(*chain)


def _clip_by_given_norm(limit: float) -> optax.GradientTransformation:
    """`optax.clip_by_global_norm`, from the norm that the step has computed already."""

    def update(gradients: Tree, state: Any, params: Any = None, *, grad_norm: Any, **_: Any) -> Any:
        return optax.tree.scale(jnp.minimum(1, limit / grad_norm), gradients), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)  # type: ignore[arg-type]


class Optimizer:
    """Any optax transformation, checked against the parameters' shapes, with a state of fixed dtypes.

    `update` gives it the loss as `value`, the gradient as `grad`, and the loss as a function of the
    parameters as `value_fn`. Line searches and Polyak's step take them.
    """

    def __init__(self, transformation: optax.GradientTransformation, params: Tree) -> None:
        self._transformation = optax.with_extra_args_support(transformation)
        self.calls_loss = False
        """Whether it calls `value_fn`, so that an update needs the batches."""

        def any_loss(params: Tree) -> jax.Array:
            self.calls_loss = True
            return optax.tree.norm(params).astype(jnp.float32)

        def trial(params: Tree, value: jax.Array) -> Any:
            return self.update(params, self.init(params), params, value, value, any_loss)

        try:
            self._trace, (_, self.state) = jax.make_jaxpr(trial, return_shape=True)(params, 0.0)
        except (TypeError, ValueError, KeyError, AttributeError) as error:
            raise InputError(
                f"the optimizer cannot update the parameters, which are one dict with keys such as "
                f"{next(iter(params))!r}: {error!s:.300}"
            ) from error

    def init(self, params: Tree) -> optax.OptState:
        # Steps write over their state, so it may not share memory with the parameters.
        state = jax.tree.map(jnp.copy, self._transformation.init(params))
        return _cast_like(state, state)

    def update(
        self,
        gradients: Tree,
        state: optax.OptState,
        params: Tree,
        value: jax.Array,
        norm: jax.Array,
        value_fn: Any,
    ) -> tuple[Tree, optax.OptState]:
        """The next parameters and the next state."""
        extras = {"value": value, "grad": gradients, "value_fn": value_fn}
        if isinstance(self._transformation, _TakesNorm):
            extras["grad_norm"] = norm
        updates, new = self._transformation.update(gradients, state, params, **extras)
        return optax.apply_updates(params, updates), _cast_like(new, state)  # type: ignore[return-value]

    def fingerprint(self) -> str:
        """A hash of what it computes, with its rates. Another version of JAX or optax may give another."""
        digest = hashlib.sha256(re.sub(r" at 0x[0-9a-f]+", "", str(self._trace)).encode())
        for constant in self._trace.consts:
            digest.update(np.asarray(to_storable(constant)).tobytes())
        return digest.hexdigest()


def _cast_like(tree: Any, like: Any) -> Any:
    return jax.tree.map(lambda x, old: x if is_key(old) else jnp.asarray(x, old.dtype), tree, like)
