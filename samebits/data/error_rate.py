"""The word error rate, for any script."""

import re
import unicodedata
from collections.abc import Sequence

UNSPACED = re.compile(
    "(["
    "\u0e00-\u0fff"  # Thai, Lao and Tibetan
    "\u1000-\u109f\u1780-\u17ff"  # Burmese and Khmer
    "\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Kana and Chinese characters
    "])"
)
_DOTTED, _DOTLESS = "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}", "\N{LATIN SMALL LETTER DOTLESS I}"
TURKIC = ("tr", "az")
"""The languages in which `I` is the capital of the dotless letter."""


def lowered(text: str, *, turkish: bool) -> str:
    return text.replace(_DOTTED, "i").replace("I", _DOTLESS if turkish else "i").lower()


def normalize(text: str, *, turkish: bool = False) -> str:
    """Removes case, and all punctuation but apostrophes inside words.

    In scripts that are written without spaces, each character becomes a word.
    """
    text = lowered(unicodedata.normalize("NFKC", text), turkish=turkish)
    text = text.casefold().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'").replace("\N{ZERO WIDTH SPACE}", "")
    spaced = "".join(" " if unicodedata.category(c)[0] in "PS" and c != "'" else c for c in text)
    return " ".join(UNSPACED.sub(r" \1 ", re.sub(r"(?<!\w)'|'(?!\w)", " ", spaced)).split())


def word_errors(reference: str, transcript: str, language: str | None = None) -> tuple[int, int]:
    """The errors, and the words that they are out of. Without a `language`, its letters tell Turkish."""
    import jiwer

    turkish = language in TURKIC if language else bool({_DOTTED, _DOTLESS} & {*reference, *transcript})
    reference, transcript = (normalize(text, turkish=turkish) for text in (reference, transcript))
    if not (words := len(reference.split())):
        return len(transcript.split()), 0
    return round(jiwer.wer(reference, transcript) * words), words


def word_error_rate(references: Sequence[str], hypotheses: Sequence[str]) -> float:
    """Errors over reference words, for the whole set, after `normalize`."""
    counts = [word_errors(*pair) for pair in zip(references, hypotheses, strict=True)]
    return sum(errors for errors, _ in counts) / max(sum(words for _, words in counts), 1)
