"""`evaluate`: the quality of a model, in JAX or in its target's runtime."""

from pathlib import Path

from flax import nnx

from samebits import files
from samebits.api import hub
from samebits.api.companions import ModelLike, as_model, original_of, task_for
from samebits.api.loading import target_of
from samebits.train.config import DataOptions
from samebits.train.task import Metrics


def evaluate(
    model: ModelLike,
    data: files.PathLike,
    *,
    teacher: ModelLike | None = None,
    options: DataOptions | None = None,
) -> Metrics:
    """Scores a model on data. Given the path of an export, it runs in the target's runtime.

    Speech models get `wer`, and language models `perplexity`. `kl` is per token, from `teacher`, which
    defaults to the float checkpoint that the model began as. `runtime` says what ran.
    """
    scored, runtime = nnx.clone(as_model(model)), None
    scored.eval()
    target = None
    if not isinstance(model, nnx.Module) and (target := target_of(path := hub.locate(model))):
        runtime = target.runtime(path, scored)
    if teacher is not None:
        reference = nnx.clone(as_model(teacher))
    else:
        reference = scored if target is not None and not target.stores_codes else original_of(scored)  # type: ignore[assignment]
    task = task_for(scored, reference, options or DataOptions())
    dataset = task.read(Path(data), runtime=runtime)
    metrics = task.evaluate(dataset, runtime)
    skipped = {"skipped_rows": dataset.skipped} if dataset.skipped else {}
    return {**metrics, **skipped, "runtime": "JAX" if runtime is None else runtime.name}
