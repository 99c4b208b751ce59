"""A trained head, kept in two files beside the program, which has only the encoder."""

import dataclasses
import hashlib
from pathlib import Path

import numpy as np

from samebits import files, output, schema
from samebits.errors import InputError, at
from samebits.layers.apply import check_finite
from samebits.layers.slots import slots
from samebits.models.base import Origin
from samebits.models.conformer import Conformer, ConformerConfig
from samebits.models.conformer.config import HEAD_FIELDS
from samebits.quant.format import Encoded
from samebits.targets.coreml.container import Container
from samebits.targets.layout import Layout, Row
from samebits.targets.safetensors.tensors import Tensors, write_tensors
from samebits.targets.sizes import declare

_SETTINGS, _TENSORS = "head.json", "head.safetensors"


def _has_head(container: Container) -> bool:
    return container.folder is not None and (container.folder / _SETTINGS).exists()


def check_place(model: Conformer, like: Container) -> None:
    if model.head_has_changed() and not _has_head(like):
        raise InputError(
            f"the model's head has been trained or quantized, and {like.path.name} has only an encoder, "
            "for an app with a head of its own. Train with the head frozen, as the coreml presets do, or "
            "export without --like, which writes the head beside the program"
        )


def write(model: Conformer, out: Path, window: int) -> tuple[str, ...]:
    """Writes the head unless it is still the checkpoint's, and returns notes for the user."""
    for name in (_SETTINGS, _TENSORS):
        (out / name).unlink(missing_ok=True)  # Copied from --like.
    if not model.head_has_changed():
        return ()
    by_path, fields = slots(model), schema.plain(model.config)
    write_tensors(
        out / _TENSORS, {p: check_finite(by_path[p], by_path[p].value()) for p in model.head_paths()}
    )
    settings = {name: fields[name] for name in HEAD_FIELDS}
    output.write_json(out / _SETTINGS, settings | {"window": window if model.window == window else None})
    return (f"The head has been trained, so the app needs it too: it is beside the program, in {_TENSORS}.",)


def read(container: Container, encoder: ConformerConfig) -> tuple[Conformer, dict[str, Encoded]]:
    """A model without values, which has a head if one lies beside the program, and that head's tensors."""
    if container.folder is None or not _has_head(container):
        return declare(Conformer, encoder), {}
    settings, tensors = files.read_json(container.folder / _SETTINGS), Tensors([container.folder / _TENSORS])
    with at(_SETTINGS):
        model = declare(Conformer, schema.build(ConformerConfig, dataclasses.asdict(encoder) | settings))
    # No head has this digest, so this one counts as trained, and the next export keeps it.
    model.origin = Origin(head_sha256=hashlib.sha256().hexdigest())
    by_path = slots(model)
    shapes = {path: by_path[path].shape for path in model.head_paths()}
    with at(_TENSORS):
        found = Layout([Row(path, path) for path in shapes]).read(tensors, shapes)
        return model, {path: Encoded(None, values.astype(np.float32)) for path, values in found}
