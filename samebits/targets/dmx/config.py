"""Reading a d-Matrix config, in the grammar of 2024 or the current one, and checking it against a model."""

import dataclasses
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flax import nnx

from samebits.data.bad_rows import BadRows
from samebits.errors import InputError, some, suggest
from samebits.quant.block import Blocked, BlockFloat, MXFloat, ScaledBlock
from samebits.quant.cast import Cast, Chained, Same
from samebits.quant.shorthand import parse_format
from samebits.targets.dmx import document
from samebits.targets.dmx.document import Table, Tagged
from samebits.targets.dmx.modules import CASTS, INPUTS, Casts, Module, modules, path_of

_log = logging.getLogger(__name__)

URL = "state_dict_url"
LISTS = ("input_formats", "output_formats")
SINGLES = {f"{cast}_format": cast for cast in CASTS}
LEGACY_KEYS = ("instance", *(f"{cast}_format" for cast in (*INPUTS, "output")))

# The settings that are implemented only where they change nothing: the tag, that value, and the feature.
_INERT = {
    "weight_sparseness": ("!Sparseness", "DENSE", "sparseness"),
    "approximation_function": ("!ApproximationFunction", "NONE", "approximation"),
    "smoothquant_scale_format": ("!Format", "SAME", "SmoothQuant"),
}
_TRANSFORMS = ("pre_input_transform", "pre_output_transform", "pre_weight_transform")
_KEYS = (*SINGLES, *LISTS, *_INERT, *_TRANSFORMS, "instance", "instance_of", URL)
_ACTIVATION_CLASSES = ("GELU", "NewGELU", "FastGELU", "ReLU")


@dataclasses.dataclass
class Entry:
    """One module of a config."""

    name: str
    module: Module
    fields: Table
    """As the file has them."""
    casts: dict[str, Cast] = dataclasses.field(default_factory=dict)
    names_axis: bool = False

    @property
    def url(self) -> str | None:
        return self.fields.get(URL)


@dataclasses.dataclass(frozen=True)
class Config:
    path: Path
    entries: dict[str, Entry]
    """By the path of the module."""

    @property
    def casts(self) -> Casts:
        found = {
            path: {cast: format for cast, format in entry.casts.items() if format != Same()}
            for path, entry in self.entries.items()
        }
        return {path: own for path, own in found.items() if own}

    @property
    def is_legacy(self) -> bool:
        return any(key in entry.fields for entry in self.entries.values() for key in LEGACY_KEYS)

    @property
    def names_axes(self) -> bool:
        """Whether blocks are written `{128,-1}`. Where there are none to go by, the keys decide."""
        if any(isinstance(format, Blocked) for own in self.casts.values() for format in own.values()):
            return any(entry.names_axis for entry in self.entries.values())
        return self.is_legacy


def read_config(path: Path, model: nnx.Module) -> Config:
    """Reads a config for this model. One error lists all that is wrong, each with its line."""
    table = document.read(path)
    if not isinstance(table, Table) or not table:
        raise InputError(f"{path}: is not a d-Matrix config, which has settings under each module's name")
    known, problems, entries = modules(model), BadRows(), dict[str, Entry]()
    for name, fields in table.items():
        with problems.row(f"{path}, line {table.lines[name]}: {name}"):
            module = _module(str(name), known, len(problems.messages))
            if module.path in entries:
                raise InputError(f"is the same module as {entries[module.path].name}; keep one of them")
            if not isinstance(fields, Table):
                raise InputError("needs settings, such as weight_format, under it")
            entries[module.path] = entry = Entry(name, module, fields)
            for key, value in fields.items():
                _read_setting(entry, key, value, problems, path)
    if len(problems.messages) > 1:
        listing = some(problems.messages, limit=12, separator="\n  ")
        raise InputError(f"the d-Matrix config has {len(problems.messages)} faults:\n  {listing}")
    if problems.messages:
        raise InputError(problems.messages[0])
    config = Config(path, entries)
    _warn_of_differences(config)
    return config


def _module(name: str, known: dict[str, Module], faults: int) -> Module:
    if (path := path_of(name)) in known:
        return known[path]
    if faults > 12:  # This one will only be counted, and suggestions are slow.
        raise InputError("the model has no such module")
    if layer := re.match(r"transformer\.h\.\d+\.", path):
        layers = {match[0] for other in known if (match := re.match(r"transformer\.h\.\d+\.", other))}
        if layers and layer[0] not in layers:
            raise InputError(
                f"the model has no such module, as it has {len(layers)} layers; use its own config"
            )
    raise InputError(f"the model has no such module; {suggest(name, (m.name for m in known.values()))}")


def _read_setting(entry: Entry, key: Any, value: Any, problems: BadRows, path: Path) -> None:
    def place(item: Any) -> str:
        line = item.line if isinstance(item, Tagged) else entry.fields.lines[key]
        return f"{path}, line {line}: {entry.name}: {key}"

    formats: list[tuple[str, Any]] = []
    with problems.row(place(value)):
        if key in SINGLES:
            formats = [(SINGLES[key], value)]
        elif key in LISTS:
            formats = list(_listed(entry.module.inputs if key == "input_formats" else ["output"], value))
        else:
            _check_other(entry.module, key, value)
    for cast, item in formats:
        with problems.row(place(item)):
            _add_cast(entry, cast, "SAME" if item is None else _text(item, "!Format"))


def _listed(casts: list[str], value: Any) -> Iterator[tuple[str, Any]]:
    names = {f"{cast}_cast": cast for cast in casts}
    if isinstance(value, list) and len(value) <= len(casts):
        yield from zip(casts, value, strict=False)
    elif isinstance(value, Table):
        for name, item in value.items():
            if name not in names:
                raise InputError(f"the module has no cast {name!r}; {suggest(str(name), names)}")
            yield names[name], item
    else:
        raise InputError(f"has to be a list with one format for each of: {', '.join(names)}")


def _text(value: Any, tag: str) -> str:
    if isinstance(value, Tagged) and value.tag == tag:
        return value.text
    if not isinstance(value, str):
        found = f"the tag {value.tag}" if isinstance(value, Tagged) else f"a {type(value).__name__}"
        raise InputError(f"expected {tag} and a name, found {found}")
    return value


def _check_other(module: Module, key: Any, value: Any) -> None:
    if key in _INERT:
        tag, inert, feature = _INERT[key]
        if value is not None and (text := _text(value, tag)) != inert:
            raise InputError(f"the {feature} setting {text!r} is not implemented; only {inert} is")
    elif key in _TRANSFORMS:
        if value:
            raise InputError("transforms ahead of a cast are not implemented; remove it")
    elif key in ("instance", "instance_of"):
        kind = _text(value, "!DmxModule")
        if kind not in (_ACTIVATION_CLASSES if module.kind == "GELU" else (module.kind,)):
            raise InputError(f"is {kind!r}, but this module of the model is a {module.kind}")
    elif key == URL:
        if not isinstance(value, str | None):
            raise InputError("has to be a URL")
    else:
        raise InputError(f"is not a setting of a module; {suggest(str(key), _KEYS)}")


def _add_cast(entry: Entry, cast: str, text: str) -> None:
    module = entry.module
    format = parse_format(text, module.block_axis(cast))
    if cast in entry.casts:
        raise InputError(f"the {cast} format is given twice, in both grammars; keep one")
    if cast not in module.places and format != Same():
        if (cast, module.kind) == ("bias", "Linear"):  # Configs give every Linear the same settings.
            return
        raise InputError(f"{module.kind} has no {cast} to cast to {text}; make it SAME")
    if isinstance(format, Blocked):
        rank = module.rank(cast)
        if not -rank <= format.axis < rank:
            raise InputError(f"{text} has blocks along axis {format.axis}, but the tensor has {rank} axes")
        if module.path == "lm_head" and rank == 3 and format.axis % rank != 2:
            raise InputError(f"{text}: the head scores a few tokens at a time, so its blocks need axis -1")
        entry.names_axis |= "," in text.rpartition("{")[2]
    entry.casts[cast] = module.canonical(cast, format)
    if entry.casts.get("weight_storage", Same()) != Same() and cast.startswith("weight"):
        Chained(entry.casts["weight_storage"], entry.casts.get("weight", Same()))  # It checks the pair.


def _warn_of_differences(config: Config) -> None:
    names_axes = config.names_axes
    for format in dict.fromkeys(format for own in config.casts.values() for format in own.values()):
        if isinstance(format, MXFloat) and format.axis != -1:
            _log.warning(
                "%s: dmx-compressor 0.1.11 puts the blocks of %s out of order; here they stay in place.",
                config.path,
                format,
            )
        if names_axes and (
            isinstance(format, ScaledBlock) or (isinstance(format, BlockFloat) and not format.symmetric)
        ):
            _log.warning(
                "%s: %s rounds as in dmx-compressor 0.1.11, which differs from the tools of 2024.",
                config.path,
                format,
            )
