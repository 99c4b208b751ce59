"""`calibrate`: rounding that is chosen from data."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
from flax import nnx

from samebits import files
from samebits.calibration import sequential
from samebits.calibration.statistics.noise import forward_for
from samebits.data.rows import DataLike
from samebits.errors import check_callable, check_count, check_type
from samebits.tasks.base import UserLoss
from samebits.tasks.options import DataOptions, as_options
from samebits.tasks.setup import rows_or_batches, task_for


def calibrate(
    model: nnx.Module,
    batches: DataLike | Iterable[Any] | None = None,
    *,
    only: Collection[str] | None = None,
    guided: bool = False,
    learn_codes: bool = True,
    progress: files.PathLike | None = None,
    options: DataOptions | None = None,
    max_batches: int = 16,
    loss: UserLoss | None = None,
) -> None:
    """Chooses the codes and scales of a quantized model's matrices from data, in place.

    Each matrix in turn is rounded so that its outputs stay as close as they can to the float model's. Tables
    that are only looked up keep plain rounding.

    Args:
        model: A model with a recipe on it.
        batches: Rows or a path, as for `finetune`; or batches, each of which is what the model takes: token
            ids, features, or a tuple or dict of arguments. Each distinct shape costs its own compilations.
            For your own model, a list holds batches unless `options` or `loss` is given. Without any, a
            language model writes its own: chats, prose, code and the languages that it knows.
        only: Weight paths, or patterns as in a recipe, to which the work is limited.
        guided: Weigh each position and each output by its effect on the model's predictions. It takes about
            twice as long. For your own model, the predictions are what it or `loss` returns.
        learn_codes: For codes of 3 bits or fewer, go on to improve each matrix's codes and scales together.
        progress: A folder in which finished work is kept. After an interruption, the same call on the model
            as it was goes on from there, and gives the same bits. Delete it once the model is saved.
        options: How rows are read and batched.
        max_batches: How many batches are made of rows, which are taken evenly from all of them, or are
            written by the model.
        loss: For your own model, `loss(model, batch)`, through which the model is run instead of being
            called.

    Raises:
        InputError: If there is no batch, a path in `only` matches nothing, or an activation is not finite.
    """
    check_type("model", model, nnx.Module, "an nnx.Module, since calibration changes it in place")
    check_type("only", only, Collection | None, "a list of paths")
    check_count("max_batches", max_batches)
    check_callable("loss", loss, "model", "batch")
    folder = None if progress is None else files.as_path(progress, "progress")
    rows = options is not None or loss is not None
    if batches is None:
        task = task_for(nnx.clone(model), None, as_options(options))
        batches = np.split(task.own_text(max_batches * task.batch_size), max_batches)
    data = rows_or_batches(model, batches, "batches", rows=rows)
    if not isinstance(data, list):
        task = task_for(nnx.clone(model), None, as_options(options))
        data = list(task.calibration_inputs(task.read(data), max_batches, guided=guided))
    forward = forward_for(model, loss)
    sequential.calibrate(
        model, data, only=only, guided=guided, learn_codes=learn_codes, progress=folder, forward=forward
    )
