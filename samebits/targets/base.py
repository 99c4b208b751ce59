"""`Target`, the interface of a deployment format, and the values that its methods take and return."""

import abc
import contextlib
import dataclasses
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from flax import nnx

from samebits import models
from samebits.errors import InputError, require
from samebits.layers.apply import recipe_of
from samebits.layers.slots import Slot, slots, static_sites
from samebits.layers.variables import variables
from samebits.models.base import LanguageModel, Model
from samebits.models.runtime import Runtime
from samebits.models.text_settings import TextSettings
from samebits.quant.format import Format
from samebits.quant.recipe import Recipe
from samebits.targets import text_probes
from samebits.targets.record import Contents

Batch = Mapping[str, np.ndarray]
"""Model inputs: int32 `ids: [batch, time]`, or `features: [batch, frames, mels]` with `lengths: [batch]`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportOptions:
    like: Path | None = None
    """An existing graph to fill."""
    batches: Sequence[Batch] | None = None
    """Inputs on which to measure activation ranges."""
    lengths: tuple[int, ...] | None = None
    """The token counts of a new fixed-shape program; for a graph with a cache, its one longest length."""
    window: int | None = None
    """The feature frames of a new fixed-shape speech encoder."""
    contract: str | None = None
    """The client whose inputs and outputs a new graph has."""
    example: Any = None
    """What a user's own model is called with."""


@dataclasses.dataclass(frozen=True)
class Written:
    """What `write` tells the user and the manifest."""

    untouched: tuple[str, ...] = ()
    """Patterns of weights that are in the output as `like` had them, and so are not the model's."""
    notes: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Check:
    """One line of a verification. `passed=None` reports something without judging it."""

    name: str
    passed: bool | None
    detail: str
    error: float | None = None


def relative_l2(found: np.ndarray, expected: np.ndarray) -> float:
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    if found.shape != expected.shape:
        return float("inf")
    return float(np.linalg.norm(found - expected) / max(float(np.linalg.norm(expected)), 1e-30))


def compare_outputs(name: str, found: np.ndarray, expected: np.ndarray, limit: float | None) -> Check:
    """Judges the relative L2 error against `limit`; without one, only reports it."""
    error = relative_l2(found, expected)
    if limit is None:
        return Check(name, None, f"relative L2 error {error:.1e}", error)
    return Check(name, error <= limit, f"relative L2 error {error:.1e} (limit {limit:.0e})", error)


class Target(abc.ABC):
    """A deployment format. Staging, the manifest and the comparison of stored tensors are done around it."""

    name: ClassVar[str]
    families: ClassVar[tuple[str, ...]] = models.FAMILIES
    formats: ClassVar[tuple[type[Format], ...]] = ()
    """Those that only this target stores, for its families. A recipe with one needs no `--to`."""
    options: ClassVar[tuple[str, ...]] = ()
    """The fields of `ExportOptions` that it uses. Giving another is an error. With `example`, it also takes
    users' own models."""
    presets: ClassVar[Mapping[str, Callable[[nnx.Module], Recipe]]] = {}
    """By name, each starting with the target's. They also get users' own models."""
    stores_codes: ClassVar[bool] = True
    """False if its files hold only decoded values."""
    carries: ClassVar[tuple[str, ...]] = ()
    """Those of `carried.PARTS` that it stores. `write` gets a model without the others."""
    weight_file: ClassVar[str | None] = None
    """The pattern of the file whose size a plan has to meet, if the weights are packed in one."""
    suffix: ClassVar[str] = ""
    """What the name of a new export has to end in."""
    single_file: ClassVar[str | None] = None
    """The file that holds all of a model. It is written alone to an `out` that has its suffix."""
    packages: ClassVar[tuple[str, ...]] = ()
    """The modules that writing needs. The extra of the target's name installs them."""
    runtime_packages: ClassVar[tuple[str, ...]] = ()
    """Those that running an export needs besides."""
    holds_text: ClassVar[bool] = False
    """True if the tokenizer is inside the weights' file, so that the runtime reads none beside it."""
    tokenizer_quirks: ClassVar[str] = ""
    """How its runtime departs from a tokenizer's files, for messages."""

    @abc.abstractmethod
    def recognizes(self, path: Path) -> bool:
        """Whether the file or folder looks like this target's, without reading it through."""

    @abc.abstractmethod
    def read(self, path: Path) -> Model:
        """A trainable model with the file's codes and state."""

    @abc.abstractmethod
    def write(self, model: Any, out: Path, options: ExportOptions) -> Written:
        """Fills the empty folder `out`, whose name is the final one."""

    @abc.abstractmethod
    def check(self, path: Path, model: Any, batches: Sequence[Batch]) -> list[Check]:
        """Runs the export and compares its outputs with the model's, fitting the batches to its shapes."""

    def planned_bytes(self, model: Model, out: Path) -> int | None:
        """Exports into the empty folder `out`, and gives the size that a plan has to meet, if any."""
        if self.weight_file is None:
            return None
        self.write(model, out, ExportOptions())
        return sum(path.stat().st_size for path in out.rglob(self.weight_file))

    def contents(self, path: Path) -> Contents | None:
        """What an export says that it holds, or None if it does not say."""
        return None

    def check_installed(self, *, to_run: bool) -> None:
        """Refuses at once what would fail for a missing package or program after the model has loaded."""
        for module in self.packages + self.runtime_packages * to_run:
            require(module, self.name)

    def check_name(self, out: Path) -> None:  # noqa: B027
        """Refuses a name that `write` would refuse for a new export."""

    def client_command(self, path: Path, model: Model) -> str:
        """A shell command that runs the export."""
        if model.modality == "speech":
            return shlex.join(["samebits", "transcribe", str(path), "AUDIO"])
        return shlex.join(["samebits", "generate", str(path), "--prompt", "Hello"])

    def is_recorded(self, path: Path) -> bool:
        """Whether the model that `read` gives has the very config that the export states."""
        return False

    def read_for_runtime(self, path: Path) -> Model:
        """As `read`, but it may leave out the weights that `runtime` has its own copy of."""
        return self.read(path)

    def runtime(self, path: Path, model: Model) -> Runtime | None:
        """The export under exact settings, or None if it runs in JAX. `model` was read from `path`."""
        return None

    def default_runtime(self, path: Path, model: Model) -> Runtime | None:
        """As `runtime`, but with the settings that an app gets if it sets none."""
        return self.runtime(path, model)

    def read_recipe(self, path: Path, model: nnx.Module) -> Recipe | None:
        """The recipe in a vendor's own configuration file, or None if the file is not this vendor's."""
        return None

    def plan_choices(self, model: Model) -> tuple[Recipe, dict[str, list[Format | None]]]:
        """A uniform recipe, and the formats that a plan may give some weights instead."""
        raise InputError(f"{self.name} has no narrow formats to choose from; plan for another target")

    def unstorable(self, model: nnx.Module, weights: Iterable[Slot]) -> Iterable[Slot]:
        """Those of the model's weights that no file can store in their formats."""
        return ()

    def leaves_head(self, model: Model) -> bool:
        """Whether the app gets only this model's encoder, and brings a head of its own."""
        return False

    def padded_to(self, model: nnx.Module, options: ExportOptions) -> int | None:
        """The frames to which this export would pad each clip, if it hears that padding."""
        return None

    def text_settings(self, settings: TextSettings) -> TextSettings:
        """A model's settings in the files that this target's runtime needs."""
        return settings.stated()

    def open_text(
        self, path: Path, stored: TextSettings
    ) -> contextlib.AbstractContextManager[text_probes.TextRuntime]:
        """What turns text into ids for the export at `path`, whose small files are `stored`."""
        return contextlib.nullcontext(text_probes.Files(stored))

    def runtime_tokenizer(self, model: LanguageModel) -> TextSettings | None:
        """Settings that give the ids which the runtime would, or None if it follows the model's own."""
        return None

    def _tokenization_fault(self, model: nnx.Module) -> tuple[str, TextSettings] | None:
        if not (isinstance(model, LanguageModel) and (own := TextSettings.of(model)).has_tokenizer):
            return None
        if (theirs := self.runtime_tokenizer(model)) is None:
            return None
        runtime = text_probes.Files(theirs)
        fault = text_probes.text_fault(runtime, own) or text_probes.chat_fault(runtime, own)
        return None if fault is None else (fault, theirs)

    def adopt_tokenization(self, model: nnx.Module) -> None:
        """Changes the model's tokenizer, in place, wherever this target's runtime would give other ids."""
        if isinstance(model, Model) and (found := self._tokenization_fault(model)):
            model.assets = found[1].assets

    def check_tokenization(self, model: nnx.Module) -> None:
        if found := self._tokenization_fault(model):
            raise InputError(
                f"{self.tokenizer_quirks}. So it {found[0]}; give the model to `samebits quantize`, or to "
                f"`samebits train` with --to {self.name}, which adopt the runtime's ids, even with --steps 0"
            )

    def write_assets(self, model: Model, out: Path) -> None:
        """The small files of any model. Those of a language model state its `TextSettings`."""
        if isinstance(model, LanguageModel) and (settings := TextSettings.of(model)).has_tokenizer:
            self.text_settings(settings).assets.write(out)
        else:
            model.assets.write(out)

    def check_activations(self, model: nnx.Module) -> None:
        if self.stores_codes and recipe_of(model).activations:
            raise InputError(
                f"the recipe quantizes activations, which the {self.name} target cannot store; "
                "leave those rules out"
            )
        for path in (path for path, site in static_sites(model).items() if site.factors is not None):
            raise InputError(
                f"{path}: scales its channels for weights that expect it, and a checkpoint has no place for "
                "that; give --recipe none, for the float weights"
            )

    def check_architecture(self, model: Any) -> None:  # noqa: B027
        """Refuses a model of one of its `families` whose config the runtime cannot follow."""

    def check_model(self, model: nnx.Module, *, is_trained: bool = True) -> None:
        """Refuses a model that no file of this target can hold. `write` gets only models that have passed.

        A run calls it before any work, with `is_trained=False`, and so it also refuses what steps would
        spoil: a head that learns and is not exported, and float32 weights where the file has only float16.
        """
        self._check_family(model)
        self.check_architecture(model)
        self.check_activations(model)
        by_path = slots(model)
        if isinstance(model, Model) and self.leaves_head(model):
            head = [by_path[path] for path in model.head_paths()]
            learns = not is_trained and any(variables(slot.weight, nnx.Param) for slot in head)
            if learns or any(slot.format for slot in head) or (is_trained and model.head_has_changed()):
                names = ", ".join(model.head_modules())
                raise InputError(
                    f"the model's {names} is trained or quantized, and the {self.name} target takes only the "
                    f"encoder; freeze {names}, as its presets do, or export to onnx"
                )
        weights = (x for x in by_path.values() if not x.is_alias and (x.format or not is_trained))
        for slot in self.unstorable(model, weights):
            raise InputError(
                f"{slot.path}: the {self.name} target cannot hold it as {slot.format or 'float32'}; "
                "use one of its presets" + ", or export with --decoded" * bool(slot.format)
            )

    def _check_family(self, model: nnx.Module) -> None:
        if not (model.family in self.families if isinstance(model, Model) else "example" in self.options):
            kind = model.family if isinstance(model, Model) else type(model).__name__
            raise InputError(f"the {self.name} target takes {', '.join(self.families)} models, not {kind}")
        if isinstance(model, Model) and not hasattr(model.config, "tie_word_embeddings"):
            for slot in (slot for slot in slots(model).values() if slot.is_float_head):
                raise InputError(
                    f"{slot.path}: a {model.family} model is exported with its head tied to its table, so "
                    "the head cannot stay float alone; leave the table float too, or set `tied_head: shared`"
                )

    def check_request(self, model: nnx.Module, options: ExportOptions) -> None:
        """Refuses options that do not suit this target or the model, whatever its weights' formats are."""
        if isinstance(model, Model) and options.example is not None:
            raise InputError(f"example is for a model of your own; a {model.family} model needs none")
        self._check_family(model)
        self.check_architecture(model)
        if not isinstance(model, Model) and options.example is None:
            raise InputError(
                f"to export a {type(model).__name__}, give example=, the arrays that it is called with"
            )
        for field in dataclasses.fields(options):
            if getattr(options, field.name) is not None and field.name not in self.options:
                flag = "data" if field.name == "batches" else field.name
                raise InputError(f"the {self.name} target has no use for --{flag}; leave it out")
        if options.like is not None and static_sites(model):
            raise InputError("static activations need nodes of their own in a graph; leave out --like")
        self.check_tokenization(model)
