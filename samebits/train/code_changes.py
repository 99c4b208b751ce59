"""The share of a model's codes that training has changed, estimated from a fixed sample of each weight."""

import io
import logging
import math
import zipfile
import zlib
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from samebits import output
from samebits.layers.slots import slots

_log = logging.getLogger(__name__)

_PER_WEIGHT = 4096


def sample(model: nnx.Module) -> dict[str, np.ndarray]:
    found = {}
    for path, slot in slots(model).items():
        if slot.format is not None and slot.kind != "vector" and not slot.weight.frozen:
            codes = jax.tree.leaves(slot.encoded().codes)[0].ravel()
            found[path] = codes[np.random.default_rng(0).integers(len(codes), size=_PER_WEIGHT)].astype("f4")
    return found


def write(path: Path, codes: dict[str, np.ndarray]) -> None:
    np.savez_compressed(data := io.BytesIO(), **codes)  # type: ignore[arg-type]
    output.write_whole(path, data.getvalue())


def read(path: Path) -> dict[str, np.ndarray]:
    """Reads the sample of a run's first codes. A damaged file gives a warning and an empty sample."""
    try:
        with path.open("rb") as file, np.load(file) as stored:
            return dict(stored)
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError):
        _log.warning("%s: is damaged, so the share of changed codes is no longer reported.", path)
        return {}


def share(model: nnx.Module, start: dict[str, np.ndarray]) -> float:
    now, by_path = sample(model), slots(model)
    sizes = [math.prod(by_path[path].weight.shape) for path in start]
    return float(np.average([np.mean(now[path] != codes) for path, codes in start.items()], weights=sizes))
