"""Parquet and Arrow files, and the folders of them that `datasets` saves."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from samebits import files
from samebits.data.splits import check_one_split
from samebits.errors import InputError, some

SUFFIXES = (".parquet", ".arrow", ".feather")

_ROWS_AT_ONCE = 64


def is_table(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def saved_tables(folder: Path) -> list[Path]:
    """The files of a folder that `save_to_disk` wrote, in order. Any other folder has none."""
    if (folder / "dataset_dict.json").is_file():
        splits = files.read_json(folder / "dataset_dict.json").get("splits")
        if not isinstance(splits, list) or not splits:
            raise InputError(f"{folder / 'dataset_dict.json'}: names no splits; save the data set again")
        if len(splits) > 1:
            raise InputError(
                f"{folder}: has the splits {some(splits)}; name one, as {folder / str(splits[0])}"
            )
        folder = files.inside(folder, str(splits[0]), folder)
    if not ((folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()):
        return []
    shards = files.read_json(state := folder / "state.json").get("_data_files")
    if not isinstance(shards, list) or not all(isinstance(shard, dict) for shard in shards):
        raise InputError(f"{state}: names no data files; save the data set again")
    return [files.inside(folder, str(shard.get("filename")), state) for shard in shards]


def shards_among(paths: Sequence[Path], folder: Path) -> list[Path]:
    """The tables among a folder's files. They have to be of one split, so that no test data is trained on."""
    tables = list(filter(is_table, paths))
    check_one_split(tables, folder)
    return tables


def table_rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The place and the columns of each row. Only a few rows are in memory at a time."""
    import pyarrow

    number = 0
    try:
        with files.check_file(path).open("rb") as file:
            for batch in _record_batches(file):
                batch.validate(full=True)
                for start in range(0, len(batch), _ROWS_AT_ONCE):
                    for row in batch.slice(start, _ROWS_AT_ONCE).to_pylist():
                        number += 1
                        yield f"{path}, row {number}", row
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: is truncated, or is not a Parquet or Arrow table ({error})") from None


def _record_batches(file: BinaryIO) -> Iterator[Any]:
    from pyarrow import ipc, parquet

    magic = file.read(6)
    file.seek(0)
    if magic.startswith(b"PAR1"):
        reader = parquet.ParquetFile(file, buffer_size=1 << 20, page_checksum_verification=True)
        return reader.iter_batches(_ROWS_AT_ONCE)
    if magic == b"ARROW1":
        reader = ipc.open_file(file)
        return map(reader.get_batch, range(reader.num_record_batches))
    return iter(ipc.open_stream(file))  # As `datasets` writes it.
