"""A tokenizer and its chat template as a GGUF file's `tokenizer.*` keys, and back.

llama.cpp has its own code for each way of splitting text, which a file picks by name.
"""

import enum
import json
import re
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from samebits.data.text_tokens import TextCodec
from samebits.errors import InputError
from samebits.models.assets import Assets

PROBE = "I'M sure it's 1234567 or 3.14:\n\n  naïve q\u0303 नमस्ते 你好,\t(x)  \n(end) "
"""Each way of splitting cuts this text differently."""

_KEY, _TEMPLATE, _SPACE = "tokenizer.ggml.", "tokenizer.chat_template", "▁"
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SAMPLING = {"temperature": ("temp", float), "top_k": ("top_k", int), "top_p": ("top_p", float)}


class _Kind(enum.IntEnum):
    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def _splitters() -> dict[str, Any]:
    def by_pattern(letters: str, digits: str) -> Any:
        pattern = (
            rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}"
            rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])

    gpt2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return {
        "gpt-2": gpt2,
        "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), gpt2]),
        "llama-bpe": by_pattern(r"\p{L}", r"\p{N}{1,3}"),
        "qwen2": by_pattern(r"\p{L}", r"\p{N}"),
        "qwen35": by_pattern(r"\p{L}\p{M}", r"\p{N}"),
    }


def numbered(size: int) -> dict[str, Any]:
    """A vocabulary in which `as_text(ids)` gives those very ids. llama.cpp's programs take only text."""
    keys = {"model": "llama", "tokens": list(as_text(range(size))), "add_bos_token": False}
    return {_KEY + key: value for key, value in (keys | {"add_space_prefix": False}).items()}


def as_text(ids: Any) -> str:
    return "".join(chr(0x10000 + int(i)) for i in ids)


def metadata(assets: Assets, size: int) -> dict[str, Any]:
    """For a table of `size` rows."""
    if "tokenizer.json" not in assets:
        return {_KEY + "model": "none"}
    codec = TextCodec(assets.tokenizer, assets)
    if codec.size > size:
        raise InputError(f"the tokenizer has {codec.size:,} ids, and the model's table only {size:,}")
    keys = _pieces(assets.tokenizer, size) | {"add_bos_token": bool(codec.opening), "add_eos_token": False}
    generation = assets.json("generation_config.json")
    ids = {ours: assets.tokenizer.token_to_id(token) for ours, token in codec.special_tokens.items()}
    if codec.opening:
        ids["bos_token"] = codec.opening[0]
    keys |= {f"{role}_token_id": ids[ours] for ours, role in _ROLES.items() if ids.get(ours) is not None}
    listed = ends if isinstance(ends := generation.get("eos_token_id"), list) else [ends]
    others = [i for i in listed if isinstance(i, int) and i != keys.get("eos_token_id")]
    keys |= dict(zip(("eot_token_id", "eom_token_id"), reversed(others), strict=False))
    found = {_KEY + key: value for key, value in keys.items()}
    for ours, (theirs, kind) in _SAMPLING.items():
        if generation.get(ours) is not None:
            found[f"general.sampling.{theirs}"] = kind(generation[ours])
    return found if codec.template is None else found | {_TEMPLATE: codec.template}


def _pieces(tokenizer: Tokenizer, size: int) -> dict[str, Any]:
    model = json.loads(tokenizer.to_str())["model"]
    if model["type"] != "BPE":
        raise InputError(f"the tokenizer is a {model['type']} one; only BPE can be written for llama.cpp")
    added, as_bytes = tokenizer.get_added_tokens_decoder(), model["byte_fallback"]

    def kind(number: int, token: str | None) -> _Kind:
        if token is None:
            return _Kind.UNUSED
        if token == model["unk_token"]:
            return _Kind.UNKNOWN
        if number in added:
            return _Kind.CONTROL if added[number].special else _Kind.USER_DEFINED
        return _Kind.BYTE if as_bytes and re.fullmatch("<0x[0-9A-F]{2}>", token) else _Kind.NORMAL

    tokens = [tokenizer.id_to_token(number) for number in range(size)]
    keys = {
        "tokens": [f"[PAD{number}]" if token is None else token for number, token in enumerate(tokens)],
        "token_type": [int(kind(*pair)) for pair in enumerate(tokens)],
    }
    if as_bytes:  # SentencePiece's kind. llama.cpp joins the pair whose result has the highest score.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(model["merges"])))}
        return keys | {
            "model": "llama",
            "scores": [-float(ranks.get(token or "", len(model["merges"]))) for token in tokens],
            "add_space_prefix": tokenizer.encode("a", add_special_tokens=False).tokens[0].startswith(_SPACE),
        }
    cuts = tokenizer.pre_tokenizer and tokenizer.pre_tokenizer.pre_tokenize_str(PROBE)
    for name, splitter in _splitters().items():
        if splitter.pre_tokenize_str(PROBE) == cuts:
            return keys | {"model": "gpt2", "pre": name, "merges": [" ".join(x) for x in model["merges"]]}
    raise InputError(
        f"the tokenizer splits text in none of the ways {', '.join(_splitters())}; "
        "give --like a GGUF file of this model, whose tokenizer is then kept"
    )


def assets_of(metadata: Mapping[str, Any]) -> Assets:
    """The files that transformers would have."""
    keys = {key.removeprefix(_KEY): value for key, value in metadata.items() if key.startswith(_KEY)}
    if keys.get("model", "none") in ("none", "no_vocab"):
        return Assets()
    if keys["model"] != "llama" and (keys["model"] != "gpt2" or keys.get("pre") not in _splitters()):
        raise InputError(
            f"its tokenizer, {keys['model']} with the splitting {keys.get('pre')}, is not supported"
        )
    try:
        tokenizer = _tokenizer(keys)
        named = {
            ours: keys["tokens"][keys[key]]
            for ours, role in _ROLES.items()
            if (key := f"{role}_token_id") in keys
        }
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"its tokenizer is damaged ({error!r})") from None
    ends = [keys[key] for key in ("eos_token_id", "eom_token_id", "eot_token_id") if key in keys]
    texts = {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **named}),
        "config.json": json.dumps({"eos_token_id": ends} if ends else {}),
        "chat_template.jinja": metadata.get(_TEMPLATE),
    }
    return Assets({name: text.encode() for name, text in texts.items() if isinstance(text, str)})


def _tokenizer(keys: Mapping[str, Any]) -> Tokenizer:
    tokens, splitting = keys["tokens"], keys.get("pre") if keys["model"] == "gpt2" else None
    kinds = dict(zip(tokens, keys.get("token_type") or [_Kind.NORMAL] * len(tokens), strict=True))
    vocab = {token: number for number, token in enumerate(tokens) if kinds[token] != _Kind.UNUSED}
    if splitting:
        merges = [tuple(merge.split(" ")) for merge in keys.get("merges", ())]
        tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=splitting == "llama-bpe"))
        tokenizer.pre_tokenizer, tokenizer.decoder = _splitters()[splitting], decoders.ByteLevel()
        if splitting.startswith("qwen"):
            tokenizer.normalizer = normalizers.NFC()
    else:
        tokenizer = _sentencepiece(vocab, keys["scores"], keys.get("add_space_prefix", True))
    tokenizer.add_tokens(
        [
            AddedToken(token, special=kind != _Kind.USER_DEFINED, normalized=False)
            for token, kind in kinds.items()
            if kind in (_Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED)
        ]
    )
    if keys.get("add_bos_token", splitting in (None, "llama-bpe")):
        first = tokens[keys["bos_token_id"]]
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[first, "$A"], special_tokens=[(first, vocab[first])]
        )
    return tokenizer


def _sentencepiece(vocab: dict[str, int], scores: list[float], space_first: bool) -> Tokenizer:
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(vocab, key=lambda token: -scores[vocab[token]])
        for cut in range(1, len(token))
        if token[:cut] in vocab and token[cut:] in vocab
    ]
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    marks = [normalizers.Prepend(_SPACE)] * space_first + [normalizers.Replace(" ", _SPACE)]
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.normalizer = normalizers.Sequence(marks)
    tokenizer.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * space_first)
    return tokenizer
