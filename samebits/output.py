"""Writing results: files and folders, whole or not at all, and tables as text."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from samebits.errors import InputError


def text_table(rows: Sequence[Sequence[str]]) -> str:
    """Plain columns that are never cut short, so that they can be piped."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def write_whole(path: Path, data: bytes) -> None:
    """Replaces the file in one step, so that a failure leaves it as it was."""
    if path.exists() and not path.is_file():  # A pipe or a device is written to, and never replaced.
        path.write_bytes(data)
        return
    path = path.resolve()
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_whole(path, (json.dumps(value, indent=2) + "\n").encode())


def check_can_be_staged(out: Path) -> None:
    if os.path.ismount(out := out.resolve()) or Path.cwd().is_relative_to(out):
        raise InputError(
            f"{out}: is a mount point or the current folder, and cannot be replaced; name a folder inside it"
        )


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Yields an empty folder with the name of `out`, which replaces `out` if the block succeeds."""
    check_can_be_staged(out := out.resolve())
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=f".{out.name}.partial-", dir=out.parent))
    except OSError as error:
        raise InputError(f"{out}: cannot be written ({error.strerror}); choose another place") from None
    new, old = scratch / "new" / out.name, scratch / "old"
    try:
        new.mkdir(parents=True)
        yield new
        if out.exists():
            out.rename(old)
        new.rename(out)
    except OSError as error:
        named = OSError(f"{out}: was not written, and is as it was before: {error}")
        named.errno = error.errno
        raise named from error
    finally:
        if old.exists() and not out.exists():
            old.rename(out)
        shutil.rmtree(scratch, ignore_errors=True)


def destination(folder: Path) -> Path:
    """Where a folder that `staged` yielded will end up."""
    return folder.parents[2] / folder.name
