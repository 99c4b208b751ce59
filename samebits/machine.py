"""How much memory this process may use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}
"""By the controller of a control group, which has no name in version 2."""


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
