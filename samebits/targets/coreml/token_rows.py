"""The fixed shapes of a language model's functions, and token ids cut to fit them."""

from collections.abc import Sequence

import numpy as np

from samebits.errors import InputError

CANDIDATES = 3
"""The rows that a scoring function takes."""
_LENGTHS = (16, 32, 64, 96)


def windows(batches: Sequence[np.ndarray], length: int, vocab_size: int) -> np.ndarray:
    """All the ids, as rows of `length`. The last row is filled up from the start."""
    stream = np.concatenate([np.zeros(0, np.int64), *map(np.ravel, batches)])
    if not stream.size:
        raise InputError("the data has no tokens")
    if (outside := stream[(stream < 0) | (stream >= vocab_size)]).size:
        raise InputError(f"the data has the token {outside[0]}, and the model has only {vocab_size} tokens")
    return np.resize(stream, (-(-stream.size // length), length))


def checked_lengths(lengths: Sequence[int] | None, limit: int) -> list[int]:
    """The token counts of a new program's functions."""
    if lengths is None:
        return sorted({min(length, limit) for length in _LENGTHS})
    if not lengths or min(lengths) < 2 or max(lengths) > limit:
        raise InputError(f"--lengths is {sorted(lengths)}; give token counts from 2 to {limit}")
    return sorted(set(lengths))
