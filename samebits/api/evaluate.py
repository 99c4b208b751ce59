"""`evaluate`: the quality of a model, in JAX or in its target's runtime."""

from pathlib import Path

from flax import nnx

from samebits import files
from samebits.errors import InputError
from samebits.models.base import Model, SpeechModel
from samebits.storage.loading import is_float_checkpoint
from samebits.tasks.base import Metrics
from samebits.tasks.setup import ModelLike, as_model, complete, float_original, open_model, task_for
from samebits.tasks.speech.scores import check_transcripts_place
from samebits.tasks.speech.task import SpeechTask
from samebits.train.config import DataOptions


def evaluate(
    model: ModelLike,
    data: files.PathLike,
    *,
    teacher: ModelLike | None = None,
    options: DataOptions | None = None,
    transcripts: files.PathLike | None = None,
) -> Metrics:
    """Scores a model on data. Given the path of an export, it runs in the target's runtime.

    Args:
        model: A model, a hub id, a checkpoint, a run or an export.
        data: Recordings, text, token ids or MIDI files.
        teacher: What `kl` is measured from. The default is the float checkpoint that the model began as, and
            `"none"` saves the time and the memory of running one.
        options: How the data is read.
        transcripts: For speech, a file that gets a line of JSON for each recording, with its `reference` and
            what was `heard`.

    Returns:
        `wer` for a speech model and `perplexity` for a language model; `kl` per token if there is a teacher;
        and `runtime`, which says what ran.
    """
    options = options or DataOptions()
    if transcripts is not None:
        check_transcripts_place(transcripts := Path(transcripts).expanduser())
    scored, runtime, origin = open_model(model)
    reference: Model | None = None
    if teacher == "none":
        if isinstance(scored, SpeechModel) and not scored.has_head and options.head_from is None:
            donor = float_original(origin, "There is no head; name one with --head-from.")
            complete(scored, donor, DataOptions())
            del donor
    elif teacher is not None:
        reference = nnx.clone(as_model(teacher))
    elif is_float_checkpoint(scored):
        reference = scored
    else:
        reference = float_original(origin, "There is no KL without the float model; name it with --teacher.")
    task = task_for(scored, reference, options)
    if transcripts is not None and not isinstance(task, SpeechTask):
        raise InputError("--transcripts means nothing for a language model; leave it out")
    dataset = task.read(Path(data), runtime=runtime)
    metrics = task.evaluate(dataset, runtime, *([transcripts] if transcripts else []))
    skipped = {"skipped_rows": dataset.skipped} if dataset.skipped else {}
    return {**metrics, **skipped, "runtime": "JAX" if runtime is None else runtime.name}
