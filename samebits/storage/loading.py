"""Making a model from a hub id, a checkpoint, a saved model, a run or an export, or from random weights."""

import dataclasses
import logging
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax import nnx

from samebits import files, models, schema, targets
from samebits.errors import InputError, at, some
from samebits.layers.apply import is_quantized, set_target
from samebits.models.base import Model
from samebits.models.runtime import Runtime
from samebits.progress import bar
from samebits.storage import hub, manifest, origins, saved_model
from samebits.storage.run_folder import latest_model
from samebits.targets.base import Target
from samebits.targets.safetensors import adapter
from samebits.targets.safetensors.target import SafetensorsTarget
from samebits.targets.safetensors.tensors import INDEX, SINGLE
from samebits.targets.sizes import declare

_log = logging.getLogger(__name__)

NEW = "new:"

_READ_FROM: weakref.WeakKeyDictionary[nnx.Module, Path] = weakref.WeakKeyDictionary()


def load(source: files.PathLike, *, into: nnx.Module | None = None) -> Any:
    """See `samebits.load`."""
    if str(source).startswith(NEW):
        return create(str(source).removeprefix(NEW))
    path = latest_model(hub.locate(source))
    model: nnx.Module
    if description := manifest.read(path, "model"):
        if into is None and "family" in description:
            with at(path / manifest.NAME):
                _declare(models.family(description["family"]), description.get("config"))
        with bar(f"Loading {source}"):
            model = saved_model.read(path, description, into)
    elif into is not None:
        contents = target.contents(path) if (target := target_of(path)) else None
        if contents is None or contents.record.family is not None:
            raise InputError(
                f"{source}: is not a saved or exported model of your own class, which `into` needs"
            )
        with at(source):
            contents.fill(model := into)
    else:
        model = _import(path, source)
    model.eval()
    _READ_FROM[model] = path.resolve()
    return model


def load_with_runtime(source: files.PathLike, *, defaults: bool = False) -> tuple[Model, Runtime | None]:
    """A model and, if `source` is an export that runs outside JAX, its runtime.

    The model may then lack the weights that the runtime has, so it is only for running beside it. With
    `defaults`, the runtime has its own default settings, and not the exact ones.
    """
    if str(source).startswith(NEW) or (target := target_of(path := hub.locate(source))) is None:
        return load(source), None
    target.check_installed(to_run=True)
    model = _import(path, source, for_runtime=True)
    model.eval()
    _READ_FROM[model] = path.resolve()
    with bar(f"Opening {source} in its runtime"):
        return model, (target.default_runtime if defaults else target.runtime)(path, model)


def read_from(model: nnx.Module) -> Path | None:
    """The file or folder from which `load` made this very object."""
    return _READ_FROM.get(model)


def is_float_checkpoint(model: nnx.Module) -> bool:
    """Whether this very object was read from a float checkpoint that is not one of our exports."""
    path = read_from(model)
    target = path and target_of(path)
    return bool(path and target and not target.stores_codes and not manifest.read(path, "export"))


def create(family: str, config: Mapping[str, Any] | None = None, *, seed: int = 0) -> Any:
    """See `samebits.create`."""
    kind = models.family(family)
    with at("architecture"):
        model = kind.random(_declare(kind, config or {}).config, seed)
    model.mark_head_untrained()
    return model


def _read_adapted(folder: Path, target: Target) -> Model:
    """A PEFT adapter, merged into the weights beside it or else into the base that it names."""
    base = folder
    if isinstance(target, SafetensorsTarget) and not any(
        (folder / name).exists() for name in (SINGLE, INDEX)
    ):
        name = adapter.base_of(folder)
        with at(f"the base model of the adapter {folder}"):
            target = target_of(base := hub.locate(name)) or target
    if not isinstance(target, SafetensorsTarget) or not base.is_dir():
        raise InputError(f"{folder}: has an adapter, which is merged only into a float checkpoint's folder")
    return target.read(base, folder)


def _declare(family: type[Model], config: Any) -> Model:
    return declare(family, schema.build(family.config_type, config))


def target_of(path: Path) -> Target | None:
    """The target that a file or folder is for, or None for a saved model or a run."""
    if manifest.read(latest_model(path), "model"):
        return None
    if (description := manifest.read(path, "export")) is not None:
        return targets.target(str(description.get("target")))
    if found := next((target for target in targets.all_targets() if target.recognizes(path)), None):
        return found
    raise InputError(
        f"{path}: is not a model. Give a checkpoint folder with config.json, a run, an OpenVINO IR, an ONNX "
        "model, a Core ML model, a GGUF or whisper.cpp file, an MLX or d-Matrix folder, or a .nemo archive"
    )


def _import(path: Path, source: files.PathLike, *, for_runtime: bool = False) -> Model:
    target = target_of(path)
    assert target is not None
    with bar(f"Loading {source}"):
        if path.is_dir() and (path / adapter.CONFIG).exists():
            model = _read_adapted(path, target)
        else:
            model = target.read_for_runtime(path) if for_runtime else target.read(path)
    description = manifest.read(path, "export")
    # A config that is cut at the end of a line still parses. Users may also edit one, so this is no error.
    if description is not None and (changed := manifest.changed_files(path, description.get("files", {}))):
        _log.warning("%s: truncated, edited or missing since the export: %s", path, some(changed))
    if description is not None and target.stores_codes:
        model.origin = origins.read(description)
    elif model.origin.sha256 is None:
        model.origin = dataclasses.replace(model.origin, sha256=files.sha256(*files.files_under(path)))
    if target.stores_codes:
        model.origin = dataclasses.replace(model.origin, deployed=str(path.resolve()))
        if is_quantized(model):
            set_target(model, target.name)
    if hub.is_hub_id(source) and model.origin.source:
        model.origin = dataclasses.replace(model.origin, source=str(source))
    model.mark_head_untrained()
    return model
