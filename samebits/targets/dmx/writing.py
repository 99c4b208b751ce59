"""The config of a model: a new one in the current grammar, or the user's own with the model's formats."""

from collections.abc import Mapping
from typing import Any

from samebits.errors import InputError, some
from samebits.quant.block import Blocked
from samebits.quant.cast import Cast
from samebits.targets.dmx.config import LISTS, SINGLES, URL, Config
from samebits.targets.dmx.document import Tagged
from samebits.targets.dmx.modules import INPUTS, Casts, Module

Document = dict[str, dict[str, Any]]


def new_config(modules: Mapping[str, Module], casts: Casts, urls: Mapping[str, str]) -> Document:
    """A config for the model, in the current grammar.

    It has no `instance_of`: dmx-compressor 0.1.11 does not use that key, and fails to load its tag.
    """
    document = {}
    for path, module in modules.items():
        keys = [*LISTS, *(f"{c}_format" for c in module.places if c not in (*INPUTS, "output"))]
        fields = _filled(dict.fromkeys(keys), module, casts.get(path, {}), with_axis=False)
        document[module.name] = dict(sorted((fields | ({URL: urls[path]} if path in urls else {})).items()))
    return document


def config_like(like: Config, casts: Casts, urls: Mapping[str, str]) -> Document:
    """The config `like` with the model's formats.

    It keeps the names, the order and the keys, and adds only keys that the model needs.
    """
    if missing := [path for path in casts if path not in like.entries]:
        raise InputError(
            f"{like.path}: lacks {some(missing)}, which the model casts; add that, or drop --like"
        )
    document, legacy, with_axis = {}, like.is_legacy, like.names_axes
    for path, entry in like.entries.items():
        own, fields = casts.get(path, {}), dict(entry.fields)
        if with_axis and "weight_storage" in own and "weight_storage" not in entry.casts:
            raise InputError(f"{like.path}: its grammar has no storage format, which {path} has; drop --like")
        for cast in (cast for cast in own if cast not in entry.casts):
            side = "input_formats" if cast in INPUTS else "output_formats" if cast == "output" else None
            fields.setdefault(side if side and (side in fields or not legacy) else f"{cast}_format", None)
        fields = _filled(fields, entry.module, own, with_axis=with_axis)
        if path in urls:
            fields[URL] = urls[path]
        else:
            fields.pop(URL, None)
        document[entry.name] = fields
    return document


def _filled(
    fields: dict[str, Any], module: Module, own: Mapping[str, Cast], *, with_axis: bool
) -> dict[str, Any]:
    def tagged(cast: str) -> Tagged:
        return Tagged("!Format", _name(own[cast], module, cast, with_axis) if cast in own else "SAME")

    filled = {}
    for key, value in fields.items():
        if key in SINGLES:
            value = tagged(SINGLES[key])
        elif key in LISTS:
            casts = module.inputs if key == "input_formats" else ["output"]
            value = (
                {f"{c}_cast": tagged(c) for c in casts} if isinstance(value, dict) else [*map(tagged, casts)]
            )
        filled[key] = value
    return filled


def _name(format: Cast, module: Module, cast: str, with_axis: bool) -> str:
    if not isinstance(format, Blocked):
        return str(format)
    axis = module.block_axis(cast)
    if not with_axis and format.axis != axis:
        raise InputError(
            f"{module.places[cast]}: has blocks along axis {format.axis}, and the current grammar only along "
            f"{axis}; change the recipe, or give --like a config in the grammar of 2024"
        )
    return format.name(with_axis=with_axis)
