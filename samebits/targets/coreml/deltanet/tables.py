"""The constants of a program that are not learned: masks, sums and rotary tables."""

import re

import numpy as np

from samebits.quant.format import Shape

_MASKED = -1e4
"""Added to the attention score of a later token."""


def by_name(name: str, shape: Shape) -> np.ndarray | None:
    """The table that the reference program or a new one calls so, or None for an unknown name.

    A `linear` with the matrices named `*_sums` or `transpose_N` adds up log-decays inside a chunk.
    """
    stem = name.removesuffix("_to_fp16")
    if re.fullmatch(r"zpad|zeros_\w+|\w+_bias_0", stem):
        return np.zeros(shape)
    if len(shape) != 2:
        return None
    (rows, size), (row, column) = shape, np.indices(shape, sparse=True)
    if re.fullmatch(r"transpose_\d+", stem):
        stem = {size * size: "chunk_sums", size: "later_sums", 1: "whole_sums"}.get(rows, stem)
    if corners := re.fullmatch(r"corners_([1-9]\d*)", stem):
        # The lower left quarter of each diagonal block of twice this size.
        down, across = row // int(corners[1]), column // int(corners[1])
        return np.where((down % 2 == 1) & (across == down - 1), -1, 0)
    table = {
        "pos": lambda: column,
        "eye": lambda: column == row,
        "tril_incl": lambda: column <= row,
        "tril_strict": lambda: column < row,
        "cum_tail": lambda: column < row,
        "neg_tril_strict": lambda: -1.0 * (column < row),
        "causal_add": lambda: np.where(column > row, _MASKED, 0),
        "chunk_sums": lambda: (row % size < column) & (column <= row // size),
        "later_sums": lambda: column > row,
        "whole_sums": lambda: 1,
    }.get(stem)
    return None if table is None else np.broadcast_to(table(), shape)


def _angles(shape: Shape, theta: float) -> np.ndarray:
    length, half = shape[0], shape[1] // 2
    return np.arange(length)[:, None] * np.tile(theta ** (-np.arange(half) / half), 2)


def rotary(kind: str, shape: Shape, theta: float) -> np.ndarray:
    """The `cos` or `sin` table `[length, rotary_dim]`, before rounding."""
    return {"cos": np.cos, "sin": np.sin}[kind](_angles(shape, theta))


def rotary_base(cos: np.ndarray, sin: np.ndarray) -> tuple[float, float]:
    """The roundest base that gives these fp16 tables, or else the best one, and its largest error."""
    stored = np.stack([cos, sin])
    wide = stored.astype(np.float64)
    estimate = _estimate_base(*wide)
    found = []
    for theta in (float(f"{estimate:.{digits}e}") for digits in range(7)):
        angles = _angles(cos.shape, theta)
        errors = np.abs(np.stack([np.cos(angles), np.sin(angles)]) - wide)
        # Half a step of fp16, and what float32 loses in computing an angle.
        if (errors <= np.spacing(np.abs(stored)).astype(np.float64) / 2 + 4e-7 * angles).all():
            return theta, float(errors.max())
        found.append((float(errors.max()), theta))
    error, theta = min(found)
    return theta, error


def _estimate_base(cos: np.ndarray, sin: np.ndarray) -> float:
    """A weighted mean of what each column's frequency implies. With one frequency, any base is right."""
    half, time = cos.shape[1] // 2, np.arange(len(cos))
    frequencies = time @ np.unwrap(np.arctan2(sin, cos)[:, :half], axis=0) / max(time @ time, 1)
    (columns,) = np.nonzero((frequencies > 0) & (np.arange(half) > 0))
    if not columns.size:
        return 10_000.0
    reach = frequencies[columns] * time[-1]
    # A table's error is absolute for large angles, relative for small ones, and absolute again if subnormal.
    weights = np.square(columns * reach / np.clip(reach, 2.0**-14, 1))
    return float(
        np.exp(np.average(-np.log(frequencies[columns]) * half / columns, weights=weights).clip(0, 60))
    )
