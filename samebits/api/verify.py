"""`verify`: proof that an export holds the model's bits and computes what the model computes."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from samebits import files
from samebits.api.export import sample_inputs
from samebits.errors import InputError, some
from samebits.layers.slots import Slot, slots
from samebits.models.base import Model, SpeechModel
from samebits.progress import bar, track
from samebits.quant.format import same_bits
from samebits.quant.recipe import matches
from samebits.storage import hub, manifest
from samebits.storage.loading import target_of
from samebits.targets.base import Check
from samebits.tasks.setup import ModelLike, as_model
from samebits.train.config import DataOptions

_BATCHES = 2


@dataclasses.dataclass(frozen=True)
class Verification:
    checks: tuple[Check, ...]

    @property
    def passed(self) -> bool:
        return all(check.passed is not False for check in self.checks)

    def __bool__(self) -> bool:
        return self.passed


def verify(
    path: files.PathLike,
    against: ModelLike | None = None,
    data: files.PathLike | None = None,
    *,
    options: DataOptions | None = None,
) -> Verification:
    """Checks an export: its files against their recorded hashes, every stored tensor against the model's,
    and its outputs in the target's runtime against the model's forward pass.

    Without `against`, the model is the export itself, read back. Without `data`, inputs are random.
    """
    path = hub.locate(Path(path))
    target = target_of(path)
    if target is None:
        raise InputError(
            f"{path}: is a saved model or a run, not an export; write one with `samebits export`"
        )
    description = manifest.read(path, "export") or {}
    checks = [_check_files(path, description.get("files"))]
    given = None if against is None else as_model(against)
    try:
        stored = as_model(path)
    except InputError as error:
        if checks[0].passed is False:
            return Verification((*checks, Check("tensors", False, str(error))))
        raise
    if given is None:
        checks.append(Check("tensors", None, "not compared with a model: pass --against"))
    else:
        checks.append(_check_tensors(stored, given, description.get("untouched", ()), target.stores_codes))
        if not _same_shapes(stored, given):
            return Verification(tuple(checks))
    model = stored if given is None else given
    del stored
    batches = sample_inputs(model, None if data is None else Path(data), options or DataOptions(), _BATCHES)
    with bar("Comparing the outputs"), jax.default_matmul_precision("highest"):
        checks += target.check(path, model, batches)
    return Verification(tuple(checks))


def _check_files(folder: Path, hashes: dict[str, str] | None) -> Check:
    if hashes is None:
        return Check("files", None, f"no {manifest.NAME} with hashes to compare")
    if changed := manifest.changed_files(folder, hashes):
        return Check("files", False, f"changed or missing since the export: {some(changed)}")
    return Check("files", True, f"all {len(hashes)} are as they were written")


def _same_shapes(stored: Model, model: Model) -> bool:
    ours = slots(model)
    shared = [(slot, ours[path]) for path, slot in slots(stored).items() if path in ours]
    return stored.family == model.family and all(a.shape == b.shape for a, b in shared)


def _check_tensors(stored: Model, model: Model, untouched: Sequence[str], with_codes: bool) -> Check:
    if stored.family != model.family:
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
    left_behind = (
        set(model.head_paths()) if isinstance(model, SpeechModel) and not model.head_has_changed() else set()
    )
    faults += [f"{path} is not in the export" for path in absent if path not in left_behind]
    if faults:
        return Check("tensors", False, some(faults, separator="; "))
    count = sum(not theirs[path].is_alias for path in compared)
    rest = f"; the model's {len(absent)} untrained head tensors were not written" if absent else ""
    return Check("tensors", True, f"all {count} equal the model's, bit for bit{rest}")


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
        if not same_bits((a.codes, theirs.format.stored(a.state)), (b.codes, theirs.format.stored(b.state))):
            return "has the same values in other codes or scales"
    return None
