"""`finetune`: training through the quantizer."""

from collections.abc import Callable
from typing import Any

import optax

from samebits import files
from samebits.errors import check_callable
from samebits.tasks.base import Metrics, UserLoss
from samebits.train import arguments
from samebits.train.config import TrainConfig


def finetune(
    config: TrainConfig | files.PathLike | None = None,
    *,
    optimizer: optax.GradientTransformation | None = None,
    loss: UserLoss | None = None,
    on_step: Callable[[int, Metrics], object] | None = None,
    **settings: Any,
) -> Any:
    """Trains a model through its quantizer, as `samebits train` does.

    Answers in the data, such as transcripts or an assistant's turns, are learned. With `distill=1`, or with
    a recipe and data that has no answers, the quantized model imitates the float one instead.

    If `out` holds an unfinished run with the same settings, the run is resumed, and ends with the same bits
    as one that was never stopped.

    A resumed run recognizes `loss` by its value on one batch, and `optimizer` only while `steps` and the
    versions of JAX and optax stay the same.

    For a language model, the batch that `loss` gets has `ids`, `segments` (each position's document, and 0
    for padding) and `scored`, all `[batch, time]`. For a speech model it has `features` and `lengths` of
    single clips, and with a head `tokens` and `counts`. With a `teacher`, `loss` has the share `1 - distill`,
    which is half by default. On an accelerator, `on_step` comes up to three steps late.

    A module that is quantized already counts as the model as loaded, and is not calibrated. To calibrate and
    distil, give the float module, `recipe` and `distill=1`.

    Args:
        config: A `TrainConfig`, or a YAML or JSON file with its fields.
        optimizer: Any optax transformation, in place of clipping, AdamW and the schedule. Its parameters are
            one dict, keyed by path, such as `"lm_head.weight.latent"`. Its state is checkpointed.
        loss: `loss(model, batch)` returns the batch's mean loss, in place of the task's. It runs under
            `jax.jit`.
        on_step: `on_step(step, metrics)` is called for each step, from 1. `metrics` has `loss` and
            `gradient_norm` and, after an evaluation, each score as `eval_<name>`.
        **settings: Fields of `TrainConfig`, which override `config`. `model`, `data` and `out` are needed.
            `model` and `teacher` may be an `nnx.Module`, which is copied and stays as it is. `recipe` may be
            a `Recipe`. `data` and `eval_data` may be rows: anything with `len` and indexing.

    Returns:
        The model of the last step, in evaluation mode.

    Raises:
        InputError: If a setting or a row is wrong, or `out` holds something else or a damaged checkpoint.
        RunError: If the loss stays non-finite, or a signal stopped the run, which is then saved.
    """
    from samebits.train import run  # Importing Orbax would slow every other command.

    check_callable("loss", loss, "model", "batch")
    check_callable("on_step", on_step, "step", "metrics")
    return run.train(*arguments.parse(config, settings, optimizer, loss), on_step).task.model
