"""MLX folders against mlx-lm itself."""

import json

import numpy as np
import pytest

import samebits
from samebits import InputError, Recipe, Rule
from samebits.layers.apply import recipe_of
from samebits.layers.slots import slots
from samebits.quant import BFloat16, MLXInt
from samebits.targets import clients, target
from samebits.targets.base import relative_l2
from samebits.targets.mlx.runtime import MlxLm
from samebits.targets.safetensors.tensors import SINGLE, Tensors, write_tensors
from tests.decoders import DECODERS, decoder

pytestmark = pytest.mark.slow


def tensors(folder):
    return {name: (x.dtype, x.shape, x.tobytes()) for name, x in Tensors([folder / SINGLE]).items()}


def converted(name, folder, dtype="bfloat16", **settings):
    """A checkpoint as they are released, with every tensor in `dtype`, and what `mlx_lm.convert -q` makes."""
    import mlx_lm

    model = decoder(name)
    model.assets = model.assets.updated(samebits.load("distilgpt2").assets.of_tokenizer())
    source = samebits.export(model, folder / "float", "safetensors")
    (source / "samebits.json").unlink()
    write_tensors(source / SINGLE, {key: x.astype(dtype) for key, x in Tensors([source / SINGLE]).items()})
    config = json.loads((source / "config.json").read_text())
    config.get("text_config", config).update(dtype=dtype, full_attention_interval=2)
    (source / "config.json").write_text(json.dumps(config))
    mlx_lm.convert(str(source), str(folder / "theirs"), quantize=True, **settings)
    return source, folder / "theirs"


@pytest.mark.parametrize(("name", "bits"), list(zip(DECODERS, (8, 6, 2, 4), strict=True)))
def test_each_architecture_gives_its_logits_in_mlx_lm(name, bits, tmp_path):
    model = decoder(name, f"mlx-int{bits}")
    checks = samebits.verify(samebits.export(model, tmp_path / "out"), against=model).checks
    assert [check.passed for check in checks] == [True, True, True, True, None], checks


def test_the_hybrid_is_off_by_no_more_than_bfloat16_activations_explain(tmp_path):
    model = decoder("hybrid", "mlx-int4")
    program = MlxLm(samebits.export(model, tmp_path / "out"), exact=False)
    ids = np.random.default_rng(0).integers(320, size=(1, 16), dtype=np.int32)
    exact = clients.forward(model, ids)
    samebits.quantize(model, Recipe(recipe_of(model).rules, [Rule("*", BFloat16())]))
    explained = relative_l2(clients.forward(model, ids), exact)
    assert 0.5 * explained < relative_l2(program.logits(ids), exact) < 3 * explained


@pytest.mark.parametrize(("name", "dtype"), [("qwen3", "float16"), ("hybrid", "bfloat16")])
def test_a_preset_gives_the_tensors_of_mlx_lm_convert(name, dtype, tmp_path):
    source, theirs = converted(name, tmp_path, dtype)
    samebits.quantize(model := samebits.load(source), "mlx-int4")
    target("mlx").adopt_tokenization(model)  # GPT-2's tokenizer splits text in another way than Qwen's.
    found, expected = tensors(samebits.export(model, tmp_path / "ours")), tensors(theirs)
    assert found.keys() == expected.keys()
    assert [key for key in found if found[key] != expected[key] and not key.endswith("A_log")] == []


@pytest.mark.parametrize(
    ("name", "settings"),
    [("llama", {"quant_predicate": "mixed_3_6"}), ("hybrid", {"q_bits": 5, "q_group_size": 32})],
)
def test_mlx_lms_folder_comes_back_as_the_same_bytes(name, settings, tmp_path):
    theirs = converted(name, tmp_path, **settings)[1]
    samebits.save(samebits.load(theirs), tmp_path / "saved")
    out = samebits.export(tmp_path / "saved", tmp_path / "out")
    assert tensors(out) == tensors(theirs)
    assert samebits.verify(out, against=theirs)


@pytest.mark.parametrize("mode", ["mxfp4", "nvfp4"])
def test_four_bit_floats_give_the_tensors_of_mlx_lm_convert_and_run_in_it(mode, tmp_path):
    source, theirs = converted("llama", tmp_path, q_mode=mode, q_group_size=None, q_bits=None)
    samebits.quantize(model := samebits.load(source), f"mlx-{mode}")
    assert tensors(samebits.export(model, tmp_path / "ours")) == tensors(theirs)
    assert tensors(samebits.export(theirs, tmp_path / "again")) == tensors(theirs)
    samebits.calibrate(model, [np.random.default_rng(0).integers(320, size=(16, 32))])
    checks = samebits.verify(out := samebits.export(model, tmp_path / "calibrated"), against=model).checks
    assert tensors(out) != tensors(theirs)
    assert all(check.passed is not False for check in checks), checks


def test_a_plan_mixes_widths_and_trains_on(tmp_path):
    model, options = decoder("qwen2", num_hidden_layers=1), samebits.DataOptions(sequence_length=32)
    np.save(data := tmp_path / "ids.npy", np.random.default_rng(0).integers(320, size=(32, 32)))
    plan = samebits.plan(model, data, to="mlx", size=250_000, options=options)
    samebits.quantize(model, plan.recipe)
    first = samebits.export(model, tmp_path / "first")
    assert 235_000 < (first / SINGLE).stat().st_size == plan.bytes <= 250_000
    assert len({slot.format for slot in slots(model).values() if isinstance(slot.format, MLXInt)}) > 1
    model = samebits.finetune(
        model=first, data=data, out=tmp_path / "run", steps=2, learning_rate=3e-3, sequence_length=32
    )
    out = samebits.export(model, tmp_path / "out")
    assert samebits.verify(out, against=model)
    assert not samebits.verify(first, against=model)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization": {"bits": 4, "group_size": 32, "mode": "mxfp8"}}, "mode is 'mxfp8'"),
        ({"rope_traditional": True}, "it sets rope_traditional"),
        ({"intermediate_size": 128}, r"down_proj: \w+ is \d+; MLX takes"),
        ({"model_type": "gpt2"}, "takes deltanet, llama models, not gpt2"),
    ],
)
def test_what_a_config_says_is_honoured_or_refused(change, message, tmp_path):
    config = samebits.export(decoder("qwen2", "mlx-int4"), tmp_path / "out") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=message):
        samebits.load(config.parent)
