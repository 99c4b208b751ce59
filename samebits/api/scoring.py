"""`evaluate`: the quality of a model, in JAX or in its target's runtime."""

import logging
from pathlib import Path

from flax import nnx

from samebits import files, schema
from samebits.api import hub, manifest
from samebits.api.companions import ModelLike, as_model, task_for
from samebits.api.loading import target_of
from samebits.errors import InputError
from samebits.models.base import Model, Origin
from samebits.train.config import DataOptions
from samebits.train.task import Metrics

_log = logging.getLogger(__name__)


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
    origin = scored.origin
    if not isinstance(model, nnx.Module) and (target := target_of(path := hub.locate(model))):
        runtime = target.runtime(path, scored)
        if description := manifest.read(path, "export"):
            origin = schema.build(Origin, description.get("origin", {}))
        elif not target.stores_codes:  # A float checkpoint is its own original.
            teacher = scored if teacher is None else teacher
    if teacher is None:
        reference = _original(origin)
    else:
        reference = scored if teacher is scored else nnx.clone(as_model(teacher))
    task = task_for(scored, reference, options or DataOptions())
    dataset = task.read(Path(data), runtime=runtime)
    metrics = task.evaluate(dataset, runtime)
    skipped = {"skipped_rows": dataset.skipped} if dataset.skipped else {}
    return {**metrics, **skipped, "runtime": "JAX" if runtime is None else runtime.name}


def _original(origin: Origin) -> Model | None:
    """The float checkpoint that a model began as, if it had one and that is still to be had."""
    if origin.source is None:
        return None
    try:
        original = as_model(origin.source)
        if original.origin.sha256 != origin.sha256:
            raise InputError(f"{origin.source}: its weights have changed")
    except InputError as error:
        _log.warning("There is no KL without the float model; name it with --teacher. %s", error)
        return None
    return original
