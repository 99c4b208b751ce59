"""End tokens, templates and tokenizers, as each runtime finds them in an export."""

import json

import numpy as np
import pytest
import torch
import transformers
from tokenizers import AddedToken

import samebits
from samebits import InputError, targets
from samebits.data.chat import CHATML
from samebits.models.assets import Assets
from samebits.models.text_settings import TOOLS, TextSettings
from samebits.targets import text_checks
from samebits.targets.base import relative_l2
from samebits.targets.gguf import runtime
from samebits.targets.gguf.container import FILE, File
from samebits.train import arguments, preparation
from tests import chat_models
from tests.api.test_outputs import room_for
from tests.chat_models import byte_level, checkpoint

RUNTIMES = ("gguf", "mlx", "onnx-genai", "openvino")
SPECIAL = ["<|endoftext|>", "<|turn|>", "<|job_done|>", "<|call|>"]
TURNS = (
    "{{ bos_token }}{% for m in messages %}{{ '<|turn|>' + m.role + ':' + m.content }}"
    "{{ (m.tool_calls | tojson) + '<|call|>' if m.tool_calls else '<|job_done|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|turn|>assistant:' }}{% endif %}"
)
WITH_TOOLS = "{% for tool in tools %}\n{{ tool.function.name }}\n{% endfor %}\n" + TURNS + "\n"
USER = [{"role": "user", "content": "Tide?"}]


def failures(out, to, model):
    checks = text_checks.check_text(targets.target(to), out, Assets.read(out), model)
    assert {"token ids", "chat tokens", "end tokens"} <= {check.name for check in checks}, checks
    return [check for check in checks if check.passed is False]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A base model that was given two templates, whose turns end with tokens that no setting names."""
    templates, end = {"default": TURNS, "tool_use": WITH_TOOLS}, "<|endoftext|>"
    folder = tmp_path_factory.mktemp("base")
    return checkpoint(folder, byte_level(SPECIAL), templates, tokens={"eos_token": end}, eos_token_id=end)


@pytest.mark.parametrize(
    ("template", "ends"),
    [
        (CHATML, []),
        (TURNS, ["<|job_done|>", "<|call|>"]),
        ("{% for m in messages %}<|turn|>{{ m.content }}</a><|job_done|>{% endfor %}", ["<|job_done|>"]),
        ("{% for m in messages %}<|turn|>{{ m.role }}: {{ m.content }}\n{% endfor %}", []),
        ("{% broken", []),
    ],
)
def test_the_ends_are_the_stated_ones_and_those_of_a_turn(template, ends):
    tokenizer = byte_level(SPECIAL, ["</a>"])
    files = {
        "tokenizer.json": tokenizer.to_str(),
        "chat_template.jinja": template,
        "config.json": '{"eos_token_id": 2}',
        "generation_config.json": json.dumps({"eos_token_id": [tokenizer.token_to_id(SPECIAL[0]), 50_256]}),
    }
    settings = TextSettings(Assets({name: text.encode() for name, text in files.items()}), 400)
    assert [*map(tokenizer.id_to_token, settings.ends)] == [SPECIAL[0], *ends]


def test_transformers_stops_at_a_turns_end_and_finds_both_templates(base, tmp_path):
    out = samebits.export(base, tmp_path / "out", "safetensors")
    theirs, ours = map(transformers.AutoTokenizer.from_pretrained, (base, out))
    ends = transformers.GenerationConfig.from_pretrained(out).eos_token_id
    assert ours.convert_ids_to_tokens(ends) == ["<|endoftext|>", "<|job_done|>", "<|call|>"]
    assert ours.chat_template == theirs.chat_template and len(ours.chat_template) == 2


@pytest.mark.parametrize("to", RUNTIMES)
def test_a_runtime_stops_at_a_turns_end_and_turns_to_the_template_for_tools(to, base, llama_cpp, tmp_path):
    out, theirs = (
        samebits.export(base, tmp_path / "out", to),
        transformers.AutoTokenizer.from_pretrained(base),
    )
    with targets.target(to).open_text(out, None) as client:
        assert set(theirs.convert_ids_to_tokens(list(client.ends))) == {*SPECIAL} - {"<|turn|>"}
        for tools in (None, TOOLS):
            text = theirs.apply_chat_template(USER, tools=tools, tokenize=False, add_generation_prompt=True)
            assert text.startswith("tide") == bool(tools)
            assert client.encode_chat(USER, tools) == theirs.encode(text)


def flagged(flag):
    token = AddedToken("<x>", **{"normalized": False, flag: True})
    return lambda folder: checkpoint(folder, byte_level(["<|im_start|>", "<|im_end|>"], [token]))


def ending_its_prompts(folder):
    chat_models.start_with(
        tokenizer := byte_level(["<|im_start|>", "<|im_end|>"]), "<|im_start|>", ["<|im_end|>"]
    )
    tokenizer.enable_truncation(8)
    return checkpoint(folder, tokenizer)


ODD = {
    "no space after a special token": (
        lambda folder: chat_models.tinyllama(folder, legacy=False),
        {"gguf", "onnx-genai"},
    ),
    "a space after a special token": (chat_models.tinyllama, set()),
    "lstrip": (flagged("lstrip"), {"gguf", "onnx-genai"}),
    "rstrip": (flagged("rstrip"), {"gguf"}),
    "single_word": (flagged("single_word"), {"gguf", "onnx-genai", "openvino"}),
    "an end token after each text": (ending_its_prompts, set()),
    "another splitting than its family's": (
        lambda folder: checkpoint(folder, byte_level(["<|endoftext|>", "<|im_end|>"]), kind="qwen2"),
        {"mlx"},
    ),
}
"""How to make each checkpoint, and the runtimes that would give it other ids."""


@pytest.mark.parametrize("kind", ODD)
def test_a_runtime_gets_trainings_ids_or_the_export_is_refused_until_they_are_adopted(
    kind, llama_cpp, tmp_path
):
    make, refusing = ODD[kind]
    source = make(tmp_path / "source")
    for to in RUNTIMES:
        model, target, out = samebits.load(source), targets.target(to), tmp_path / to
        if to in refusing:
            with pytest.raises(InputError, match=rf"gives the tokens .* where training has .* --to {to}"):
                samebits.export(model, out, to)
            target.adopt_tokenization(model)
        assert failures(samebits.export(model, out, to), to, model) == [], to


def test_adopting_llama_cpps_ids_starts_a_chat_as_it_does(llama_cpp, tmp_path):
    model = samebits.load(chat_models.tinyllama(tmp_path / "source", legacy=False))
    for _ in range(2):
        targets.target("gguf").adopt_tokenization(model)
    codec, out = TextSettings.of(model).codec, samebits.export(model, tmp_path / "out", "gguf")
    text = "<|user|>\nTide?</s>\n<|assistant|>\n"
    listed = runtime.run("llama-tokenize", "-m", out / FILE, "-p", text, "--ids", "--log-disable").stdout
    assert codec.encode(codec.chat.prompt(USER)) == json.loads(listed)
    assert all(check.name != "start of a chat" for check in samebits.verify(out, model).checks)


def test_a_run_for_llama_cpp_trains_with_its_ids(llama_cpp, tmp_path):
    source = chat_models.tinyllama(tmp_path / "source", legacy=False)
    rows = [{"messages": [*USER, {"role": "assistant", "content": "High."}] * 2}]
    settings = {"model": source, "recipe": "gguf-f16", "data": rows, "steps": 0, "out": tmp_path / "run"}
    (window,) = preparation.prepare(*arguments.parse(None, settings, None, None)).data.examples
    samebits.finetune(**settings)
    out, text = (
        samebits.export(tmp_path / "run", tmp_path / "a.gguf"),
        "<|user|>\nTide?</s>\n<|assistant|>\nHigh.</s>\n",
    )
    listed = runtime.run("llama-tokenize", "-m", out, "-p", text * 2, "--ids", "--log-disable").stdout
    assert window["ids"][window["segments"] != 0].tolist() == json.loads(listed)


def test_like_takes_the_models_settings_and_refuses_another_vocabulary(base, llama_cpp, tmp_path):
    end = {"tokens": {"eos_token": "<|turn|>"}, "max_position_embeddings": 64}
    like = samebits.export(checkpoint(tmp_path / "a", byte_level(SPECIAL), **end), tmp_path / "like", "gguf")
    out = samebits.export(base, tmp_path / "out", "gguf", like=like)
    assert File.read(out / FILE).metadata["tokenizer.chat_template.tool_use"].endswith(WITH_TOOLS)
    assert samebits.verify(out, base)
    other = checkpoint(tmp_path / "b", byte_level(SPECIAL[::-1]))
    with pytest.raises(
        InputError, match=r"has '<\|endoftext\|>' as token 340, where the model has '<\|call\|>'"
    ):
        samebits.export(other, tmp_path / "other", "gguf", like=like)


def test_more_end_tokens_than_gguf_can_name_are_refused(tmp_path):
    source = checkpoint(
        tmp_path / "a", byte_level([*SPECIAL, "<a>"]), TURNS, generation={"eos_token_id": "<a>"}
    )
    with pytest.raises(InputError, match="can name three end tokens"):
        samebits.export(source, tmp_path / "out", "gguf")


@pytest.mark.slow
def test_a_full_disk_under_openvinos_tokenizer_is_named(base, tmp_path):
    out = samebits.export(base, tmp_path / "whole", "openvino")
    room = (out / "openvino_tokenizer.xml").stat().st_size - 1
    assert room > (out / "tokenizer.json").stat().st_size
    with pytest.raises(OSError, match=r"out: was not written.*openvino_tokenizer\.xml"), room_for(room):
        samebits.export(base, tmp_path / "out", "openvino")


@pytest.mark.parametrize("window", [None, 8])
def test_a_mistral_goes_back_as_one(window, tmp_path):
    source = chat_models.tinyllama(tmp_path / "source", kind="mistral", sliding_window=window)
    model, ids = samebits.load(source), np.arange(100, 112)[None]
    out = samebits.export(model, tmp_path / "out", "safetensors")
    theirs, ours = map(transformers.AutoModelForCausalLM.from_pretrained, (source, out))
    assert type(ours) is transformers.MistralForCausalLM and ours.config.max_position_embeddings == 256
    with torch.no_grad():
        assert torch.equal(ours(torch.tensor(ids)).logits, logits := theirs(torch.tensor(ids)).logits)
    assert relative_l2(model(ids), logits) < 1e-5
