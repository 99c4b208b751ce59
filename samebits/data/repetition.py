"""Text in which a decoder has run away: it says the same thing over and over."""

import re

_LOOP = re.compile(r"(.{1,400}?)\1{3,}", re.DOTALL)
_LEAST_CHARACTERS = 60


def loops(text: str) -> bool:
    """Whether some words stand four times or more in a row, over 60 characters or more.

    Numbers count as equal, since a runaway list numbers its items. Rules and indentation do not count.

    >>> loops("He said no, no, no, no."), loops("It was" + " a very" * 12)
    (False, True)
    """
    letters = re.sub(r"\d+", "0", re.sub(r"\s+", " ", text.casefold()))
    return any(
        len(found[0]) >= _LEAST_CHARACTERS and any(map(str.isalnum, found[1]))
        for found in _LOOP.finditer(letters)
    )
