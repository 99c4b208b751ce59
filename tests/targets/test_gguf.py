"""GGUF files against llama.cpp's own programs."""

import dataclasses
import json
import shutil

import gguf
import numpy as np
import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

import samebits
from samebits import InputError, Recipe, Rule
from samebits.layers.apply import recipe_of
from samebits.layers.slots import slots
from samebits.models import splitting
from samebits.models.assets import Assets
from samebits.quant import Q4_K, Float16, ORTActivations, ORTInt
from samebits.quant.format import same_bits
from samebits.targets import clients
from samebits.targets.base import relative_l2
from samebits.targets.gguf import presets, runtime
from samebits.targets.gguf.container import FILE, File, Tensor
from samebits.targets.recipes import resolve
from tests.conftest import ROOT
from tests.decoders import DECODERS, decoder

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("llama_cpp")]

TEXT = (ROOT / "README.md").read_text()[:3000]


def tensors(path):
    reader = gguf.GGUFReader(path / FILE if path.is_dir() else path)
    return {x.name: (x.tensor_type.name, x.data.tobytes()) for x in reader.tensors}


def decoded(path):
    return {x.name: gguf.dequantize(x.data, x.tensor_type) for x in gguf.GGUFReader(path).tensors}


def vendors(source, out, mix):
    runtime.run("llama-quantize", source / FILE, out, mix)
    return out


def tokenize(path, text):
    arguments = "--model", path, "--prompt", text, "--ids", "--no-escape", "--log-disable"
    return json.loads(runtime.run("llama-tokenize", *arguments).stdout)


def edited(source, out, metadata=(), more=()):
    file = File.read(source / FILE)
    dataclasses.replace(
        file, metadata=file.metadata | dict(metadata), tensors=file.tensors | dict(more)
    ).write(out)
    return out


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    folder = tmp_path_factory.mktemp("float")
    return {name: samebits.export(decoder(name), folder / name, "gguf") for name in DECODERS}


@pytest.mark.parametrize("name", DECODERS)
def test_each_architecture_gives_its_logits_in_llama_cpp(name, tmp_path):
    model = decoder(name, "gguf-q4_k")
    out = samebits.export(model, tmp_path / "out")
    checks = samebits.verify(out / FILE, against=model).checks
    assert [check.passed for check in checks] == [None, True, True, True, None], checks
    assert samebits.load(out / FILE).config.rotary == model.config.rotary


def test_the_hybrid_is_off_by_no_more_than_8_bit_activations_explain(tmp_path):
    model = decoder("hybrid", "gguf-q4_0")
    program = runtime.LlamaCpp(File.read(samebits.export(model, tmp_path / "out") / FILE))
    ids = np.random.default_rng(0).integers(320, size=(1, 48), dtype=np.int32)
    exact = clients.forward(model, ids)
    rounding = [Rule("*_proj*.input", ORTActivations(block_size=32))]
    samebits.quantize(model, dataclasses.replace(recipe_of(model), activations=rounding))
    explained = relative_l2(clients.forward(model, ids), exact)
    assert 0.5 * explained < relative_l2(program.logits(ids, ["--ubatch-size", 16]), exact) < 2 * explained


def test_verify_notices_a_key_that_changes_the_outputs(floats, tmp_path):
    wrong = edited(floats["qwen2"], tmp_path / "wrong.gguf", {"qwen2.rope.freq_base": 90_000.0})
    checks = samebits.verify(wrong, against=decoder("qwen2")).checks
    assert [check.name for check in checks if check.passed is False] == ["prompt", "cached steps", "metadata"]


@pytest.mark.parametrize(
    ("name", "mix"),
    [
        ("llama", "Q8_0"),
        ("qwen3", "Q4_0"),
        ("qwen3", "IQ4_NL"),
        ("hybrid", "Q4_K"),
        ("llama", "Q6_K"),
        ("llama", "Q5_K_M"),
        ("hybrid", "Q3_K_M"),
        ("llama", "Q2_K"),
    ],
)
def test_a_preset_has_llama_quantizes_types_and_its_bytes_or_a_closer_fit(name, mix, floats, tmp_path):
    theirs = vendors(floats[name], tmp_path / "theirs.gguf", mix)
    ours = samebits.export(decoder(name, mix), tmp_path / "ours") / FILE
    original, (their_values, our_values) = decoded(floats[name] / FILE), map(decoded, (theirs, ours))
    found, expected = tensors(ours), tensors(theirs)
    assert found.keys() == expected.keys()
    for key, (kind, data) in expected.items():
        assert found[key][0] == kind, key
        if kind.startswith("IQ") or kind.endswith("_K"):
            assert relative_l2(our_values[key], original[key]) <= relative_l2(
                their_values[key], original[key]
            )
        else:
            assert found[key][1] == data, key


def test_every_preset_of_a_deep_model_has_llama_quantizes_types(tmp_path):
    model = decoder("qwen2", num_hidden_layers=9, intermediate_size=256, vocab_size=32)
    source = samebits.export(model, tmp_path / "float", "gguf")
    for preset in presets.PRESETS.keys() - {"gguf-iq4_nl", "gguf-iq4_xs"}:  # Those have an importance matrix.
        mix = preset.removeprefix("gguf-").upper()
        theirs = vendors(source, tmp_path / "theirs.gguf", mix)
        assert resolve(mix, model).rules == resolve(theirs, model).rules, mix


@pytest.mark.parametrize(
    ("name", "mix"),
    [
        ("hybrid", "Q5_K_M"),
        ("llama", "Q4_1"),
        ("qwen2", "BF16"),
        ("qwen3", "IQ4_NL"),
        ("llama", "IQ4_XS"),
        ("qwen3", "Q2_K"),
    ],
)
def test_llama_quantizes_file_comes_back_as_the_same_bytes(name, mix, floats, tmp_path):
    theirs = vendors(floats[name], tmp_path / "theirs.gguf", mix)
    model = samebits.load(theirs)
    assert tensors(samebits.export(model, tmp_path / "new", "gguf")) == tensors(theirs)
    assert (
        samebits.export(model, tmp_path / "like", "gguf", like=theirs) / FILE
    ).read_bytes() == theirs.read_bytes()


def test_a_vendors_file_trains_on_and_is_filled(floats, tmp_path):
    theirs = vendors(floats["hybrid"], tmp_path / "theirs.gguf", "Q4_K_M")
    np.save(tmp_path / "ids.npy", np.tile(np.arange(32), (4, 1)))
    settings = {"steps": 3, "learning_rate": 3e-3, "batch_size": 2, "sequence_length": 32}
    model = samebits.finetune(model=theirs, data=tmp_path / "ids.npy", out=tmp_path / "run", **settings)
    out = samebits.export(tmp_path / "run", tmp_path / "out", like=theirs)
    assert samebits.verify(out, against=model)
    before, after = tensors(theirs), tensors(out)
    assert [kind for kind, _ in before.values()] == [kind for kind, _ in after.values()]
    assert before["blk.0.ssm_out.weight"] != after["blk.0.ssm_out.weight"]


def test_a_file_is_a_recipe_and_like_refuses_other_types_or_sizes(floats, tmp_path):
    theirs = vendors(floats["qwen2"], tmp_path / "theirs.gguf", "Q5_0")
    out = samebits.export(decoder("qwen2", theirs), tmp_path / "out", like=theirs)
    assert tensors(out)["blk.0.attn_q.weight"] == tensors(theirs)["blk.0.attn_q.weight"]
    with pytest.raises(InputError, match=r"is Q\w+, not F32.*--recipe"):
        samebits.export(decoder("qwen2"), tmp_path / "other", "gguf", like=theirs)
    with pytest.raises(InputError, match=r"has qwen2\.feed_forward_length = 192, and the model has 64"):
        samebits.export(decoder("qwen2", intermediate_size=64), tmp_path / "other", "gguf", like=theirs)


def test_a_plan_fits_its_size_and_runs(tmp_path):
    model, options = decoder("qwen2", num_hidden_layers=1), samebits.DataOptions(sequence_length=32)
    np.save(tmp_path / "ids.npy", np.random.default_rng(0).integers(320, size=(32, 32)))
    plan = samebits.plan(model, tmp_path / "ids.npy", to="gguf", size=330_000, options=options)
    samebits.quantize(model, plan.recipe)
    out = samebits.export(model, tmp_path / "out")
    assert 310_000 < (out / FILE).stat().st_size == plan.bytes <= 330_000
    assert len({slot.format for slot in slots(model).values()}) > 2
    scores = [
        samebits.evaluate(x, tmp_path / "ids.npy", options=dataclasses.replace(options, max_examples=4))
        for x in (out, model)
    ]
    assert scores[0]["runtime"] == "llama.cpp"
    assert scores[0]["perplexity"] == pytest.approx(scores[1]["perplexity"], rel=1e-2)


def trained_tokenizer(kind):
    if kind == "sentencepiece":
        tokenizer = Tokenizer(models.BPE(byte_fallback=True, unk_token="<unk>"))
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        extra = {"special_tokens": ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256))]}
    else:
        tokenizer = Tokenizer(models.BPE(ignore_merges=kind == "llama-bpe"))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        extra = {"special_tokens": ["<s>", "</s>"], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    # Merges that cross every boundary make a wrong way of splitting show.
    corpus = [*TEXT.splitlines(), *[splitting.PROBE] * (0 if kind == "sentencepiece" else 50)]
    tokenizer.train_from_iterator(corpus, trainers.BpeTrainer(vocab_size=600, show_progress=False, **extra))
    data = json.loads(tokenizer.to_str())
    data["added_tokens"] = [token for token in data["added_tokens"] if "0x" not in token["content"]]
    tokenizer = Tokenizer.from_str(json.dumps(data))
    if kind in splitting.byte_level():
        tokenizer.pre_tokenizer = splitting.byte_level()[kind]
    if kind in ("sentencepiece", "llama-bpe"):
        start = ("<s>", tokenizer.token_to_id("<s>"))
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[start])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": "{{ messages[0].content }}"}
    return {
        "tokenizer.json": tokenizer.to_str().encode(),
        "tokenizer_config.json": json.dumps(settings).encode(),
    }


@pytest.mark.parametrize("kind", ["gpt-2", "smollm", "llama-bpe", "qwen2", "qwen35", "sentencepiece"])
def test_a_tokenizer_gives_its_ids_in_llama_cpp_and_when_read_back(kind, tmp_path):
    model = decoder("qwen2", vocab_size=640, num_hidden_layers=1)
    model.assets = Assets(trained_tokenizer(kind))
    path = samebits.export(model, tmp_path / "out", "gguf") / FILE
    assert File.read(path).metadata["tokenizer.ggml.pre"] == kind.replace("sentencepiece", "default")
    again = samebits.load(path).assets
    assert again["chat_template.jinja"] == b"{{ messages[0].content }}"
    for text in (splitting.PROBE, TEXT + "." + ("<think>a</s>" if kind != "sentencepiece" else "")):
        ids = model.assets.tokenizer.encode(text).ids
        assert tokenize(path, text) == again.tokenizer.encode(text).ids == ids
        assert again.tokenizer.decode(ids) == text.removesuffix("</s>")


def test_a_way_of_splitting_that_llama_cpp_lacks_is_refused(tmp_path):
    model = decoder("qwen2", vocab_size=640)
    model.assets = Assets(trained_tokenizer("unsplit"))
    with pytest.raises(InputError, match="splits text in none of the ways"):
        samebits.export(model, tmp_path / "out", "gguf")


@pytest.mark.parametrize(
    ("metadata", "more", "message"),
    [
        ({"general.architecture": "gemma3"}, {}, "architecture 'gemma3' is not supported"),
        ({"llama.expert_count": 8}, {}, "llama.expert_count = 8"),
        ({"llama.attention.sliding_window": 128}, {}, "llama.attention.sliding_window = 128"),
        ({"llama.rope.dimension_count": 32}, {}, "llama.rope.dimension_count = 32"),
        ({"llama.embedding_length": 128}, {}, r"token_embd.weight has shape \[320, 256\]"),
        ({"llama.attention.head_count": 0}, {}, "sizes are not all positive"),
        ({"split.count": 3}, {}, "llama-gguf-split --merge"),
        (
            {},
            {"rope_freqs.weight": Tensor("F32", np.linspace(1, 2, 32, dtype="f4"))},
            "not Llama 3's scaling",
        ),
        (
            {},
            {"blk.0.ffn_up.weight": Tensor("TQ2_0", np.zeros((192, 66), "u1"))},
            "type TQ2_0; the supported",
        ),
        ({}, {"blk.0.extra.weight": Tensor("F32", np.zeros(4, "f4"))}, "unknown tensor blk.0.extra.weight"),
    ],
)
def test_what_a_file_says_is_honoured_or_refused(metadata, more, message, floats, tmp_path):
    with pytest.raises(InputError, match=rf"odd\.gguf: .*{message}"):
        samebits.load(edited(floats["llama"], tmp_path / "odd.gguf", metadata, more))


@pytest.mark.parametrize("size", [0, 3, 40, 700, -1000])
def test_a_cut_file_is_named(size, floats, tmp_path):
    (tmp_path / "cut.gguf").write_bytes((floats["llama"] / FILE).read_bytes()[:size])
    with pytest.raises(InputError, match=r"cut\.gguf: (the file is empty|is truncated)"):
        samebits.load(tmp_path / "cut.gguf")


def test_a_checkpoint_with_a_file_beside_it_is_a_checkpoint(floats, tmp_path):
    out = samebits.export(model := decoder("qwen2"), tmp_path / "out", "safetensors")
    (out / "samebits.json").unlink()
    shutil.copy(floats["llama"] / FILE, out)
    assert same_bits(slots(samebits.load(out))["norm.weight"].value(), slots(model)["norm.weight"].value())
    (out / "model.safetensors").rename(out / "other.gguf")
    with pytest.raises(InputError, match=r"holds model\.gguf, other\.gguf; name one"):
        samebits.load(out)


@pytest.mark.parametrize(
    ("name", "rule", "changes", "message"),
    [
        ("llama", Rule("*.q_proj", ORTInt()), {}, "q_proj.weight: the gguf target cannot hold it as 4-bit"),
        (
            "llama",
            Rule("norm.weight", Float16()),
            {},
            "norm.weight: the gguf target cannot hold it as float16",
        ),
        ("hybrid", Rule("*.out_proj", Q4_K()), {}, "out_proj.weight: .* as Q4_K"),
        ("hybrid", None, {"layer_types": ["full_attention", "linear_attention"]}, "layer_types is irregular"),
        ("qwen3", None, {"attention_bias": True}, "no attention_bias for a qwen3"),
    ],
)
def test_what_llama_cpp_cannot_run_is_refused(name, rule, changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        samebits.export(decoder(name, Recipe([rule] if rule else []), **changes), tmp_path / "out", "gguf")


def test_verify_says_how_to_get_llama_cpp(floats, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(InputError, match=r"conda install -c conda-forge llama\.cpp"):
        samebits.verify(floats["qwen2"])
