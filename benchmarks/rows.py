"""What the benchmarks with named rows share: their command line, and the choice of rows."""

import argparse
import fnmatch
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def parser_for(description: str | None, work: str) -> argparse.ArgumentParser:
    """A parser with `--rows`, and with `--work`, which is that folder under `runs/` by default."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", nargs="+", default=["*"], help="shell patterns of the rows to make")
    parser.add_argument("--work", type=Path, default=Path(__file__).resolve().parents[1] / "runs" / work)
    return parser


def chosen(rows: Mapping[str, T], patterns: Sequence[str]) -> Iterator[tuple[str, T]]:
    return ((name, x) for name, x in rows.items() if any(fnmatch.fnmatch(name, one) for one in patterns))
