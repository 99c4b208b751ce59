"""How a transcript is spelled, against what a model's tokenizer knows."""

import re
import unicodedata

from tokenizers import Tokenizer

_UNKNOWN_TOKENS = ("<unk>", "[UNK]")
_PLAIN_MARKS = str.maketrans("\u2018\u2019\u201c\u201d\u2010\u2011\u2013\u2014", "''\"\"----")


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
    cased = re.sub(r"\bi\b(?=[ '\u2019]|$)", "I", text.capitalize()) if text.isupper() else text
    forms = (_without_unknown_marks(tokenizer, form) for form in (cased, text.lower(), text.upper()))
    return min(forms, key=lambda form: len(unknown_characters(tokenizer, form)))


def _without_unknown_marks(tokenizer: Tokenizer, text: str) -> str:
    for mark in unknown_characters(tokenizer, text):
        if unicodedata.category(mark).startswith("P") and mark not in "%&#@":  # Those four are spoken.
            plain = mark.translate(_PLAIN_MARKS)
            text = text.replace(mark, " " if unknown_characters(tokenizer, plain) else plain)
    return re.sub(r" (?=[.,;:!?](\s|$))", "", " ".join(text.split()))
