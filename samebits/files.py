"""Finding, checking and reading files as users have them."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from samebits.errors import InputError

PathLike = str | os.PathLike[str]

MAX_JSON_BYTES = 256 << 20
_NEVER_HTML = (".bin", ".data", ".json", ".mil", ".mlmodel", ".nemo", ".onnx", ".safetensors", ".xml")


def as_path(value: object, name: str) -> Path:
    """Checks that the argument `name` of a public function is a local path, and returns it."""
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{name} is a {type(value).__name__}; give a path")
    if re.match(r"[A-Za-z][\w+.-]+:/", str(value)):
        raise InputError(f"{value}: is a URL; give {name} a local path, or mount the bucket")
    return Path(value).expanduser()


def check_file(path: Path, limit: int | None = None) -> Path:
    """Returns `path` if it is a readable file with real content, of at most `limit` bytes."""
    if not path.is_file():
        raise InputError(f"{path}: {'is a folder, not a file' if path.is_dir() else 'no such file'}")
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror})") from None
    if not start:
        raise InputError(f"{path}: the file is empty")
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{path}: is a Git LFS pointer, not the file itself; run `git lfs pull`")
    if path.suffix in _NEVER_HTML and start.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        raise InputError(f"{path}: is a web page, not the file itself; download it from its raw link")
    if limit is not None and path.stat().st_size > limit:
        raise InputError(f"{path}: is larger than the {limit >> 20} MB allowed for a file of its kind")
    return path


def decode_text(data: bytes, place: object) -> str:
    """Text without its byte-order mark, and with `\\n` line ends."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{place}, line {line}: is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, limit: int | None = None) -> str:
    return decode_text(check_file(path, limit).read_bytes(), path)


def parse_json_value(text: str, place: object, line: int = 1) -> Any:
    """Any JSON value, whose text begins on `line` of its file. Strings may hold raw tabs."""
    try:
        return json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        is_cut = error.msg.startswith("Unterminated") or not text[error.pos :].strip()
        cause = "it ends too soon, and may be truncated" if is_cut else error.msg
        raise InputError(f"{place}, line {line + error.lineno - 1}: is not valid JSON ({cause})") from None
    except (RecursionError, ValueError):
        raise InputError(
            f"{place}, line {line}: the JSON is nested too deeply, or a number is too long"
        ) from None


def parse_json(text: str, place: object) -> dict[str, Any]:
    """A JSON object."""
    if not isinstance(value := parse_json_value(text, place), dict):
        raise InputError(f"{place}: should hold a JSON object, not a {type(value).__name__}")
    return value


def json_among(contents: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """The JSON object in the file of this name, or an empty one if there is no such file."""
    return parse_json(decode_text(contents[name], name), name) if name in contents else {}


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_text(path, MAX_JSON_BYTES), path)


def inside(folder: Path, name: str, place: object) -> Path:
    """`folder / name` for a name that a file gave, which may not point outside the folder."""
    parts = name.replace("\\", "/").split("/")
    if not parts[0] or ".." in parts or ":" in parts[0] or "\0" in name:
        raise InputError(f"{place}: the path {name!r} leaves its folder; only files beside it are read")
    return folder.joinpath(*parts)


def sha256(*paths: Path) -> str:
    """The SHA-256 of the files' contents, one after another."""
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while chunk := file.read(1 << 22):
                digest.update(chunk)
    return digest.hexdigest()


def _is_our_output(folder: Path) -> bool:
    def has(name: str) -> bool:
        return os.path.exists(folder / name)  # noqa: PTH110  (it is false for a folder that cannot be read)

    return has("samebits.json") or (has("run.json") and (has("checkpoints") or has(".lock")))


def files_under(path: Path) -> list[Path]:
    """The file itself, or the folder's files at any depth in a fixed order.

    Hidden ones are left out, and so are the runs, saved models and exports that samebits wrote inside it.
    """
    if path.is_file():
        return [path]

    def refuse(error: OSError) -> NoReturn:
        raise InputError(f"{error.filename}: cannot be read ({error.strerror})")

    found = []
    for folder, folders, names in os.walk(path, onerror=refuse, followlinks=True):
        # A link back to a folder that is being read would give its files again and again.
        below = Path(folder).relative_to(path)
        above = {(path / part).resolve() for part in (below, *below.parents)}
        folders[:] = [
            name
            for name in folders
            if not name.startswith(".")
            and name != "__MACOSX"
            and Path(folder, name).resolve() not in above
            and not _is_our_output(Path(folder, name))
        ]
        found += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted(found)
