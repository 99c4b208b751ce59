"""A model with a sliding window, in each runtime, on text that is longer than the window."""

import numpy as np
import pytest

import samebits
from samebits import InputError
from samebits.layers.step_cache import StepCache
from samebits.targets.base import relative_l2
from samebits.targets.gguf.container import FILE, File

SHAPE = {
    "vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 32, "sliding_window": 5,
}  # fmt: skip
QWEN = SHAPE | {"model_type": "qwen2", "full_layers": 1}
IDS = np.random.default_rng(0).integers(64, size=(1, 12), dtype=np.int32)


@pytest.mark.parametrize("wrap", [lambda cache: cache, StepCache.like], ids=["plain", "for many rows"])
def test_a_cache_slides_as_the_whole_pass_does(wrap):
    model, plain = (samebits.create("llama", QWEN | changes) for changes in ({}, {"sliding_window": None}))
    cache = list(map(wrap, model.new_cache(1, 12)))
    for token in IDS.T:
        logits, cache = model.extend(token[None], cache)
    assert (
        relative_l2(logits[:, 0], model(IDS)[:, -1])
        < 1e-5
        < 0.01
        < relative_l2(logits[:, 0], plain(IDS)[:, -1])
    )


@pytest.mark.slow
@pytest.mark.parametrize("to", ["onnx", "onnx-genai", "openvino", "coreml"])
def test_a_runtime_slides_too(to, tmp_path):
    model = samebits.create("llama", QWEN)
    if to == "coreml":
        samebits.quantize(model, "coreml-palette4")
    out = samebits.export(model, tmp_path / ("out" + ".mlpackage" * (to == "coreml")), to)
    checks = samebits.verify(out, against=model).checks
    assert all(check.passed is not False for check in checks), checks
    assert any(check.passed and check.error is not None for check in checks), checks
    assert samebits.load(out).config == model.config


def test_llama_cpp_is_told_that_the_context_ends_with_the_window(llama_cpp, tmp_path):
    model = samebits.export(samebits.create("llama", SHAPE), tmp_path / "float", "safetensors")
    out = samebits.export(model, tmp_path / "out", "gguf")
    assert File.read(out / FILE).metadata["llama.context_length"] == 5
    assert samebits.verify(out, against=model).passed and samebits.verify(out, against=out).passed


@pytest.mark.parametrize(
    ("to", "sizes", "message"),
    [
        ("mlx", QWEN, "set max_position_embeddings to 5"),
        ("onnx", SHAPE | {"head_dim": 4}, "head size that 8 divides"),
    ],
)
def test_a_runtime_without_one_is_refused(to, sizes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        samebits.export(samebits.create("llama", sizes), tmp_path / "out", to)
