"""Finding the files of a language model's data, and reading them a piece at a time.

A folder is read at any depth, in sorted order, and has to hold one split. A warning lists the files that are
left out. Text may be UTF-8, UTF-16 or UTF-32, with any line ends. CSV and compressed files are not read, nor
is a JSON row of over 64 MB.
"""

import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TextIO

from samebits import files
from samebits.data import midi, tables
from samebits.data.bad_rows import BadRows
from samebits.data.splits import check_one_split
from samebits.errors import InputError, some

_log = logging.getLogger(__name__)

Kind = Literal["text", "rows", "table", "array", "midi"]

MAX_ROW_CHARACTERS = 64 << 20
_ROW_KEYS = ("input_ids", "ids", "messages", "prompt", "completion", "text", "conversations", "instruction")

_BLOCK = 1 << 16
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("", ".txt", ".text", ".md", ".rst", ".raw", ".tokens"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "rows"),
    **dict.fromkeys(midi.SUFFIXES, "midi"),
    ".npy": "array",
}
_SPREADSHEETS = (".csv", ".tsv", ".xlsx")
_ABOUT_THE_DATA = ("readme", "license", "licence", "copying", "dataset_info")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
"""Undecodable bytes are read as surrogates, so that the line that has them can be named."""
_FIRST_ROW = re.compile(r'\s*\{\s*(".*[,{]\s*)?"(' + "|".join(_ROW_KEYS) + r')"\s*:')
_PACKED = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar")
_ONE_DOCUMENT = re.compile(r"\s*(\[\s*\{|[\[{][ \t]*\n)")


def data_files(path: Path, *, quiet: bool = False) -> list[Path]:
    """The file itself, or the folder's data files.

    Text files beside MIDI are taken to describe it. Tables are read only if there is nothing else.
    """
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [path]
    if saved := tables.saved_tables(path):
        return saved
    everything = files.files_under(path)
    found = [p for p in everything if p.suffix.lower() in _KINDS and p.stem.lower() not in _ABOUT_THE_DATA]
    found = (
        [p for p in found if p.suffix.lower() in midi.SUFFIXES]
        or found
        or tables.shards_among(everything, path)
    )
    if not found:
        endings = ", ".join(filter(None, (*_KINDS, *tables.SUFFIXES)))
        raise InputError(f"{path}: has no data; its files have to end in {endings}")
    check_one_split(found, path)
    if not quiet and (others := sorted(str(p.relative_to(path)) for p in set(everything) - set(found))):
        _log.warning("%s: not read as data: %s", path, some(others))
    return found


def check_not_packed(path: Path) -> Path:
    if path.suffix.lower() in _PACKED:
        raise InputError(
            f"{files.check_file(path)}: is an archive or is compressed; unpack it, and name what it holds"
        )
    return files.check_file(path)


def _suffix(path: Path) -> str:
    """Editors and browsers add `.txt` to a name that they do not know."""
    inner = Path(path.stem).suffix.lower()
    is_disguised = path.suffix.lower() == ".txt" and (_KINDS.get(inner) == "rows" or inner in _SPREADSHEETS)
    return inner if is_disguised else path.suffix.lower()


def is_json(path: Path) -> bool:
    return _KINDS.get(_suffix(path)) == "rows"


def kind_of(path: Path) -> Kind:
    """Tells a file's kind by its suffix. JSON Lines are also known by their first row."""
    suffix = _suffix(check_not_packed(path))
    if suffix in _SPREADSHEETS:
        raise InputError(
            f"{path}: {suffix} tables are not read; save it as JSON Lines or Parquet, with `text`"
        )
    if suffix in tables.SUFFIXES:
        return "table"
    kind = _KINDS.get(suffix, "text")
    if kind == "text":
        with _opened(path) as file:
            return "rows" if _FIRST_ROW.match(file.read(4096)) else "text"
    return kind


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    try:
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            yield file
    except UnicodeDecodeError:
        raise InputError(f"{path}: is damaged or truncated {encoding} text; save it as UTF-8") from None


def _check_text(text: str, path: Path, first_line: int) -> None:
    if found := _NOT_TEXT.search(text):
        line = first_line + text.count("\n", 0, found.start())
        cause = "has a NUL byte" if found.group() == "\0" else "is not UTF-8 or UTF-16 text"
        raise InputError(f"{path}, line {line}: {cause}; save it as plain UTF-8, uncompressed")


def text_blocks(path: Path) -> Iterator[str]:
    """The text in blocks, with `\\n` line ends. All of it is checked before the first block is given."""
    with _opened(path) as file:
        line = 1
        while block := file.read(_BLOCK):
            _check_text(block, path, line)
            line += block.count("\n")
    with _opened(path) as file:
        yield from iter(lambda: file.read(_BLOCK), "")


def json_rows(path: Path, bad_rows: BadRows) -> Iterator[tuple[str, Any]]:
    """The place and the value of each line, or of each item if the file is one JSON array."""
    with _opened(path) as file:
        is_one_document = _ONE_DOCUMENT.match(file.read(256))
    with _opened(path) as file:
        if is_one_document:
            value = _parse(file.read(MAX_ROW_CHARACTERS + 1), path, 1)
            items = value if isinstance(value, list) else [value]
            yield from ((f"{path}, item {number}", item) for number, item in enumerate(items, start=1))
            return
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
            # Files that were joined with `cat` have a byte-order mark where each began.
            if text := line if len(line) > MAX_ROW_CHARACTERS else line.lstrip("\ufeff").strip():
                with bad_rows.row():
                    yield f"{path}, line {number}", _parse(text, path, number)
            while len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
                line = file.readline(MAX_ROW_CHARACTERS + 1)


def _parse(text: str, path: Path, line: int) -> Any:
    if len(text) > MAX_ROW_CHARACTERS:
        raise InputError(
            f"{path}, line {line}: the JSON is too large, over {MAX_ROW_CHARACTERS >> 20} MB; "
            "put one example on a line"
        )
    _check_text(text, path, line)
    return files.parse_json_value(text, path, line)
