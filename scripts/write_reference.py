"""Writes the pages under `docs/reference/` from the source's signatures and docstrings.

python -m scripts.write_reference
"""

import dataclasses
import importlib
import inspect
import re
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import docstring_parser
import tyro

import samebits
from samebits import models, targets
from samebits.cli.commands import COMMANDS
from samebits.data import entries
from samebits.quant import Format

FOLDER = Path(__file__).resolve().parents[1] / "docs" / "reference"
_NOTICE = "<!-- Written by `make reference`. Change the docstrings, not this file. -->"
_FORMAT_METHODS = (
    *("fit", "encode", "decode", "size_in_bits"),
    *("round_column", "column_rounder", "inputs_per_group", "fit_weighted"),
)
"""Those that a user's own format may define. The others are private."""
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


def _class(kind: type) -> Iterator[str]:
    yield from (f"## {kind.__name__}", _signature(kind.__name__, kind), _prose(inspect.getdoc(kind)))


def _formats() -> Iterator[str]:
    yield "# Recipes and formats"
    yield "Each format is a class in `samebits.quant`, and a name in a [recipe file](../files.md#recipes)."
    yield from (*_class(samebits.Recipe), *_class(samebits.Rule))
    for _, value in _public():
        if inspect.isclass(value) and issubclass(value, Format) and not inspect.isabstract(value):
            yield from _class(value)
    methods = (getattr(Format, name) for name in _FORMAT_METHODS)
    rows = (
        (f"`{x.__name__}({', '.join(list(inspect.signature(x).parameters)[1:])})`", x.__doc__)
        for x in methods
    )
    yield from ("## Your own format", _prose(inspect.getdoc(Format)), _table(("Method", "Meaning"), rows))


def _about(module: str) -> str:
    return _prose(inspect.getdoc(importlib.import_module(f"samebits.{module}")))


def _rules(module: str) -> str:
    """The docstring without its first sentence, which says what the module is."""
    return _about(module).partition("\n\n")[2]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _presets() -> Iterator[str]:
    yield from (
        "# Presets",
        "`none` keeps every weight in float32. Any other preset begins with its target's name.",
    )
    for target in targets.all_targets():
        yield f"## {target.name}"
        if target.presets:
            yield from (_listed(target.presets), _about(f"targets.{target.name.replace('-', '_')}.presets"))
        own = ", and your own" * ("example" in target.options)
        yield f"This target takes the [models](models.md) {_listed(target.families)}{own}."
        if target.tokenizer_quirks:
            yield f"{target.tokenizer_quirks}. A run for this target does the same."


def _models() -> Iterator[str]:
    yield "# Models"
    yield (
        "`new:FAMILY` and `samebits.create` make a model with random weights. The key `architecture` of a "
        "run's config file has those of the fields below that differ from their defaults."
    )
    for name in models.FAMILIES:
        family = models.family(name)
        config, meanings = family.config_type, _described_fields(family.config_type)
        rows = (
            (f"`{x.name}`", f"`{x.default}`", meanings.get(x.name, "")) for x in dataclasses.fields(config)
        )
        yield from (f"## {name}", _prose(inspect.getdoc(family)), _prose(inspect.getdoc(config)))
        yield _table(("Field", "Default", "Meaning"), rows)


def _data() -> Iterator[str]:
    columns = (
        f"The audio's column is the first of {_listed(entries.AUDIO_COLUMNS)}. "
        f"The transcript's is one of {_listed(entries.TEXT_COLUMNS)}."
    )
    sections = {
        "Files of text": [_rules("data.text_files")],
        "Rows of text": [_rules("data.text_rows")],
        "Chat templates": [_rules("data.chat")],
        "Windows of tokens": [_rules("data.text_windows")],
        "MIDI": [_rules("data.midi")],
        "Speech listings": [_rules("data.listings"), columns],
        "Parts of a recording": [_rules("data.spans")],
        "Audio": [_rules("data.audio")],
        "Scores of a language model": [_rules("tasks.language.scores")],
        "Scores of a speech model": [_rules("tasks.speech.scores")],
    }
    yield "# Data and scores"
    for title, paragraphs in sections.items():
        yield from (f"## {title}", *paragraphs)


def pages() -> dict[Path, str]:
    """Each page's text, by its path."""
    parts = {
        "commands.md": _commands(),
        "data.md": _data(),
        "formats.md": _formats(),
        "models.md": _models(),
        "presets.md": _presets(),
        "python.md": _functions(),
    }
    return {FOLDER / name: "\n\n".join(map(str.strip, [_NOTICE, *own])) + "\n" for name, own in parts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
