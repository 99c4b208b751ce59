"""Qwen3.5's multi-token-prediction layers, which a GGUF file has as further blocks. They are not trained."""

import json
import re
from typing import Any

import jax.numpy as jnp
import numpy as np

from samebits.errors import InputError, require
from samebits.models.base import Model
from samebits.models.carried import Carried
from samebits.targets.gguf import architecture, tensors
from samebits.targets.gguf.container import File, Tensor

_SHARED = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head_norm",
}
_IN_A_LAYER = (
    "input_layernorm",
    "post_attention_layernorm",
    *(f"self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
)
_HALVES = {"BF16": np.dtype(jnp.bfloat16), "F16": np.dtype(np.float16)}


def _names(config: Any, layers: int) -> dict[str, str]:
    """The file's name for each of the checkpoint's tensors."""
    first = config.num_hidden_layers
    names = {f"mtp.{ours}.weight": f"blk.{first}.nextn.{theirs}.weight" for ours, theirs in _SHARED.items()}
    return names | {
        f"mtp.layers.{n}.{module}.weight": tensors.name_of(config, f"layers.{first + n}.{module}.weight")
        for n in range(layers)
        for module in _IN_A_LAYER
    }


def count(file: File) -> int:
    return file.metadata.get(f"{architecture.HYBRID}.nextn_predict_layers", 0)


def write(model: Model) -> tuple[dict[str, Tensor], int]:
    """The tensors in the checkpoint's precision, and the number of layers. Partial layers are left out."""
    layers = len({found[1] for name in model.carried if (found := re.match(r"mtp\.layers\.(\d+)\.", name))})
    if not layers or not (names := _names(model.config, layers)).keys() <= model.carried.keys():
        return {}, 0
    return {theirs: _tensor(model.carried[ours]) for ours, theirs in names.items()}, layers


def _tensor(values: np.ndarray) -> Tensor:
    if values.ndim == 1:  # A norm, whose scale the checkpoint stores less one.
        return Tensor("F32", values.astype(np.float32) + 1)
    if name := next((name for name, dtype in _HALVES.items() if values.dtype == dtype), None):
        return Tensor(name, values.view(np.uint16))
    return Tensor("F32", values.astype(np.float32))


def read(file: File, model: Model) -> None:
    """Gives the model the file's layers to carry, and says so in its `config.json`."""
    if not (layers := count(file)):
        return
    names = _names(model.config, layers)
    if missing := [name for name in names.values() if name not in file.tensors]:
        raise InputError(f"the tensor {missing[0]} is missing; the file does not fit its configuration")
    model.carried = Carried({ours: _values(file.tensors[theirs]) for ours, theirs in names.items()})
    config = model.assets.json("config.json")
    config.get("text_config", config)["mtp_num_hidden_layers"] = layers
    model.assets = model.assets.updated({"config.json": json.dumps(config).encode()})


def _values(tensor: Tensor) -> np.ndarray:
    if tensor.type in _HALVES:
        values = np.array(tensor.data).view(_HALVES[tensor.type])
    else:
        gguf = require("gguf", "gguf")
        values = np.array(gguf.dequantize(tensor.data, gguf.GGMLQuantizationType[tensor.type]))
    return values.astype(np.float32) - 1 if values.ndim == 1 else values
