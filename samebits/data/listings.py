"""Lists of recordings and their transcripts, in the forms that speech corpora come in.

- A Hugging Face folder has `metadata.csv`, `metadata.jsonl` or `metadata.parquet`. Parquet and Arrow rows may
  hold the audio's bytes or samples.
- Kaldi has a `wav.scp`, with any `text`, `segments` and `utt2lang`. Commands in it are refused.
- For Common Voice, give one split's `.tsv`, beside the `clips` folder. LJSpeech's listing lies beside the
  `wavs` folder, and its last column is used.
- A CSV file may have commas, semicolons or tabs, and needs a header row. Save a workbook as "CSV UTF-8".
- An archive is refused, and so is a folder with several splits.

Case, spaces and underscores do not matter in a column's name. A path may have backslashes, or lack its
extension. A transcript may have Whisper's time tokens, as in `<|0.00|> Good day.<|1.60|>`.
"""

import collections
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from samebits import files
from samebits.data import audio, beside, tables
from samebits.data.bad_rows import BadRows
from samebits.data.embedded_audio import AudioStore
from samebits.data.entries import (
    AUDIO_COLUMNS,
    TEXT_COLUMNS,
    Entry,
    are_alike,
    clean_transcript,
    column_key,
    find_audio,
    locate_audio,
    read_entry,
)
from samebits.data.rows import Rows, Source
from samebits.data.spans import is_time
from samebits.data.splits import check_one_split
from samebits.data.text_files import check_not_packed, is_json, json_rows, text_blocks
from samebits.errors import InputError

_METADATA = (
    "metadata.jsonl",
    "metadata.csv",
    "metadata.tsv",
    "metadata.parquet",
    "manifest.jsonl",
    "manifest.json",
)
_HEADER_WITHIN = 20


def read_listing(source: Source, bad_rows: BadRows, limit: int | None = None) -> list[Entry]:
    """The first `limit` entries of rows in memory, a manifest, a table, a folder, or one audio file."""
    if isinstance(source, Rows):
        rows = ((place, row if isinstance(row, Mapping) else {"audio": row}) for place, row in source)
        return list(itertools.islice(_with_audio(rows, Path(), bad_rows, AudioStore()), limit))
    if not source.exists():
        raise InputError(f"{source}: no such file or folder")
    if found := _tables_of(source):
        store = AudioStore()
        parts = (_with_audio(tables.table_rows(table), table.parent, bad_rows, store) for table in found)
        entries = list(itertools.islice(itertools.chain.from_iterable(parts), limit))
    else:
        entries = list(_folder(source, bad_rows) if source.is_dir() else _file(source, bad_rows))
    if not entries and not bad_rows.messages:
        kinds = f" ({', '.join(sorted(audio.SUFFIXES))})" if source.is_dir() else " in its rows"
        raise InputError(f"{source}: has no recordings{kinds}")
    return entries[:limit]


def _tables_of(source: Path) -> list[Path]:
    """The Parquet or Arrow files that are the data. A folder's are only if it has no other recordings."""
    if not source.is_dir():
        return [source] if tables.is_table(source) else []
    if saved := tables.saved_tables(source):
        return saved
    everything = files.files_under(source)
    if any(path.suffix.lower() in audio.SUFFIXES or _is_listing(path) for path in everything):
        return []
    return tables.shards_among(everything, source)


def _with_audio(
    rows: Iterable[tuple[str, Mapping[Any, Any]]], folder: Path, bad_rows: BadRows, store: AudioStore
) -> Iterator[Entry]:
    for place, row in rows:
        with bad_rows.row(place):
            yield read_entry(row, folder, place, bad_rows, store)


def _file(path: Path, bad_rows: BadRows) -> Iterator[Entry]:
    if path.suffix.lower() in audio.SUFFIXES:
        return iter([Entry(path, None)])
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path}: {path.suffix} tables are not read; save it as CSV in UTF-8")
    if tables.is_table(path):
        return _with_audio(tables.table_rows(path), path.parent, bad_rows, AudioStore())
    if is_json(check_not_packed(path)):
        return _json_lines(path, bad_rows)
    if path.name == beside.KALDI:
        return beside.kaldi(path, bad_rows)
    text = "".join(text_blocks(path))
    if _is_librispeech(path):
        return _librispeech(path, text, bad_rows)
    return _json_lines(path, bad_rows) if text.lstrip().startswith("{") else _table(path, text, bad_rows)


def _is_librispeech(path: Path) -> bool:
    return path.name.lower().endswith(".trans.txt")


def _is_listing(path: Path) -> bool:
    return _is_librispeech(path) or path.name.lower().removesuffix(".txt") in (*_METADATA, beside.KALDI)


def _folder(folder: Path, bad_rows: BadRows) -> Iterator[Entry]:
    everything = files.files_under(folder)
    listings = list(filter(_is_listing, everything))
    recordings = [path for path in everything if path.suffix.lower() in audio.SUFFIXES]
    check_one_split([path.parent for path in recordings], folder)
    if not listings:
        if splits := [
            p for p in everything if p.parent == folder and p.name in ("train.tsv", "validated.tsv")
        ]:
            raise InputError(f"{folder}: holds several Common Voice splits; name one, such as {splits[0]}")
        yield from beside.with_own_transcripts(recordings, everything, bad_rows)
        return
    check_one_split(listings, folder)
    listed: dict[tuple[object, object], Path] = {}
    for listing in listings:
        for entry in _file(listing, bad_rows):
            file = entry.path.resolve() if isinstance(entry.path, Path) else entry.path
            if (first := listed.setdefault((file, entry.span), listing)) != listing:
                raise InputError(
                    f"{folder}: {first} and {listing} both list {entry.path.name}; name one of them"
                )
            yield entry
    if not bad_rows.messages:
        named = {path for path, _ in listed}
        unlisted = (path for path in recordings if path.resolve() not in named)
        bad_rows.messages += [f"{path}: is in no listing, so it has no transcript" for path in unlisted]


def _librispeech(path: Path, text: str, bad_rows: BadRows) -> Iterator[Entry]:
    for place, line in beside.numbered_lines(path, text):
        with bad_rows.row(place):
            name, *words = line.split(maxsplit=1)
            yield Entry(find_audio(path.parent, name), clean_transcript("".join(words)), place)


def _json_lines(path: Path, bad_rows: BadRows) -> Iterator[Entry]:
    for place, row in json_rows(path, bad_rows):
        with bad_rows.row(place):
            if not isinstance(row, dict):
                raise InputError(f"should be a JSON object, not a {type(row).__name__}")
            yield read_entry(row, path.parent, place, bad_rows)


def _table(path: Path, text: str, bad_rows: BadRows) -> Iterator[Entry]:
    for delimiter in ",\t;|":
        rows = _rows(path, text, delimiter)
        for (_, cells), _ in zip(rows, range(_HEADER_WITHIN), strict=False):
            header = [column_key(cell) for cell in cells]
            if set(header) & set(AUDIO_COLUMNS) and set(header) & set(TEXT_COLUMNS):
                return _records(path, cells, rows, bad_rows, decimal_comma=delimiter == ";")
    lines = list(beside.numbered_lines(path, text))
    if any("|" in line for _, line in lines[:_HEADER_WITHIN]):
        return _ljspeech(path, text, bad_rows)
    if lines and column_key(lines[0][1]) in AUDIO_COLUMNS:
        return _records(path, [lines[0][1]], ((place, [line]) for place, line in lines[1:]), bad_rows)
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
    path: Path,
    names: list[str],
    rows: Iterator[tuple[str, list[str]]],
    bad_rows: BadRows,
    *,
    decimal_comma: bool = False,
) -> Iterator[Entry]:
    header = list(map(column_key, names))
    if twice := [name for name in (*AUDIO_COLUMNS, *TEXT_COLUMNS) if header.count(name) > 1]:
        raise InputError(f"{path}: has two columns named {twice[0]!r}; remove one")
    named = max(index for index, name in enumerate(header) if name) + 1
    for place, cells in rows:
        with bad_rows.row(place):
            if any(_takes_in_a_row(cell, path.parent) for cell in cells):
                lost = "".join(cells).strip().count("\n")
                raise InputError(
                    f"a quote is left open, and takes in the next row ({lost} lines); close or double it"
                )
            if any(cell.strip() for cell in cells[named:]):
                raise InputError(f"has {len(cells)} cells for {named} columns; put the transcript in quotes")
            if [column_key(cell) for cell in cells] != header:
                row = {
                    name.strip(): cell.replace(",", ".") if decimal_comma and is_time(key) else cell
                    for name, key, cell in zip(names, header, cells, strict=False)
                    if cell.strip()  # An empty cell is a missing transcript, not a transcript of silence.
                }
                yield read_entry(row, path.parent, place, bad_rows)


def _takes_in_a_row(cell: str, folder: Path) -> bool:
    """Whether a later line of the cell names a recording."""
    parts = (part.strip(' "') for part in re.split(r"[,;\t|\n]", cell.partition("\n")[2]))
    return any(
        Path(part).suffix.lower() in audio.SUFFIXES or locate_audio(folder, part) for part in parts if part
    )


def _ljspeech(path: Path, text: str, bad_rows: BadRows) -> Iterator[Entry]:
    # The titles of a table are rows with one cell. Those that name a recording lack their transcript.
    def is_title(row: tuple[str, list[str]]) -> bool:
        first, *others = row[1]
        return not "".join(others).strip() and locate_audio(path.parent, first) is None

    rows = list(itertools.dropwhile(is_title, _rows(path, text, "|")))
    for _, cells in rows:
        while len(cells) > 2 and not cells[-1].strip():
            cells.pop()
    pairs = [cells[1:] for _, cells in rows if len(cells) == 3]
    # Among rows that mostly have one text, a third cell is more likely the rest of it than a column.
    is_column = 2 * len(pairs) > len(rows)
    column = _transcript_column(pairs, path) if is_column else -1
    for place, (name, *texts) in rows:
        with bad_rows.row(place):
            if not 1 <= len(texts) <= 2:
                raise InputError("expected `name|text` or `name|text|normalized text`")
            if len(texts) == 2 and not is_column and texts[0].strip() and not are_alike(*texts):
                raise InputError("has a cell more than the other rows; take the `|` out of its transcript")
            if len(texts) == 1 and is_column and column == 1:
                raise InputError("lacks a cell: the other rows have a label and then a transcript")
            yield Entry(find_audio(path.parent, name), clean_transcript(texts[column]) or None, place)


def _transcript_column(pairs: Sequence[Sequence[str]], path: Path) -> int:
    """Which of the two cells after the name is the transcript: -1 if the second is the first, normalized.

    Other corpora have a speaker or a number in one of the two.
    """
    full = [pair for pair in pairs if pair[0].strip()]
    if 2 * sum(are_alike(*pair) for pair in full) >= len(full):
        return -1
    first, second = ([cell.strip() for cell in cells] for cells in zip(*full, strict=True))
    labels = [_is_labels(first, second), _is_labels(second, first)]
    if labels[0] != labels[1]:
        return labels.index(False)
    raise InputError(
        f"{path}: either of two columns could be the transcript, as in {full[0][0][:40]!r} and "
        f"{full[0][1][:40]!r}; add a header row that calls one `text`, such as `audio|text|speaker`"
    )


def _is_labels(cells: Sequence[str], beside: Sequence[str]) -> bool:
    """Whether a column holds numbers, ids such as `p225`, or a few names that recur beside sentences."""
    is_few = 2 * len(set(cells)) <= len(cells) and all(len(cell.split()) == 1 for cell in cells)
    is_few = is_few and any(len(cell.split()) > 2 for cell in beside)
    return is_few or all(re.fullmatch(r"[\w.-]*[\d_][\w.-]*", cell, re.ASCII) for cell in cells)
