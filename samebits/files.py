"""Reading files as users have them, and writing folders whole or not at all."""

import codecs
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from samebits.errors import InputError

PathLike = str | os.PathLike[str]

MAX_YAML_BYTES = 16 << 20
MAX_YAML_NODES = 1_000_000

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def check_file(path: Path) -> Path:
    """Returns `path` if it is a readable file with real content, and else says what it is."""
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
    return path


def encoding_of(start: bytes) -> str:
    """The codec of a text that begins with `start`: UTF-8, unless the first bytes show UTF-16 or UTF-32."""
    for mark, codec in _MARKS:
        if start.startswith(mark):
            return codec
    if len(start) >= 4 and start[0] and start[2] and not (start[1] or start[3]):
        return "utf-16-le"
    if len(start) >= 4 and start[1] and start[3] and not (start[0] or start[2]):
        return "utf-16-be"
    return "utf-8-sig"


def decode_text(data: bytes, place: object) -> str:
    """Text without its byte-order mark, and with `\\n` line ends."""
    try:
        text = data.decode(encoding_of(data[:4]))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{place}, line {line}: is not UTF-8 or UTF-16 text; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    return decode_text(check_file(path).read_bytes(), path)


def parse_json(text: str, place: object) -> dict[str, Any]:
    """A JSON object."""
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{place}, line {error.lineno}: is not valid JSON ({error.msg})") from None
    except RecursionError:
        raise InputError(f"{place}: the JSON is nested too deeply") from None
    if not isinstance(value, dict):
        raise InputError(f"{place}: should hold a JSON object, not a {type(value).__name__}")
    return value


def parse_json_line(line: str) -> dict[str, Any]:
    """One row of a JSON Lines file. The caller gives the place."""
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"is not valid JSON ({getattr(error, 'msg', 'it is nested too deeply, or a number is too long')})"
        ) from None
    if not isinstance(value, dict):
        raise InputError(f"should be a JSON object, not a {type(value).__name__}")
    return value


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_text(path), path)


def write_json(path: Path, value: Any) -> None:
    """Replaces the file in one step."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
    partial.replace(path)


class YamlLoader(yaml.SafeLoader):
    """The safe loader, except that `1e-4` is a number and a repeated key is an error."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"{key.value!r} is given twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


YamlLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def parse_yaml(text: str, place: object, loader: type[YamlLoader] = YamlLoader) -> Any:
    """One YAML document. Aliases may not expand it past `MAX_YAML_NODES`."""
    if len(text) > MAX_YAML_BYTES:
        raise InputError(f"{place}: is larger than the {MAX_YAML_BYTES >> 20} MB allowed for YAML")
    try:
        parser = loader(text)
        root = parser.get_single_node()
        if root is None:
            return None
        if _expanded_size(root, {}) > MAX_YAML_NODES:
            raise InputError(f"{place}: its aliases expand to more than {MAX_YAML_NODES:,} values")
        return parser.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{place}{line}: is not valid YAML ({error.problem})") from None
    except RecursionError:
        raise InputError(f"{place}: the YAML is nested too deeply, or contains itself") from None
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{place}: is not valid YAML ({error})") from None


def _expanded_size(node: yaml.Node, sizes: dict[int, int]) -> int:
    if isinstance(node, yaml.ScalarNode):
        return 1
    if id(node) not in sizes:
        children = [n for pair in node.value for n in pair] if node.id == "mapping" else node.value  # type: ignore[attr-defined]
        sizes[id(node)] = 1 + sum(_expanded_size(child, sizes) for child in children)
    return sizes[id(node)]


def read_yaml(path: Path) -> Any:
    return parse_yaml(read_text(path), path)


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


def files_under(path: Path) -> list[Path]:
    """The file itself, or the folder's files at any depth in a fixed order, without hidden ones."""
    if path.is_file():
        return [path]
    found = []
    for folder, folders, names in os.walk(path, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__MACOSX"]
        found += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted(found)


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Yields an empty folder with the name of `out`, which replaces `out` if the block succeeds."""
    out = out.resolve()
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
    finally:
        if old.exists() and not out.exists():
            old.rename(out)
        shutil.rmtree(scratch, ignore_errors=True)


def destination(folder: Path) -> Path:
    """Where a folder that `staged` yielded will end up."""
    return folder.parents[2] / folder.name
