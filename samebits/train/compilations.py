"""Where compiled programs are kept, so that a later command or a resumed run need not compile them again."""

import contextlib
import contextvars
import hashlib
import os
import platform
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable

from samebits import output
from samebits.storage import manifest
from samebits.train import devices

_MOST_BYTES = 1 << 31

_steps: contextvars.ContextVar[Path | None] = contextvars.ContextVar("steps", default=None)


def keep_on_this_host() -> None:
    """Turns on JAX's own cache, unless the user has chosen a place for it."""
    if jax.config.jax_compilation_cache_dir is not None:  # type: ignore[attr-defined]
        return
    # CPU code is made for one kind of processor, so hosts that share a home have a folder each.
    if (folder := _writable(platform.node())) is not None:
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)


@contextlib.contextmanager
def kept_by_each_process(run: Path) -> Iterator[None]:
    """In a run of several processes, makes `compiled` keep the steps until the run has finished.

    JAX's own cache cannot: only the first process writes to it, under keys that the others do not share.
    """
    name = f"steps-{_digest(run.resolve())}-{jax.process_index()}"
    token = _steps.set(folder := _writable(name) if jax.process_count() > 1 else None)
    try:
        yield
    finally:
        _steps.reset(token)
    if folder is not None:
        shutil.rmtree(folder, ignore_errors=True)


def compiled(lowered: Any, compile: Callable[[], Any]) -> Any:
    """What `compile()` makes of the `lowered` program, or made of it before. Every process calls this."""
    if jax.process_count() == 1:
        return compile()
    device, folder = jax.local_devices()[0], _steps.get()
    machine = device.device_kind, device.client.platform_version, device.platform == "cpu" and platform.node()
    key = _digest(lowered.as_text(), manifest.versions(), jax.devices(), machine, os.environ.get("XLA_FLAGS"))
    path = folder and folder / key
    # GPUs share the work of tuning their kernels, so a process that compiled alone would wait for ever.
    if not devices.any_process(path is None or not path.is_file()) and path is not None:
        return serialize_executable.deserialize_and_load(path.read_bytes(), lowered.in_tree, lowered.out_tree)
    found = compile()
    if path is not None:
        with contextlib.suppress(OSError):
            output.write_whole(path, serialize_executable.serialize(found)[0])
    return found


def _writable(name: str) -> Path | None:
    """A folder in the user's cache. There may be no home, or a read-only one."""
    with contextlib.suppress(OSError, RuntimeError):
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        (folder := home / "samebits" / name).mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return None


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]
