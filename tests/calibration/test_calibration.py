import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import samebits
from samebits.calibration import sequential
from samebits.layers.compiled import compiled
from samebits.layers.slots import slots
from samebits.models.whisper import Whisper
from samebits.quant import NNCFInt, ORTInt, Palette, Recipe
from samebits.targets.base import relative_l2
from samebits.tasks.losses import kl_divergence, transcript_kl
from samebits.tasks.speech.arrays import encode
from samebits.tasks.speech.task import SpeechTask
from tests import families
from tests.families import SHAPES
from tests.models.parakeets import tiny
from tests.whispers import INT4, tiny_whisper


def test_calibration_lowers_the_error_on_other_recordings(speech):
    original, model = tiny_whisper(), tiny_whisper(INT4)
    x = np.stack(
        [model.features(samebits.data.read_audio(path)) for path in sorted(speech.parent.glob("*.wav"))]
    )
    encode, untouched = nnx.jit(Whisper.encode), slots(model)["encoder.conv1.weight"].value()
    before = relative_l2(encode(model, x[4:]), encode(original, x[4:]))
    samebits.calibrate(model, [x[:1], x[1:4]], only=[path for path in slots(model) if "layers" in path])
    assert relative_l2(encode(model, x[4:]), encode(original, x[4:])) < 0.6 * before
    assert np.array_equal(slots(model)["encoder.conv1.weight"].value(), untouched)


def test_calibration_without_data_is_refused():
    with pytest.raises(samebits.InputError, match="at least one batch"):
        samebits.calibrate(tiny_whisper(INT4), [])


def aria(layers=2):
    model = samebits.create("aria", families.SHAPES["aria"] | {"num_hidden_layers": layers})
    samebits.quantize(model, Recipe([("encode_layers", ORTInt(bits=2, block_size=16))]))
    return model


IDS = list(np.random.default_rng(0).integers(64, size=(3, 2, 24), dtype=np.int32))


def test_too_little_data_is_named(caplog):
    samebits.calibrate(aria(), IDS[:1], guided=True)
    assert "more inputs than the data has positions" in caplog.text


def test_only_takes_patterns_and_refuses_what_matches_nothing():
    model = aria()
    assert list(sequential.roundable(model, ["*.1.att_proj_linear"])) == [
        "encode_layers.1.att_proj_linear.weight"
    ]
    with pytest.raises(samebits.InputError, match=r"'encode_layers.7' matches no weight"):
        samebits.calibrate(model, IDS, only=["encode_layers.0", "encode_layers.7"])


@pytest.mark.slow
def test_guided_rounding_improves_on_calibration_on_other_text(tmp_path):
    teacher = samebits.create("aria", families.SHAPES["aria"])
    generator = np.random.default_rng(0)
    # A head that reads only a few directions, so that most of the matrices' outputs do not matter.
    slots(teacher)["lm_head.weight"].set_latent(
        generator.normal(size=(64, 3)) @ generator.normal(size=(3, 32)) / 9
    )
    samebits.export(teacher, tmp_path / "float", to="safetensors")
    Recipe([("encode_layers", ORTInt(bits=2, block_size=16))]).write(tmp_path / "r.yaml")
    for name in ("train", "other"):
        np.save(tmp_path / f"{name}.npy", generator.integers(64, size=2048, dtype=np.int32))
    places = {"model": "float", "recipe": "r.yaml", "data": "train.npy", "eval_data": "other.npy"}
    settings = {key: tmp_path / name for key, name in places.items()} | {"steps": 0, "sequence_length": 32}

    def distance(guided):
        samebits.finetune(**settings, guided_rounding=guided, out=(run := tmp_path / str(guided)))
        assert not (run / "calibration").exists()
        return json.loads((run / "run.json").read_text())["evaluations"][0]["kl"]

    assert distance(True) < 0.75 * distance(False)


class Tagger(nnx.Module):
    """Its last layer reads only two of the directions that the layers before it write."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.conv, self.mix = nnx.Conv(8, 32, 3, rngs=rngs), nnx.Linear(32, 32, rngs=rngs)
        self.tag = nnx.Linear(32, 2, rngs=rngs)

    def __call__(self, x):
        x = self.conv(x)
        return self.tag(x + self.mix(jax.nn.gelu(x)))


@pytest.mark.parametrize(
    "loss", [None, lambda model, x: jnp.square(model(x)).mean()], ids=["outputs", "loss"]
)
@pytest.mark.slow
def test_a_users_own_model_is_guided(loss):
    x = np.random.default_rng(0).normal(size=(80, 12, 8)).astype(np.float32)

    def error(guided):
        samebits.quantize(model := Tagger(), Recipe([(name, Palette(3)) for name in ("conv", "mix")]))
        samebits.calibrate(model, x[:64] if loss else np.split(x[:64], 4), guided=guided, loss=loss)
        return relative_l2(model(x[64:]), Tagger()(x[64:]))

    assert error(True) < 0.8 * error(False)


@pytest.mark.slow
def test_a_model_without_a_gradient_is_calibrated_only_without_guidance():
    class Looping(Tagger):
        def __call__(self, x):
            return jax.lax.while_loop(lambda y: y.max() > 0.5, lambda y: y / 2, super().__call__(x))

    samebits.quantize(model := Looping(), Recipe([("mix", NNCFInt(group_size=8))]))
    samebits.calibrate(model, batches := [np.ones((4, 12, 8), np.float32)])
    with pytest.raises(samebits.InputError, match="needs the model's gradient"):
        samebits.calibrate(model, batches, guided=True)


@pytest.mark.slow
def test_a_language_model_needs_no_data_and_any_other_does():
    teacher, model = samebits.create("aria", SHAPES["aria"] | {"num_hidden_layers": 2}), aria()
    before = relative_l2(model(IDS[0]), teacher(IDS[0]))
    samebits.calibrate(model, options=samebits.DataOptions(sequence_length=24), max_batches=4)
    assert relative_l2(model(IDS[0]), teacher(IDS[0])) < 0.8 * before
    with pytest.raises(samebits.InputError, match="only a language model can write its own data"):
        samebits.calibrate(tiny_whisper(INT4))


@pytest.mark.slow
def test_whispers_table_is_centred_and_rounded_for_the_head(speech):
    table = slots(teacher := tiny_whisper())["decoder.embed_tokens.weight"]
    table.set_latent(table.value() + np.random.default_rng(0).normal(0, 0.3, 32))
    recipe = Recipe([("*.embed_tokens", samebits.quant.Q4_0())], tied_head="shared")
    samebits.quantize(model := nnx.clone(teacher), recipe)
    task = SpeechTask(model, teacher, samebits.DataOptions())
    batches = list(task.calibration_inputs(task.read(speech), 3))

    def distance(model):
        logits = (compiled(lambda m, batch: m.predict(batch)[0])(m, batches[0]) for m in (teacher, model))
        return kl_divergence(*logits).mean()

    plain = distance(model)
    (centred := nnx.clone(teacher)).ease_rounding([table.path], batches)
    assert np.square(centred.decoder.embed_tokens.weight()).mean() < np.square(table.value()).mean() / 4
    assert distance(centred) < 1e-6
    samebits.calibrate(model, batches)
    assert distance(model) < plain / 5


@pytest.mark.slow
def test_a_transducer_is_guided_through_its_own_transcripts_of_packed_clips(speech):
    teacher = tiny(head="tdt", decoder_hidden_size=8, max_symbols_per_step=2)
    samebits.quantize(model := nnx.clone(teacher), Recipe([("*.linear2", Palette(2))]))
    task = SpeechTask(model, teacher, samebits.DataOptions(batch_size=4))
    batches = list(task.calibration_inputs(task.read(speech), 2, guided=True))
    assert [batch["lengths"].tolist() for batch in batches] == [[225] * 4]  # Six clips of 150 frames.
    assert batches[0]["counts"].tolist() == list(map(len, teacher.greedy(*encode(teacher, batches[0]))))
    wanted, before = (encode(m, batches[0])[0] for m in (teacher, model))
    samebits.calibrate(model, batches, guided=True)
    assert relative_l2(encode(model, batches[0])[0], wanted) < 0.8 * relative_l2(before, wanted)


@pytest.mark.slow
def test_a_ctc_model_is_guided_by_its_transcripts():
    teacher, generator = tiny(head="ctc"), np.random.default_rng(0)
    head = slots(teacher)["ctc_head.weight"]
    head.set_latent((generator.normal(size=(12, 2)) @ generator.normal(size=(2, 24)))[..., None])
    empty = {"lengths": np.full(4, 200), "tokens": np.zeros((4, 1), int), "counts": np.zeros(4, int)}
    *batches, other = ({"features": x, **empty} for x in generator.normal(size=(9, 4, 200, 16)).astype("f4"))

    def distance(guided):
        samebits.quantize(model := nnx.clone(teacher), Recipe([("*.linear[12]", Palette(2))]))
        samebits.calibrate(model, batches, guided=guided)
        kl, tokens = transcript_kl(teacher, teacher, encode(teacher, other)[0], *encode(model, other))
        return kl.sum() / tokens.sum()

    assert 0 < distance(True) < 0.7 * distance(False)


@pytest.mark.slow
def test_learned_codes_improve_on_guided_rounding_on_other_text():
    teacher = samebits.create("aria", SHAPES["aria"] | {"num_hidden_layers": 2})
    *batches, other = np.random.default_rng(0).integers(64, size=(9, 8, 32), dtype=np.int32)

    def distance(learn_codes):
        samebits.calibrate(model := aria(), batches, guided=True, learn_codes=learn_codes)
        return kl_divergence(teacher(other), model(other)).mean()

    assert distance(True) < 0.9 * distance(False)
