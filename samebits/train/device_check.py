"""A quick test, before an accelerator trains, that it rounds as a CPU does and so as the vendors do."""

import functools
import logging
from typing import Any

import jax
import numpy as np
from flax import nnx

from samebits.errors import RunError
from samebits.layers.slots import sites, slots
from samebits.quant.format import Format, Shape, same_bits

_log = logging.getLogger(__name__)

_ROWS, _ACTIVATIONS = 256, (128, 256)


def check_formats(model: nnx.Module, device: Any) -> None:
    """Raises a `RunError` if any of the model's formats gives other bits on the device than on the CPU."""
    try:
        cpu = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        _log.warning("The %s's rounding is not checked; add cpu to JAX_PLATFORMS.", device.device_kind)
        return
    shapes: dict[Format | None, Shape] = {site.format: _ACTIVATIONS for site in sites(model).values()}
    for slot in sorted(slots(model).values(), key=lambda slot: -np.prod(slot.shape)):
        shapes[slot.format] = slot.shape
    for format, shape in shapes.items():
        if format is not None and (part := _first_difference(format, _smaller(format, shape), device, cpu)):
            raise RunError(
                f"{device.device_kind} computes other {part} than a CPU does for {format}, so its weights "
                "would not be those that ship. Train with JAX_PLATFORMS=cpu, or with another version of JAX; "
                "in a format of your own, divide with samebits.quant.divide"
            )


def _smaller(format: Format, shape: Shape) -> Shape:
    fewer = (min(shape[0], _ROWS), *shape[1:])
    try:
        format.check(fewer)
    except ValueError:
        return shape
    return fewer


@functools.cache
def _first_difference(format: Format, shape: Shape, device: Any, cpu: Any) -> str | None:
    w = np.random.default_rng(0).normal(0, 0.05, shape).astype(np.float32)
    with jax.default_device(cpu):
        state = jax.tree.map(np.asarray, format.fit(jax.device_put(w, cpu)))
        hard = _at_borders(format, w, state)
    wanted, found = (_results(format, w, hard, state, place) for place in (cpu, device))
    return next((name for name in wanted if not same_bits(wanted[name], found[name])), None)


def _at_borders(format: Format, w: np.ndarray, state: Any) -> np.ndarray:
    """Values one float from where their code changes, so that the last bit of a quotient decides it."""
    rounded = jax.jit(lambda w: format.decode(format.encode(w, state), state))
    inside, outside, value = w, np.roll(w, 1), np.asarray(rounded(w))
    for _ in range(32):
        middle = (inside + outside) / 2
        same = np.asarray(rounded(middle)) == value
        inside, outside = np.where(same, middle, inside), np.where(same, outside, middle)
    return np.where(np.arange(w.size).reshape(w.shape) % 2, inside, outside)


def _results(format: Format, w: np.ndarray, hard: np.ndarray, state: Any, device: Any) -> dict[str, Any]:
    def rounded(w: Any, state: Any) -> tuple[Any, Any]:
        codes = format.encode(w, state)
        return codes, (format.decode(codes, state), format.apply(w, state))

    with jax.default_device(device):
        codes, values = jax.jit(rounded)(*jax.device_put((hard, state), device))
        fitted = {"scales": format.fit(jax.device_put(w, device))} if format.exact_fit else {}
        return {**fitted, "codes": codes, "values": values}
