"""A folder for dmx-compressor: a checkpoint, a config, and a state file for each module that has weights."""

import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from flax import nnx

from samebits import output
from samebits.errors import InputError, some
from samebits.layers.apply import apply_recipe, check_finite
from samebits.layers.slots import Slot, slots
from samebits.models.base import LanguageModel, Model, Origin
from samebits.quant.cast import Cast, recast
from samebits.quant.format import Format
from samebits.quant.recipe import Recipe
from samebits.targets import safetensors
from samebits.targets.base import Batch, Check, ExportOptions, Target, Written
from samebits.targets.dmx import checking, document, presets, states
from samebits.targets.dmx.config import Config, read_config
from samebits.targets.dmx.modules import Casts, casts_of, modules, recipe_for
from samebits.targets.dmx.writing import config_like, new_config
from samebits.targets.safetensors.target import checkpoint
from samebits.targets.safetensors.tensors import SINGLE, write_tensors

CONFIG = "config.yaml"


class DmxTarget(Target):
    name = "dmx"
    families = ("gpt2",)
    formats = (Cast,)
    options = ("like",)
    presets = {f"dmx-bfp{bits}": functools.partial(presets.block_float, bits=bits) for bits in (4, 8)}  # noqa: RUF012

    def plan_choices(self, model: Model) -> tuple[Recipe, dict[str, list[Format | None]]]:
        return presets.block_float(model, 4), presets.choices(model)

    def check_activations(self, model: nnx.Module) -> None:
        casts_of(model)  # It refuses any format that is not d-Matrix's, on weights too.

    def recognizes(self, path: Path) -> bool:
        # Other trainers leave a config.yaml beside their checkpoints too, so the name is not enough.
        return (path / CONFIG).is_file() and document.is_config(path / CONFIG)

    def read_recipe(self, path: Path, model: nnx.Module) -> Recipe | None:
        if not document.is_config(path):
            return None
        config = read_config(path, model)
        states.warn_left_out(config)
        return recipe_for(config.casts, model)

    def read(self, path: Path) -> Model:
        """As in the vendor's tools, a module's state file has precedence over the checkpoint."""
        model = safetensors.TARGET.read(path)
        model.origin = Origin()  # These are not the float weights that it began as.
        config = read_config(path / CONFIG, model)
        states.load_local(model, config)
        apply_recipe(model, recipe_for(config.casts, model))
        return model

    def write(self, model: Model, out: Path, options: ExportOptions) -> Written:
        casts, by_module, like = casts_of(model), modules(model), _read_like(options.like, model)
        if like is not None and like.casts and not casts:
            raise InputError(f"the model is float, and {like.path} is not; give that file to --recipe too")
        compose = (
            functools.partial(new_config, by_module) if like is None else functools.partial(config_like, like)
        )
        compose(casts, {})  # A config that cannot be written stops the export before the slow part.

        decoded, stored = {}, {}
        for path, slot in slots(model).items():
            decoded[path], stored[path] = _values(slot)
        table = checkpoint(model.family)
        self.write_assets(model, out)
        output.write_json(out / "config.json", table.write_config(model))
        write_tensors(out / SINGLE, dict(table.layout(model, None).write(decoded.__getitem__)))
        urls, home = {}, output.destination(out) / states.FOLDER
        for path, module in by_module.items():
            if module.parameters and (like is None or path in like.entries):
                tensors = {name: stored[place] for name, place in module.parameters.items()}
                urls[path] = (home / states.write_state(out / states.FOLDER, tensors)).as_uri()
        document.write(out / CONFIG, compose(casts, urls))

        notes = [] if like is None else _differences(like, casts)
        if unlisted := [path for path, module in by_module.items() if module.parameters and path not in urls]:
            notes.append(f"The config lacks {some(unlisted)}, so those weights are in {SINGLE} only.")
        if uncast := [path for path in stored if stored[path] is not decoded[path]]:
            notes.append(
                f"A second cast would move the values of {some(uncast, limit=2)}, so their state files hold "
                f"the weights before the cast. Give d-Matrix's tools the state files, not {SINGLE} alone."
            )
        return Written(notes=tuple(notes))

    def check(self, path: Path, model: Model, batches: Sequence[Batch]) -> list[Check]:
        assert isinstance(model, LanguageModel)
        config = read_config(path / CONFIG, model)
        return [
            _check_config(config, model),
            _check_checkpoint(path, model),
            *_report_stale_urls(config),
            *checking.run_vendor(config, model, batches),
        ]


def _read_like(like: Path | None, model: Model) -> Config | None:
    return None if like is None else read_config(like / CONFIG if like.is_dir() else like, model)


def _values(slot: Slot) -> tuple[np.ndarray, np.ndarray]:
    """For the checkpoint, and for the state file, from which the vendor's cast has to give the model's."""
    latent = check_finite(slot, np.asarray(slot.weight.unquantized()))
    format = slot.format
    if not isinstance(format, Cast):
        return latent, latent
    value, tied = check_finite(slot, slot.value()), slot.weight.tied_as is not None
    if not tied and np.array_equal(again := recast(format, value), value):
        return again, again
    if (tied and format.stochastic) or np.array_equal(recast(format, latent), value):
        return latent if tied else value, latent
    raise InputError(
        f"{slot.path}: d-Matrix fits its scales again at each call, and would not get the trained values of "
        f"{format} back; train with `state: refit` and a rounding that is not stochastic"
    )


def _differing(theirs: Casts, ours: Casts) -> list[str]:
    def flat(casts: Casts) -> set[tuple[str, Cast]]:
        return {(f"{path}.{cast}", format) for path, own in casts.items() for cast, format in own.items()}

    return sorted({place for place, _ in flat(theirs) ^ flat(ours)})


def _differences(like: Config, casts: Casts) -> list[str]:
    changed = _differing(like.casts, casts)
    return [
        f"The config has the model's formats, not those of {like.path}, at {some(changed, limit=3)}."
    ] * bool(changed)


def _check_config(config: Config, model: Model) -> Check:
    if changed := _differing(config.casts, casts_of(model)):
        return Check("config", False, f"has other formats than the model at {some(changed)}")
    return Check("config", True, f"has the model's {sum(map(len, config.casts.values()))} casts")


def _report_stale_urls(config: Config) -> list[Check]:
    found = states.local_files(config)
    if all(config.entries[path].url == file.resolve().as_uri() for path, file in found.items()):
        return []
    remedy = "before d-Matrix's tools read it, export it again to where it will stay"
    return [Check("state files", None, f"the config names them at another place than this folder; {remedy}")]


def _check_checkpoint(path: Path, model: Model) -> Check:
    """`read` prefers the state files, so the checkpoint beside them needs a comparison of its own."""
    theirs = slots(safetensors.TARGET.read(path))
    wrong = [
        place
        for place, slot in slots(model).items()
        if not slot.weight.tied_as and not np.array_equal(theirs[place].value(), slot.value())
    ]
    return Check(
        "checkpoint", not wrong, f"differs at {some(wrong)}" if wrong else "holds the model's values"
    )
