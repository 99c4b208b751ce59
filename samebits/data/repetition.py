"""Text in which a decoder has run away: it says the same thing over and over."""

import re

_LOOP = re.compile(r"(.{1,400}?)\1{3,}", re.DOTALL)
_LEAST_CHARACTERS = 60


def loops(text: str) -> bool:
    """Whether some words stand four times or more in a row, over 60 characters or more.

    The items of a list may differ in their numbers. Rules, indentation and counting are no loops.

    >>> loops("He said no, no, no, no."), loops("It was" + " a very" * 12)
    (False, True)
    """
    plain = re.sub(r"\s+", " ", text.casefold())
    runs = (run for form in (plain, re.sub(r"\d+", "#", plain)) for run in _LOOP.finditer(form))
    return any(len(run[0]) >= _LEAST_CHARACTERS and any(map(str.isalnum, run[1])) for run in runs)
