"""Writing and reading a run's checkpoints."""

import dataclasses
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from samebits import files, output, schema
from samebits.errors import InputError, at
from samebits.storage import run_folder
from samebits.train import devices


@dataclasses.dataclass(kw_only=True)
class Progress:
    """What a run has done. It is stored in each checkpoint, and copied into `run.json`."""

    step: int = 0
    guided: bool = False
    """Whether step 0 was rounded with guidance."""
    skipped_steps: int = 0
    loss: float | None = None
    evaluations: tuple[dict[str, Any], ...] = ()
    best_step: int | None = None
    curve: tuple[dict[str, Any], ...] = ()
    """A few hundred steps' loss, gradient norm and rate; some also have the share of changed codes."""


def save(
    run: Path, progress: Progress, write_model: Callable[[Path], None], optimizer_state: Any | None
) -> None:
    """Adds a checkpoint in one rename, and only then removes the older ones. Every process has to call it."""
    moments = run.resolve() / f".optimizer.partial-{progress.step}"
    if optimizer_state is not None:
        with _checkpointer() as checkpointer:  # Each process writes its own shards.
            checkpointer.save(moments, jax.tree.leaves(optimizer_state))
    if not devices.is_main_process():
        return
    with output.staged(run_folder.model_at(run, progress.step).parent) as new:
        (new / "model").mkdir()
        write_model(new / "model")
        output.write_json(new / "progress.json", schema.plain(progress))
        if optimizer_state is not None:
            moments.rename(new / "optimizer")
    for step in run_folder.checkpoint_steps(run)[:-1]:
        shutil.rmtree(run_folder.model_at(run, step).parent)


def read_progress(run: Path) -> Progress | None:
    if not (steps := run_folder.checkpoint_steps(run)):
        return None
    path = run_folder.model_at(run, steps[-1]).with_name("progress.json")
    data = files.read_json(path)
    with at(path):
        return schema.build(Progress, data)


def read_optimizer(run: Path, step: int, like: Any, places: Sequence[int]) -> Any:
    """The optimizer's state, on this machine's devices. At step 0 it is `like` itself.

    The first release stored moments for weights that did not learn, too. `places` are ours among those.
    """
    if step == 0:
        return like
    path = run_folder.model_at(run, step).with_name("optimizer").resolve()
    leaves, structure = jax.tree.flatten(like)
    shapes = [jax.ShapeDtypeStruct(np.shape(x), x.dtype, sharding=x.sharding) for x in leaves]
    for leaf in leaves:
        leaf.delete()
    try:
        with _checkpointer() as checkpointer:
            stored = list(checkpointer.metadata(path).item_metadata.tree)
            if len(stored) <= len(shapes):
                return jax.tree.unflatten(structure, checkpointer.restore(path, shapes))
            wanted = [np.empty(x.shape, x.dtype) for x in stored]
            for place, shape in zip(places, shapes, strict=True):
                wanted[place] = shape  # type: ignore[call-overload]
            restored = checkpointer.restore(path, wanted)
            return jax.tree.unflatten(structure, [restored[place] for place in places])
    except Exception as error:  # Orbax and TensorStore raise many kinds.
        raise InputError(
            f"{path}: cannot be restored ({error}); start a new run from this one's model"
        ) from None


def remove_partial(run: Path) -> None:
    """Clears away what a killed process left half written."""
    for parent in (run, run / run_folder.CHECKPOINTS):
        for path in parent.glob(".*.partial-*"):
            shutil.rmtree(path, ignore_errors=True)


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp

    return ocp.StandardCheckpointer()
