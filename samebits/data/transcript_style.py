"""How a transcript is spelled, against what a model's tokenizer knows."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

_UNKNOWN_TOKENS = ("<unk>", "[UNK]")
_PLAIN_MARKS = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2011\u2013\u2014", "''\"\"----")
_SENTENCE_MARK = re.compile("[.,;:?!](?!\\w)|[\u3001\u3002\uff01\uff0c\uff1f\u060c\u061f\u06d4\u0964]")
_NEARLY_ALL = 0.9
_WORDS_IN_CAPITALS, _WORDS_IN_LOWER_CASE = 3, 12
"""From so many words in one case and without a mark, a row speaks for itself."""


class Lacks(NamedTuple):
    """What a transcript says nothing about."""

    case: bool = False
    punctuation: bool = False

    @classmethod
    def shared_by(cls, texts: Sequence[str]) -> "Lacks":
        """What nearly all of these transcripts lack."""
        found = [_bare(text) for text in texts if text]
        return cls(*(sum(column) >= _NEARLY_ALL * len(found) for column in zip(*found, strict=True)))

    def of_row(self, text: str) -> "Lacks":
        """What one row lacks, in data that lacks this. In ordinary text, "yes" is no sign of anything."""
        case, punctuation = _bare(text)
        least = _WORDS_IN_CAPITALS if text.isupper() else _WORDS_IN_LOWER_CASE
        is_plain = case and punctuation and len(text.split()) >= least
        return Lacks(case and (self.case or is_plain), punctuation and (self.punctuation or is_plain))


def _bare(text: str) -> Lacks:
    return Lacks(text in (text.lower(), text.upper()), not _SENTENCE_MARK.search(text))


def is_mark(character: str) -> bool:
    """Whether it is punctuation that is not spoken."""
    return unicodedata.category(character).startswith("P") and character not in "%&#@"


def count_marks(text: str) -> int:
    """Its commas, full stops, question marks and the like."""
    return len(_SENTENCE_MARK.findall(text))


def as_sentence(text: str) -> str:
    """Text that is all in capitals gets only those that it must have in English. Any other stays."""
    return re.sub(r"\bi\b(?=[ '\u2019]|$)", "I", text.capitalize()) if text.isupper() else text


def unknown_characters(tokenizer: Tokenizer, text: str) -> list[str]:
    """The distinct characters of `text` that the tokenizer has no token for."""
    unknown = {token for name in _UNKNOWN_TOKENS if (token := tokenizer.token_to_id(name)) is not None}
    encoding = tokenizer.encode(text, add_special_tokens=False)
    spans = (
        text[start:stop]
        for token, (start, stop) in zip(encoding.ids, encoding.offsets, strict=True)
        if token in unknown
    )
    # A corpus may write the unknown token itself, for a word that nobody made out.
    return list(dict.fromkeys("".join(span for span in map(str.strip, spans) if span not in _UNKNOWN_TOKENS)))


def restyled(tokenizer: Tokenizer, text: str) -> str:
    """`text` as the tokenizer's model would write it, as far as rules can tell.

    Text that is all in capitals becomes a sentence. A tokenizer with letters of one case gets that case, and
    punctuation that it lacks is left out. Numbers and words stay as they are.
    """
    cases = as_sentence(text), text.lower(), text.upper()
    forms = (_without_unknown_marks(tokenizer, form) for form in cases)
    return min(forms, key=lambda form: len(unknown_characters(tokenizer, form)))


def _without_unknown_marks(tokenizer: Tokenizer, text: str) -> str:
    for mark in unknown_characters(tokenizer, text):
        if is_mark(mark):
            plain = mark.translate(_PLAIN_MARKS)
            text = text.replace(mark, " " if unknown_characters(tokenizer, plain) else plain)
    return re.sub(r" (?=[.,;:!?](\s|$))", "", " ".join(text.split()))
