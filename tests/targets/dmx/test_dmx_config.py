"""d-Matrix configs and presets as recipes."""

import jax
import numpy as np
import pytest
from flax import nnx

import samebits
from samebits import InputError
from samebits.layers.apply import apply_recipe, recipe_of
from samebits.layers.slots import sites, slots
from samebits.models.gpt2 import GPT2, GPT2Config
from samebits.quant.block import BlockFloat
from samebits.quant.cast import recast
from samebits.targets.recipes import resolve
from tests.targets.dmx.tiny import CURRENT, LEGACY, gpt2, saved

FC = "_gm.transformer.h.0.mlp.c_fc"
forward = nnx.jit(lambda model, ids: model(ids))


def names(model):
    return {p: str(s.format) for p, s in (slots(model) | sites(model)).items() if s.format is not None}


@pytest.mark.parametrize("text", [LEGACY, CURRENT], ids=["2024", "current"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_both_grammars_give_the_same_formats(tmp_path, text, encoding):
    (tmp_path / "c.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert names(gpt2(tmp_path / "c.yaml")) == {
        "transformer.h.0.attn.matmul_1.input": "BFP[8|8]{16}(SN)",
        "transformer.h.0.attn.matmul_1.multiplier": "BFP[6|8]{16,-2}(SN)",
        "transformer.h.0.attn.matmul_1.output": "FP[1|5|10,15](FN)",
        "transformer.h.0.mlp.c_fc.bias": "BFP[24|8]{1}(SN)",
        "transformer.h.0.mlp.c_fc.weight": "BFP[4|8]{16}(SN)",
    }


def test_a_state_dict_url_is_left_out_and_that_is_said(tmp_path, caplog):
    gpt2(saved(tmp_path, LEGACY))
    assert f"left out the state_dict_url of {FC}" in caplog.text


def test_the_preset_is_the_reference_config(shared):
    model = GPT2(GPT2Config(n_layer=6))
    assert resolve("dmx-bfp4", model) == resolve(shared / "reference" / "distilgpt2-bfp.yaml", model)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("tied", [True, False])
def test_presets_keep_the_head_at_eight_bits(bits, tied):
    found = names(gpt2(f"dmx-bfp{bits}", tie_word_embeddings=tied))
    assert found["transformer.h.0.attn.c_proj.weight"] == f"BFP[{bits}|8]{{128}}(SN)"
    assert found["lm_head.weight"] == "BFP[8|8]{128}(SN)"
    assert "transformer.wte.weight" not in found


def test_presets_fit_a_users_own_model():
    layer = nnx.Sequential(nnx.Linear(8, 4, rngs=nnx.Rngs(0)))
    kernel = np.asarray(layer.layers[0].kernel[...])
    samebits.quantize(layer, "dmx-bfp4")
    np.testing.assert_array_equal(layer.layers[0].kernel[...], recast(BlockFloat(bits=4, axis=0), kernel))


def test_a_format_on_the_tied_table_does_not_reach_the_head(tmp_path):
    table = gpt2().head_matrix()
    model = gpt2(saved(tmp_path, "_gm.transformer.wte: {weight_format: 'MXINT4{8}'}"))
    np.testing.assert_array_equal(model.head_matrix(), table)
    assert (model.transformer.wte.weight() != table).any()


def test_values_that_share_an_exponent_across_positions_let_later_tokens_show():
    ids = np.random.default_rng(0).integers(0, 50, (4, 12), np.int32)
    other = np.where(np.arange(12) < 3, ids, (ids + 1) % 50)
    model = gpt2("dmx-bfp4")
    assert (forward(model, ids)[:, :3] != forward(model, other)[:, :3]).any()
    model.transformer.h[0].attn.matmul_1.multiplier.set_format(None)
    np.testing.assert_array_equal(forward(model, ids)[:, :3], forward(model, other)[:, :3])


def test_padding_and_an_empty_cache_have_no_say_in_shared_exponents():
    ids = np.random.default_rng(0).integers(0, 50, (4, 12), np.int32)
    model = gpt2(samebits.Recipe(activations={"*.matmul_1.multiplier": BlockFloat(bits=4, axis=-2)}))
    short = forward(model, ids[:, :3])
    padded = nnx.jit(lambda model: model(ids, np.tile(np.arange(12) < 3, (4, 1)).astype(np.int32)))(model)
    cached = nnx.jit(lambda model: model.extend(ids[:, :3], model.new_cache(4, 12))[0])(model)
    np.testing.assert_allclose(padded[:, :3], short, atol=1e-5)
    np.testing.assert_allclose(cached, short, atol=1e-5)


def test_stochastic_casts_change_only_with_the_key(tmp_path):
    model = gpt2(
        saved(tmp_path, FC + ": {input_formats: ['BFP[4|8]{8}(SS)'], weight_format: 'XP[4,+4](CSS)'}")
    )
    ids = np.arange(8, dtype=np.int32)[None]
    first = forward(model, ids)
    samebits.save(model, tmp_path / "saved")
    np.testing.assert_array_equal(forward(samebits.load(tmp_path / "saved"), ids), first)
    samebits.reseed(model, jax.random.key(1))
    assert (forward(model, ids) != first).any()


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ("BFP[4|8]{16,-1}(SN)", "BFP[4|8]{16,-1}", 13, ["BFP[4|8]{16,-1}", FC, "malformed"]),
        ("BFP[4|8]{16,-1}(SN)", "BFP[4|8]{16,2}(SN)", 13, ["axis 2", "2 axes"]),
        ("h.0.mlp.c_fc", "h.7.mlp.c_fc", 7, ["_gm.transformer.h.7.mlp.c_fc", "1 layers"]),
        ("mlp.c_fc", "mlp.cfc", 7, ["mlp.cfc", f"did you mean '{FC}'"]),
        ("mlp.c_fc", "attn.actmatmul_1", 7, ["same module"]),
        ("'DENSE'", "'BTOPK{4:8,-1}(U)'", 14, ["sparseness", "BTOPK{4:8,-1}(U)", "not implemented"]),
        ("'NONE'", "'SOFTMAX(poly2,float16)'", 2, ["approximation", "SOFTMAX(poly2,float16)"]),
        ("scale_format: !Format 'SAME'", "scale_format: !Format 'XP[8,0](CSN)'", 11, ["SmoothQuant"]),
        ("weight_sparseness", "weight_sparsness", 14, ["did you mean 'weight_sparseness'"]),
        (
            "weight_sparseness: !Sparseness 'DENSE'",
            "pre_input_transform: [{format: SAME}]",
            14,
            ["pre_input"],
        ),
        ("!DmxModule 'Linear'", "!DmxModule 'Conv2d'", 10, ["Conv2d", "Linear"]),
        ("multiplier_format", "residual_format", 5, ["no residual"]),
        ("instance: !DmxModule 'ActActMatMul'", "input_formats: [SAME]", 4, ["twice"]),
        ("accum_format: !Format 'SAME'", "input_formats: [SAME, SAME]", 8, ["one format for each"]),
        ("accum_format: !Format 'SAME'", "input_formats: {inpt_cast: SAME}", 8, ["'input_cast'"]),
        ("accum_format: !Format 'SAME'", "accum_format: 8", 8, ["expected !Format"]),
        ("accum_format: !Format 'SAME'", "accum_format: !Format [SAME]", 8, ["not valid YAML"]),
        ("accum_format: !Format 'SAME'", "weight_storage_format: XP[8,+4](CSS)", 13, ["stochastic"]),
        ("accum_format", "bias_format", 9, ["given twice"]),
    ],
)
def test_faults_have_their_line_and_name(tmp_path, old, new, line, words):
    model = gpt2()
    with pytest.raises(InputError) as error:
        samebits.quantize(model, saved(tmp_path, LEGACY.replace(old, new)))
    assert all(word in str(error.value) for word in [f"given.yaml, line {line}:", *words]), error.value
    assert recipe_of(model) == samebits.Recipe()


def test_all_faults_are_reported_together(tmp_path):
    with pytest.raises(InputError, match=r"(?s)3 faults.*line 3.*line 5.*line 13"):
        gpt2(saved(tmp_path, LEGACY.replace("{16,", "{x,")))


@pytest.mark.parametrize(
    "value",
    ["!DmxModule \"Linear if open(r'{}', 'w') else 0\"", "!!python/object/apply:builtins.open ['{}', w]"],
)
def test_tags_are_not_evaluated(tmp_path, value):
    with pytest.raises(InputError, match="line 10"):
        gpt2(saved(tmp_path, LEGACY.replace("!DmxModule 'Linear'", value.format(tmp_path / "made"))))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (LEGACY.replace("{16,-1}(SN)", "{16,-1}(_N)"), "differs from the tools of 2024"),
        (CURRENT.replace("BFP[6|8]{16}(SN)", "MXFP8[E4M3]{16}"), "out of order"),
    ],
)
def test_known_differences_from_the_vendor_are_said(tmp_path, caplog, text, warning):
    gpt2(saved(tmp_path, text))
    assert warning in caplog.text


def test_a_plain_recipe_file_is_not_taken_for_a_config(tmp_path):
    text = "# no !Format here\nrules:\n- {match: '*.c_fc', format: {type: BlockFloat, bits: 4}}\n"
    assert names(gpt2(saved(tmp_path, text))) == {"transformer.h.0.mlp.c_fc.weight": "BFP[4|8]{128}(SN)"}


@pytest.mark.parametrize("family", ["aria", "deltanet", "whisper", "conformer"])
def test_presets_reach_the_weights_and_sites_of_every_family(family):
    kind = samebits.models.family(family)
    model = kind(kind.config_type())
    apply_recipe(model, resolve("dmx-bfp4", model), state="abstract")
    assert all(slot.format for slot in slots(model).values() if slot.kind == "linear")
    assert {"BFP[4|8]{128}(SN)", "BFP[8|8]{128}(SN)", "FP[1|5|10,15](FN)"} <= set(names(model).values())
