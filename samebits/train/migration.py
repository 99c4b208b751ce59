"""Reading the optimizer's state of a run of format version 1. Its next checkpoint is of the present one."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

from samebits.layers.variables import variables
from samebits.storage import arrays
from samebits.train import devices
from samebits.train.state import TrainState, flatten, unflatten


def read_optimizer(folder: Path, model: nnx.Module, like: TrainState) -> optax.OptState:
    """The default optimizer's state, from a list: the count, then Adam's first and second moments.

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
