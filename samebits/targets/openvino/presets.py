"""The `openvino-*` recipes, which round as NNCF and `optimum-cli export openvino` do.

`openvino-int4` has symmetric groups of 128, and `openvino-int8` an asymmetric range for each row.
Convolutions are int8. A speech model's decoder stays in float and is frozen, except under
`openvino-int4-full`. `openvino-w8a8` has static activations.
"""

import dataclasses
import functools

from flax import nnx

from samebits.errors import InputError
from samebits.layers.slots import slots
from samebits.models.base import SpeechModel
from samebits.quant.format import Format, Shape
from samebits.quant.half import Float16
from samebits.quant.nncf import NNCFInt
from samebits.quant.recipe import Kind, Recipe, Rule, assign, rules_for
from samebits.targets import static

_INT4 = NNCFInt(bits=4, symmetric=True, group_size=128)
_INT8 = NNCFInt(bits=8, symmetric=False)


def _preset(model: nnx.Module, *, matrices: Format, with_head: bool) -> Recipe:
    is_speech, head = (True, model.head_modules()) if isinstance(model, SpeechModel) else (False, [])
    if with_head and is_speech and not head:
        raise InputError(
            "openvino-int4-full is for a model with a decoder; use openvino-int4 on a bare encoder"
        )
    scope = "encoder" if is_speech and not with_head else "*"
    by_path = slots(model)
    present = {slot.kind for path, slot in by_path.items() if scope == "*" or path.startswith("encoder.")}
    formats: dict[Kind, Format] = {"conv": _INT8, "linear": matrices, "embedding": matrices}
    # A tied head has no format of its own, and so shares its table's codes.
    rules = [Rule(path, None) for path, slot in by_path.items() if slot.is_head and scope == "*"]
    rules += [Rule(scope, format, kinds=(kind,)) for kind, format in formats.items() if kind in present]
    usual = {
        path: rule.format for path, rule in assign(rules, {p: s.kind for p, s in by_path.items()}).items()
    }
    if (fitted := {path: _fitted(format, by_path[path].shape) for path, format in usual.items()}) != usual:
        rules = rules_for(dict.fromkeys(by_path) | fitted)
    return Recipe(rules, frozen=() if with_head else head)


def _fitted(format: Format | None, shape: Shape) -> Format | None:
    """Rows that 128 does not divide get groups of 64 or 32, as under NNCF's fallback mode `adjust`."""
    if format != _INT4:
        return format
    return dataclasses.replace(_INT4, group_size=next((n for n in (128, 64, 32) if shape[1] % n == 0), 128))


def choices(model: nnx.Module) -> dict[str, list[Format | None]]:
    """The formats that a plan may choose from.

    What NNCF writes for each kind of weight, and float16. A speech model's decoder is left out.
    """
    narrow = [NNCFInt(symmetric=s, group_size=size) for s in (True, False) for size in (32, 64, 128, None)]
    by_kind: dict[Kind, list[Format | None]] = {
        "linear": [*narrow, _INT8, Float16()],
        "embedding": [*narrow, _INT8, Float16()],
        "conv": [_INT8, Float16()],
        "vector": [Float16(), None],
    }
    scope = "encoder." if isinstance(model, SpeechModel) else ""
    planned = {
        path: slot for path, slot in slots(model).items() if path.startswith(scope) and not slot.is_head
    }
    return {path: by_kind[slot.kind] for path, slot in planned.items() if len(slot.shape) > 1}


PRESETS = {
    "openvino-int4": functools.partial(_preset, matrices=_INT4, with_head=False),
    "openvino-int8": functools.partial(_preset, matrices=_INT8, with_head=False),
    "openvino-int4-full": functools.partial(_preset, matrices=_INT4, with_head=True),
    "openvino-w8a8": functools.partial(static.recipe, runtime="openvino", matrices=static.INT8),
}
