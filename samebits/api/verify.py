"""`verify`: proof that an export holds the model's bits and computes what the model computes."""

import gc
from typing import Any

import jax
from flax import nnx

from samebits import files
from samebits.data.rows import DataLike, as_source
from samebits.errors import InputError
from samebits.layers import foreign
from samebits.machine import release_freed_memory
from samebits.models.base import Model, SpeechModel
from samebits.progress import bar
from samebits.storage import exports, hub, manifest
from samebits.storage.loading import load, target_of
from samebits.storage.sources import ModelLike, as_module
from samebits.targets.base import Check
from samebits.targets.text_checks import check_config, check_text
from samebits.targets.verification import Verification, check_tensors, same_shapes
from samebits.tasks.options import DataOptions, as_options
from samebits.tasks.setup import sample_inputs, tokenizer_files

_BATCHES = 2


def verify(
    path: files.PathLike,
    against: ModelLike | None = None,
    data: DataLike | None = None,
    *,
    options: DataOptions | None = None,
    example: Any = None,
) -> Verification:
    """Checks that an export has a model's bits, and computes what the model computes.

    Its files are compared with their recorded hashes, every stored tensor with the model's, its outputs
    in the target's runtime with the model's forward pass, and the ids and end tokens that the runtime's own
    chat template and tokenizer give with training's.

    Args:
        path: The export.
        against: The module, run or checkpoint that it should equal. The default is the export, read back.
            A model of your own has to be given.
        data: Rows or a path, of which two batches are run. The default is seeded synthetic inputs.
        options: How the data is read.
        example: For a model of your own, a batch that it is called with, as for `export`. It is run in place
            of `data`, and so are inputs in the range of the example that the export was made with.

    Returns:
        A `Verification`, which is true if none of its `checks` failed.

    Raises:
        InputError: If `path` is not an export, or the model or the data cannot be read.
    """
    return checked(path, against, data, as_options(options), needs_runtime=True, example=example)


def checked(
    path: files.PathLike,
    against: ModelLike | None,
    data: DataLike | None,
    options: DataOptions,
    *,
    needs_runtime: bool,
    example: Any = None,
) -> Verification:
    """As `verify`. Unless it `needs_runtime`, one that is not installed only skips its own checks."""
    source = None if data is None else as_source(data)
    path = hub.locate(files.as_path(path, "path"))
    if (target := target_of(path)) is None:
        raise InputError(
            f"{path}: is a saved model or a run, not an export; write one with `samebits export`"
        )
    skipped = None
    try:
        target.check_installed(to_run=True)
    except InputError as error:
        if needs_runtime:
            raise
        skipped = Check("runtime", None, f"skipped: {error}")
    description = manifest.read(path, "export") or {}
    checks = [exports.check_files(path, description.get("files"))]
    given = None if against is None else as_module(against, "against")
    is_own = given is not None and not isinstance(given, Model)
    if example is not None and (not is_own or source is not None):
        raise InputError("example is for a model of your own, given as against=, and takes the place of data")
    if given is not None and is_own:
        foreign.add_slots(given := nnx.clone(given))
    try:
        stored = load(path, into=nnx.clone(given) if is_own else None)
    except InputError as error:
        if checks[0].passed is False:
            return Verification((*checks, Check("tensors", False, str(error))))
        raise
    if given is None:
        checks.append(Check("tensors", None, "not compared with a model: pass --against"))
    else:
        checks.append(check_tensors(stored, given, description.get("untouched", ()), target.stores_codes))
    if isinstance(given, Model):
        if not same_shapes(stored, given):
            return Verification(tuple(checks))
        given = nnx.clone(given)
        given.assets = given.assets.with_tokenizer(tokenizer_files(options))
        if isinstance(given, SpeechModel) and not stored.padded_to:  # Such an export masks the padding.
            given.hear_padding(None)
        checks += check_config(stored, given, is_recorded=target.is_recorded(path))
    if skipped is not None:
        return Verification((*checks, skipped))
    model, text = stored if given is None else given, []
    if isinstance(stored, Model) and isinstance(model, Model) and stored.has_head:
        with bar("Comparing the tokens"):
            text = check_text(target, path, stored.assets, model)
    del stored
    gc.collect()  # A model has cycles, and compiling the forward pass needs the room.
    release_freed_memory()
    batches: list[Any] = [] if is_own and source is None else sample_inputs(model, source, options, _BATCHES)
    if example is not None:
        batches = [None, example]  # None stands for random inputs.
    with bar("Comparing the outputs"), jax.default_matmul_precision("highest"):
        checks += target.check(path, model, batches)
    return Verification((*checks, *text))
