"""The `coreml` target: reads, writes and verifies Core ML packages.

Two deployed programs have code of their own, which reads, fills and builds their very layout: the
Conformer's, and the float16 hybrid's. Every other package is traced from the model.
"""

import functools
import importlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol, cast

from flax import nnx

from samebits.errors import InputError, at
from samebits.layers.slots import Slot
from samebits.models.assets import Assets
from samebits.models.base import Model
from samebits.models.runtime import Runtime
from samebits.quant import BFloat16, CoreMLInt, Float16, Outliers, Palette, Sliced
from samebits.quant.format import Format
from samebits.quant.recipe import Recipe
from samebits.targets import static
from samebits.targets.base import Batch, Check, ExportOptions, Target, Written
from samebits.targets.coreml import container as containers
from samebits.targets.coreml import presets, traced
from samebits.targets.coreml.container import Container
from samebits.targets.coreml.families import family_of
from samebits.targets.coreml.program import MILProgram
from samebits.targets.record import Contents

_NEURAL_ENGINE_BYTES = 1e9
"""iOS does not load a larger model on the Neural Engine. On macOS the limit is twice that."""


class Matcher(Protocol):
    """What the modules for the Conformer's and the hybrid's own programs provide."""

    def read(self, container: Container) -> Model:
        """The container has its weights. The caller adds the tokenizer files that lie in it."""

    def read_for_runtime(self, container: Container) -> Model: ...

    def write(self, model: Model, like: Container | None, out: Path, options: ExportOptions) -> Written:
        """Ends with `Container.save(out)`. `like` is a program of this family, with or without weights."""

    def check(self, container: Container, model: Model, batches: Sequence[Batch]) -> list[Check]: ...

    def runtime(self, container: Container, model: Model) -> Runtime: ...


def _matcher(name: str) -> Matcher:
    return cast(Matcher, importlib.import_module(f"samebits.targets.coreml.{name}"))


def _architecture_of(program: MILProgram) -> str:
    """By the ops that mark it. The family's own reader checks the rest."""
    kinds = {op.kind for function in program.functions.values() for op in function.ops}
    if {"conv", "layer_norm", "softmax"} <= kinds:
        return "conformer"
    if {"gather", "linear", "rsqrt"} <= kinds:
        return "deltanet"
    raise InputError(
        "is a program of another architecture: neither a gated-DeltaNet language model nor a FastConformer"
    )


def _matched(container: Container) -> Matcher:
    with at(container.path):
        return _matcher(_architecture_of(container.program))


class CoreMLTarget(Target):
    name = "coreml"
    formats = (CoreMLInt, Outliers, Palette, Sliced)
    options = ("like", "batches", "lengths", "window", "contract", "example")
    presets = presets.PRESETS
    weight_file = "*.bin"
    suffix = containers.PACKAGE

    def plan_choices(self, model: Model) -> tuple[Recipe, dict[str, list[Format | None]]]:
        return self.presets["coreml-palette4"](model), presets.choices(model)

    def unstorable(self, model: nnx.Module, weights: Iterable[Slot]) -> Iterable[Slot]:
        head = set(model.head_paths()) if isinstance(model, Model) else set()
        refused: tuple[type, ...] = BFloat16, *family_of(model).refused_formats(model)
        for slot in weights:
            held = isinstance(slot.format, (*self.formats, Float16)) and not isinstance(slot.format, refused)
            if not held and slot.path not in head:
                yield slot

    def check_activations(self, model: nnx.Module) -> None:
        static.check_sites(model, "coreml")

    def leaves_head(self, model: Model) -> bool:
        return family_of(model).leaves_head

    def check_name(self, out: Path) -> None:
        containers.check_name(out, containers.PACKAGE)

    def recognizes(self, path: Path) -> bool:
        return containers.recognizes(path)

    def check_request(self, model: nnx.Module, options: ExportOptions) -> None:
        super().check_request(model, options)
        family_of(model).check_options(options)
        for name in ("lengths", "window", "contract"):
            if options.like is not None and getattr(options, name) is not None:
                raise InputError(f"--{name} is for a new program, and --like keeps its own; leave one out")

    def padded_to(self, model: nnx.Module, options: ExportOptions) -> int | None:
        return family_of(model).padded_to(model, options)

    def contents(self, path: Path) -> Contents | None:
        container = Container(path)
        return None if container.record is None else traced.contents(container, container.record)

    def is_recorded(self, path: Path) -> bool:
        return Container(path).record is not None

    def read(self, path: Path) -> Model:
        return self._read(Container(path), for_runtime=False)

    def read_for_runtime(self, path: Path) -> Model:
        return self._read(Container(path), for_runtime=True)

    def _read(self, container: Container, *, for_runtime: bool) -> Model:
        if container.record is not None:
            read: Any = functools.partial(traced.read, described=container.record)
        else:
            read = _matched(container).read_for_runtime if for_runtime else _matched(container).read
        container.require_weights()
        with at(container.path):
            model = read(container)
        if container.folder is not None:
            model.assets = model.assets.updated(Assets.read(container.folder))
        return model

    def write(self, model: Any, out: Path, options: ExportOptions) -> Written:
        like = None if options.like is None else Container(options.like)
        if like is not None:
            with at(like.path):
                if like.record is not None:
                    raise InputError("samebits traced this package, and does so again; leave out --like")
                if (family := _architecture_of(like.program)) != (
                    ours := getattr(model, "family", "your own")
                ):
                    raise InputError(f"is a program of another architecture ({family}, not {ours})")
        containers.check_name(out, containers.PACKAGE if like is None else like.suffix)
        if like is not None or family_of(model).has_builder(model, options):
            written = _matcher(model.family).write(model, like, out, options)
        else:
            written = traced.write(model, out, options)
        if isinstance(model, Model):
            self.write_assets(model, out)
        if (size := sum(path.stat().st_size for path in out.rglob("weight.bin"))) <= _NEURAL_ENGINE_BYTES:
            return written
        note = f"The weights take {size / 1e9:.1f} GB; the Neural Engine takes 1 GB on iOS and 2 GB on macOS."
        return Written(written.untouched, (*written.notes, note))

    def check(self, path: Path, model: Any, batches: Sequence[Batch]) -> list[Check]:
        container = Container(path)
        return (family_of(model) if container.record else _matched(container)).check(
            container, model, batches
        )

    def runtime(self, path: Path, model: Model) -> Runtime:
        container = Container(path)
        return (family_of(model) if container.record else _matched(container)).runtime(container, model)
