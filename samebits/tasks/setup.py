"""Choosing a model's task, and giving the model the tokenizer, the head and the options that it runs with."""

from collections.abc import Iterable, Mapping
from typing import Any

from flax import nnx

from samebits import files
from samebits.data.rows import Source, as_source
from samebits.errors import InputError
from samebits.models.assets import Assets
from samebits.models.base import Model, Origin
from samebits.storage import hub
from samebits.storage.sources import as_model, float_original
from samebits.tasks.base import Batch, Task
from samebits.tasks.custom import CustomTask
from samebits.tasks.language.task import LanguageTask
from samebits.tasks.options import DataOptions
from samebits.tasks.speech.task import SpeechTask

_TASKS: dict[str, type[Task]] = {"language": LanguageTask, "speech": SpeechTask}


def task_class(model: nnx.Module) -> type[Task]:
    return _TASKS[model.modality] if isinstance(model, Model) else CustomTask


def task_for(
    model: nnx.Module, teacher: nnx.Module | None, options: DataOptions, *, train_batch_norm: bool = False
) -> Task:
    """Calls `configure`, and returns the model's task."""
    configure(model, teacher, options, train_batch_norm=train_batch_norm)
    return task_class(model)(model, teacher, options)


def configure(
    model: nnx.Module, teacher: nnx.Module | None, options: DataOptions, *, train_batch_norm: bool = False
) -> None:
    """Applies the options to the model and the teacher, in place, and refuses those that do not fit them."""
    task = task_class(model)
    kind = f"a {model.modality} model" if isinstance(model, Model) else "your own model"
    for name in task.unused_options:
        if getattr(options, name) not in (None, False, ()):
            raise InputError(f"--{name.replace('_', '-')} means nothing for {kind}; leave it out")
    if not isinstance(model, Model):
        return
    if options.tokenizer is not None:
        model.assets = model.assets.with_tokenizer(tokenizer_files(options))
    if options.head_from is not None and model.has_head:
        raise InputError("the model has a head of its own; leave out --head-from")
    donor = None if options.head_from is None else as_model(options.head_from)
    if donor is not None and not (type(donor) is type(model) and donor.has_head):
        raise InputError(f"{options.head_from}: is not a {model.family} model with a head")
    task.pair(model, teacher, donor)
    model.set_options(language=options.language, task=options.task, train_batch_norm=train_batch_norm)
    if isinstance(teacher, Model):
        teacher.set_options(**model.options(), train_batch_norm=False)


def borrow_original_head(model: nnx.Module, origin: Origin, options: DataOptions) -> None:
    """Gives a bare encoder the head of the checkpoint that it began as, unless the options name another."""
    if isinstance(model, Model) and not model.has_head and options.head_from is None:
        configure(
            model, float_original(origin, "There is no head; name one with --head-from."), DataOptions()
        )


def rows_or_batches(model: nnx.Module, data: Any, name: str, *, rows: bool = False) -> Source | list[Any]:
    """For an argument that takes either: a path or rows as a `Source`, and batches of plain inputs as a list.

    Nothing tells a row of a user's own model from a batch. Its plain list has batches, unless `rows` is set.
    """
    if not isinstance(data, Iterable) or isinstance(data, str | Mapping) or hasattr(data, "iloc"):
        return as_source(data, name)  # type: ignore[arg-type]
    items: Any = data if hasattr(data, "__len__") and hasattr(data, "__getitem__") else list(data)
    if not len(items):
        raise InputError(f"{name} is empty; it needs at least one batch or row")
    source: Any = as_source(items, name)
    if not isinstance(model, Model) and (rows or hasattr(items, "column_names")):
        return source
    return [item for _, item in source] if task_class(model).is_batch(next(iter(source))[1]) else source


def sample_inputs(model: nnx.Module, data: Source | None, options: DataOptions, count: int) -> list[Batch]:
    """Up to `count` batches spread over the data, or one synthetic batch without it."""
    task = task_for(nnx.clone(model), None, options)
    return [task.random_inputs()] if data is None else list(task.spread_inputs(task.read(data), count))


def tokenizer_files(options: DataOptions) -> Mapping[str, bytes]:
    """Those that `--tokenizer` puts in place of a model's own."""
    if options.tokenizer is None:
        return {}
    path = hub.locate(options.tokenizer, weights=False)
    if path.is_file():
        return {"tokenizer.json": files.check_file(path, files.MAX_JSON_BYTES).read_bytes()}
    files.check_file(path / "tokenizer.json")
    return Assets.read(path).of_tokenizer()
