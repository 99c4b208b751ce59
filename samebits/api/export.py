"""`export`: a model to a target's files."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from flax import nnx

from samebits import files, output, targets
from samebits.errors import InputError
from samebits.models.base import Model
from samebits.progress import bar
from samebits.storage import hub, manifest
from samebits.storage.loading import read_from
from samebits.targets.base import Batch, ExportOptions
from samebits.tasks.setup import as_model, task_for
from samebits.train.config import DataOptions

_log = logging.getLogger(__name__)

_RANGE_BATCHES = 8


def export(
    model: nnx.Module | files.PathLike,
    out: files.PathLike,
    to: str = "openvino",
    like: files.PathLike | None = None,
    *,
    data: files.PathLike | Sequence[Batch] | None = None,
    lengths: Sequence[int] | None = None,
    window: int | None = None,
    contract: Literal["fluidaudio"] | None = None,
    options: DataOptions | None = None,
) -> Path:
    """Writes the codes and state that the model trains with in a target's layout, and returns `out`.

    With `like`, that graph is kept and its constants change; without it, a graph is built. `data` is for
    targets that measure activation ranges, and is read under `options`. `lengths` (tokens) and `window`
    (feature frames) size a new fixed-shape graph. `contract="fluidaudio"` gives a Core ML Conformer the
    inputs and outputs of FluidAudio's, so that it takes a clip's length and masks its padding. `out` appears
    whole or not at all.
    """
    out, target = Path(out).expanduser(), targets.target(to)
    if not isinstance(model, nnx.Module):
        model = as_model(model)
    like = None if like is None else hub.locate(Path(like))
    sizes = {"lengths": None if lengths is None else tuple(lengths), "window": window, "contract": contract}
    target.check_request(model, ExportOptions(like=like, batches=None if data is None else [], **sizes))  # type: ignore[arg-type]
    model = as_model(model)
    _check_place(out, like, model)
    if isinstance(data, str | Path):
        data = sample_inputs(model, Path(data), options or DataOptions(), _RANGE_BATCHES)
    with bar(f"Writing {out.name}"), output.staged(out) as new:
        written = target.write(model, new, ExportOptions(like=like, batches=data, **sizes))  # type: ignore[arg-type]
        hashes = manifest.file_hashes(new)
        manifest.write(new, "export", model, target=to, untouched=written.untouched, files=hashes)
    for note in written.notes:
        _log.warning(note)
    return out


def sample_inputs(model: Model, data: Path | None, options: DataOptions, count: int) -> list[Batch]:
    """Up to `count` batches spread over the data, or one random batch without it."""
    task = task_for(nnx.clone(model), None, options)
    if data is None:
        return [task.random_inputs()]
    return list(task.spread_inputs(task.read(data), count))


def _check_place(out: Path, like: Path | None, model: Model) -> None:
    for name in filter(None, (like, model.origin.source, read_from(model))):
        source = Path(str(name)).expanduser()
        if source.exists() and source.resolve().is_relative_to(out.resolve()):
            raise InputError(
                f"{out}: would overwrite {source}, which the export is made from; choose another place"
            )
    if like is not None and out.resolve().is_relative_to(like.resolve()):
        raise InputError(f"{out}: lies inside --like; choose a place outside it")
    manifest.check_replaceable(out, "export")
