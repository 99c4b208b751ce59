"""`evaluate`: the quality of a model, in JAX or in its target's runtime."""

from samebits import files
from samebits.data.rows import DataLike, as_source
from samebits.errors import InputError, check_callable
from samebits.models.base import Model
from samebits.storage.loading import is_float_checkpoint
from samebits.storage.sources import ModelLike, as_model, copy_for_inference, float_original, open_model
from samebits.tasks.base import Metrics, UserLoss
from samebits.tasks.options import DataOptions, as_options
from samebits.tasks.setup import borrow_original_head, task_for
from samebits.tasks.speech.scores import check_transcripts_place
from samebits.tasks.speech.task import SpeechTask


def evaluate(
    model: ModelLike,
    data: DataLike,
    *,
    teacher: ModelLike | None = None,
    options: DataOptions | None = None,
    transcripts: files.PathLike | None = None,
    loss: UserLoss | None = None,
    runtime_defaults: bool = False,
) -> Metrics:
    """Scores a model on data. An export runs in its target's runtime, and any other model in JAX.

    Args:
        model: A module, a hub id, a checkpoint, a run or an export.
        data: Rows, or the path of recordings, text, token ids or MIDI files.
        teacher: What `kl` is measured from. The default is the float checkpoint that the model began as, and
            `"none"` saves the time and the memory of running one.
        options: How the data is read.
        transcripts: For speech, a file that gets a line of JSON for each recording, with its `reference` and
            what was `heard`.
        loss: `loss(model, batch)`, as for `finetune`. Its mean over the data is returned as `loss`.
        runtime_defaults: Run an export with its runtime's default settings, which may round activations, in
            place of the exact ones.

    Returns:
        A dict with `wer` for a speech model and `perplexity` for a language model; `kl` per token if there
        is a teacher; and `runtime`, which says what ran. `runaways` counts the transcripts, or a chat model's
        `answers` to some fixed questions, that fall into a loop. For your own model, the distance from the
        teacher is `state_error`, the relative squared error of its outputs.

    Raises:
        InputError: If a row cannot be used, the teacher does not fit the model, or there is nothing to score.
    """
    source, options = as_source(data), as_options(options)
    check_callable("loss", loss, "model", "batch")
    if transcripts is not None:
        check_transcripts_place(transcripts := files.as_path(transcripts, "transcripts"))
    scored, runtime, origin = open_model(model, defaults=runtime_defaults)
    if runtime_defaults and runtime is None:
        raise InputError("--runtime-defaults is for an export, and this model runs in JAX; export it first")
    if isinstance(teacher, str) and teacher == "none":
        reference = None
        borrow_original_head(scored, origin, options)
    elif teacher is not None:
        reference = copy_for_inference(teacher, "teacher")
    elif isinstance(scored, Model) and is_float_checkpoint(scored):
        reference = scored
    else:
        reference = float_original(origin, "There is no KL without the float model; name it with --teacher.")
    task = task_for(scored, reference, options)
    if not isinstance(scored, Model) and reference is None and loss is None:
        raise InputError(f"{type(scored).__name__} has no score of its own; give loss= or teacher=")
    if loss is not None and (runtime is not None or transcripts is not None):
        raise InputError("your loss needs the model in JAX, and writes no transcripts; load the model first")
    dataset = task.read(source, runtime=runtime, need_labels=False if loss is None else None)
    task.settle(dataset, runtime)
    if transcripts is None:
        metrics = task.evaluate_with(dataset, loss) if loss else task.evaluate(dataset, runtime)
    elif isinstance(task, SpeechTask):
        metrics = task.evaluate(dataset, runtime, transcripts)
    else:
        raise InputError("--transcripts means nothing for a model that hears no speech; leave it out")
    metrics |= task.runaway_answers(None if runtime is None else lambda: as_model(model))
    skipped = {"skipped_rows": dataset.skipped} if dataset.skipped else {}
    name = "JAX" if runtime is None else runtime.name + ", default settings" * runtime_defaults
    return {**metrics, **skipped, "runtime": name}
