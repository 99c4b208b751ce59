"""An export's folder: where it may go, its manifest, and whether its files are still as they were written."""

import dataclasses
from pathlib import Path

from flax import nnx

from samebits import output
from samebits.errors import InputError, some
from samebits.models import carried
from samebits.models.base import Model, Origin
from samebits.progress import bar
from samebits.storage import manifest, run_folder
from samebits.storage.loading import is_float_checkpoint, read_from
from samebits.storage.sources import float_original
from samebits.targets.base import Check, ExportOptions, Target, Written


def check_place(out: Path, like: Path | None, model: nnx.Module) -> None:
    """Refuses an `out` that holds anything but an earlier export, or that the export is made from."""
    origin, place = model.origin if isinstance(model, Model) else Origin(), read_from(model)
    for name in filter(None, (like, origin.source, origin.deployed, place, *run_folder.inputs_of(place))):
        source = Path(str(name)).expanduser()
        if source.exists() and source.resolve().is_relative_to(out.resolve()):
            raise InputError(
                f"{out}: would overwrite {source}, which the export is made from; choose another place"
            )
    if like is not None and out.resolve().is_relative_to(like.resolve()):
        raise InputError(f"{out}: lies inside --like; choose a place outside it")
    manifest.check_replaceable(out, "export")


def write(model: nnx.Module, out: Path, target: Target, options: ExportOptions) -> Written:
    """Writes the target's files and the manifest, whole or not at all."""
    shipped, notes = _as_shipped(model, target) if isinstance(model, Model) else (model, ())
    with bar(f"Writing {out.name}"), output.staged(out) as new:
        written = target.write(shipped, new, options)
        hashes = manifest.file_hashes(new)
        manifest.write(new, "export", model, target=target.name, untouched=written.untouched, files=hashes)
    return dataclasses.replace(written, notes=(*notes, *written.notes))


def _as_shipped(model: Model, target: Target) -> tuple[Model, tuple[str, ...]]:
    """A copy of the model with only what the target stores, and notes on what is left out."""
    copy, named = nnx.clone(model), carried.parts_named_in(model.assets)
    # Format version 1 kept a run's language out of the generation settings, where clients look for it.
    if any(model.options().values()):
        copy.set_options(language=None, task=None, train_batch_norm=False)
    # A run of an earlier release does not hold the parts that its checkpoint carried.
    if set(named) & set(target.carries) and not model.carried and not is_float_checkpoint(model):
        original = float_original(model.origin, f"Only the float checkpoint has {' and '.join(named)}.")
        copy.carried = model.carried if original is None else original.carried
    had, copy.carried = {*named, *copy.carried.parts}, copy.carried.only(target.carries)
    if not (lost := [part for part in carried.PARTS if part in had and part not in copy.carried.parts]):
        return copy, ()
    copy.assets = carried.assets_without(copy.assets, lost)
    return copy, (f"The {target.name} export leaves out {' and '.join(lost)}.",)


def check_files(folder: Path, hashes: dict[str, str] | None) -> Check:
    if hashes is None:
        return Check("files", None, f"no {manifest.NAME} with hashes to compare")
    if changed := manifest.changed_files(folder, hashes):
        return Check("files", False, f"changed or missing since the export: {some(changed)}")
    return Check("files", True, f"all {len(hashes)} are as they were written")
