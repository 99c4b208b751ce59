"""The kind of device that this process computes on, and how much memory it may use."""

import contextlib
import ctypes
import dataclasses
import functools
import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import jax
import psutil

_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
"""By the controller of a control group, which has no name in version 2."""


@dataclasses.dataclass(frozen=True)
class Device:
    """What a program is compiled for: `cpu`, `gpu` or `tpu`, and the bytes of one such device."""

    platform: str
    memory: float

    @property
    def is_accelerator(self) -> bool:
        return self.platform != "cpu"

    @property
    def elements_at_once(self) -> int:
        """How many logits or attention scores take about a tenth of the memory, with their gradients."""
        return int(min(self.memory, 1e12) / 160)  # The memory is infinite where the system does not say.


def release_freed_memory() -> None:
    """Gives the system back what glibc keeps of freed arrays, which can be gigabytes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def resident_memory() -> int:
    """The bytes that this process holds in the machine's memory."""
    release_freed_memory()
    return psutil.Process().memory_info().rss


def current_device() -> Device:
    """The first of this process's devices. Simulated devices share their host's memory."""
    device = jax.local_devices()[0]
    limit = (device.memory_stats() or {}).get("bytes_limit")
    return Device(device.platform, limit or usable_memory() / jax.local_device_count())


@functools.cache
def multiplies_bfloat16() -> bool:
    """Whether the device multiplies matrices faster in bfloat16 than in float32."""
    if current_device().is_accelerator:
        return True
    processors = Path("/proc/cpuinfo")
    return processors.is_file() and " avx512_bf16" in processors.read_text()


def usable_memory(root: Path = Path("/")) -> float:
    """In bytes: the machine's, or its container's if that is less. Infinity where the system does not say."""
    return min([_installed(), *_container_limits(root)])


def _installed() -> float:
    try:
        pages = os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return math.inf
    return pages * os.sysconf("SC_PAGE_SIZE") if pages > 0 else math.inf


def _container_limits(root: Path) -> Iterator[int]:
    """Those of the process's control group under Linux, and of each group that holds it."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controller, group in (line.split(":", 2) for line in lines):
        if controller in _LIMIT_FILES:
            own = PurePosixPath(group.lstrip("/"))
            for folder in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):  # A group without a limit says "max".
                    yield int(
                        (root / "sys/fs/cgroup" / controller / folder / _LIMIT_FILES[controller]).read_text()
                    )
