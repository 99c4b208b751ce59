"""An export's folder: where it may go, its manifest, and whether its files are still as they were written."""

import dataclasses
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from flax import nnx

from samebits import files, output, schema
from samebits.errors import InputError, some
from samebits.layers import foreign
from samebits.layers.apply import adopt, recipe_of
from samebits.layers.slots import site_states, slots
from samebits.models import carried
from samebits.models.base import Model, Origin, SpeechModel
from samebits.progress import bar
from samebits.quant.format import Encoded
from samebits.quant.half import Float16
from samebits.quant.recipe import Recipe
from samebits.storage import manifest, origins, run_folder
from samebits.storage.loading import is_float_checkpoint, read_from
from samebits.storage.sources import float_original
from samebits.targets import target_for
from samebits.targets.base import Check, ExportOptions, Target, Written
from samebits.targets.recipes import preset_target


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


def trained_for(model: nnx.Module) -> str | None:
    """The target of the run that the model was read from, unless another target's recipe has been put on."""
    place, recipe = read_from(model), recipe_of(model)
    stored = place and manifest.read(place, "model")
    if not stored or (target_for(model) and recipe != schema.build(Recipe, stored.get("recipe"))):
        return None
    return run_folder.target_of(place) or preset_target(run_folder.recipe_name(place))


def write(
    model: nnx.Module, out: Path, target: Target, options: ExportOptions, *, decoded: bool = False
) -> Written:
    """Writes the target's files and the manifest, whole or not at all."""
    shipped: nnx.Module
    if isinstance(model, Model):
        shipped, notes = _as_shipped(model, target, options)
    else:
        shipped, notes = nnx.clone(model), []
        foreign.add_slots(shipped)
    if decoded:
        _decode_unstorable(shipped, target)
    target.check_model(shipped)
    single = target.single_file if Path(target.single_file or "").suffix == out.suffix.lower() else None

    def describe(place: Path, hashes: dict[str, str]) -> None:
        manifest.write(
            place, "export", shipped, target=target.name, untouched=written.untouched, files=hashes
        )

    with bar(f"Writing {out.name}"), output.staged(out) as new:
        written = target.write(shipped, new, options)
        if single:
            folder = new.rename(new.with_name(f"{new.name}.folder"))
            (folder / single).rename(new)
        else:
            describe(new, manifest.file_hashes(new))
    if single:
        describe(out, {out.name: files.sha256(out)})
    return dataclasses.replace(written, notes=(*notes, *written.notes))


def _decode_unstorable(copy: nnx.Module, target: Target) -> None:
    """Makes those weights float32 or, for a target that has none, float16 if that changes no value."""
    by_path, recipe = slots(copy), recipe_of(copy)
    odd = [slot for slot in target.unstorable(copy, by_path.values()) if slot.format is not None]
    own_heads = {slot.weight for slot in by_path.values() if slot.is_head and not slot.is_alias}
    for slot in (slot for slot in odd if slot.weight in own_heads):
        raise InputError(
            f"{slot.path}: a tied head and a table of different formats cannot be written decoded"
        )
    tensors = {path: slot.encoded() for path, slot in by_path.items() if not slot.is_alias}
    for slot in odd:
        tensors[slot.path] = Encoded(None, values := slot.value())
        slot.weight.quantizer = nnx.data(None)
        if any(target.unstorable(copy, [slot])):
            if not np.array_equal(narrow := values.astype(np.float16), values):
                raise InputError(f"{slot.path}: {target.name} has only float16, which would round its values")
            half = slot.for_whole(Float16())
            tensors[slot.path] = Encoded(half, narrow.view(np.uint16), half.fit(jnp.asarray(values)))
    if odd:
        adopt(copy, tensors, recipe, site_states(copy))


def _as_shipped(model: Model, target: Target, options: ExportOptions) -> tuple[Model, list[str]]:
    """A copy with no local path and only what the target stores, and notes on what is left out."""
    copy, named = nnx.clone(model), carried.parts_named_in(model.assets)
    # Format version 1 kept a run's language out of the generation settings, where clients look for it.
    if any(model.options().values()):
        copy.set_options(language=None, task=None, train_batch_norm=False)
    # A run of an earlier release does not hold the parts that its checkpoint carried.
    if set(named) & set(target.carries) and not model.carried and not is_float_checkpoint(model):
        original = float_original(model.origin, f"Only the float checkpoint has {' and '.join(named)}.")
        copy.carried = model.carried if original is None else original.carried
    copy.origin, copy.assets = origins.to_ship(copy.origin), origins.without_paths(copy.assets)
    had, copy.carried = {*named, *copy.carried.parts}, copy.carried.only(target.carries)
    notes = []
    if lost := [part for part in carried.PARTS if part in had and part not in copy.carried.parts]:
        copy.assets = carried.assets_without(copy.assets, lost)
        notes.append(f"The {target.name} export leaves out {' and '.join(lost)}.")
    if (
        isinstance(copy, SpeechModel)
        and copy.padded_to
        and not (options.like or target.padded_to(copy, options))
    ):
        notes.append(
            f"The model hears the zeros that pad a clip to {copy.padded_to} frames; this export does not."
        )
        copy.hear_padding(None)
    return copy, notes


def check_files(folder: Path, hashes: dict[str, str] | None) -> Check:
    if hashes is None:
        return Check("files", None, f"no {manifest.NAME} with hashes to compare")
    if changed := manifest.changed_files(folder, hashes):
        return Check("files", False, f"changed or missing since the export: {some(changed)}")
    return Check("files", True, f"all {len(hashes)} are as they were written")
