"""A run's checkpoints, through Orbax's manager: written in the background, in shards, with checksums.

Each has two items. `model` is what `samebits.load` opens. `optimizer` has the rest of what resuming needs:
the optimizer's state, the progress and, where the model is a moving average, the parameters behind it.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp
from flax import nnx

from samebits import output, schema
from samebits.errors import InputError, some
from samebits.layers.variables import Tree
from samebits.models.base import Model
from samebits.storage import arrays, manifest, run_folder, saved_model
from samebits.train import migration, progress, signals
from samebits.train.progress import Progress
from samebits.train.state import TrainState, flatten, unflatten

_ITEMS = (run_folder.MODEL, run_folder.OPTIMIZER)


class Writer:
    """Keeps the last checkpoint. Another thread calls `on_commit` when one is whole on the disk."""

    def __init__(self, folder: Path, on_commit: Callable[[Progress], None]) -> None:
        self._handlers = {name: arrays.Handler() for name in _ITEMS}
        self._saving = Progress()
        options = ocp.CheckpointManagerOptions(
            max_to_keep=1,
            cleanup_tmp_directories=True,
            async_options=ocp.AsyncOptions(
                timeout_secs=24 * 3600, post_finalization_callback=lambda: on_commit(self._saving)
            ),
        )
        registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
        for name, handler in self._handlers.items():
            registry.add(name, ocp.args.PyTreeSave, handler)
        self.manager = ocp.CheckpointManager(folder, handler_registry=registry, options=options)

    def save(self, model: nnx.Module, state: TrainState | None, done: Progress) -> None:
        """Returns when the arrays may be written over. All processes call it. Step 0 has no `state`."""
        self.manager.wait_until_finished()
        self._saving = done = dataclasses.replace(done)
        for_model, for_optimizer = self._handlers.values()
        items = (
            for_model.arguments(
                saved_model.checkpoint_arrays(model),
                functools.partial(saved_model.describe_checkpoint, model),
            ),
            for_optimizer.arguments(
                flatten(None if state is None else _beside_model(state)),
                lambda folder: output.write_json(folder / progress.FILE, schema.plain(done)),
            ),
        )
        self.manager.save(
            done.step, args=ocp.args.Composite(**dict(zip(_ITEMS, items, strict=True))), force=True
        )


@contextlib.contextmanager
def writer(folder: Path, on_commit: Callable[[Progress], None]) -> Iterator[Writer]:
    """Yields a `Writer`. A checkpoint that was begun is finished, even if the block raises."""
    folder.mkdir(exist_ok=True)
    with arrays.for_orbax(folder) as path:
        opened = Writer(path, on_commit)
        try:
            yield opened
        finally:
            with signals.deferred():
                opened.manager.close()


def restore_model(run: Path, checkpoint: Path, model: nnx.Module) -> None:
    folder = checkpoint / run_folder.MODEL
    description = manifest.read(folder, "model") or {}
    if isinstance(model, Model) and "config" in description:
        then, now = (vars(x) for x in (schema.build(model.config_type, description["config"]), model.config))
        # An earlier release may have left the language unset, where this one takes it from the data.
        changes = [
            f"{name} was {then[name]!r}, and is now {value!r}"
            for name, value in now.items()
            if then[name] != value and not (then[name] is None and name in model.options())
        ]
        if changes:
            raise InputError(
                f"{run}: the model's config.json has changed: {some(changes, separator='; ')}. "
                "Restore it, or choose another --out"
            )
    saved_model.read(folder, description, model, trial=False)


def restore_optimizer(checkpoint: Path, model: nnx.Module, like: TrainState) -> tuple[Any, Tree | None]:
    """Reads the arguments of `Stepper.start` from a checkpoint, sharded as `like` is."""
    wanted = _beside_model(like)
    if progress.is_version_1(checkpoint):
        return migration.read_optimizer(checkpoint / run_folder.OPTIMIZER, model, like), None
    found = unflatten(wanted, arrays.read(checkpoint / run_folder.OPTIMIZER, flatten(wanted)))
    return found["optimizer"], found["params"]


def _beside_model(state: TrainState) -> dict[str, Any]:
    return {"optimizer": state.optimizer, "params": state.params if state.average else None}
