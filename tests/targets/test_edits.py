"""Edits to what a runtime reads, each of which `verify` has to catch without `samebits.json`."""

import dataclasses
import re
import shutil

import numpy as np
import onnx
import pytest

import samebits
from samebits import InputError, RunError
from samebits.data.chat import CHATML
from samebits.models.assets import Assets
from samebits.targets.gguf.container import FILE, File
from samebits.targets.openvino import text
from tests.chat_models import byte_level, checkpoint, edit_json
from tests.targets.test_pairs import tiny

pytestmark = pytest.mark.slow

OPTIONS = samebits.DataOptions(sequence_length=16, batch_size=1)
TOKENIZER = byte_level(["<s>", "<|endoftext|>", "<|im_start|>", "<|over|>"], ["<think>"], first="<s>")
TEMPLATE = "{{ bos_token }}" + CHATML.replace("im_end", "over")
TOOL_USE = TEMPLATE + "{{ tools[0].function.name }}"
END, OVER, THINK, A, B = map(TOKENIZER.token_to_id, ("<|endoftext|>", "<|over|>", "<think>", "Q", "Z"))


def remove(*names):
    return lambda out: [(out / name).unlink() for name in names]


def replace(name, old, new):
    def edit(out):
        changed, count = re.subn(old.encode(), new.encode(), next(out.rglob(name)).read_bytes())
        assert count, f"{name} has no {old}"
        next(out.rglob(name)).write_bytes(changed)

    return edit


def set_json(name, *keys, to):
    def change(data):
        for key in keys[:-1]:
            data = data[key]
        data[keys[-1]] = to

    return lambda out: edit_json(out / name, change)


def swap_words(out, words=("Q", "Z")):
    def change(data):
        vocab, (a, b) = data["model"]["vocab"], words
        vocab[a], vocab[b] = vocab[b], vocab[a]

    edit_json(out / "tokenizer.json", change)


def in_graphs(edit):
    """Makes the edit in OpenVINO's tokenizer graphs alone: the files beside them stay right."""

    def convert_again(out):
        before = Assets.read(out)
        edit(out)
        text.write_graphs(out)
        before.write(out)

    return convert_again


def in_gguf(key, change):
    def edit(out):
        file = File.read(shutil.move(out / FILE, out.parent / "before.gguf"))
        value = change(file.metadata.get(key)) if callable(change) else change
        metadata = {name: x for name, x in (file.metadata | {key: value}).items() if x is not None}
        dataclasses.replace(file, metadata=metadata).write(out / FILE)

    return edit


def swapped(a, b):
    return lambda items: [items[{a: b, b: a}.get(n, n)] for n in range(len(items))]


def in_onnx(kind, name="model.onnx", **values):
    def edit(out):
        proto = onnx.load(out / name, load_external_data=False)
        nodes = [node for node in proto.graph.node if kind in node.op_type]
        assert nodes
        for node in nodes:
            kept = [x for x in node.attribute if x.name not in values]
            del node.attribute[:]
            node.attribute.extend([*kept, *(onnx.helper.make_attribute(*pair) for pair in values.items())])
        onnx.save(proto, out / name)

    return edit


KEY, GENAI, GENERATION = "tokenizer.ggml.", "genai_config.json", "generation_config.json"
RUNTIME_OPTIONS = (
    r"</rt_info>\s*</net>",
    '<runtime_options><KV_CACHE_PRECISION value="u4"/></runtime_options></rt_info></net>',
)
TOKENS = {
    "swapped tokens": swap_words,
    "other merges": lambda out: edit_json(out / "tokenizer.json", lambda x: x["model"]["merges"].reverse()),
    "no beginning token": set_json("tokenizer.json", "post_processor", to=None),
    "an added token that strips": set_json("tokenizer.json", "added_tokens", -1, "rstrip", to=True),
}
FILES = TOKENS | {
    "no tokenizer": remove("tokenizer.json"),
    "no template": remove("chat_template.jinja"),
    "a junk template": lambda out: (out / "chat_template.jinja").write_text("junk"),
    "another role": replace("chat_template.jinja", "assistant", "model"),
    "no template for tools": remove("additional_chat_templates/tool_use.jinja"),
    "another beginning token": set_json("tokenizer_config.json", "bos_token", to="<think>"),
    "no end of turn": set_json(GENERATION, "eos_token_id", to=[END]),
    "a letter as an end": set_json(GENERATION, "eos_token_id", to=[END, OVER, A]),
    "no generation settings": remove(GENERATION),
    "another temperature": set_json(GENERATION, "temperature", to=1.5),
    "a shorter context": replace("config.json", r'(_positions|_embeddings)": 256', r'\1": 128'),
}
WHISPER = {
    "swapped tokens": lambda out: swap_words(out, ("a", "b")),
    "no tokenizer": remove("tokenizer.json"),
    "another start": set_json(GENERATION, "decoder_start_token_id", to=3),
    "no generation settings": remove(GENERATION),
    "other features": set_json("preprocessor_config.json", "hop_length", to=80),
    "other heads in the config": set_json("config.json", "decoder_attention_heads", to=1),
}
EDITS = {
    ("llama", "gguf", "gguf-q8_0"): {
        "a junk template": in_gguf("tokenizer.chat_template", "junk"),
        "a template that is no Jinja": in_gguf("tokenizer.chat_template", "{% junk"),
        "no template": in_gguf("tokenizer.chat_template", None),
        "no template for tools": in_gguf("tokenizer.chat_template.tool_use", None),
        "a letter as the end": in_gguf(KEY + "eos_token_id", A),
        "a letter as a further end": in_gguf(KEY + "eom_token_id", A),
        "no end of text": in_gguf(KEY + "eos_token_id", None),
        "no end of turn": in_gguf(KEY + "eot_token_id", None),
        "another beginning token": in_gguf(KEY + "bos_token_id", THINK),
        "no beginning token": in_gguf(KEY + "add_bos_token", False),
        "an end after each prompt": in_gguf(KEY + "add_eos_token", True),
        "swapped tokens": in_gguf(KEY + "tokens", swapped(A, B)),
        "swapped special tokens": in_gguf(KEY + "tokens", swapped(OVER, THINK)),
        "a special token made ordinary": in_gguf(KEY + "token_type", swapped(A, OVER)),
        "swapped merges": in_gguf(KEY + "merges", swapped(0, 9)),
        "another splitting": in_gguf(KEY + "pre", "qwen2"),
        "no tokenizer": in_gguf(KEY + "model", "none"),
        "another temperature": in_gguf("general.sampling.temp", 1.5),
        "a shorter context": in_gguf("llama.context_length", 128),
        "another rotary base": in_gguf("llama.rope.freq_base", 9000.0),
        "another epsilon": in_gguf("llama.attention.layer_norm_rms_epsilon", 2e-6),
    },
    ("llama", "mlx", "mlx-int8"): FILES | {
        "another rotary base": set_json("config.json", "rope_theta", to=9000.0),
        "another group size": set_json("config.json", "quantization", "group_size", to=32),
        "another tokenizer class": set_json("tokenizer_config.json", "tokenizer_class", to="Qwen2Tokenizer"),
    },
    ("llama", "onnx", "onnx-int4"): FILES | {
        "int8 activations": in_onnx("MatMulNBits", accuracy_level=4),
        "a sliding window": in_onnx("GroupQueryAttention", local_window_size=4),
        "another epsilon": in_onnx("Normalization", epsilon=1e-2),
        "another record": replace("model.onnx", '_embeddings": 256', '_embeddings": 128'),
    },
    ("llama", "onnx-genai", "onnx-int4"): FILES | {
        "no end of turn for the client": set_json(GENAI, "model", "eos_token_id", to=[END]),
        "a letter as the client's end": set_json(GENAI, "model", "eos_token_id", to=[END, OVER, A]),
        "a shorter context for the client": set_json(GENAI, "model", "context_length", to=16),
        "another head size": set_json(GENAI, "model", "decoder", "head_size", to=8),
        "another temperature for the client": set_json(GENAI, "search", "temperature", to=1.5),
        "no config for the client": remove(GENAI),
        "an unknown class": set_json("tokenizer_config.json", "tokenizer_class", to="Qwen3_5Tokenizer"),
    },
    ("llama", "openvino", "openvino-int8"): FILES | {
        **{f"{name} in the graphs": in_graphs(edit) for name, edit in TOKENS.items()},
        "no tokenizer graph": remove(text.TOKENIZER),
        "no detokenizer graph": remove(text.DETOKENIZER),
        "a rounded cache": replace("openvino_model.xml", *RUNTIME_OPTIONS),
        "another operation": replace("openvino_model.xml", 'type="Subtract"', 'type="Add"'),
    },
    ("llama", "safetensors", "none"): FILES | {
        "another rotary base": set_json("config.json", "rope_theta", to=9000.0),
    },
    ("llama", "coreml", "coreml-palette4"): FILES | {
        "another record": replace("model.mlmodel", '"rope_theta": 10000.0', '"rope_theta": 90000.0'),
        "another operation": replace("model.mlmodel", r"\x0a\x03add", r"\n\003sub"),
    },
    ("gpt2", "dmx", "dmx-bfp8"): FILES | {
        "another format": replace("config.yaml", r"BFP\[8\|8\]", "BFP[4|8]"),
        "no state files": lambda out: shutil.rmtree(out / "checkpoints"),
    },
    ("whisper", "openvino", None): WHISPER | {
        "swapped tokens in the graphs": in_graphs(WHISPER["swapped tokens"]),
        "no detokenizer graph": remove(text.DETOKENIZER),
        "a rounded cache": replace("openvino_decoder_model.xml", *RUNTIME_OPTIONS),
    },
    ("whisper", "onnx", None): WHISPER | {
        "another word for the client": replace("vocab.json", '"a"', '"A"'),
        "no added tokens for the client": remove("added_tokens.json"),
        "int8 activations": in_onnx("MatMulNBits", "encoder_model.onnx", accuracy_level=4),
    },
    ("ctc", "onnx", None): {
        "swapped tokens": WHISPER["swapped tokens"],
        "another word for the client": replace("vocab.txt", "(?m)^a ", "A "),
        "no vocabulary for the client": remove("vocab.txt"),
        "other features": set_json("config.json", "features_size", to=80),
        "another subsampling": set_json("config.json", "subsampling_factor", to=8),
        "int8 activations": in_onnx("MatMulNBits", accuracy_level=4),
        "another record": replace("model.onnx", '"scale_input": false', '"scale_input":  true'),
    },
}  # fmt: skip


def make_model(family, to, recipe, folder):
    if recipe is None:
        model = tiny(family, to)
        words = model.new_tokenizer(["a bad cab", "a deaf bee"])
        more = {
            GENERATION: b'{"decoder_start_token_id": 2}',
            "preprocessor_config.json": b'{"hop_length": 160}',
        }
        model.assets = model.assets.updated(
            {"tokenizer.json": words, **(more if family == "whisper" else {})}
        )
        return model
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32}
    tokens, generation = (
        {"bos_token": "<s>", "eos_token": "<|endoftext|>"},
        {"do_sample": True, "temperature": 0.5},
    )
    checkpoint(folder, TOKENIZER, None, family, tokens, generation, eos_token_id="<|endoftext|>", **sizes)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tool_use.jinja").write_text(TOOL_USE)
    samebits.quantize(model := samebits.load(folder), recipe)
    return model


@pytest.mark.parametrize(("family", "to", "recipe"), EDITS)
def test_every_edit_is_caught(family, to, recipe, llama_cpp, tmp_path):
    model = make_model(family, to, recipe, tmp_path / "source")
    more = {"lengths": [8], "window": 8} if to == "coreml" else {}
    original = samebits.export(model, tmp_path / ("out.mlpackage" if more else "out"), to, **more)
    (original / "samebits.json").unlink()
    given = {"data": [np.arange(16)], "options": OPTIONS} if recipe else {}
    assert (result := samebits.verify(original, model, **given)), result.checks
    missed = []
    for number, (name, edit) in enumerate(EDITS[family, to, recipe].items()):
        edit(out := shutil.copytree(original, tmp_path / str(number) / original.name))
        try:
            missed += [name] * samebits.verify(out, model, **given).passed
        except (InputError, RunError):  # The export does not even open.
            continue
    assert missed == []
