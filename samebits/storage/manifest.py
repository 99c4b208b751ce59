"""`samebits.json`: what a saved model or an export is, and how it was made."""

import hashlib
import importlib.metadata
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from flax import nnx

from samebits import files, output, schema
from samebits.errors import InputError, some
from samebits.layers.apply import recipe_of
from samebits.models.base import Model

NAME = "samebits.json"
FORMAT_VERSION = 3
"""The newest, which runs have. Saved models and exports have not changed since version 1, and say 1."""

_LIBRARIES = ("samebits", "jax", "jaxlib", "flax", "optax", "numpy", "safetensors", "tokenizers")
_VENDORS = ("coremltools", "onnx", "onnxruntime", "openvino", "torch")
"""Recorded where they are installed."""
TEXT_SUFFIXES = (".xml", ".mil", ".json", ".yaml", ".txt", ".jinja")
_TYPES = {"family": str, "target": str, "files": dict, "origin": dict, "untouched": list}
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")
"""What a file manager leaves in a folder that it has shown."""

Kind = Literal["model", "export"]


def versions() -> dict[str, str]:
    found = {}
    for name in (*_LIBRARIES, *_VENDORS):
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            if name in _LIBRARIES:
                found[name] = "unknown"
    return found


def place_of(path: Path) -> Path:
    """The manifest of a folder is in it, and that of a single file is beside it."""
    return path.with_name(f"{path.name}.{NAME}") if path.is_file() else path / NAME


def write(folder: Path, kind: Kind, model: nnx.Module, **more: Any) -> None:
    data: dict[str, Any] = {"format_version": 1, "kind": kind, "versions": versions()}
    if isinstance(model, Model):
        origin = schema.plain(model.origin)
        if kind == "export":  # Whoever loads it has read this export, and no earlier one.
            del origin["deployed"]
        data |= {"family": model.family, "config": schema.plain(model.config), "origin": origin}
    output.write_json(place_of(folder), {**data, "recipe": recipe_of(model).to_file(), **more})


def read(folder: Path, kind: Kind) -> dict[str, Any] | None:
    """The folder's or the file's manifest, or None if it has none of this kind."""
    if not (place := place_of(folder)).is_file():
        return None
    data = files.read_json(place)
    check_version(data, place)
    for key, expected in _TYPES.items():
        if key in data and not isinstance(data[key], expected):
            raise InputError(f"{place}: is damaged at {key!r}; restore it from a copy")
    return data if data.get("kind") == kind else None


def check_version(data: dict[str, Any], place: Path) -> None:
    version = data.get("format_version")
    if not isinstance(version, int):
        raise InputError(f"{place}: has no format_version, so samebits did not write it")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{place}: has format version {version}, newer than {FORMAT_VERSION}; upgrade samebits"
        )


def check_replaceable(out: Path, kind: Kind, kept: Mapping[str, bytes] = {}) -> None:
    """Refuses a place unless it is empty, or holds our own unchanged output of this kind.

    `kept` has files that the new output will hold. An edit that is among them is not lost.
    """
    if not out.exists() or (out.is_dir() and all(path.name in _LITTER for path in out.iterdir())):
        return
    if (earlier := read(out, kind)) is None:
        raise InputError(f"{out}: exists, and is not an earlier samebits {kind}; choose another place")
    present = {
        path.relative_to(out).as_posix()
        for path in out.rglob("*")
        if (path.is_symlink() or not path.is_dir()) and path.name not in _LITTER
    }
    if added := sorted(present - {NAME, *earlier.get("files", ())}):
        raise InputError(
            f"{out}: holds {added[0]}, which samebits did not write; move it or choose another place"
        )
    paths = {name: _path_of(out, name) for name in changed_files(out, earlier.get("files", {}))}
    if edited := [
        name
        for name, path in paths.items()
        if path.is_file() and not (name in kept and path.read_bytes() == kept[name])
    ]:
        raise InputError(
            f"{out}: the edits to {some(edited)} since samebits wrote it would be lost; "
            "move or delete what was edited, or choose another place"
        )


def file_hashes(folder: Path) -> dict[str, str]:
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and path != folder / NAME)
    return {path.relative_to(folder).as_posix(): files.sha256(path) for path in paths}


def changed_files(folder: Path, hashes: dict[str, str]) -> list[str]:
    """The names of the files that are missing, or no longer have their recorded hashes."""
    return [name for name, wanted in hashes.items() if not _has_hash(_path_of(folder, name), wanted)]


def _path_of(out: Path, name: str) -> Path:
    return out if out.is_file() else files.inside(out, name, out / NAME)


def _has_hash(path: Path, wanted: str) -> bool:
    if not path.is_file():
        return False
    if files.sha256(path) == wanted:
        return True
    # A Windows checkout may have changed the line ends of a text file.
    return (
        path.suffix in TEXT_SUFFIXES
        and hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest() == wanted
    )
