"""Reading and writing checkpoint folders, through each family's table."""

import importlib
import itertools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np

from samebits import files, models, output
from samebits.errors import InputError, at, suggest
from samebits.layers.apply import check_finite, recipe_of
from samebits.layers.slots import slots
from samebits.models import carried
from samebits.models.assets import Assets
from samebits.models.base import Model, Origin
from samebits.targets.base import Batch, Check, ExportOptions, Target, Written
from samebits.targets.layout import Layout
from samebits.targets.safetensors import adapter, nemo
from samebits.targets.safetensors.reading import fill
from samebits.targets.safetensors.tensors import INDEX, SINGLE, Tensors, weight_files, write_checkpoint
from samebits.targets.sizes import declare

_MODEL_TYPE_PREFIXES = {
    "aria": "aria",
    "gpt2": "gpt2",
    "llama": "llama",
    "mistral": "llama",
    "parakeet": "conformer",
    "qwen3_5": "deltanet",
    "qwen3_next": "deltanet",
    "qwen2": "llama",
    "qwen3": "llama",
    "whisper": "whisper",
}
"""The first that fits counts."""


class Checkpoint(Protocol):
    """The module of this package that has a family's name."""

    def read_config(self, data: dict[str, Any], names: Collection[str]) -> Any:
        """The family's config, from `config.json` and the names of the tensors."""

    def write_config(self, model: Any) -> dict[str, Any]:
        """The `config.json` that goes with `layout(model, None)`."""

    def layout(self, model: Any, names: Collection[str] | None) -> Layout:
        """For reading a file with these tensors, or, given None, for writing."""


def checkpoint(family: str) -> Checkpoint:
    return cast(Checkpoint, importlib.import_module(f"samebits.targets.safetensors.{family}"))


def _family_of(config: Mapping[str, Any]) -> str:
    if not (model_type := str(config.get("model_type") or "")):
        raise InputError(f"has no model_type; {suggest('', _MODEL_TYPE_PREFIXES)}")
    for prefix, family in _MODEL_TYPE_PREFIXES.items():
        if model_type.startswith(prefix):
            return family
    raise InputError(
        f"model_type {model_type!r} is not supported; {suggest(model_type, _MODEL_TYPE_PREFIXES)}"
    )


def declare_from(config: dict[str, Any], names: Collection[str]) -> Model:
    """The model, without values, that a `config.json` and the names of its tensors describe."""
    family = _family_of(config)
    return declare(models.family(family), checkpoint(family).read_config(config, names))


def check_config(path: Path) -> None:
    """Refuses, by its `config.json` alone, a model that could not be loaded."""
    data = files.read_json(path)
    with at(path):
        checkpoint(_family_of(data)).read_config(data, ())


class SafetensorsTarget(Target):
    name = "safetensors"
    stores_codes = False
    carries = carried.PARTS

    def recognizes(self, path: Path) -> bool:
        if path.is_file():
            return path.suffix in (".safetensors", ".nemo")
        return any((path / name).exists() for name in (SINGLE, INDEX, "config.json", adapter.CONFIG))

    def read(self, path: Path, adapted: Path | None = None) -> Model:
        """`adapted` is a folder with a PEFT adapter for this checkpoint."""
        is_nemo = path.is_file() and path.suffix == ".nemo"
        model = nemo.read(path) if is_nemo else self._read_folder(path, adapted)
        paths = [path] if is_nemo else weight_files(path) + ([adapted / adapter.WEIGHTS] if adapted else [])
        model.origin = Origin(source=str((adapted or path).absolute()), sha256=files.sha256(*paths))
        return model

    def _read_folder(self, path: Path, adapted: Path | None) -> Model:
        folder = path.parent if path.is_file() else path
        data = files.read_json(folder / "config.json")
        tensors: Mapping[str, np.ndarray] = Tensors(weight_files(path))
        with at(folder / "config.json"):
            model = declare_from(data, tensors.keys())
        model.assets = Assets.read(folder)
        with at(path):
            layout = checkpoint(model.family).layout(model, tensors.keys())
        if adapted is not None:
            tables = {path for path, slot in slots(model).items() if slot.weight.tied_as}
            tied = [row.theirs for row in layout.rows if tables.intersection(row.paths)]
            tensors = adapter.Merged(tensors, adapted, [*tied, *layout.copies])
            model.assets = model.assets.updated(Assets.read(adapted))
        with at(path):
            fill(model, layout, tensors)
            model.carried = carried.Carried(tensors)
        return model

    def write(self, model: Model, out: Path, options: ExportOptions) -> Written:
        by_path, table = slots(model), checkpoint(model.family)
        layout = table.layout(model, None)
        placed = {path for row in layout.rows for path in row.paths}
        if lost := [path for path, slot in by_path.items() if path not in placed and not slot.is_alias]:
            raise InputError(
                f"{lost[0]}: the checkpoint has no place for it; give it the format of its table"
            )
        self.write_assets(model, out)
        output.write_json(out / "config.json", table.write_config(model))
        values = layout.write(lambda path: check_finite(by_path[path], by_path[path].checkpoint_value()))
        write_checkpoint(out, itertools.chain(values, model.carried.items()))
        if recipe_of(model).activations:
            return Written(
                notes=("A checkpoint holds weights only: the recipe's activation formats are not in it.",)
            )
        return Written()

    def check(self, path: Path, model: Model, batches: Sequence[Batch]) -> list[Check]:
        return [Check("outputs", None, "not run: a checkpoint has no runtime of its own")]
