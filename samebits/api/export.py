"""`export`: a model to a target's files."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from samebits import files
from samebits.data.rows import DataLike
from samebits.errors import InputError, check_type
from samebits.storage import exports, hub, run_folder
from samebits.storage.loading import read_from
from samebits.storage.sources import ModelLike, as_module
from samebits.targets import choice
from samebits.targets.base import Batch, ExportOptions
from samebits.tasks.options import DataOptions, as_options
from samebits.tasks.setup import rows_or_batches, sample_inputs

_log = logging.getLogger(__name__)

_RANGE_BATCHES = 8


def export(
    model: ModelLike,
    out: files.PathLike,
    to: str | None = None,
    like: files.PathLike | None = None,
    *,
    data: DataLike | Sequence[Batch] | None = None,
    lengths: Sequence[int] | None = None,
    window: int | None = None,
    contract: Literal["fluidaudio", "unmasked", "cuda"] | None = None,
    options: DataOptions | None = None,
    example: Any = None,
    unfinished: bool = False,
    decoded: bool = False,
) -> Path:
    """Writes a model in a target's layout, with the very codes and scales that it trains with.

    Args:
        model: A module, a hub id, a checkpoint, a run or an export.
        out: A new folder, or an earlier export, which is replaced unless it has been edited. It appears whole
            or not at all. A name that ends in `.gguf`, or in `.bin` for whisper.cpp, is written as one file.
        to: `openvino`, `coreml`, `onnx`, `onnx-genai`, `gguf`, `whisper-cpp`, `mlx`, `dmx` or `safetensors`.
            The default is the one that the suffix of `out` names, or else that of `like`, of the run or of
            the recipe, or else `openvino`.
        like: An existing graph, of which only the constants change. Without it, a graph is built.
        data: For Core ML, which measures the activations' ranges: rows, a path or batches.
        lengths: The token counts of a new Core ML program, or the longest sequence of a new ONNX graph.
        window: The feature frames of a new Core ML speech encoder.
        contract: The inputs and outputs of a Core ML Conformer: `"fluidaudio"`, the default, takes a clip's
            length and masks its padding, and `"unmasked"` hears it. `"cuda"` gives an ONNX language model
            float16 attention, which is all that ONNX Runtime has a CUDA kernel for.
        options: How `data` is read.
        example: For a model of your own, what it is called with: an array, or a tuple or a dict of arrays.
            Their first axis stays free.
        unfinished: Take the last checkpoint of a run that has not finished, as it is.
        decoded: Write a weight whose format the target cannot hold as floats, with the very values that the
            model computes with.

    Returns:
        The path of the folder or the file.

    Raises:
        InputError: If the target cannot hold the model or one of its formats or operations, or `out` holds
            anything else.
    """
    out, options = files.as_path(out, "out"), as_options(options)
    choice.check_early(to, out)
    check_type("lengths", lengths, Sequence | None, "a list of token counts")
    check_type("window", window, int | None, "a number of frames")
    model = as_module(model)
    if not unfinished and (problem := run_folder.why_unfinished(read_from(model))):
        raise InputError(
            f"{problem}. Resume it by running the same `train` command again, or give --unfinished to export "
            "its last checkpoint as it is"
        )
    request = ExportOptions(
        like=None if like is None else hub.locate(files.as_path(like, "like")),
        batches=None if data is None else [],
        lengths=None if lengths is None else tuple(lengths),
        window=window,
        contract=contract,
        example=example,
    )
    target = choice.named_by(to, out) or choice.choose(model, out, request.like, exports.trained_for(model))
    target.check_request(model, request)
    exports.check_place(out, request.like, model)
    if data is not None:
        given = rows_or_batches(model, data, "data")
        batches = given if isinstance(given, list) else sample_inputs(model, given, options, _RANGE_BATCHES)
        request = dataclasses.replace(request, batches=batches)
    for note in exports.write(model, out, target, request, decoded=decoded).notes:
        _log.warning(note)
    return out
