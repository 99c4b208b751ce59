"""`load`: any source to a model."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax import nnx

from samebits import files, models, schema, targets
from samebits.api import hub, manifest, store
from samebits.errors import InputError, at
from samebits.models.base import Model, Origin, SpeechModel
from samebits.targets.base import Target
from samebits.train.folder import latest_model

NEW = "new:"


def load(source: files.PathLike, *, into: nnx.Module | None = None) -> Any:
    """A model in evaluation mode, from a hub id, a checkpoint, a saved model, a run or any export.

    An export keeps its codes, scales and tables. `into` restores a saved model of the user's own class, in
    place. `new:FAMILY` is short for `create(FAMILY)`.
    """
    if str(source).startswith(NEW):
        return create(str(source).removeprefix(NEW))
    path = latest_model(hub.locate(source))
    model: nnx.Module
    if description := manifest.read(path, "model"):
        model = store.read(path, description, into)
    elif into is not None:
        raise InputError(f"{source}: is not a folder from samebits.save, which `into` needs")
    else:
        model = _import(path, str(source) if hub.is_hub_id(source) else None)
    model.eval()
    return model


def create(family: str, config: Mapping[str, Any] | None = None, *, seed: int = 0) -> Any:
    """A model with random weights. `config` has the fields that differ from the family's defaults."""
    kind = models.family(family)
    with at("architecture"):
        model = kind.random(schema.build(kind.config_type, config or {}), seed)
    if isinstance(model, SpeechModel):
        model.mark_head_untrained()
    return model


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
        "model, a Core ML model, a d-Matrix folder or a .nemo archive"
    )


def _import(path: Path, hub_id: str | None) -> Model:
    target = target_of(path)
    assert target is not None
    model = target.read(path)
    description = manifest.read(path, "export")
    if description is not None and target.stores_codes:
        model.origin = schema.build(Origin, description.get("origin", {}))
    elif model.origin.sha256 is None:
        model.origin = dataclasses.replace(model.origin, sha256=files.sha256(*files.files_under(path)))
    if hub_id and model.origin.source:
        model.origin = dataclasses.replace(model.origin, source=hub_id)
    if isinstance(model, SpeechModel):
        model.mark_head_untrained()
    return model
