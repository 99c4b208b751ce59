"""Reading files as users have them, and writing folders whole or not at all."""

import codecs
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import yaml

from samebits.errors import InputError

PathLike = str | os.PathLike[str]

MAX_JSON_BYTES = 256 << 20
MAX_YAML_BYTES = 16 << 20
MAX_YAML_NODES = 1_000_000

_NEVER_HTML = (".bin", ".data", ".json", ".mil", ".mlmodel", ".nemo", ".onnx", ".safetensors", ".xml")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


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


class Key(str):
    """A key of a YAML mapping, which remembers where it stood."""

    line: int


class YamlLoader(yaml.SafeLoader):
    """The safe loader with the scalars of YAML 1.2, and in which a repeated key is an error.

    So `1e-4` is a number, `010` is ten, and `no`, the code of Norwegian, is text.
    """

    def resolve(self, kind: type[yaml.Node], value: str, implicit: tuple[bool, bool]) -> str:
        if kind is yaml.ScalarNode and implicit[0]:
            if re.fullmatch(r"(?i)yes|no|on|off|[-+]?\d[\d_.]*:[\d_:.]+|\d{4}-\d\d?-\d\d?.*", value):
                return "tag:yaml.org,2002:str"
            if re.fullmatch(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)[eE][-+]?[0-9]+", value):
                return "tag:yaml.org,2002:float"
            if re.fullmatch(r"[-+]?[0-9]+", value):
                return "tag:yaml.org,2002:int"
        return super().resolve(kind, value, implicit)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            if node.tag == "tag:yaml.org,2002:int" and re.fullmatch(r"[-+]?0[0-9_]+", str(node.value)):
                return int(node.value)
            return super().construct_object(node, deep)
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
            # PyYAML lets these out when a value does not fit its tag.
            _refuse(f"the value is not a valid {node.tag.rpartition(':')[2]}", node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        lines: dict[str, int] = {}
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in lines:
                    _refuse(f"{key.value!r} is given twice", key)
                lines[key.value] = key.start_mark.line + 1
        mapping = {}
        for name, value in super().construct_mapping(node, deep).items():
            if isinstance(name, str) and name in lines:
                name = Key(name)
                name.line = lines[name]
            mapping[name] = value
        return mapping


def _refuse(problem: str, node: yaml.Node) -> NoReturn:
    raise yaml.MarkedYAMLError(None, None, problem, node.start_mark) from None


def parse_yaml(text: str, place: object, loader: type[YamlLoader] = YamlLoader) -> Any:
    """One YAML or JSON document. Aliases may not expand it past `MAX_YAML_NODES`."""
    if len(text) > MAX_YAML_BYTES:
        raise InputError(f"{place}: is larger than the {MAX_YAML_BYTES >> 20} MB allowed for YAML")
    if "\t" in text:
        with suppress(ValueError, RecursionError):
            json.loads(text)
            text = text.replace("\t", " ")  # JSON may be indented with tabs, which PyYAML refuses.
    try:
        parser = loader(text)
        root = parser.get_single_node()
        if root is None:
            return None
        if _expanded_size(root, {}) > MAX_YAML_NODES:
            raise InputError(f"{place}: its aliases expand to more than {MAX_YAML_NODES:,} values")
        return parser.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        remedy = _yaml_remedy(text.split("\n")[:line])
        raise InputError(f"{place}, line {line}: is not valid YAML ({error.problem}){remedy}") from None
    except RecursionError:
        raise InputError(f"{place}: the YAML is nested too deeply, or contains itself") from None
    except InputError:
        raise
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise InputError(f"{place}: is not valid YAML ({str(error).splitlines()[0]})") from None


def _yaml_remedy(lines: list[str]) -> str:
    """For faults that are hard to see, given the lines up to the one at which the parser stopped."""
    if "\t" in lines[-1]:
        return "; use spaces in place of tabs"
    if re.search(r"(:|^ *-|^) +\*[^\w\s]|[\[,] *\*\.", lines[-1]):
        return "; put a pattern that begins with * in quotes"
    for number, line in enumerate(lines, start=1):
        if "\N{NO-BREAK SPACE}" in line.partition("#")[0]:
            return f"; line {number} has a no-break space, so type a plain one there"
        if line.lstrip().startswith("//"):
            return f"; begin the comment on line {number} with #, not //"
    return ""


def _expanded_size(node: yaml.Node, sizes: dict[int, int]) -> int:
    if isinstance(node, yaml.ScalarNode):
        return 1
    if id(node) not in sizes:
        children = [n for pair in node.value for n in pair] if node.id == "mapping" else node.value  # type: ignore[attr-defined]
        sizes[id(node)] = 1 + sum(_expanded_size(child, sizes) for child in children)
    return sizes[id(node)]


def read_yaml(path: Path, loader: type[YamlLoader] = YamlLoader) -> Any:
    return parse_yaml(read_text(path, MAX_YAML_BYTES), path, loader)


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
            if not name.startswith(".") and name != "__MACOSX" and Path(folder, name).resolve() not in above
        ]
        found += [Path(folder, name) for name in names if not name.startswith(".")]
    return sorted(found)


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """Yields an empty folder with the name of `out`, which replaces `out` if the block succeeds."""
    out = out.resolve()
    if os.path.ismount(out) or Path.cwd().is_relative_to(out):
        raise InputError(
            f"{out}: is a mount point or the current folder, and cannot be replaced; name a folder inside it"
        )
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
