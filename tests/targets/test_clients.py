"""Exports in the runtimes' standard clients, each through its own documented call."""

import json

import numpy as np
import pytest

import samebits
from samebits.cli.demo import SPEECH
from samebits.data import read_audio
from samebits.targets.base import relative_l2
from tests.targets.onnx import tiny
from tests.targets.test_pairs import tiny as tiny_model

pytestmark = pytest.mark.slow

AUDIO = SPEECH / "train-00.opus"
EXACT = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0, "KV_CACHE_PRECISION": "f32"}
PROMPTS = [[5, 9, 2, 7, 30], [11, 4]]


def quantized(name, recipe):
    samebits.quantize(model := samebits.load(name), recipe)
    return model


def greedy(model, ids, count):
    """From whole passes over a fixed length, with no cache."""
    ids = list(ids)
    for _ in range(count):
        ids.append(int(tiny._forward(model, np.resize(np.int32(ids), (1, 24)))[0, len(ids) - 1].argmax()))
    return ids[-count:]


def test_whisper_base_in_whisper_pipeline(tmp_path):
    import openvino_genai

    model = quantized("openai/whisper-base", "openvino-int4-full")
    out = samebits.export(model, tmp_path / "out")
    assert samebits.verify(out, against=model)
    heard = openvino_genai.WhisperPipeline(out, "CPU", **EXACT).generate(
        read_audio(AUDIO).tolist(), language="<|en|>"
    )
    assert "before sunrise" in heard.texts[0].lower()
    assert heard.texts[0].strip() == samebits.transcribe(model, AUDIO) == samebits.transcribe(out, AUDIO)


def test_whisper_base_in_onnx_asr(tmp_path):
    import onnx_asr

    model = quantized("openai/whisper-base", "onnx-int4")
    out = samebits.export(model, tmp_path / "out")
    assert samebits.verify(out, against=model)
    heard = onnx_asr.load_model("whisper", out).recognize(read_audio(AUDIO), language="en")
    assert "before sunrise" in heard.lower()
    assert heard == samebits.transcribe(model, AUDIO) == samebits.transcribe(out, AUDIO)


@pytest.mark.parametrize("head", ["ctc", "tdt"])
def test_a_conformer_in_onnx_asr(head, tmp_path):
    import onnx_asr

    model = tiny_model(head, "onnx", num_mel_bins=80)
    model.assets = model.assets.updated({"tokenizer.json": model.new_tokenizer(["a bad cab", "a deaf bee"])})
    out = samebits.export(model, tmp_path / "out")
    result = (
        onnx_asr.load_model(f"nemo-conformer-{head}", out)
        .with_timestamps()
        .recognize(audio := read_audio(AUDIO))
    )
    features = model.features(audio)[None]
    (ids,) = model.greedy(model.encode(features), model.encoded_lengths(np.int32([features.shape[1]])))
    assert len(ids) > 5
    assert result.tokens == [
        (model.assets.tokenizer.id_to_token(id) or "<unk>").replace("▁", " ") for id in ids
    ]


def test_distilgpt2_generates_in_llm_pipeline(tmp_path):
    import openvino_genai

    model = quantized("distilgpt2", "openvino-int8")
    out, prompt = samebits.export(model, tmp_path / "out"), "The ferry leaves at"
    expected = model.assets.tokenizer.decode(greedy(model, model.assets.tokenizer.encode(prompt).ids, 12))
    assert openvino_genai.LLMPipeline(out, "CPU", **EXACT).generate(prompt, max_new_tokens=12) == expected


def test_distilgpt2_generates_in_onnxruntime_genai(tmp_path):
    import onnxruntime_genai as og

    model, prompt = quantized("distilgpt2", "onnx-int4"), "The ferry leaves at"
    client = og.Model(str(samebits.export(model, tmp_path / "out", "onnx-genai")))
    ids = og.Tokenizer(client).encode(prompt).tolist()
    assert ids == model.assets.tokenizer.encode(prompt).ids
    assert generate_in_genai(client, ids, 12)[0] == greedy(model, ids, 12)


def generate_in_genai(client, ids, count):
    import onnxruntime_genai as og

    parameters = og.GeneratorParams(client)
    parameters.set_search_options(max_length=len(ids) + count)
    generator, logits = og.Generator(client, parameters), []
    generator.append_tokens(ids)
    while not generator.is_done():
        logits.append(generator.get_logits().ravel())
        generator.generate_next_token()
    return generator.get_sequence(0)[len(ids) :].tolist(), np.stack(logits)


@pytest.mark.parametrize("family", list(tiny.CONFIGS))
def test_each_language_model_in_onnxruntime_genai(family, tmp_path):
    import onnxruntime_genai as og

    model = tiny.model(family, "onnx-int4")
    out = samebits.export(model, tmp_path / "out", "onnx-genai")
    assert samebits.verify(out, against=model)
    new, logits = generate_in_genai(og.Model(str(out)), PROMPTS[0], 6)
    expected = tiny._forward(model, np.int32([PROMPTS[0] + new]))[0, len(PROMPTS[0]) - 1 :]
    assert len(logits) > 2
    assert relative_l2(logits, expected[: len(logits)]) < 1e-5


@pytest.mark.parametrize("family", ["deltanet", "gpt2"])
def test_a_padded_batch_in_llm_pipeline(family, tmp_path):
    import openvino as ov
    import openvino_genai

    model = tiny.model(family, "openvino-int8")
    model.assets = model.assets.updated(samebits.load("distilgpt2").assets.of_tokenizer())
    pipeline = openvino_genai.LLMPipeline(samebits.export(model, tmp_path / "out"), "CPU", **EXACT)
    ids = np.int64([[0] * (5 - len(prompt)) + prompt for prompt in PROMPTS])
    inputs = openvino_genai.TokenizedInputs(ov.Tensor(ids), ov.Tensor((ids > 0).astype(np.int64)))
    assert pipeline.generate(inputs, max_new_tokens=8).tokens == [greedy(model, ids, 8) for ids in PROMPTS]


def test_smollm2_answers_a_chat_in_llm_pipeline_and_in_onnxruntime_genai(tmp_path):
    import onnxruntime_genai as og
    import openvino_genai

    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    out = samebits.export(quantized(name, "openvino-int8"), tmp_path / "ir")
    assert "Paris" in openvino_genai.LLMPipeline(out, "CPU", **EXACT).generate(question, max_new_tokens=12)

    out = samebits.export(model := quantized(name, "onnx-int8"), tmp_path / "onnx", "onnx-genai")
    assert samebits.verify(out, model, options=samebits.DataOptions(sequence_length=16, batch_size=1))
    tokenizer = og.Tokenizer(client := og.Model(str(out)))
    chat = tokenizer.apply_chat_template(json.dumps([{"role": "user", "content": question}]))
    assert "Paris" in tokenizer.decode(generate_in_genai(client, tokenizer.encode(chat).tolist(), 12)[0])
