"""A model's text settings as a GGUF file's `tokenizer.*` and `general.sampling.*` keys, and back.

The keys are those of llama.cpp's converter, and name any end token that llama.cpp would not find itself.
"""

import enum
import json
import re
from collections.abc import Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from samebits.errors import InputError
from samebits.models import splitting
from samebits.models.assets import GENERATION, Assets
from samebits.models.text_settings import ANY_TOKENIZER, TOKENIZER, TOKENIZER_CONFIG, TextSettings

_KEY, _TEMPLATE, _SPACE = "tokenizer.ggml.", "tokenizer.chat_template", "▁"
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_ENDS = tuple(f"{_KEY}{role}_token_id" for role in ("eos", "eot", "eom"))
_KNOWN_ENDS = (
    "</s>",
    "<end_of_turn>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
)
"""llama.cpp stops at these in any vocabulary."""
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>")
_SAMPLING = {
    "temperature": ("general.sampling.temp", float),
    "top_k": ("general.sampling.top_k", int),
    "top_p": ("general.sampling.top_p", float),
    "min_p": ("general.sampling.min_p", float),
    "repetition_penalty": ("general.sampling.penalty_repeat", float),
}


class _Kind(enum.IntEnum):
    NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


def numbered(size: int) -> dict[str, Any]:
    """A vocabulary in which `as_text(ids)` gives those very ids. llama.cpp's programs take only text."""
    keys = {"model": "llama", "tokens": list(as_text(range(size))), "add_bos_token": False}
    return {_KEY + key: value for key, value in (keys | {"add_space_prefix": False}).items()}


def as_text(ids: Any) -> str:
    return "".join(chr(0x10000 + int(i)) for i in ids)


def metadata(settings: TextSettings) -> dict[str, Any]:
    if not settings.has_tokenizer:
        return {_KEY + "model": "none"}
    if (count := settings.codec.size) > settings.vocab_size:
        raise InputError(
            f"the tokenizer has {count:,} ids, and the model's table only {settings.vocab_size:,}"
        )
    keys = _pieces(settings)
    if isinstance(clean := settings.assets.json(TOKENIZER_CONFIG).get("clean_up_tokenization_spaces"), bool):
        keys["clean_spaces"] = clean
    found = {_KEY + key: value for key, value in keys.items()}
    return found | _special_ids(settings) | _template_keys(settings) | _sampling_keys(settings)


def _special_ids(settings: TextSettings) -> dict[str, Any]:
    codec, ids = settings.codec, {theirs: settings.token_id(ours) for ours, theirs in _ROLES.items()}
    if codec.opening:
        ids["bos"] = codec.opening[0]
    if ids["eos"] is None:
        ids["eos"] = next(iter(settings.ends), None)
    name = codec.tokenizer.id_to_token
    others = [id for id in settings.ends if id != ids["eos"] and name(id) not in _KNOWN_ENDS]
    if len(others) > 2:
        needed = [name(id) for id in settings.ends if id == ids["eos"] or id in others]
        raise InputError(
            f"a GGUF file can name three end tokens, and the model needs {needed}; "
            f"take one out of eos_token_id in its {GENERATION}"
        )
    others.sort(key=lambda id: id not in settings.turn_ends)
    ends_turns = bool(others) and others[0] in settings.turn_ends
    ids |= zip(("eot", "eom") if ends_turns else ("eom", "eot"), others, strict=False)
    keys = {f"{_KEY}{role}_token_id": id for role, id in ids.items() if id is not None}
    return keys | {_KEY + "add_bos_token": bool(codec.opening), _KEY + "add_eos_token": False}


def _template_keys(settings: TextSettings) -> dict[str, Any]:
    named = {
        re.sub("[^A-Za-z0-9]", "_", name): _with_tokens(source, settings)
        for name, source in settings.codec.templates.items()
    }
    keys: dict[str, Any] = {_TEMPLATE: named.pop("default")} if "default" in named else {}
    keys |= {f"{_TEMPLATE}.{name}": source for name, source in named.items()}
    return keys | ({f"{_TEMPLATE}s": list(named)} if named else {})


def _with_tokens(source: str, settings: TextSettings) -> str:
    """Sets the variables that llama.cpp would not: it gives a template only its own beginning and end."""
    codec = settings.codec
    given = {
        "bos_token": next(iter(codec.opening), settings.token_id("bos")),
        "eos_token": settings.token_id("eos"),
    }
    for name in sorted({*given, *codec.special_tokens}):
        theirs = None if (id := given.get(name)) is None else codec.tokenizer.id_to_token(id)
        ours = codec.special_tokens.get(name, "")
        if ours != theirs and re.search(rf"\b{name}\b", source) and f"{{% set {name} = " not in source:
            source = f"{{% set {name} = {json.dumps(ours, ensure_ascii=False)} %}}\n{source}"
    return source


def _sampling_keys(settings: TextSettings) -> dict[str, Any]:
    given = ((settings.generation.get(ours), *theirs) for ours, theirs in _SAMPLING.items())
    return {key: kind(value) for value, key, kind in given if value is not None}


def _pieces(settings: TextSettings) -> dict[str, Any]:
    tokenizer, listed = (
        settings.codec.tokenizer,
        settings.assets.json(TOKENIZER_CONFIG).get("added_tokens_decoder"),
    )
    parts = json.loads(tokenizer.to_str())
    if (model := parts["model"])["type"] != "BPE":
        raise InputError(f"the tokenizer is a {model['type']} one; only BPE can be written for llama.cpp")
    added, as_bytes = tokenizer.get_added_tokens_decoder(), model["byte_fallback"]

    def kind(number: int, token: str) -> _Kind:
        if number in added:
            if token == model["unk_token"] and as_bytes and str(number) not in (listed or ()):
                return _Kind.UNKNOWN
            is_control = added[number].special or _LOOKS_SPECIAL.fullmatch(token)
            return _Kind.CONTROL if is_control else _Kind.USER_DEFINED
        if tokenizer.id_to_token(number) is None:
            return _Kind.UNUSED
        return _Kind.BYTE if as_bytes and re.fullmatch("<0x[0-9A-F]{2}>", token) else _Kind.NORMAL

    # `id_to_token` gives an added token as the normalizer writes it.
    tokens = [
        added[id].content if id in added else tokenizer.id_to_token(id) or f"[PAD{id}]"
        for id in range(settings.vocab_size)
    ]
    keys: dict[str, Any] = {"tokens": tokens, "token_type": [int(kind(*pair)) for pair in enumerate(tokens)]}
    if '"NFC"' in json.dumps(parts["normalizer"]):
        keys["normalizer.nfc"] = True
    if as_bytes:  # SentencePiece's kind. llama.cpp joins the pair whose result has the highest score.
        plain = (
            token for token, type in zip(tokens, keys["token_type"], strict=True) if type == _Kind.NORMAL
        )
        order = dict.fromkeys([*map("".join, model["merges"]), *plain])
        scores = {token: -float(rank) for rank, token in enumerate(order)}
        scores |= {token: -1e4 for id, token in enumerate(tokens) if tokenizer.id_to_token(id) is None}
        return keys | {
            "model": "llama",
            "pre": "default",
            "scores": [scores.get(token, 0.0) for token in tokens],
            "add_space_prefix": tokenizer.encode("a", add_special_tokens=False).tokens[0].startswith(_SPACE),
        }
    if (name := splitting.name_of(tokenizer)) in splitting.byte_level():
        return keys | {"model": "gpt2", "pre": name, "merges": [" ".join(x) for x in model["merges"]]}
    raise InputError(
        f"the tokenizer splits text in none of the ways {', '.join(splitting.byte_level())}; "
        "give --like a GGUF file of this model, whose tokenizer is then kept"
    )


def stated_ends(metadata: Mapping[str, Any]) -> list[int]:
    return [metadata[key] for key in _ENDS if key in metadata]


def _ends(metadata: Mapping[str, Any]) -> list[int]:
    """Those that the file names, and the control tokens that llama.cpp knows as ends."""
    pairs = zip(metadata.get(_KEY + "tokens", ()), metadata.get(_KEY + "token_type", ()), strict=False)
    known = [id for id, (token, kind) in enumerate(pairs) if kind == _Kind.CONTROL and token in _KNOWN_ENDS]
    return list(dict.fromkeys(stated_ends(metadata) + known))


def _adds_bos(metadata: Mapping[str, Any]) -> bool:
    usually = metadata.get(_KEY + "model") == "llama" or metadata.get(_KEY + "pre") == "llama-bpe"
    return metadata.get(_KEY + "add_bos_token", usually)


def vocabulary_fault(metadata: Mapping[str, Any], settings: TextSettings) -> str | None:
    """How a file's tokens or merges differ from the model's, or None if they do not."""
    tokenizer, theirs = settings.codec.tokenizer, metadata.get(_KEY + "tokens", [])
    for token, id in sorted(tokenizer.get_vocab().items(), key=lambda pair: pair[1]):
        # The converter writes the spaces of added tokens plainly.
        if (found := theirs[id] if id < len(theirs) else None) not in (token, token.replace(_SPACE, " ")):
            return f"has {found!r} as token {id}, where the model has {token!r}"
    if metadata.get(_KEY + "model") == "gpt2":
        merges = json.loads(tokenizer.to_str())["model"].get("merges", ())
        if metadata.get(_KEY + "merges") != [" ".join(pair) for pair in merges]:
            return "has other merges than the model"
    return None


def differing_keys(metadata: Mapping[str, Any], settings: TextSettings) -> dict[str, Any]:
    """The model's templates and sampling settings that a file lacks, or has otherwise."""
    keys = _template_keys(settings) | _sampling_keys(settings)
    return {key: value for key, value in keys.items() if rounded(metadata.get(key)) != rounded(value)}


def rounded(value: Any) -> Any:
    """A key's value in a form for comparing: floats to six digits, and lists of texts sorted."""
    if isinstance(value, float):
        return f"{value:.6g}"  # The file has float32.
    return sorted(value) if isinstance(value, list) and value and isinstance(value[0], str) else value


def filled(metadata: Mapping[str, Any], settings: TextSettings) -> dict[str, Any]:
    """A file's keys with the model's settings. Keys that already have their effect stay as they are."""
    if not settings.has_tokenizer:
        return dict(metadata)
    if fault := vocabulary_fault(metadata, settings):
        raise InputError(f"{fault}; give a file with the model's vocabulary, or leave out --like")
    ours, keys = _template_keys(settings), dict(metadata)
    if ours:
        keys = {key: x for key, x in keys.items() if not key.startswith(_TEMPLATE) or key in ours}
    opening = [keys.get(_KEY + "bos_token_id")] if _adds_bos(keys) else []
    same_ends = set(stated_ends(keys)) <= set(settings.ends) <= set(_ends(keys))
    if not same_ends or opening != settings.codec.opening or keys.get(_KEY + "add_eos_token"):
        keys = {key: value for key, value in keys.items() if key not in _ENDS} | _special_ids(settings)
    return keys | differing_keys(keys, settings)


def tokenizer_of(metadata: Mapping[str, Any]) -> Tokenizer:
    """Builds a tokenizer that gives the same ids as llama.cpp does for these keys."""
    keys = {key.removeprefix(_KEY): value for key, value in metadata.items() if key.startswith(_KEY)}
    return _tokenizer(keys | {"add_bos_token": _adds_bos(metadata)})


def assets_of(metadata: Mapping[str, Any]) -> Assets:
    """The files that transformers would have."""
    keys = {key.removeprefix(_KEY): value for key, value in metadata.items() if key.startswith(_KEY)}
    if keys.get("model", "none") in ("none", "no_vocab"):
        return Assets()
    if keys["model"] != "llama" and (
        keys["model"] != "gpt2" or keys.get("pre") not in splitting.byte_level()
    ):
        raise InputError(
            f"its tokenizer, {keys['model']} with the splitting {keys.get('pre')}, is not supported"
        )
    try:
        tokenizer = tokenizer_of(metadata)
        config = {
            f"{ours}_token": keys["tokens"][keys[key]]
            for ours, role in _ROLES.items()
            if (key := f"{role}_token_id") in keys
        }
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"its tokenizer is damaged ({error!r})") from None
    if "clean_spaces" in keys:
        config["clean_up_tokenization_spaces"] = keys["clean_spaces"]
    ends = {"eos_token_id": ids} if (ids := _ends(metadata)) else {}
    sampling = {
        ours: kind(rounded(metadata[key])) for ours, (key, kind) in _SAMPLING.items() if key in metadata
    }
    contents = {
        TOKENIZER: tokenizer.to_str(),
        TOKENIZER_CONFIG: json.dumps({"tokenizer_class": ANY_TOKENIZER, **config}),
        "config.json": json.dumps(ends),
    }
    if sampling:
        contents[GENERATION] = json.dumps(ends | sampling | {"do_sample": True})
    templates = {
        found[1] or "default": source
        for key, source in metadata.items()
        if (found := re.fullmatch(rf"{_TEMPLATE}(?:\.(\w+))?", key)) and isinstance(source, str)
    }
    assets = Assets({name: text.encode() for name, text in contents.items()})
    return TextSettings(assets, len(keys["tokens"])).with_templates(templates).assets


def _tokenizer(keys: Mapping[str, Any]) -> Tokenizer:
    tokens, pre = keys["tokens"], keys.get("pre") if keys["model"] == "gpt2" else None
    kinds = dict(zip(tokens, keys.get("token_type") or [_Kind.NORMAL] * len(tokens), strict=True))
    vocab = {token: number for number, token in enumerate(tokens) if kinds[token] != _Kind.UNUSED}
    if pre:
        merges = [tuple(merge.split(" ")) for merge in keys.get("merges", ())]
        tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=pre == "llama-bpe"))
        tokenizer.pre_tokenizer, tokenizer.decoder = splitting.byte_level()[pre], decoders.ByteLevel()
        if keys.get("normalizer.nfc", pre.startswith("qwen")):
            tokenizer.normalizer = normalizers.NFC()
    else:
        tokenizer = _sentencepiece(vocab, keys["scores"], keys.get("add_space_prefix", True))
        tokenizer.model.unk_token = next((x for x, kind in kinds.items() if kind == _Kind.UNKNOWN), None)
    tokenizer.add_tokens(
        [
            AddedToken(token, special=kind != _Kind.USER_DEFINED, normalized=False)
            for token, kind in kinds.items()
            if kind in (_Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED)
        ]
    )
    if keys["add_bos_token"]:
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
