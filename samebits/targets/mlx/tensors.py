"""A model's weights as the arrays of mlx-lm's modules, and back."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from samebits.errors import InputError, at
from samebits.layers.slots import Slot
from samebits.quant import packing
from samebits.quant.format import Encoded, Shape
from samebits.quant.fp4 import FP4, MXFP4, NVFP4
from samebits.quant.mlx import FLOATS, MLXInt
from samebits.targets.decoders import HEAD
from samebits.targets.layout import Layout, Row

PACKED = (MLXInt, MXFP4, NVFP4)

_NOT_TEXT = ("vision_tower.*", "*mtp.*", "*.rotary_emb.inv_freq")


def described(format: MLXInt | FP4) -> dict[str, Any]:
    """The format as `config.json` states it."""
    mode = "affine" if isinstance(format, MLXInt) else str(format).lower()
    return {"group_size": format.group_size, "bits": format.bits, "mode": mode}


def _state_names(format: MLXInt | FP4) -> dict[str, str]:
    return {"scale": "scales"} | ({"offset": "biases"} if isinstance(format, MLXInt) else {})


def name_of(family: str, path: str) -> str:
    return ("language_model." if family == "deltanet" else "") + ("" if path == HEAD else "model.") + path


def module_of(family: str, path: str) -> str:
    return name_of(family, path).removesuffix(".weight")


def _row(family: str, path: str) -> Row:
    """MLX's filters have their channels last."""
    return Row(name_of(family, path), path, (lambda x: x.swapaxes(1, 2)) if ".conv1d." in path else None)


def write(family: str, path: str, encoded: Encoded) -> Iterator[tuple[str, np.ndarray]]:
    data, format = encoded.codes, encoded.format
    if isinstance(format, PACKED):
        data = packing.pack(data, format.bits).view("<u4").reshape(len(data), -1)
        dtype = jnp.dtype(format.dtype if isinstance(format, MLXInt) else "uint8")
        for ours, theirs in _state_names(format).items():
            yield f"{module_of(family, path)}.{theirs}", encoded.state[ours].astype(dtype)
    elif format is not None:
        data = data.view(jnp.dtype(str(format)))
    yield name_of(family, path), _row(family, path).write(lambda _: data)


def read(family: str, weights: Mapping[str, Slot], tensors: Mapping[str, np.ndarray]) -> dict[str, Encoded]:
    """Reads the weights from mlx-lm's arrays. Their widths and group sizes follow from the shapes."""
    rows, shapes, formats = [], {}, {}
    for path, slot in weights.items():
        rows.append(_row(family, path))
        shapes[path], module = slot.shape, module_of(family, path)
        if f"{module}.scales" in tensors and name_of(family, path) in tensors:
            with at(module):
                format = _format(slot.shape, tensors[name_of(family, path)], tensors[f"{module}.scales"])
            formats[path], (height, width) = format, slot.shape
            shapes[path] = (height, width * format.bits // 32)
            for ours, theirs in _state_names(format).items():
                rows.append(Row(f"{module}.{theirs}", f"{path}/{ours}"))
                shapes[f"{path}/{ours}"] = (height, width // format.group_size)
    arrays, found = dict(Layout(rows, _NOT_TEXT).read(tensors, shapes)), {}
    for path, slot in weights.items():
        data = arrays[path]
        if path in formats:
            codes = packing.unpack(data.view(np.uint8), formats[path].bits, slot.shape[0] * slot.shape[1])
            dtype = np.float32 if isinstance(formats[path], MLXInt) else np.uint8
            state = {ours: arrays[f"{path}/{ours}"].astype(dtype) for ours in _state_names(formats[path])}
            found[path] = Encoded(formats[path], codes.reshape(slot.shape), state)
        elif data.dtype.name not in FLOATS:
            raise InputError(f"{name_of(family, path)} is {data.dtype.name}, and has no scales")
        else:
            narrow = FLOATS[data.dtype.name]
            found[path] = Encoded(None, data) if narrow is None else Encoded(narrow, data.view(np.uint16), {})
    return found


def _format(shape: Shape, codes: np.ndarray, scales: np.ndarray) -> MLXInt | FP4:
    if len(shape) != 2 or codes.dtype != np.uint32 or scales.ndim != 2 or not scales.size:
        raise InputError("is not a matrix in MLX's groups")
    if scales.dtype == np.uint8:
        for small in (MXFP4(), NVFP4()):
            if (8 * codes.shape[-1], small.group_size * scales.shape[1]) == (shape[1], shape[1]):
                return small
        raise InputError("has scales of one byte, and is neither in the mode mxfp4 nor in nvfp4")
    fields: dict[str, Any] = {"bits": 32 * codes.shape[-1] // shape[1], "dtype": scales.dtype.name}
    format = MLXInt(group_size=shape[1] // scales.shape[1], **fields)  # type: ignore[arg-type]
    format.check(shape)
    return format
