"""The Core ML target, which hands each family to the module of this package that has its name."""

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar, Protocol, cast

from flax import nnx

from samebits.errors import InputError, at
from samebits.layers.apply import recipe_of
from samebits.models.assets import Assets
from samebits.models.base import Model
from samebits.models.runtime import Runtime
from samebits.quant import Outliers, Palette, Sliced
from samebits.quant.format import Format
from samebits.quant.recipe import Recipe
from samebits.targets.base import Batch, Check, ExportOptions, Target, Written
from samebits.targets.coreml import container as containers
from samebits.targets.coreml.container import Container
from samebits.targets.coreml.program import Program

_FAMILIES = ("conformer", "deltanet")
_PRESETS = ("coreml-fp16", *(f"coreml-palette{bits}" for bits in (8, 6, 4, 3, 2)))


class Family(Protocol):
    def check_options(self, options: ExportOptions) -> None:
        """Refuses the options that this family's programs have no use for."""

    def choices(self, model: nnx.Module) -> dict[str, list[Format | None]]:
        """The formats that a plan may give each weight."""

    def recipe(self, preset: str, model: nnx.Module) -> Recipe: ...

    def read(self, container: Container) -> Model:
        """The container has its weights. The caller adds the tokenizer files that lie in it."""

    def read_for_runtime(self, container: Container) -> Model: ...

    def write(self, model: Model, like: Container | None, out: Path, options: ExportOptions) -> Written:
        """Ends with `Container.save(out)`. `like` is a program of this family, with or without weights."""

    def check(self, container: Container, model: Model, batches: Sequence[Batch]) -> list[Check]: ...

    def runtime(self, container: Container, model: Model) -> Runtime: ...


def _family(name: str) -> Family:
    return cast(Family, importlib.import_module(f"samebits.targets.coreml.{name}"))


def _family_of(program: Program) -> str:
    """By the ops that mark it. The family's own reader checks the rest."""
    kinds = {op.kind for function in program.functions.values() for op in function.ops}
    if {"conv", "layer_norm", "softmax"} <= kinds:
        return "conformer"
    if {"gather", "linear", "rsqrt"} <= kinds:
        return "deltanet"
    raise InputError(
        "is a program of another architecture: neither a gated-DeltaNet language model nor a FastConformer"
    )


def _recipe(preset: str, model: nnx.Module) -> Recipe:
    """The Conformer's recipes go by the kinds of weights, so they also suit any other model."""
    name = getattr(model, "family", None)
    return _family(str(name) if name in _FAMILIES else "conformer").recipe(preset, model)


def _open(path: Path) -> tuple[Container, str]:
    container = Container(path)
    with at(container.path):
        return container, _family_of(container.program)


class CoreMLTarget(Target):
    name = "coreml"
    families = _FAMILIES
    formats = (Outliers, Palette, Sliced)
    options = ("like", "batches", "lengths", "window", "contract")
    presets: ClassVar[Mapping[str, Callable[[nnx.Module], Recipe]]] = {
        preset: functools.partial(_recipe, preset) for preset in _PRESETS
    }

    weight_file = "*.bin"
    suffix = containers.PACKAGE

    def plan_choices(self, model: Model) -> tuple[Recipe, dict[str, list[Format | None]]]:
        choices = _family(model.family).choices(model)
        return _recipe("coreml-palette4", model), choices

    def recognizes(self, path: Path) -> bool:
        return containers.recognizes(path)

    def check_request(self, model: nnx.Module, options: ExportOptions) -> None:
        super().check_request(model, options)
        assert isinstance(model, Model)
        _family(model.family).check_options(options)
        for name in ("lengths", "window", "contract"):
            if options.like is not None and getattr(options, name) is not None:
                raise InputError(f"--{name} is for a new program, and --like keeps its own; leave one out")
        if recipe_of(model).activations:
            raise InputError("the program has no place for the recipe's activation formats; leave them out")

    def read(self, path: Path) -> Model:
        return self._read(path, lambda family: family.read)

    def read_for_runtime(self, path: Path) -> Model:
        return self._read(path, lambda family: family.read_for_runtime)

    def _read(self, path: Path, reader: Callable[[Family], Callable[[Container], Model]]) -> Model:
        container, family = _open(path)
        container.require_weights()
        with at(container.path):
            model = reader(_family(family))(container)
        if container.folder is not None:
            model.assets = model.assets.updated(Assets.read(container.folder))
        return model

    def write(self, model: Model, out: Path, options: ExportOptions) -> Written:
        like = None
        if options.like is not None:
            like, family = _open(options.like)
            if family != model.family:
                raise InputError(
                    f"{like.path}: is a program of another architecture ({family}, not {model.family})"
                )
        containers.check_name(out, containers.PACKAGE if like is None else like.suffix)
        written = _family(model.family).write(model, like, out, options)
        model.assets.write(out)
        return written

    def check(self, path: Path, model: Model, batches: Sequence[Batch]) -> list[Check]:
        return _family(model.family).check(Container(path), model, batches)

    def runtime(self, path: Path, model: Model) -> Runtime:
        return _family(model.family).runtime(Container(path), model)
