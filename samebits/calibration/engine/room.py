"""Storage for the activations of all the batches: on their devices, in the host's memory, or on the disk."""

import dataclasses
import itertools
import math
import weakref
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np

from samebits.calibration.engine.program import Values
from samebits.machine import current_device, resident_memory, usable_memory

_CPU_BYTES = 1e9
"""What activations may take on a CPU, unless the weights take over twice that."""


@dataclasses.dataclass(frozen=True)
class Limits:
    """How many bytes of activations the devices and the host may hold."""

    devices: float
    """On all the devices together."""
    host: float = 0.0
    SHARE: ClassVar[float] = 0.4
    """Of what is free on accelerators and on their host."""

    @classmethod
    def here(cls, weight_bytes: int) -> "Limits":
        """On a CPU they follow the model's size, and not the machine's."""
        if not current_device().is_accelerator:
            return cls(min(max(_CPU_BYTES, weight_bytes / 2), usable_memory() / 4))
        used = sum((device.memory_stats() or {}).get("bytes_in_use", 0) for device in jax.local_devices())
        free = current_device().memory * jax.local_device_count() - used
        return cls(free * cls.SHARE, max(usable_memory() - resident_memory(), 0) * cls.SHARE)


class Held:
    """One batch's stored activations. Their room is freed when this object is dropped."""

    def __init__(self, values: dict[int, Any], device: Any) -> None:
        self._values, self._device = values, device

    def get(self) -> Values:
        return jax.device_put(self._values, self._device)


class _OnDisk(Held):
    def __init__(self, values: Values, device: Any, path: Path) -> None:
        super().__init__({}, device)
        self._path, self._shapes = path, {number: (x.shape, x.dtype) for number, x in values.items()}
        weakref.finalize(self, path.unlink, missing_ok=True)
        with path.open("wb") as file:
            for x in values.values():
                file.write(np.asarray(x).tobytes())

    def get(self) -> Values:
        with self._path.open("rb") as file:
            read = {
                n: np.fromfile(file, dtype, math.prod(shape)).reshape(shape)
                for n, (shape, dtype) in self._shapes.items()
            }
        return jax.device_put(read, self._device)


class Room:
    """Stores activations in memory up to the `limits`, and the rest in files in `folder`."""

    def __init__(self, limits: Limits, folder: Path) -> None:
        self.limits, self._folder = limits, folder
        self._free = {"devices": limits.devices, "host": limits.host}
        self._names = itertools.count()

    def hold(self, values: Values, device: Any) -> Held:
        size = sum(x.nbytes for x in values.values())
        place = next((place for place, free in self._free.items() if size <= free), None)
        if place is None:
            return _OnDisk(values, device, self._folder / str(next(self._names)))
        self._free[place] -= size
        held = Held(dict(values) if place == "devices" else jax.device_get(values), device)
        weakref.finalize(held, self._give_back, place, size)
        return held

    def _give_back(self, place: str, size: int) -> None:
        self._free[place] += size
