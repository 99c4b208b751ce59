"""The `model` and `teacher` arguments of the public functions: a module, or the place to load one from."""

import logging
import os

from flax import nnx

from samebits import files
from samebits.errors import InputError
from samebits.models.base import Model, Origin
from samebits.models.runtime import Runtime
from samebits.storage import manifest, origins
from samebits.storage.loading import load, load_with_runtime, read_from

_log = logging.getLogger(__name__)

ModelLike = nnx.Module | files.PathLike


def check_model_like(source: object, name: str = "model") -> None:
    if not isinstance(source, nnx.Module | str | os.PathLike):
        kind = f"the class {source.__name__}" if isinstance(source, type) else f"a {type(source).__name__}"
        raise InputError(f"{name} is {kind}; give an nnx.Module, a hub id or a path")


def as_module(source: ModelLike, name: str = "model") -> nnx.Module:
    """The module itself, or else the model that is loaded from `source`."""
    check_model_like(source, name)
    return source if isinstance(source, nnx.Module) else load(source)


def as_model(source: ModelLike, name: str = "model") -> Model:
    """As `as_module`, for work that only the built-in families can do."""
    if not isinstance(model := as_module(source, name), Model):
        raise InputError(f"this is for the built-in families, and {type(model).__name__} is not one of them")
    return model


def copy_for_inference(source: ModelLike, name: str = "model") -> nnx.Module:
    """A model in evaluation mode that can be changed without changing the caller's."""
    model = as_module(source, name)
    model = nnx.clone(model) if model is source else model
    model.eval()
    return model


def open_model(source: ModelLike, *, defaults: bool = False) -> tuple[nnx.Module, Runtime | None, Origin]:
    """A copy of a model to run, the runtime if it is an export, and where its weights began."""
    if not isinstance(source, str | os.PathLike):
        copy = copy_for_inference(source)
        return copy, None, copy.origin if isinstance(copy, Model) else Origin()
    model, runtime = load_with_runtime(source, defaults=defaults)
    exported = (path := read_from(model)) and manifest.read(path, "export")
    return model, runtime, origins.read(exported) if exported else model.origin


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
