"""`load`, `create` and `save`: models from and to the disk."""

import os
from collections.abc import Mapping
from typing import Any

from flax import nnx

from samebits import files, output
from samebits.errors import check_type
from samebits.models.base import Model
from samebits.storage import loading, manifest, saved_model


def load(source: files.PathLike, *, into: nnx.Module | None = None) -> Any:
    """Loads a model, in evaluation mode.

    Args:
        source: A hub id, a checkpoint, a saved model, a run (its last step) or any export. An export keeps
            its codes, scales and tables. `new:FAMILY` is short for `create(FAMILY)`.
        into: For a saved model, a run or an export of your own class: a model built as that one was. It is
            filled in place.

    Returns:
        The model, which is `into` if that is given.

    Raises:
        InputError: If the source is missing, damaged, or of an architecture that samebits does not have.
    """
    check_type("source", source, str | os.PathLike, "a hub id or a path")
    check_type("into", into, nnx.Module | None, "an nnx.Module")
    return loading.load(source, into=into)


def create(family: str, config: Mapping[str, Any] | None = None, *, seed: int = 0) -> Any:
    """Makes a model with random weights.

    Args:
        family: `deltanet`, `llama`, `conformer`, `whisper`, `gpt2` or `aria`.
        config: The fields that differ from the family's defaults.
        seed: The same seed gives the same weights.

    Returns:
        The model, in evaluation mode.

    Raises:
        InputError: If the family or a field is unknown, or the sizes do not fit each other.
    """
    check_type("family", family, str, "a family's name, such as gpt2")
    check_type("config", config, Mapping | None, "a dict")
    check_type("seed", seed, int, "a whole number")
    return loading.create(family, config, seed=seed)


def save(model: nnx.Module, folder: files.PathLike) -> None:
    """Saves a model so that `load` gives it back, to go on training or to export.

    The folder has the float weights, the recipe, the scales and the codes. With the codes stored, no other
    device can round them differently. It appears whole or not at all.

    Args:
        model: One of the built-in families, or your own.
        folder: A new folder, or one with an earlier saved model, which is replaced.

    Raises:
        InputError: If the folder holds anything else or edits that would be lost, or cannot be written.
    """
    check_type("model", model, nnx.Module, "an nnx.Module")
    folder = files.as_path(folder, "folder")
    manifest.check_replaceable(folder, "model", model.assets if isinstance(model, Model) else {})
    with output.staged(folder) as new:
        saved_model.write(model, new)
