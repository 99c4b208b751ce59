"""Tiny random checkpoints with the tokenizers and settings of released chat models, made by transformers."""

import io
import json

import sentencepiece
import torch
import transformers
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from samebits.data.chat import CHATML
from samebits.models import splitting
from samebits.targets.safetensors.sentencepieces import tokenizer_json

LINES = [
    "The ferry leaves the harbour at seven, and the tide turns at 12:30 or 13:45.",
    "Be brief. What is the height of the tide? High water is four metres, says the assistant to the user.",
    "A system of piers, ports and tools: name, type, description, function, parameters and properties.",
]
SIZES = {
    "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2,
    "num_key_value_heads": 1, "head_dim": 16, "max_position_embeddings": 256, "initializer_range": 0.2,
}  # fmt: skip
PLAIN_ROLES = """{% for message in messages %}
  {% if message.content %}
{{ '<|' + message.role + '|>\\n' + message.content + eos_token }}
  {% endif %}
{% endfor %}
{% if add_generation_prompt %}
<|assistant|>
{% endif %}"""
"""As TinyLlama's: its roles are plain text, it has no beginning token, and Jinja has to trim its tags."""


def byte_level(special, added=(), pre="gpt-2", first=None):
    tokenizer = Tokenizer(models.BPE(ignore_merges=pre == "llama-bpe"))
    tokenizer.pre_tokenizer, tokenizer.decoder = splitting.byte_level()[pre], decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        LINES, trainers.BpeTrainer(vocab_size=340, initial_alphabet=alphabet, show_progress=False)
    )
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens([AddedToken(x, normalized=False) if isinstance(x, str) else x for x in added])
    if pre.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    if first:
        start_with(tokenizer, first)
    return tokenizer


def start_with(tokenizer, first, last=()):
    tokens = [(token, tokenizer.token_to_id(token)) for token in (first, *last)]
    tokenizer.post_processor = processors.TemplateProcessing([first, "$A", *last], special_tokens=tokens)


def sentence_pieces(*, legacy):
    """Its `tokenizer.model` and its tokenizer. A `legacy` one puts a space after each special token."""
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES), model_writer=(stream := io.BytesIO()), model_type="bpe",
        vocab_size=380, split_digits=True, byte_fallback=True, normalization_rule_name="identity",
        remove_extra_whitespaces=False, minloglevel=2,
    )  # fmt: skip
    tokenizer = Tokenizer.from_str(tokenizer_json(stream.getvalue()).decode())
    marks = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.normalizer = marks if legacy else None
    tokenizer.pre_tokenizer = (
        None if legacy else pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    )
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    start_with(tokenizer, "<s>")
    return stream.getvalue(), tokenizer


def edit_json(path, change):
    change(data := json.loads(path.read_text()))
    path.write_text(json.dumps(data))


def checkpoint(folder, tokenizer, template=CHATML, kind="llama", tokens=(), generation=None, **config):
    """`tokens` go into `tokenizer_config.json`. Ids in `config` and `generation` are given as tokens."""

    def with_ids(settings):
        ids = lambda x: [*map(ids, x)] if isinstance(x, list) else x and tokenizer.token_to_id(x)  # noqa: E731
        return {key: ids(x) if key.endswith("_token_id") else x for key, x in settings.items()}

    fields = SIZES | {
        "vocab_size": tokenizer.get_vocab_size() + 3,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    torch.manual_seed(0)
    settings = transformers.AutoConfig.for_model(kind, **with_ids(fields | config))
    transformers.AutoModelForCausalLM.from_config(settings).save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    if generation:
        (folder / "generation_config.json").write_text(json.dumps(with_ids(generation)))
    tokenizer.save(str(folder / "tokenizer.json"))
    if isinstance(template, dict):
        template = [{"name": name, "template": source} for name, source in template.items()]
    named = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template, **dict(tokens)}
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    return folder


def tinyllama(folder, *, legacy=True, template=PLAIN_ROLES, **config):
    data, tokenizer = sentence_pieces(legacy=legacy)
    tokens = {
        "tokenizer_class": "LlamaTokenizer",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
    }
    checkpoint(folder, tokenizer, template, tokens=tokens, bos_token_id="<s>", eos_token_id="</s>", **config)
    (folder / "tokenizer.model").write_bytes(data)
    return folder


def llama3(folder, template):
    ends = ["<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"]
    special = [
        first := "<|begin_of_text|>",
        *ends,
        "<|start_header_id|>",
        "<|end_header_id|>",
        "<|python_tag|>",
    ]
    rope = {
        "rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0,
        "high_freq_factor": 4.0, "original_max_position_embeddings": 8192,
    }  # fmt: skip
    sampling = {"do_sample": True, "temperature": 0.6, "top_p": 0.9}
    return checkpoint(
        folder, byte_level(special, pre="llama-bpe", first=first), template,
        tokens={"bos_token": first, "eos_token": ends[-1], "clean_up_tokenization_spaces": True},
        generation={"bos_token_id": first, "eos_token_id": ends, **sampling},
        bos_token_id=first, eos_token_id=ends, rope_parameters=rope, max_position_embeddings=131_072,
        tie_word_embeddings=True,
    )  # fmt: skip


def qwen(folder, template, *, hybrid):
    special = [end := "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    added = ["<tool_call>", "</tool_call>", "<think>", "</think>", "<|repo_name|>", "<|file_sep|>"]
    added += [f"<|fim_{part}|>" for part in ("prefix", "middle", "suffix", "pad")]
    tokenizer = byte_level(special, added, "qwen35" if hybrid else "qwen2")
    name = "Qwen3_5Tokenizer" if hybrid else "Qwen2Tokenizer"
    shared = {
        "tokens": {"tokenizer_class": name, "eos_token": "<|im_end|>", "pad_token": end},
        "tie_word_embeddings": True,
    }
    if not hybrid:
        generation = {"eos_token_id": ["<|im_end|>", end], "do_sample": True, "top_k": 20, "temperature": 0.6}
        ids = {"bos_token_id": end, "eos_token_id": "<|im_end|>"}
        return checkpoint(folder, tokenizer, template, "qwen3", generation=generation, **ids, **shared)
    rope = {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [11, 11, 10],
    }
    return checkpoint(
        folder, tokenizer, template, "qwen3_5_text", eos_token_id=end, rope_parameters=rope, head_dim=256,
        num_hidden_layers=4, linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=16,
        linear_value_head_dim=16, **shared,
    )  # fmt: skip
