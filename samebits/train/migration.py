"""Resuming runs of format versions 1 and 2 as they began. Their next checkpoint is of the present version."""

import dataclasses
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

from samebits import schema
from samebits.layers.variables import variables
from samebits.models.base import LanguageModel
from samebits.quant.recipe import Recipe
from samebits.storage import arrays
from samebits.train import devices
from samebits.train.config import TrainConfig
from samebits.train.progress import Progress
from samebits.train.record import Begun
from samebits.train.stages import Calibrate, Choices, Facts, Stage, Steps, choose_stages
from samebits.train.state import TrainState, flatten, unflatten

_SEQUENCE_LENGTH = 256


def add_sequence_length(begun: Begun, model: nnx.Module, teacher: nnx.Module | None) -> None:
    """Gives an old run the one length at which its version cut all rows, conversations too."""
    limits = [x.max_positions for x in (model, teacher) if isinstance(x, LanguageModel)]
    if begun.stages is None and limits and begun.config["sequence_length"] is None:
        begun.config["sequence_length"] = min(_SEQUENCE_LENGTH, *limits)


def recipe(given: Recipe) -> Recipe:
    """Gives a recipe its old meaning, in which a tied head without a format shares its table's codes."""
    return dataclasses.replace(given, tied_head="shared")


def choices(config: TrainConfig, facts: Facts, begun: Begun) -> Choices:
    """Works out the stages of an old run.

    Those versions stored no stages and no chosen `distill`. They chose as if no data had answers.
    """
    facts = dataclasses.replace(facts, has_answers=False, has_narrow_codes=False)
    begun.config["distill"] = choose_stages(schema.build(TrainConfig, begun.config), facts).config.distill
    return choose_stages(config, facts)


def lacks_guided_rounding(progress: Progress, stages: Sequence[Stage]) -> bool:
    """True for a version 1 checkpoint of step 0, which was stored before its guided rounding."""
    is_wanted = len(stages) > 1 and isinstance(stages[0], Calibrate) and stages[0].guided
    return is_wanted and progress.guided is False and progress.step == 0


def current_progress(progress: Progress, stages: Sequence[Stage]) -> Progress:
    """Brings an old run's progress up to date.

    Version 2 could take a float step under step 0's scales for the best. The next score replaces it.
    """
    in_float = max((x.stop for x in stages if isinstance(x, Steps) and not x.quantized), default=0)
    is_stale = progress.guided is not None and (progress.best_step or 0) < in_float
    return dataclasses.replace(progress, guided=None, best_step=None if is_stale else progress.best_step)


def read_optimizer(folder: Path, model: nnx.Module, like: TrainState) -> optax.OptState:
    """Version 1's state of the default optimizer, from a list: the count, then Adam's two moments.

    The moments are in the order of the model's graph. They may include those of weights that do not learn.
    """
    with tempfile.TemporaryDirectory() as scratch:
        # Under a path with brackets, version 1 wrote the shards and left out their common index.
        if unmerged := not (folder / "manifest.ocdbt").is_file() and folder.is_dir():
            folder = shutil.copytree(folder, Path(scratch, folder.name))
        with arrays.restoring(folder) as path:
            handler = ocp.PyTreeCheckpointHandler()
            if unmerged:
                handler.finalize(path)
            wanted = [ocp.RestoreArgs(np.ndarray) for _ in handler.metadata(path).tree]
            count, *moments = handler.restore(path, args=ocp.args.PyTreeRestore(restore_args=wanted))
            paths = list(variables(model, nnx.Param))
            if len(moments) != 2 * len(paths):
                paths = [path for path in paths if path in like.params]
            names = [f"{moment}/{path}" for moment in ("mu", "nu") for path in paths]
            stored = {"count": count, **dict(zip(names, moments, strict=True))}
    # A name of ours begins with the transformation's place in the chain.
    leaves = {
        n: devices.put(stored[n.partition("/")[2]], x.sharding) for n, x in flatten(like.optimizer).items()
    }
    return unflatten(like.optimizer, leaves)
