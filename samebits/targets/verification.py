"""Comparing the tensors that an export stores with a model's, bit for bit."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from flax import nnx

from samebits.errors import some
from samebits.layers.slots import Slot, plain_parameters, site_states, slots
from samebits.models.base import Model
from samebits.models.carried import parts_named_in
from samebits.progress import track
from samebits.quant.format import same_bits
from samebits.quant.recipe import matches
from samebits.targets.base import Check


@dataclasses.dataclass(frozen=True)
class Verification:
    """What `samebits.verify` returns. It is true if no check failed."""

    checks: tuple[Check, ...]

    @property
    def passed(self) -> bool:
        return all(check.passed is not False for check in self.checks)

    def __bool__(self) -> bool:
        return self.passed


def same_shapes(stored: Model, model: Model) -> bool:
    ours = slots(model)
    shared = [(slot, ours[path]) for path, slot in slots(stored).items() if path in ours]
    return stored.family == model.family and all(a.shape == b.shape for a, b in shared)


def check_tensors(stored: nnx.Module, model: nnx.Module, untouched: Sequence[str], with_codes: bool) -> Check:
    if isinstance(stored, Model) and isinstance(model, Model) and stored.family != model.family:
        return Check("tensors", False, f"the export is a {stored.family} model, not a {model.family}")
    theirs, ours = slots(stored), slots(model)
    compared = [path for path in theirs if not any(matches(pattern, path) for pattern in untouched)]
    faults = [
        f"{path} {fault}"
        for path in track(compared, "Comparing the tensors")
        if (fault := _fault(theirs[path], ours.get(path), with_codes))
    ]
    # Only a speech model's head may be left behind, and only as it came.
    absent = [path for path in ours if path not in theirs or path not in compared]
    left_behind = model.head_paths() if isinstance(model, Model) and not model.head_has_changed() else []
    plain, wanted = plain_parameters(stored), plain_parameters(model)
    faults += [
        f"{path} differs"
        for path, x in plain.items()
        if path not in wanted or not same_bits(x[...], wanted[path][...])
    ]
    faults += [f"{path} is not in the export" for path in absent if path not in left_behind]
    faults += _site_faults(stored, model) if with_codes else []
    if isinstance(stored, Model) and isinstance(model, Model) and not with_codes:
        faults += _carried_faults(stored, model)
    if faults:
        return Check("tensors", False, some(faults, separator="; "))
    count = sum(not theirs[path].is_alias for path in compared) + len(plain)
    rest = f"; the model's {len(absent)} untrained head tensors were not written" if absent else ""
    ranges = f", and so do the scales and zero points of {n} sites" if (n := len(site_states(stored))) else ""
    return Check("tensors", True, f"all {count} equal the model's, bit for bit{ranges}{rest}")


def _site_faults(stored: nnx.Module, model: nnx.Module) -> list[str]:
    theirs, ours, faults = site_states(stored), site_states(model), []
    for path in {**ours, **theirs}:
        found, wanted = (x[path].format if path in x else "float" for x in (theirs, ours))
        if found != wanted:
            faults.append(f"{path} is {found}, not {wanted}")
        elif not same_bits(theirs[path].state, ours[path].state):
            faults.append(f"{path} has another scale, zero point or smoothing")
    return faults


def _carried_faults(stored: Model, model: Model) -> list[str]:
    """Compares each of the model's carried parts that a checkpoint has, or that its config names."""
    parts = {*stored.carried.parts, *parts_named_in(stored.assets)}.intersection(model.carried.parts)
    differing = (part for part in sorted(parts) if stored.carried.only([part]) != model.carried.only([part]))
    return [f"the tensors of {part} are not the model's" for part in differing]


def _fault(theirs: Slot, ours: Slot | None, with_codes: bool) -> str | None:
    if ours is None:
        return "is not in the model"
    if theirs.shape != ours.shape:
        return f"has shape {list(theirs.shape)}, not {list(ours.shape)}"
    found, wanted = (s.value() if with_codes else s.checkpoint_value() for s in (theirs, ours))
    # A runtime that casts stored values again has no codes, and some of its casts drop the sign of a zero.
    recast = theirs.quantizer is not None and theirs.quantizer.mode == "refit"
    if recast:
        found, wanted = found + np.float32(0), wanted + np.float32(0)
    if not same_bits(found, wanted):
        count = np.count_nonzero(found.view(np.uint32) != wanted.view(np.uint32))
        hint = " (the model is float here: is it the right one?)" if theirs.format and not ours.format else ""
        return f"differs in {count} of {found.size} values{hint}"
    if with_codes and not recast and theirs.format is not None and theirs.format == ours.format:
        a, b = theirs.encoded(), ours.encoded()
        stored = theirs.for_whole(theirs.format).stored
        if not same_bits((a.codes, stored(a.state)), (b.codes, stored(b.state))):
            return "has the same values in other codes or scales"
    return None
