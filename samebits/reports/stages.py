"""The models that a report compares, from the float one to the trained one."""

import abc
import dataclasses
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from flax import nnx

from samebits.errors import InputError
from samebits.layers.apply import apply_recipe, is_quantized, recipe_of
from samebits.layers.slots import slots
from samebits.models.base import Model
from samebits.reports.run import Run
from samebits.storage import run_folder, saved_model
from samebits.storage.sources import ModelLike, as_model

_log = logging.getLogger(__name__)

Kind = Literal["teacher", "float", "rounded", "loaded", "calibrated", "best", "untrained", "trained"]


@dataclasses.dataclass(frozen=True)
class Stage:
    kind: Kind
    description: str

    @property
    def label(self) -> str:
        return "As loaded" if self.kind == "loaded" else self.kind.capitalize()


class Stages(abc.ABC):
    """A run's models. `notes` has a sentence for each one that does not exist.

    `teacher` is what KL is measured from. It may be `original`, the float model, itself.
    """

    def __init__(self, run: Run, last: Any) -> None:
        self.run, self.last = run, last
        self.notes: list[str] = []
        self.loaded: Any = None
        self.original: Any = None
        self.teacher: Any = None

    @property
    def reference(self) -> str | None:
        """In words, the model that KL is measured from."""
        if self.teacher is None:
            return None
        return "the float model" if self.teacher is self.original else "the teacher"

    @abc.abstractmethod
    def saved(self, folder: Path) -> Any:
        """One of the models that the run has saved."""

    def stages(self) -> Iterator[tuple[Stage, Any]]:
        """In order. The rounded, calibrated and best models are made one at a time, to spare memory."""
        run, original, loaded, step = self.run, self.original, self.loaded, self.run.step
        quantized = is_quantized(self.last)
        calibrated = quantized and run.calibrated
        if self.teacher is not None and self.teacher is not original and self.teacher is not loaded:
            yield Stage("teacher", "The model that KL is measured from"), self.teacher
        if original is not None:
            yield Stage("float", "Before quantization"), original
        rounded = Stage("rounded", "Plain rounding, without data")
        last_is_rounded = (
            quantized and not step and run.calibrated is False and loaded is original is not None
        )
        if not quantized:
            self.notes.append("The run quantizes nothing, so there is no rounded or calibrated model.")
        elif original is not None and not last_is_rounded:
            try:
                apply_recipe(model := nnx.clone(original), recipe_of(self.last))
            except InputError as error:
                self.notes.append(f"The float model cannot be rounded to the run's recipe. {error}.")
            else:
                yield rounded, model
        if loaded is not None and loaded is not original:
            yield Stage("loaded", "The quantized model that the run began from"), loaded

        start = Stage("calibrated", "Rounded with data, before training")
        if calibrated and step and (run.folder / run_folder.START).is_dir():
            yield start, self.saved(run.folder / run_folder.START)
        elif quantized and run.calibrated is False:
            self.notes.append("The run did not calibrate, so there is no calibrated model.")
        elif calibrated and step:
            self.notes.append("The run did not keep its calibrated start, so that is left out.")
        if not step:
            self.notes.append("The run has taken no step, so there is no trained model.")
            untrained = rounded if last_is_rounded else Stage("untrained", "The run's model at step 0")
            yield start if calibrated else untrained, self.last
            return
        # Until the run has finished, its best model may be newer than its record.
        best = run.best_step if run.is_finished else None
        if best not in (None, 0, step) and (run.folder / run_folder.BEST).is_dir():
            description = f"Step {best:,}, the best on the run's evaluation data"
            yield Stage("best", description), self.saved(run.folder / run_folder.BEST)
        yield Stage("trained", f"After {step:,} step{'s' * (step != 1)}"), self.last


class Lineup(Stages):
    """Finds the models of a run of a built-in family."""

    def __init__(self, run: Run, teacher: ModelLike | None) -> None:
        super().__init__(run, as_model(run.last_model))
        self.teacher_source: str | None = None
        self._replace_tokenizer = False
        self._find_teacher(teacher)
        if run.is_new:
            self.notes.append(
                "The run began from random weights, so there is no float model, and none to round."
            )
        else:
            self._find_original()

    def _find_teacher(self, given: ModelLike | None) -> None:
        if given is not None:
            self.teacher = nnx.clone(as_model(given))
            self.teacher.eval()
            self.teacher_source = None if isinstance(given, nnx.Module) else str(given)
        elif source := self.run.source("teacher"):
            try:
                self.teacher, self.teacher_source = self._as_it_was(source, "teacher"), source
            except InputError as error:
                self._warn(f"The run's teacher is left out; name it with --teacher. {error}.")

    def _find_original(self) -> None:
        """The model that the run loaded if that was float, or else the checkpoint that it began as."""
        teacher, origin, source = self.teacher, self.last.origin, str(self.run.source("model"))
        problem = None
        if teacher is not None and saved_model.fingerprint(teacher) == self.run.contents.get("model"):
            self.loaded = teacher
        else:
            try:
                self.loaded = self._as_it_was(source, "model")
            except InputError as error:
                problem = error
        if self.loaded is not None and not is_quantized(self.loaded):
            self.original = self.loaded
        elif teacher is not None and self._may_be_original(teacher):
            self.original = teacher
        elif origin.source is not None and origin.source != source:
            try:
                original = as_model(source := origin.source)
                if original.origin.sha256 != origin.sha256:
                    raise InputError(f"{source}: its weights have changed")
                self.original = original
            except InputError as error:
                problem = error
        if teacher is None and self.original is not None:
            self.teacher, self.teacher_source = self.original, source
        if self.original is None and problem is None:
            self.notes.append(
                "The run began from a model that was quantized already, so there is no float model, and none "
                "to round. If you have the float checkpoint, name it with --teacher."
            )
        elif self.original is None:
            self._warn(
                f"The float and rounded models are left out; name the float one with --teacher. {problem}."
            )
        elif self.loaded is None:
            self.notes.append(f"The model that the run loaded is left out. {problem}.")

    def _as_it_was(self, source: str, setting: str) -> Model:
        if source == run_folder.IN_MEMORY:
            raise InputError(f"A script gave the {setting} as a module in memory")
        model = as_model(source)
        if self.run.contents.get(setting) not in (None, saved_model.fingerprint(model)):
            raise InputError(f"{source}: its weights have changed since the run")
        return model

    def _may_be_original(self, model: Model) -> bool:
        """A vendor's file does not record its origin, so any float model of its shapes will do."""
        if is_quantized(model) or model.family != self.last.family:
            return False
        if self.last.origin.source is not None:
            return model.origin.sha256 == self.last.origin.sha256
        ours, theirs = ({p: s.shape for p, s in slots(m).items()} for m in (self.last, model))
        return ours.items() <= theirs.items() or theirs.items() <= ours.items()

    def _warn(self, note: str) -> None:
        _log.warning("%s", note)
        self.notes.append(note)

    def share_head_and_tokenizer(self, *, replace_tokenizer: bool) -> None:
        """Lends the others the head and the tokenizer that the run's model has, where they lack their own."""
        self._replace_tokenizer = replace_tokenizer
        for model in (self.teacher, self.original, self.loaded):
            if model is not None:
                self._completed(model)

    def _completed(self, model: Model) -> Model:
        last = self.last
        if isinstance(last, type(model)):
            if last.has_head and not model.has_head:
                model.take_head(last)
            model.set_options(**last.options(), train_batch_norm=False)
        wanted = self._replace_tokenizer or "tokenizer.json" not in model.assets
        if wanted and "tokenizer.json" in last.assets:
            lent = {name: data for name, data in last.assets.items() if name.startswith("tokenizer")}
            model.assets = model.assets.updated(lent)
        return model

    def saved(self, folder: Path) -> Model:
        return self._completed(as_model(folder))
