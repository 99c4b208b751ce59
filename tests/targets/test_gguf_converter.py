"""GGUF files against llama.cpp's converter, on look-alikes of released chat models."""

import dataclasses
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import samebits
from samebits import InputError
from samebits.models.assets import Assets
from samebits.targets import target, text_checks
from samebits.targets.base import relative_l2
from samebits.targets.gguf import runtime
from samebits.targets.gguf.container import FILE, File
from tests import chat_models, environments

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("llama_cpp")]

SPLITTING = {"qwen35": "qwen35", "qwen3": "qwen2", "llama3": "llama-bpe", "tinyllama": "", "mistral": ""}
# The converter knows a way of splitting by the ids of a released vocabulary, so it is told these.
CONVERT = """
import sys
sys.path[:0] = [sys.argv[1], sys.argv[1] + "/gguf-py"]
import convert_hf_to_gguf
from conversion.base import TextModel
for folder, name in zip(*[iter(sys.argv[2:])] * 2):
    TextModel.get_vocab_base_pre = lambda self, tokenizer: name
    sys.argv = ["convert", folder, "--outtype", "f32", "--outfile", folder + ".gguf"]
    convert_hf_to_gguf.main()
"""
STACKED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
NAMES = {"general.name", "general.size_label", "general.basename", "general.finetune"}
LEFT_TO_LLAMA_CPP = ("add_bos_token", "add_eos_token", "add_space_prefix", "vocab_size", "dimension_count")
"""We write these always, and the converter only for some models."""


def with_mtp(folder):
    tensors, prefix = load_file(folder / "model.safetensors"), ".layers.3."
    last = {"mtp.layers.0." + name.partition(prefix)[2]: x for name, x in tensors.items() if prefix in name}
    shapes = {name: x.shape for name, x in last.items()} | {"mtp.fc.weight": (32, 64)}
    shapes |= {
        f"mtp.{name}.weight": (32,) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    tensors = {name: x.clone() for name, x in tensors.items()}
    save_file(
        tensors | {name: torch.randn(shape) for name, shape in shapes.items()}, folder / "model.safetensors"
    )
    chat_models.edit_json(folder / "config.json", lambda config: config.update(mtp_num_hidden_layers=1))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Each checkpoint's folder, beside which the converter's file lies."""
    folder, vendor = tmp_path_factory.mktemp("converted"), environments.llama_cpp_source()

    def template(name):
        return (vendor / "models" / "templates" / f"{name}.jinja").read_text()

    with_mtp(chat_models.qwen(folder / "qwen35", template("Qwen3.5-4B"), hybrid=True))
    chat_models.qwen(folder / "qwen3", template("Qwen-Qwen3-0.6B"), hybrid=False)
    chat_models.llama3(folder / "llama3", template("meta-llama-Llama-3.2-3B-Instruct"))
    chat_models.tinyllama(folder / "tinyllama")
    chat_models.tinyllama(folder / "mistral", kind="mistral", sliding_window=None)
    pairs = (item for name, pre in SPLITTING.items() for item in (folder / name, pre))
    done = subprocess.run([sys.executable, "-c", CONVERT, vendor, *pairs], capture_output=True, text=True)
    assert not done.returncode, done.stderr[-2000:]
    return {name: folder / name for name in SPLITTING}


def assert_alike(ours, theirs):
    assert {
        key for key in theirs.metadata.keys() - NAMES if ours.metadata.get(key) != theirs.metadata[key]
    } == set()
    assert [
        key for key in ours.metadata.keys() - theirs.metadata.keys() if not key.endswith(LEFT_TO_LLAMA_CPP)
    ] == []
    found = {name: tensor.data for name, tensor in ours.tensors.items()}
    for name in theirs.tensors:  # We keep these apart, since older builds know no other way.
        block, module = name.split(".")[1], name.split(".")[-2]
        if halves := STACKED.get(module):
            found[name] = np.concatenate([found.pop(f"blk.{block}.{half}.weight") for half in halves])
    assert found.keys() == theirs.tensors.keys()
    for name, tensor in theirs.tensors.items():
        computed = name.endswith(
            ("ssm_a", "rope_freqs.weight")
        )  # PyTorch's functions differ in the last bit.
        np.testing.assert_allclose(found[name], tensor.data, rtol=2e-7 * computed, err_msg=name)


@pytest.mark.parametrize("name", SPLITTING)
def test_a_checkpoint_and_the_converters_file_both_export_to_its_keys_and_tensors(name, sources, tmp_path):
    theirs = sources[name].with_suffix(".gguf")
    for source in (theirs, sources[name]):
        out = samebits.export(source, tmp_path / "out", "gguf")
        assert_alike(File.read(out / FILE), File.read(theirs))
    checks = samebits.verify(out, against=sources[name]).checks
    assert [check for check in checks if check.passed is False] == []
    assert {"token ids", "chat tokens", "end tokens"} <= {check.name for check in checks if check.passed}
    like = samebits.export(theirs, tmp_path / "like", "gguf", like=theirs)
    assert (like / FILE).read_bytes() == theirs.read_bytes()


@pytest.mark.parametrize("to", ["mlx", "onnx-genai", "openvino"])
def test_released_qwen3_5_stops_at_its_turns_end_and_keeps_its_ids_in_other_runtimes(to, sources, tmp_path):
    model = samebits.load(sources["qwen35"])
    out = samebits.export(model, tmp_path / "out", to)
    checks = text_checks.check_text(target(to), out, Assets.read(out), model)
    assert [check for check in checks if not check.passed] == []
    assert "['<|endoftext|>', '<|im_end|>']" in checks[-1].detail
    assert "mtp" not in (out / "config.json").read_text()


def test_prediction_layers_come_back_from_a_quantized_file(sources, tmp_path):
    floats = samebits.export(sources["qwen35"], tmp_path / "floats", "gguf")
    runtime.run("llama-quantize", floats / FILE, tmp_path / "q.gguf", "Q8_0")
    out = samebits.export(tmp_path / "q.gguf", tmp_path / "out", "safetensors")
    found, wanted = (load_file(folder / "model.safetensors") for folder in (out, sources["qwen35"]))
    errors = [relative_l2(found[name], x) for name, x in wanted.items() if name.startswith("mtp.")]
    assert len(errors) == 15 and max(errors) < 1e-2  # Q8_0's steps are 1/127 of a block's largest value.
    assert '"mtp_num_hidden_layers": 1' in (out / "config.json").read_text()


def test_the_kinds_of_layers_come_from_their_list_and_not_from_the_interval(sources, tmp_path):
    file = File.read(sources["qwen35"].with_suffix(".gguf"))
    metadata = file.metadata | {"qwen35.full_attention_interval": 2}
    dataclasses.replace(file, metadata=metadata).write(tmp_path / "listed.gguf")
    assert samebits.load(tmp_path / "listed.gguf").config.layer_types.count("full_attention") == 1


def test_a_split_file_loads_by_any_part_or_by_its_folder(sources, tmp_path):
    whole, folder = sources["qwen3"].with_suffix(".gguf"), tmp_path / "parts"
    folder.mkdir()
    runtime.run("llama-gguf-split", "--split-max-tensors", 5, whole, folder / "m")
    first, second, third = sorted(folder.iterdir())
    for source in (folder, first, third):
        out = samebits.export(source, tmp_path / "out", "gguf", like=source)
        assert (out / FILE).read_bytes() == whole.read_bytes()
    assert samebits.verify(second, against=sources["qwen3"])
    with pytest.raises(InputError, match="is one of 3 parts; keep the names"):
        samebits.load(shutil.copy(first, tmp_path / "renamed.gguf"))
    shutil.copy(second, third)
    with pytest.raises(InputError, match="parts are not those of one model"):
        samebits.load(first)
    third.unlink()
    with pytest.raises(InputError, match=r"m-00003-of-00003\.gguf: no such file"):
        samebits.load(first)
