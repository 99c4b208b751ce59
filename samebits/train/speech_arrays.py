"""Padding features and transcripts to a few shapes, and encoding them."""

from collections.abc import Sequence

import numpy as np
from jax import Array

from samebits.layers.compiled import compiled_by_layer
from samebits.models.base import SpeechModel
from samebits.train.task import Batch

LONGEST_FRAMES = 3000
"""Where a model that takes any length has long recordings split, unless they are trained against a text."""


def _bucket(length: int, smallest: int) -> int:
    """The next of `smallest` times 1, 2, 3, 4, 6, 8, 12, 16, ..."""
    size = smallest << (max(length - 1, 0) // smallest).bit_length()
    return size * 3 // 4 if size >= 4 * smallest and length <= size * 3 // 4 else size


def pad_features(rows: Sequence[np.ndarray], window: int | None) -> Batch:
    """`features: [batch, frames, mels]`, padded with zeros, and their `lengths`."""
    frames = window or _bucket(max(map(len, rows)), 416)
    padded = np.stack([np.pad(row, ((0, frames - len(row)), (0, 0))) for row in rows])
    return {"features": padded, "lengths": np.array([len(row) for row in rows], np.int32)}


def pad_alike(rows: Sequence[np.ndarray], batch_size: int) -> list[Batch]:
    """Batches of features that come longest first. Each shape costs compilations, so there is a new one
    only where it halves the work of four batches."""
    batches: list[Batch] = []
    frames = len(rows[0])
    for start in range(0, len(rows), batch_size):
        if 2 * len(rows[start]) <= frames and len(rows) - start >= 4 * batch_size:
            frames = len(rows[start])
        batches.append(pad_features(rows[start : start + batch_size], frames))
    return batches


def pad_tokens(rows: Sequence[Sequence[int]], limit: int | None) -> tuple[np.ndarray, np.ndarray]:
    """`tokens: [batch, n]`, padded with zeros, and their `counts`."""
    width = _bucket(max(map(len, rows)), 80)
    tokens = np.zeros((len(rows), min(width, limit or width)), np.int32)
    for padded, row in zip(tokens, rows, strict=True):
        padded[: len(row)] = row
    return tokens, np.array([len(row) for row in rows], np.int32)


@compiled_by_layer
def encode(model: SpeechModel, batch: Batch) -> tuple[Array, Array]:
    """The encoder's states, and their real lengths."""
    return model.encode(batch["features"], batch["lengths"]), model.encoded_lengths(batch["lengths"])  # type: ignore[arg-type]
