"""What `verify` and `train` hold a model to, whatever an export says of itself."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from flax import nnx

import samebits
from samebits import InputError, Recipe, targets
from samebits.graph.tracing import Input, Program
from samebits.quant import NNCFInt, ORTInt
from samebits.targets import clients
from tests.families import SHAPES
from tests.targets.onnx import tiny
from tests.whispers import SIZES

pytestmark = pytest.mark.slow

STORED = Path(__file__).parent / "stored_exports"


def failed(path, model):
    return {check.name for check in samebits.verify(path, model).checks if check.passed is False}


def test_another_tokenizer_or_other_generation_settings_fail(tmp_path):
    model = tiny.model("gpt2", "onnx-int4")
    text = samebits.create("whisper", SIZES).new_tokenizer(["a bad cab", "a deaf bee"])
    model.assets = model.assets.updated({"tokenizer.json": text, "generation_config.json": b'{"top_k": 5}'})
    assert not failed(samebits.export(model, tmp_path / "same"), model)
    swapped = json.loads(text)
    vocab = swapped["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    for name, other in (("tokenizer.json", swapped), ("generation_config.json", {"top_k": 6})):
        (copy := nnx.clone(model)).assets = model.assets.updated({name: json.dumps(other).encode()})
        wanted = {"tokenizer", "token ids"} if other is swapped else {"tokenizer"}
        assert failed(samebits.export(copy, tmp_path / "other"), model) == wanted


def test_a_graph_cannot_raise_its_own_limit_by_casting_to_float16(tmp_path):
    out = samebits.export(model := tiny.model("gpt2", "onnx-int4"), tmp_path / "out")
    proto = onnx.load(out / "model.onnx", load_external_data=False)
    (last,) = (node for node in proto.graph.node if "logits" in node.output)
    last.output[0] = "exact"
    for source, result, to in (("exact", "half", 10), ("half", "logits", 1)):
        proto.graph.node.append(onnx.helper.make_node("Cast", [source], [result], to=to))
    onnx.save(proto, out / "model.onnx")
    (out / "samebits.json").unlink()
    assert failed(out, model) == {"prompt", "cached steps"}


@pytest.mark.parametrize(("gain", "passes"), [(1.0, False), (1e4, True)])
def test_the_limit_grows_only_for_a_model_that_amplifies_its_own_rounding(gain, passes):
    x = np.random.default_rng(0).uniform(1, 2, (1, 64)).astype(np.float32)
    program = Program(lambda _, inputs: {"y": nnx.sigmoid(gain * inputs["x"] % 1)}, {"x": Input(x.shape)})
    reference = clients.Reference(nnx.Dict(), program, [{"x": x}])
    (expected,) = reference.outputs
    assert reference.check("y", lambda _: {"y": expected["y"] * (1 + 1e-4)}).passed is passes
    assert not reference.check("y", lambda _: {"y": expected["y"] * 1.05}).passed


@pytest.mark.parametrize("to", ["onnx", "onnx-genai"])
@pytest.mark.parametrize("family", ["aria", "deltanet"])
def test_cuda_gets_attention_and_its_cache_in_float16(family, to, tmp_path):
    out = samebits.export(
        model := tiny.model(family, "onnx-int4-fp16"), tmp_path / "out", to, contract="cuda"
    )
    graph = onnx.load(out / "model.onnx", load_external_data=False).graph
    types = {x.name: x.type.tensor_type.elem_type for x in (*graph.input, *graph.output)}
    nodes = [node for node in graph.node if node.op_type == "GroupQueryAttention"]
    assert {types[name] for node in nodes for name in (*node.input[3:5], *node.output[1:])} == {10}
    assert not failed(out, model)
    with pytest.raises(InputError, match="onnx-int4-fp16"):
        samebits.export(tiny.model(family, "onnx-int4"), tmp_path / "out", to, contract="cuda")


def test_cuda_is_refused_for_heads_that_it_has_no_kernel_for(tmp_path):
    model = tiny.model("aria", "onnx-int4-fp16", hidden_size=32, num_attention_heads=8)
    with pytest.raises(InputError, match="8 divides, not 4"):
        samebits.export(model, tmp_path / "out", "onnx", contract="cuda")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("family", "recipe", "to", "message"),
    [
        ("gpt2", "onnx-int4", "coreml", "the coreml target cannot hold it as"),
        ("gpt2", "onnx-int4-level4", "openvino", "cannot store activations"),
        ("gpt2", "openvino-int8", "dmx", "d-Matrix has no format"),
        ("aria", "onnx-int4", "dmx", "takes gpt2 models, not aria"),
        ("whisper", "openvino-int4-full", "coreml", "takes only the encoder; freeze decoder"),
    ],
)
def test_train_refuses_what_its_target_cannot_hold_before_it_reads_data(
    family, recipe, to, message, tmp_path
):
    model = samebits.create(
        family,
        SIZES | {"d_model": 128, "encoder_ffn_dim": 128, "decoder_ffn_dim": 128}
        if family == "whisper"
        else SHAPES[family],
    )
    with pytest.raises(InputError, match=message):
        samebits.finetune(model=model, recipe=recipe, to=to, data=[None], out=tmp_path / "run")


@pytest.mark.parametrize("recipe", ["coreml-palette4", "onnx-int4", "openvino-int8"])
def test_checking_a_recipe_walks_the_model_a_few_times_and_not_for_each_weight(recipe, monkeypatch):
    samebits.quantize(model := samebits.create("conformer", SHAPES["conformer"]), recipe)
    walks, walk = [], nnx.iter_modules
    monkeypatch.setattr(nnx, "iter_modules", lambda module: (walks.append(module), walk(module))[1])
    targets.target_for(model).check_model(model, is_trained=False)
    assert 0 < walks.count(model) < 10


def test_train_warns_of_a_recipe_that_its_own_target_cannot_hold(tmp_path, caplog):
    recipe = Recipe([("*.c_fc", NNCFInt(bits=8)), ("*.c_attn", ORTInt())])
    settings = {"steps": 0, "calibrate": False, "sequence_length": 8, "out": tmp_path / "run"}
    samebits.finetune(model=tiny.model("gpt2"), recipe=recipe, data=[tiny.IDS] * 4, **settings)
    assert "will not export to openvino: transformer.h.0.attn.c_attn.weight" in caplog.text


@pytest.mark.parametrize("name", ["aria-onnx", "deltanet-onnx", "gpt2-onnx", "whisper-openvino"])
def test_an_export_of_the_first_release_loads_and_keeps_its_names(name, tmp_path):
    old, model = STORED / name, samebits.load(STORED / name)
    assert not failed(old, model)
    new = samebits.export(model, tmp_path / "new")
    assert not failed(new, model)
    if name.endswith("onnx"):
        graphs = (onnx.load(folder / "model.onnx", load_external_data=False).graph for folder in (old, new))
        before, after = ([x.name for x in (*graph.input, *graph.output)] for graph in graphs)
        assert sorted(before) == sorted(after)
    filled = samebits.export(model, tmp_path / "filled", like=old)
    (weights,) = (path for path in old.iterdir() if path.suffix in (".bin", ".data"))
    assert (filled / weights.name).read_bytes() == weights.read_bytes()
