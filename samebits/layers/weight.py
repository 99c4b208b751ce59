"""`Weight`: a tensor of a model, and the place where a recipe puts its quantizer."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

from samebits.layers.adapter import Adapter
from samebits.layers.quantizer import Buffer, Quantizer
from samebits.quant.format import Shape
from samebits.quant.recipe import Kind


@dataclasses.dataclass(frozen=True)
class Normal:
    """Starting values `mean + std * N(0, 1)`. Any hashable `(generator, shape) -> array` serves too."""

    std: float = 0.02
    mean: float = 0.0

    def __call__(self, generator: np.random.Generator, shape: Shape) -> np.ndarray:
        if not self.std:
            return np.full(shape, self.mean, np.float32)
        return generator.standard_normal(shape, np.float32) * np.float32(self.std) + np.float32(self.mean)


Init = Callable[[np.random.Generator, Shape], np.ndarray]
NORMAL, ZEROS, ONES = Normal(), Normal(std=0), Normal(std=0, mean=1)


@dataclasses.dataclass(frozen=True)
class Fold:
    """A map from a checkpoint's parameter to the number that the model computes with.

    One that has no inverse is applied for good when the weight is quantized.
    """

    apply: Callable[[Array], Array]
    invert: Callable[[Array], Array] | None


_USES = itertools.count()


@jax.custom_vjp
def _add_zeros(outputs: Array, zeros: Array) -> Array:
    """`outputs + zeros`, without keeping the zeros for the backward pass."""
    return outputs


_add_zeros.defvjp(lambda outputs, zeros: (outputs, None), lambda _, g: (g, g.astype(jnp.float32)))


class Weight(nnx.Module):
    """A tensor of a model: the latent array, and the quantizer that stands between it and every use.

    Calling it gives `Q(fold(latent + adapter) * gain)`. A new `Weight` has a shape and no values; a
    checkpoint or `slots.initialize` fills it. `tied_as` is the path of an output head that shares it, and
    which may have a format of its own.
    """

    stack: Shape = ()
    """The first axes, if it holds the weights of several layers."""

    def __init__(
        self,
        shape: Shape,
        kind: Kind = "vector",
        init: Init = NORMAL,
        *,
        fold: Fold | None = None,
        tied_as: str | None = None,
        trainable: bool = True,
    ) -> None:
        self.kind = kind
        self.init = init
        self.fold = fold
        self.tied_as = tied_as
        self.trainable = trainable
        self.latent: nnx.Variable[Any] = (nnx.Param if trainable else Buffer)(
            jax.ShapeDtypeStruct(shape, jnp.float32)
        )
        self.gain: nnx.Variable[Any] | None = nnx.data(None)
        self.adapter: Adapter | None = nnx.data(None)
        self.quantizer: Quantizer | None = nnx.data(None)
        self.head_quantizer: Quantizer | None = nnx.data(None)
        self.inputs: nnx.Variable[Any] | None = nnx.data(None)
        self.perturbation: nnx.Variable[Any] | None = nnx.data(None)

    @property
    def shape(self) -> Shape:
        return tuple(self.latent.get_value().shape)

    @property
    def frozen(self) -> bool:
        return not isinstance(self.latent, nnx.Param) and self.adapter is None

    def parameter(self) -> Array:
        """The tensor as an upstream checkpoint would hold it."""
        return self.latent[...] if self.adapter is None else self.adapter(self.latent[...])

    def unquantized(self) -> Array:
        """What the quantizer sees."""
        w = self.parameter()
        w = w if self.fold is None else self.fold.apply(w)
        if self.gain is not None:
            # The barrier keeps the product from fusing with the quantizer's additions.
            w = lax.optimization_barrier(w * self.column_gains())
        return w

    def column_gains(self) -> Array:
        assert self.gain is not None
        return jnp.tile(self.gain[...], self.shape[-1] // self.gain.shape[0])

    def __call__(self) -> Array:
        w = self.unquantized()
        return w if self.quantizer is None else self.quantizer(w)

    def as_head(self) -> Array:
        """The value for the tied output head: in its own format, or else the very values of the table."""
        return self() if self.head_quantizer is None else self.head_quantizer(self.unquantized())

    def sow_input(self, x: Array) -> None:
        """Records the `x: [..., in]` that the flattened matrix multiplies, under `probes.probe`."""
        if self.inputs is not None and self.inputs.get_value() is None:
            self.inputs = nnx.Intermediate(x, order=next(_USES))

    def perturb_output(self, y: Array) -> Array:
        """Returns the product `y: [..., out]`. Under `probes.probe`, its gradient can be taken."""
        if self.perturbation is None or self.perturbation.get_value() is not None:
            return y
        # The barrier makes the zeros a variable of their own in the trace.
        self.perturbation = nnx.Intermediate(lax.optimization_barrier(jnp.zeros(y.shape, jnp.float32)))
        return _add_zeros(y, self.perturbation.get_value())

    def set_frozen(self, frozen: bool) -> None:
        """A frozen weight is no `nnx.Param`, so `nnx.grad` and optimizers pass it by."""
        kind = Buffer if frozen or not self.trainable else nnx.Param
        self.latent = kind(self.latent.get_value())
        if self.gain is not None:
            self.gain = kind(self.gain.get_value())

    def adapt(self, rank: int, seed: int) -> None:
        """From here on, a low-rank adapter trains in place of the latent array."""
        self.latent, self.adapter = Buffer(self.latent.get_value()), Adapter(self.shape, rank, seed)

    def make_constant(self, value: Array) -> None:
        """In a throwaway copy of a model: `value` becomes what the quantizer would see, and there is none."""
        self.latent, self.fold = Buffer(value), None
        self.gain, self.adapter, self.quantizer = nnx.data(None), nnx.data(None), nnx.data(None)

    def absorb(self, scale: "Weight") -> None:
        """Folds the `scale` that multiplies this matrix's inputs, repeated along them, into its columns.

        It goes on training here as `gain`, ahead of the quantizer, and leaves frozen ones behind.
        """
        self.gain = type(scale.latent)(scale.latent.get_value())
        scale.latent = Buffer(jnp.ones(scale.shape, jnp.float32))

    def reset(self) -> None:
        """Back to a plain float weight, with the values that the quantizer saw."""
        if self.adapter is not None:
            self.latent.set_value(self.parameter())
            self.adapter = nnx.data(None)
        if self.gain is not None:
            self.latent.set_value(self.latent[...] * self.column_gains())
        self.gain, self.quantizer, self.head_quantizer = nnx.data(None), nnx.data(None), nnx.data(None)
        self.set_frozen(False)
