"""Padding features and transcripts to a few shapes, and encoding them."""

from collections.abc import Sequence

import numpy as np
from jax import Array

from samebits.layers.compiled import compiled_by_layer
from samebits.models.base import SpeechModel
from samebits.tasks.base import Batch

LONGEST_FRAMES = 3000
"""Where a model that takes any length has long recordings split, unless they are trained against a text."""
KEPT_TRANSCRIPTS = 100_000
"""How many of a model's own transcripts a run keeps for its later passes."""


def usual_tokens(model: SpeechModel) -> int:
    """What a full window's row should fit. Whisper's runtimes leave the other half to previous text."""
    return (model.max_tokens or 0) // 2


def _bucket(length: int, smallest: int) -> int:
    """The next of `smallest` times 1, 2, 3, 4, 6, 8, 12, 16, ..."""
    size = smallest << (max(length - 1, 0) // smallest).bit_length()
    return size * 3 // 4 if size >= 4 * smallest and length <= size * 3 // 4 else size


def pad_features(rows: Sequence[np.ndarray], window: int | None, unit: int | None = None) -> Batch:
    """`features: [batch, frames, mels]`, padded with zeros, and their `lengths`.

    `frames` is `window`, or else one of a few multiples of `unit`.
    """
    frames = window or _bucket(max(map(len, rows)), unit or 416)
    padded = np.stack([np.pad(row, ((0, frames - len(row)), (0, 0))) for row in rows])
    return {"features": padded, "lengths": np.array([len(row) for row in rows], np.int32)}


def packed(rows: Sequence[np.ndarray], batch_size: int) -> list[np.ndarray]:
    """The rows of features end to end, cut into whole batches of pieces about as long as the longest row.

    The pieces need one compilation and no padding, and their attention reaches as far as the rows' does.
    """
    joined = np.concatenate(rows)
    count = len(joined) // max(map(len, rows))
    return np.array_split(joined, count - count % batch_size or count)


def pad_tokens(
    rows: Sequence[Sequence[int]], limit: int | None, least: int = 80
) -> tuple[np.ndarray, np.ndarray]:
    """`tokens: [batch, n]`, padded with zeros, and their `counts`."""
    width = _bucket(max(map(len, rows)), least)
    tokens = np.zeros((len(rows), min(width, limit or width)), np.int32)
    for padded, row in zip(tokens, rows, strict=True):
        padded[: len(row)] = row
    return tokens, np.array([len(row) for row in rows], np.int32)


@compiled_by_layer
def encode(model: SpeechModel, batch: Batch) -> tuple[Array, Array]:
    """The encoder's states, and their real lengths."""
    return model.encode(batch["features"], batch["lengths"]), model.encoded_lengths(batch["lengths"])  # type: ignore[arg-type]
