"""What every format promises."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from samebits import quant
from samebits.quant import Format, ggml
from samebits.quant.format import same_bits
from samebits.quant.fp4 import FP4
from samebits.quant.search import SearchedInt

FORMATS = [
    quant.Float16(),
    quant.BFloat16(),
    quant.NNCFInt(group_size=16),
    quant.NNCFInt(bits=8, symmetric=False),
    quant.ORTInt(bits=4, block_size=32, symmetric=False),
    quant.ORTGatherInt(block_size=32),
    quant.CoreMLInt(block_size=16),
    quant.ChannelInt(bits=4),
    quant.ChannelInt(reduce_range=True),
    quant.Palette(bits=4),
    quant.Outliers(quant.Palette(bits=6, group_size=4), fraction=0.05),
    quant.Sliced(quant.Outliers(quant.Palette(bits=3), fraction=0.01), parts=2),
    quant.parse_format("BFP[4|8]{16}(SN)"),
    quant.parse_format("MXFP8[E4M3]{16}"),
    quant.parse_format("FP[1|5|10,15](FN)"),
    quant.parse_format("XP[8,+4](CSN)"),
    quant.MXInt(block_size=16),
    quant.ScaledBlock(),
    quant.ORTActivations(block_size=16),
    *ggml.TYPES.values(),
    quant.MLXInt(bits=8),
    quant.MLXInt(bits=3, group_size=32, dtype="float32"),
    quant.MXFP4(),
    quant.NVFP4(),
    quant.Tiled(quant.Q4_K(), groups=2, repeats=4),
]
ROWS = np.array([9, 3, 0, 11, 2, 5])


def test_the_contract_covers_every_format():
    public = {getattr(quant, name) for name in quant.__all__}
    formats = {kind for kind in public if isinstance(kind, type) and issubclass(kind, Format)}
    assert formats - set(map(type, FORMATS)) == {
        Format,
        quant.StaticInt,
    }  # That is for activations: test_static.py.


def width_for(format):
    """One that ends inside a block, where the format allows that."""
    return 256 if format.searches_scales or isinstance(format, FP4) else 48


def weights(width):
    w = np.random.default_rng(0).normal(0, 0.5, (12, width)).astype(np.float32)
    w[0], w[1], w[2], w[3] = 0, 0.25, w[2] * 1e-7, (np.arange(width) % 15 - 7.5) / 8
    return w


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_contract(format):
    w = weights(width := width_for(format))
    format.check(w.shape)
    state = format.fit(jnp.asarray(w))

    @jax.jit
    def everything(w, state):
        value = format.decode(format.encode(w, state), state)
        trained, pull = jax.vjp(lambda w: format.apply(w, state), w)
        columns = jax.vmap(lambda j: format.round_column(w[:, j], j, state, w.shape), out_axes=1)(
            jnp.arange(width)
        )
        rounder = format.column_rounder(state, w.shape, ROWS)
        # llama.cpp and MLX pick codes before they round the scale, which a file then has in its place.
        held = format.stored(state) if isinstance(format, SearchedInt) else state
        return (
            jax.vmap(lambda j: rounder(w[ROWS, j], j), out_axes=1)(jnp.arange(width)),
            value,
            trained,
            pull(jnp.ones_like(w))[0],
            format.decode(format.encode(value, held), held),
            columns,
        )

    some_rows, value, trained, gradient, again, columns = everything(w, state)
    assert np.isfinite(value).all()
    assert np.abs(value - w).mean() < 0.15
    assert same_bits(trained, value), "training sees other values than export writes"
    if isinstance(format, quant.ScaledBlock):
        # It divides by the unrounded scale, as d-Matrix does, so that a decoded value may move by one step.
        steps = np.repeat(format.stored(state)["scale"].reshape(12, -1), format.block_size, axis=1)
        assert (np.abs(again - value) <= steps).all()
    else:
        np.testing.assert_array_equal(again, value, "encoding again changes values")
    np.testing.assert_array_equal(columns, value, "calibration rounds another way")
    np.testing.assert_array_equal(some_rows, value[ROWS], "guided rounding rounds another way")
    assert set(np.unique(gradient)) <= {0, 1}
    assert gradient[4:].mean() > 0.95  # It is 0 where codes clip, as in a constant row.
    shapes = lambda tree: jax.tree.map(lambda x: (x.shape, x.dtype), tree)  # noqa: E731
    assert shapes(format.abstract_state(w.shape)) == shapes(state)
    assert Format.from_data(format.to_data()) == format
