"""What a model is trained and scored with: its task, its teacher, and a tokenizer or head that it borrows."""

import logging
from pathlib import Path

from flax import nnx

from samebits import files, schema
from samebits.errors import InputError
from samebits.models.assets import Assets
from samebits.models.base import LanguageModel, Model, Origin, SpeechModel
from samebits.models.runtime import Runtime
from samebits.storage import hub, manifest
from samebits.storage.loading import NEW, load, load_with_runtime, read_from
from samebits.tasks.base import Task
from samebits.tasks.language.task import LanguageTask
from samebits.tasks.speech.task import SpeechTask
from samebits.train.config import DataOptions

_log = logging.getLogger(__name__)

ModelLike = nnx.Module | files.PathLike

_NOT_TOKENIZER = ("config.json", "preprocessor_config.json", "processor_config.json")


def as_model(source: ModelLike) -> Model:
    model = source if isinstance(source, nnx.Module) else load(source)
    if not isinstance(model, Model):
        raise InputError(f"{type(model).__name__} is not one of the five families; use it in your own loop")
    return model


def open_model(source: ModelLike) -> tuple[Model, Runtime | None, Origin]:
    """A copy of a model to run, the runtime of an export, and where the weights began."""
    if isinstance(source, nnx.Module):
        model = nnx.clone(as_model(source))
        model.eval()
        return model, None, model.origin
    model, runtime = load_with_runtime(source)
    exported = None if str(source).startswith(NEW) else manifest.read(read_from(model), "export")  # type: ignore[arg-type]
    return (
        as_model(model),
        runtime,
        schema.build(Origin, exported.get("origin", {})) if exported else model.origin,
    )


def float_original(origin: Origin, otherwise: str) -> Model | None:
    """The float checkpoint that a model began as, if it had one. If that is gone, `otherwise` is logged."""
    if origin.source is None:
        return None
    try:
        original = as_model(origin.source)
        if original.origin.sha256 != origin.sha256:
            raise InputError(f"{origin.source}: its weights have changed")
    except InputError as error:
        _log.warning("%s %s", otherwise, error)
        return None
    return original


def task_for(
    model: Model, teacher: Model | None, options: DataOptions, *, train_batch_norm: bool = False
) -> Task:
    """The model's task, after `complete`."""
    complete(model, teacher, options, train_batch_norm=train_batch_norm)
    kind = SpeechTask if isinstance(model, SpeechModel) else LanguageTask
    return kind(model, teacher, options)  # type: ignore[arg-type]


def complete(
    model: Model, teacher: Model | None, options: DataOptions, *, train_batch_norm: bool = False
) -> None:
    """Gives the model and the teacher, in place, what the options and each other lend them."""
    if options.tokenizer is not None:
        model.assets = model.assets.updated(_tokenizer_files(options.tokenizer))
    if isinstance(model, SpeechModel):
        if teacher is not None and teacher.family != model.family:
            raise InputError(f"the teacher is a {teacher.family} model, and the model is a {model.family}")
        _refuse(options, "a speech", "sequence_length")
        _complete_speech(model, teacher, options, train_batch_norm)
        return
    assert isinstance(model, LanguageModel)
    _refuse(options, "a language", "head_from", "language", "task", "normalize_text")
    if train_batch_norm:
        raise InputError("a language model has no batch norm; leave out --train-batch-norm")
    if teacher is not None:
        if not isinstance(teacher, LanguageModel) or teacher.vocab_size != model.vocab_size:
            raise InputError(f"the teacher has to be a language model with {model.vocab_size} tokens too")
        if "tokenizer.json" not in model.assets:
            model.assets = model.assets.updated(
                {n: d for n, d in teacher.assets.items() if n not in _NOT_TOKENIZER}
            )


def _refuse(options: DataOptions, kind: str, *names: str) -> None:
    for name in names:
        if getattr(options, name) not in (None, False):
            raise InputError(f"--{name.replace('_', '-')} means nothing for {kind} model; leave it out")


def _tokenizer_files(source: str) -> dict[str, bytes]:
    path: Path = hub.locate(source, weights=False)
    if path.is_file():
        return {"tokenizer.json": files.check_file(path).read_bytes()}
    files.check_file(path / "tokenizer.json")
    return {name: data for name, data in Assets.read(path).items() if name not in _NOT_TOKENIZER}


def _complete_speech(
    model: SpeechModel, teacher: Model | None, options: DataOptions, batch_norm: bool
) -> None:
    assert teacher is None or isinstance(teacher, SpeechModel)
    if options.head_from is not None and model.has_head:
        raise InputError("the model has a head of its own; leave out --head-from")
    donor = teacher if options.head_from is None else as_model(options.head_from)
    if options.head_from is not None and not (type(donor) is type(model) and donor.has_head):  # type: ignore[union-attr]
        raise InputError(f"{options.head_from}: is not a {model.family} model with a head")
    if isinstance(donor, SpeechModel) and donor.has_head:
        for borrower in (model, teacher):
            if borrower is not None and not borrower.has_head:
                borrower.take_head(donor)
    model.set_options(language=options.language, task=options.task, train_batch_norm=batch_norm)
    if teacher is not None:
        teacher.set_options(**{**model.options(), "train_batch_norm": False})
