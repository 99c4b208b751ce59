"""Lists of recordings and their transcripts, in the forms that speech corpora come in."""

import collections
import csv
import dataclasses
import io
import itertools
import math
import re
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from samebits import files
from samebits.data import audio
from samebits.data.bad_rows import BadRows
from samebits.data.text_files import json_rows
from samebits.errors import InputError

# Column names in order of preference, without case, spaces or punctuation.
_AUDIO = (
    "audiofilepath",
    "audiopath",
    "audiofile",
    "audio",
    "filename",
    "filepath",
    "wavfilename",
    "path",
    "file",
    "wav",
)
_TEXT = ("text", "transcript", "transcription", "sentence", "normalizedtext")
_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.tsv", "manifest.jsonl", "manifest.json")
_HEADER_WITHIN = 20
_LONGEST_SECONDS = 1e9


@dataclasses.dataclass(frozen=True, slots=True)
class Entry:
    path: Path
    text: str | None
    place: str | None = None
    """The listing and the line that name it."""
    span: tuple[float, float | None] | None = None
    """An offset and a duration in seconds, where the entry is part of a file."""


def read_listing(source: Path, bad_rows: BadRows) -> list[Entry]:
    """The entries of a manifest, a table, a LibriSpeech folder, a folder of audio, or one audio file."""
    if not source.exists():
        raise InputError(f"{source}: no such file or folder")
    entries = list(_folder(source, bad_rows) if source.is_dir() else _file(source, bad_rows))
    if not entries and not bad_rows.messages:
        kinds = f" ({', '.join(sorted(audio.SUFFIXES))})" if source.is_dir() else " in its rows"
        raise InputError(f"{source}: has no recordings{kinds}")
    return entries


def _file(path: Path, bad_rows: BadRows) -> Iterator[Entry]:
    if path.suffix.lower() in audio.SUFFIXES:
        return iter([Entry(path, None)])
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet", ".arrow"):
        raise InputError(f"{path}: {path.suffix} tables are not read; save it as CSV in UTF-8")
    if files.check_file(path).suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return _json_lines(path, bad_rows)
    text = files.read_text(path)
    if _is_librispeech(path):
        return _librispeech(path, text, bad_rows)
    return _json_lines(path, bad_rows) if text.lstrip().startswith("{") else _table(path, text, bad_rows)


def _is_librispeech(path: Path) -> bool:
    return path.name.lower().endswith(".trans.txt")


def _folder(folder: Path, bad_rows: BadRows) -> Iterator[Entry]:
    everything = files.files_under(folder)
    listings = [path for path in everything if _is_librispeech(path) or path.name.lower() in _METADATA]
    recordings = [path for path in everything if path.suffix.lower() in audio.SUFFIXES]
    if not listings:
        if tables := [
            p for p in everything if p.parent == folder and p.name in ("train.tsv", "validated.tsv")
        ]:
            raise InputError(f"{folder}: holds several Common Voice splits; name one, such as {tables[0]}")
        yield from (Entry(path, None) for path in recordings)
        return
    listed: dict[tuple[Path, object], Path] = {}
    for listing in listings:
        for entry in _file(listing, bad_rows):
            if (first := listed.setdefault((entry.path.resolve(), entry.span), listing)) != listing:
                raise InputError(
                    f"{folder}: {first} and {listing} both list {entry.path.name}; name one of them"
                )
            yield entry
    if not bad_rows.messages:
        named = {path for path, _ in listed}
        unlisted = (path for path in recordings if path.resolve() not in named)
        bad_rows.messages += [f"{path}: is in no listing, so it has no transcript" for path in unlisted]


def _lines(path: Path, text: str) -> Iterator[tuple[str, str]]:
    numbered = enumerate(text.split("\n"), start=1)
    return ((f"{path}, line {number}", line.strip()) for number, line in numbered if line.strip())


def _librispeech(path: Path, text: str, bad_rows: BadRows) -> Iterator[Entry]:
    for place, line in _lines(path, text):
        with bad_rows.row(place):
            name, *words = line.split(maxsplit=1)
            yield Entry(_find_audio(path.parent, name), _clean("".join(words)), place)


def _json_lines(path: Path, bad_rows: BadRows) -> Iterator[Entry]:
    for place, row in json_rows(path, bad_rows):
        with bad_rows.row(place):
            if not isinstance(row, dict):
                raise InputError(f"should be a JSON object, not a {type(row).__name__}")
            yield _entry(path, place, {_key(key): value for key, value in row.items()})


def _table(path: Path, text: str, bad_rows: BadRows) -> Iterator[Entry]:
    for delimiter in ",\t;|":
        rows = _rows(path, text, delimiter)
        for (_, cells), _ in zip(rows, range(_HEADER_WITHIN), strict=False):
            header = [_key(cell) for cell in cells]
            if set(header) & set(_AUDIO) and set(header) & set(_TEXT):
                return _records(path, header, rows, bad_rows)
    lines = list(_lines(path, text))
    if any("|" in line for _, line in lines[:_HEADER_WITHIN]):
        return _ljspeech(path, text, bad_rows)
    if lines and _key(lines[0][1]) in _AUDIO:
        return _records(path, [_key(lines[0][1])], ((place, [line]) for place, line in lines[1:]), bad_rows)
    raise InputError(
        f"{path}: has no header row that names an audio column (`path`, `audio`, ...) and a `text` column"
    )


def _is_well_quoted(text: str, delimiter: str) -> bool:
    """Whether quotes are escapes: each quoted cell has a reason to be quoted, or all of the header is."""
    cells = [cell for line in text.split("\n") for cell in line.split(delimiter) if cell.startswith('"')]
    if not all(re.fullmatch(r'"([^"]|"")*"', cell) for cell in cells):
        return False
    # Excel also quotes a cell that has a comma. In Common Voice, such a sentence is reported speech.
    for_commas = delimiter == "\t" and not text.startswith("client_id") and all("," in cell for cell in cells)
    return text.startswith('"') or for_commas or any('""' in cell[1:-1] for cell in cells)


def _has_quoted_breaks(text: str) -> bool:
    """Whether quotes hold tabs or line ends: more rows of the table are then equally wide."""

    def ragged(quoting: Any) -> int:
        rows = csv.reader(io.StringIO(text), delimiter="\t", quoting=quoting, strict=True)
        widths = collections.Counter(len(row) for row in rows if row)
        return widths.total() - max(widths.values(), default=0)

    try:
        return ragged(csv.QUOTE_MINIMAL) < ragged(csv.QUOTE_NONE)
    except csv.Error:
        return False


def _rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    # Common Voice and LJSpeech leave quotes unescaped, where Excel's tab-separated text escapes them.
    plain = delimiter in "\t|" and not _is_well_quoted(text, delimiter)
    plain = plain and not (delimiter == "\t" and _has_quoted_breaks(text))
    quoting: Any = csv.QUOTE_NONE if plain else csv.QUOTE_MINIMAL
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, quoting=quoting, skipinitialspace=delimiter != "\t"
    )
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield f"{path}, line {line}", cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: cannot be read as a table ({error})") from None


def _records(
    path: Path, header: list[str], rows: Iterator[tuple[str, list[str]]], bad_rows: BadRows
) -> Iterator[Entry]:
    if twice := [name for name in (*_AUDIO, *_TEXT) if header.count(name) > 1]:
        raise InputError(f"{path}: has two columns named {twice[0]!r}; remove one")
    named = max(index for index, name in enumerate(header) if name) + 1
    for place, cells in rows:
        with bad_rows.row(place):
            if any(cell.strip() for cell in cells[named:]):
                raise InputError(f"has {len(cells)} cells for {named} columns; put the transcript in quotes")
            if any(
                "\n" in cell
                and Path(re.split(r"[,;]", cell.split("\n")[1])[0]).suffix.lower() in audio.SUFFIXES
                for cell in cells
            ):
                raise InputError("a quote is left open, and takes in the next row; close or double it")
            if [_key(cell) for cell in cells] != header:
                # An empty cell is a missing transcript, not a transcript of silence.
                yield _entry(path, place, {k: v for k, v in zip(header, cells, strict=False) if v.strip()})


def _ljspeech(path: Path, text: str, bad_rows: BadRows) -> Iterator[Entry]:
    # The titles of a table are rows with one cell. Those that name a recording lack their transcript.
    def is_title(row: tuple[str, list[str]]) -> bool:
        first, *others = row[1]
        return not "".join(others).strip() and _locate(path.parent, first) is None

    for place, (name, *texts) in itertools.dropwhile(is_title, _rows(path, text, "|")):
        with bad_rows.row(place):
            while len(texts) > 1 and not texts[-1].strip():
                texts.pop()
            if not 1 <= len(texts) <= 2:
                raise InputError("expected `name|text` or `name|text|normalized text`")
            yield Entry(_find_audio(path.parent, name), _clean(texts[-1]) or None, place)


def _entry(listing: Path, place: str, row: Mapping[str, Any]) -> Entry:
    name = next((row[key] for key in _AUDIO if key in row), None)
    name = name.get("path") if isinstance(name, dict) else name
    if not isinstance(name, str) or not name.strip():
        raise InputError("names no audio file; give its path as `audio`")
    text = next((row[key] for key in _TEXT if key in row), None)
    if not isinstance(text, str | None):
        raise InputError(f"the transcript is {text!r:.60}, not text")
    offset = _seconds(row, "offset")
    span = None if offset is None else (offset, _seconds(row, "duration"))
    return Entry(_find_audio(listing.parent, name), None if text is None else _clean(text), place, span)


def _seconds(row: Mapping[str, Any], key: str) -> float | None:
    if row.get(key) in (None, ""):
        return None
    value = row[key]
    if isinstance(value, str) and not re.fullmatch(r"\s*[1-9]\d{0,2},\d{3}\s*", value):
        value = value.replace(",", ".")  # A decimal comma, unless it could set off thousands.
    try:
        seconds = float(value)
    except (TypeError, ValueError, OverflowError):
        seconds = math.nan
    if isinstance(value, bool) or not 0 <= seconds < _LONGEST_SECONDS:
        raise InputError(f"{key} is {row[key]!r:.60}, not a number of seconds such as 1.5")
    return seconds


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _clean(text: str) -> str:
    if found := re.search("[\0-\x08\x0e-\x1b\ud800-\udfff]", text):
        raise InputError(f"the transcript has {found[0]!a}, which is not a character of any text; remove it")
    return " ".join(unicodedata.normalize("NFC", text).split())


def _find_audio(folder: Path, name: str) -> Path:
    if (path := _locate(folder, name)) is None:
        shown = name.strip()[:200]
        raise InputError(f"{folder / (shown if shown.isprintable() else ascii(shown)[1:-1])}: no such file")
    return path


def _locate(folder: Path, name: str) -> Path | None:
    """Paths are relative to the listing. Corpora leave out their audio folder, the extension, or both."""
    name = name.strip()
    # macOS stores accents decomposed, and Windows writes backslashes.
    forms = [name, *(unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))]
    # Windows and macOS do not tell `.wav` from `.WAV`, so their listings may have either.
    for stem, dot, ending in [form.rpartition(".") for form in forms]:
        forms += [stem + dot + ending.lower(), stem + dot + ending.upper()] if dot else []
    suffixes = ["", *sorted(audio.SUFFIXES), *sorted(map(str.upper, audio.SUFFIXES))]
    try:
        for suffix in suffixes:
            for parent in (folder, folder / "clips", folder / "wavs"):
                for form in dict.fromkeys(forms):
                    if (path := parent / f"{form}{suffix}").is_file():
                        return path
    except OSError:  # The name is too long to be one.
        pass
    return None
