"""Writes the pages under `docs/reference/` from the source's signatures and docstrings.

python -m scripts.write_reference
"""

import dataclasses
import inspect
import re
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import docstring_parser
import tyro

import samebits
from samebits.cli.commands import COMMANDS
from samebits.quant import Format

FOLDER = Path(__file__).resolve().parents[1] / "docs" / "reference"
_NOTICE = "<!-- Written by `make reference`. Change the docstrings, not this file. -->"
_EXAMPLE = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)


def _table(titles: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"

    return "\n".join(map(line, [titles, ["---"] * len(titles), *rows]))


def _prose(text: str | None) -> str:
    return _EXAMPLE.sub(lambda found: f"```pycon\n{found[0]}\n```", text or "")


def _signature(name: str, value: Any) -> str:
    """Without the types, which the descriptions give in words."""
    signature = inspect.signature(value)
    bare = [x.replace(annotation=x.empty) for x in signature.parameters.values()]
    return f"```text\n{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}\n```"


def _described_fields(kind: type) -> dict[str, str]:
    owners = [base for base in reversed(kind.__mro__) if dataclasses.is_dataclass(base)]
    found = (x for base in owners for x in docstring_parser.parse_from_object(base).params)
    return {x.arg_name: x.description for x in found if x.description}


def _flags(kind: type) -> str:
    def rows() -> Iterator[tuple[str, ...]]:
        meanings = _described_fields(kind)
        for field in dataclasses.fields(kind):
            markers = typing.get_args(field.type)
            if dataclasses.is_dataclass(field.default) or tyro.conf.Suppress in markers:
                continue
            name = "--" + field.name.replace("_", "-")
            if tyro.conf.Positional in markers:
                name = field.name.upper()
            default = "" if field.default in (None, ()) else f"`{field.default}`"
            default = "required" if field.default is dataclasses.MISSING else default
            yield f"`{name}`", default, meanings.get(field.name, "")

    return _table(("Argument", "Default", "Meaning"), rows())


def _commands() -> Iterator[str]:
    yield "# Commands and settings"
    yield (
        "Each flag of `samebits train` is also a key of its config file and an argument of "
        "`samebits.finetune`, with underscores in place of dashes. A setting that is true by default, or "
        "that the run chooses, has two flags, such as `--remat` and `--no-remat`."
    )
    for name, command in COMMANDS.items():
        yield from (f"## samebits {name}", inspect.getdoc(command) or "", _flags(command))
        for group in (
            type(x.default) for x in dataclasses.fields(command) if dataclasses.is_dataclass(x.default)
        ):
            if group is samebits.DataOptions:
                yield "It also takes the [data options](#data-options)."
            else:
                yield from (f"**{inspect.getdoc(group)}**", _flags(group))
    yield from ("## Data options", inspect.getdoc(samebits.DataOptions) or "", _flags(samebits.DataOptions))


def _function(name: str, function: Any) -> Iterator[str]:
    doc = docstring_parser.parse(function.__doc__, docstring_parser.DocstringStyle.GOOGLE)
    yield from (f"## {name}", _signature(name, function), _prose(doc.description))
    if doc.params:
        yield _table(("Argument", "Meaning"), ((f"`{x.arg_name}`", x.description) for x in doc.params))
    if doc.returns:
        yield f"**Returns:** {_prose(doc.returns.description)}"
    yield from (f"**Raises `{x.type_name}`:** {_prose(x.description)}" for x in doc.raises)


def _public() -> Iterator[tuple[str, Any]]:
    for module in (samebits, samebits.quant, samebits.data):
        yield from ((f"{module.__name__}.{name}", getattr(module, name)) for name in module.__all__)


def _functions() -> Iterator[str]:
    yield "# Python functions"
    for name, value in _public():
        if inspect.isfunction(value):
            yield from _function(name, value)


def _formats() -> Iterator[str]:
    yield "# Formats"
    yield "Each is a class in `samebits.quant`, and a name in a [recipe file](../reference.md#recipe-files)."
    for _, value in _public():
        if inspect.isclass(value) and issubclass(value, Format) and not inspect.isabstract(value):
            yield from (
                f"## {value.__name__}",
                _signature(value.__name__, value),
                _prose(inspect.getdoc(value)),
            )


def pages() -> dict[Path, str]:
    """Each page's text, by its path."""
    parts = {"commands.md": _commands(), "formats.md": _formats(), "python.md": _functions()}
    return {FOLDER / name: "\n\n".join(map(str.strip, [_NOTICE, *own])) + "\n" for name, own in parts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
