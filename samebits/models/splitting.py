"""The ways in which tokenizers cut text into words. Runtimes have code for each, and know them by name."""

from typing import Any

from tokenizers import Regex, Tokenizer, pre_tokenizers

PROBE = "I'M sure it's 1234567 or 3.14:\n\n  naïve q\u0303 नमस्ते 你好,\t(x)  \n(end) "
"""Each way of splitting cuts this text differently."""
METASPACE = "metaspace"
"""SentencePiece's way, with a space in front of the whole text, and none after a special token."""


def byte_level() -> dict[str, Any]:
    """The pre-tokenizers of byte-level BPE, by llama.cpp's names."""

    def by_pattern(letters: str, digits: str) -> Any:
        pattern = (
            rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?{_any_of(letters)}+|{digits}"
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


def _any_of(classes: str) -> str:
    """As released tokenizers spell it, since ONNX Runtime knows these patterns by their text."""
    return f"[{classes}]" if classes.count("\\") > 1 else classes


def name_of(tokenizer: Tokenizer) -> str:
    """One of `byte_level`, or `METASPACE`, or an empty text for any other way."""
    splitter = tokenizer.pre_tokenizer
    if isinstance(splitter, pre_tokenizers.Metaspace):
        return METASPACE if splitter.prepend_scheme == "first" and not splitter.split else ""
    cuts = splitter and splitter.pre_tokenize_str(PROBE)
    return next((name for name, known in byte_level().items() if known.pre_tokenize_str(PROBE) == cuts), "")
