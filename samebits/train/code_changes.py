"""The share of a model's codes that training has changed, estimated from a fixed sample of each weight."""

import math
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from samebits.layers.slots import slots

_PER_WEIGHT = 4096


def sample(model: nnx.Module) -> dict[str, np.ndarray]:
    found = {}
    for path, slot in slots(model).items():
        if slot.format is not None and slot.kind != "vector" and not slot.weight.frozen:
            codes = jax.tree.leaves(slot.encoded().codes)[0].ravel()
            found[path] = codes[np.random.default_rng(0).integers(len(codes), size=_PER_WEIGHT)].astype("f4")
    return found


def write(path: Path, codes: dict[str, np.ndarray]) -> None:
    np.savez_compressed(path, **codes)  # type: ignore[arg-type]


def read(path: Path) -> dict[str, np.ndarray]:
    with np.load(path) as stored:
        return dict(stored)


def share(model: nnx.Module, start: dict[str, np.ndarray]) -> float:
    now, by_path = sample(model), slots(model)
    sizes = [math.prod(by_path[path].shape) for path in start]
    return float(np.average([np.mean(now[path] != codes) for path, codes in start.items()], weights=sizes))
