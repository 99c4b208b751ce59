import jax.numpy as jnp
import numpy as np
from flax import nnx

import samebits
from samebits.layers.slots import slots
from samebits.quant import NNCFInt
from samebits.quant.format import Encoded, same_bits
from tests.whispers import INT4, tiny_whisper

PATH = "encoder.layers.0.fc1.weight"


def test_an_adopted_tensor_keeps_codes_that_rounding_would_not_choose():
    slot = slots(tiny_whisper(INT4))[PATH]
    generator = np.random.default_rng(0)
    scale = generator.uniform(-1, 1, (64, 2)).astype(np.float16).astype(np.float32)
    scale[0] = [0.0, -0.0]  # Any code gives zero here.
    given = Encoded(slot.format, generator.integers(-3, 4, slot.shape).astype(np.int8), {"scale": scale})
    slot.adopt(given)
    assert same_bits((slot.encoded().codes, slot.encoded().state), (given.codes, given.state))


def test_stored_codes_win_over_this_devices_rounding():
    slot = slots(tiny_whisper(INT4))[PATH]
    latent, here = np.array(slot.weight.unquantized()), slot.encoded()
    elsewhere = here.codes.copy()
    elsewhere[3, 5] += 1 if elsewhere[3, 5] < 7 else -1
    slot.pin(Encoded(here.format, elsewhere, here.state))
    assert same_bits(slot.encoded().codes, elsewhere)
    assert np.argwhere(slot.weight.unquantized() != latent).tolist() == [[3, 5]]


def test_quantizing_again_keeps_the_state_of_unchanged_formats_only():
    model = tiny_whisper(INT4)
    for path in (PATH, "encoder.conv1.weight"):
        slots(model)[path].quantizer.offsets["0"][...] += 0.25
    before = {path: slot.encoded() for path, slot in slots(model).items()}
    samebits.quantize(
        model, samebits.Recipe([("*.conv1", NNCFInt(bits=8)), ("*.fc1", NNCFInt(group_size=16))])
    )
    after = {path: slot.encoded() for path, slot in slots(model).items()}
    assert same_bits((before[PATH].codes, before[PATH].state), (after[PATH].codes, after[PATH].state))
    assert np.abs(after["encoder.conv1.weight"].codes.astype(int)).max(axis=(1, 2)).min() == 128


def test_a_tied_head_shares_its_tables_codes_unless_it_has_a_format():
    table = ("decoder.embed_tokens", NNCFInt(group_size=16))
    shared, apart = (
        tiny_whisper(samebits.Recipe(rules)) for rules in ([table], [table, ("proj_out", NNCFInt(bits=8))])
    )
    weight = shared.decoder.embed_tokens.weight
    assert same_bits(weight.as_head(), weight())
    weight = apart.decoder.embed_tokens.weight
    latent = weight.unquantized()
    assert np.abs(weight.as_head() - latent).max() < np.abs(weight() - latent).max() / 4
    assert samebits.inspect(apart).bytes - samebits.inspect(shared).bytes == 40 * (32 + 2)


def test_frozen_weights_are_no_parameters():
    paths = [path for path, _ in nnx.to_flat_state(nnx.state(tiny_whisper(INT4), nnx.Param))]
    assert {path[0] for path in paths} == {"encoder"}
    assert not any("embed_positions" in path for path in paths)


def test_a_tuned_scale_moves_without_flipping_a_code_and_has_the_exact_gradient():
    slot = slots(tiny_whisper(samebits.Recipe([samebits.Rule(PATH, NNCFInt(), "tuned")])))[PATH]
    before = slot.encoded()
    gradients = nnx.jit(nnx.grad(lambda weight: weight().sum()))(slot.weight)
    unit = 2 ** np.floor(np.log2(np.abs(before.state["scale"])))
    np.testing.assert_allclose(
        gradients.quantizer.offsets["0"][...], unit * before.codes.sum(1, keepdims=True)
    )
    slot.quantizer.offsets["0"][...] += 0.25
    after = slot.encoded()
    assert same_bits(after.codes, before.codes)
    assert same_bits(after.state["scale"], (before.state["scale"] + 0.25 * unit).astype(np.float32))
    assert same_bits(nnx.jit(lambda weight: weight())(slot.weight), after.decode())


def test_a_weight_on_its_grid_is_not_held_twice():
    slot = slots(tiny_whisper(INT4))[PATH]
    assert slot.quantizer.decoded(w := slot.weight.unquantized()) is not w
    slot.set_unquantized(values := slot.value())
    assert slot.quantizer.decoded(w := slot.weight.unquantized()) is w
    other_zeros = jnp.where(values == 0, -values, values)
    assert same_bits(slot.quantizer.decoded(other_zeros), values)
