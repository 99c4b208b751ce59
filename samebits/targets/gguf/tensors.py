"""A model's weights as llama.cpp's tensors, and back: their names, their order of rows, and their types."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from samebits.errors import InputError, at, some
from samebits.layers.slots import Slot
from samebits.models.deltanet import DeltaNetConfig
from samebits.quant.format import Encoded, Format, Shape
from samebits.quant.ggml import GGML, TYPES
from samebits.quant.half import BFloat16, Float16
from samebits.quant.tiled import Tiled, tile
from samebits.targets.decoders import HEAD, TABLE
from samebits.targets.gguf import architecture, blocks
from samebits.targets.gguf.architecture import Config
from samebits.targets.gguf.container import Tensor
from samebits.targets.layout import Layout, Row

FORMATS: dict[str, Format | None] = {"F32": None, "F16": Float16(), "BF16": BFloat16(), **TYPES}

_OUTER = {TABLE: "token_embd.weight", HEAD: "output.weight", "norm.weight": "output_norm.weight"}
_IN_A_LAYER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"self_attn.{name}_norm": f"attn_{name}_norm" for name in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}
_IN_A_HYBRID = _IN_A_LAYER | {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}
_JOINED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}
"""Newer converters stack these pairs of a delta layer's matrices. llama.cpp still reads them apart too."""
_PATH = re.compile(r"layers\.(\d+)\.(.*?)(\.weight|\.bias|)")


def name_of(config: Config, path: str) -> str:
    if not (parts := _PATH.fullmatch(path)):
        return _OUTER[path]
    names = _IN_A_HYBRID if isinstance(config, DeltaNetConfig) else _IN_A_LAYER
    return f"blk.{parts[1]}.{names[parts[2]]}{parts[3]}"


def _halves(name: str) -> list[str]:
    start, _, module = name.removesuffix(".weight").rpartition(".")
    return [f"{start}.{half}.weight" for half in _JOINED.get(module, ())]


def apart(config: Config, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A file's tensors, with each stacked pair as two."""
    found = {}
    for name, tensor in tensors.items():
        if isinstance(config, DeltaNetConfig) and (halves := _halves(name)):
            rows = config.linear_num_value_heads if ".ssm_" in name else 2 * config.key_dim + config.value_dim
            for half, data in zip(halves, np.split(tensor.data, [rows]), strict=True):
                found[half] = Tensor(tensor.type, data)
        else:
            found[name] = tensor
    return found


def stacked_like(names: Iterable[str], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Undoes `apart`, for a file with these names."""
    found = {}
    for name in names:
        if halves := [tensors[half] for half in _halves(name)]:
            found[name] = Tensor(halves[0].type, np.concatenate([half.data for half in halves]))
        else:
            found[name] = tensors[name]
    return found


def fitted(config: object, path: str, format: Format | None) -> Format | None:
    """The format that gives a weight this type in the file.

    It is `Tiled` where llama.cpp's order of columns would take the blocks apart.
    """
    if isinstance(config, DeltaNetConfig) and isinstance(format, GGML) and ".out_proj." in path:
        groups, repeats = _value_heads(config)
        if min(groups, repeats) > 1 and config.linear_value_head_dim % format.block_size(()):
            return Tiled(format, groups, repeats)
    return format


def type_of(format: Format | None) -> str | None:
    inner = format.format if isinstance(format, Tiled) else format
    return next((name for name, known in FORMATS.items() if known == inner), None)


def can_store(config: object, slot: Slot) -> bool:
    """Whether a GGUF file can hold the weight in its format. Vectors have to be float32."""
    name = type_of(slot.format)
    if slot.kind == "vector" or name is None:
        return name == "F32"
    return slot.format == fitted(config, slot.path, FORMATS[name])


def _value_heads(config: DeltaNetConfig) -> tuple[int, int]:
    return config.linear_num_key_heads, config.linear_num_value_heads // config.linear_num_key_heads


def _view(config: Config, path: str, format: Format | None) -> Callable[[np.ndarray], np.ndarray] | None:
    """Each moves whole rows or whole blocks, so that it works on packed bytes as it does on floats."""
    parts = _PATH.fullmatch(path)
    module = parts[2] if parts else ""
    if architecture.name_of(config) == "llama" and module in ("self_attn.q_proj", "self_attn.k_proj"):
        # llama.cpp rotates neighbours, where transformers pairs a head's first half with its second.
        return lambda x: x.reshape(-1, 2, config.head_dim // 2, *x.shape[1:]).swapaxes(1, 2).reshape(x.shape)
    if not isinstance(config, DeltaNetConfig) or not module.startswith("linear_attn."):
        return None
    groups, repeats = _value_heads(config)
    by_value_head = functools.partial(tile, groups=groups, repeats=repeats, axis=0)

    def values_only(x: np.ndarray) -> np.ndarray:
        return np.concatenate([x[: 2 * config.key_dim], by_value_head(x[2 * config.key_dim :])])

    if module == "linear_attn.conv1d":
        return lambda x: values_only(x[:, 0])
    if min(groups, repeats) == 1 or module == "linear_attn.norm" or isinstance(format, Tiled):
        return None
    if module == "linear_attn.out_proj":
        return functools.partial(by_value_head, axis=1)
    return values_only if module == "linear_attn.in_proj_qkv" else by_value_head


def _rows(config: Config, formats: Mapping[str, Format | None]) -> list[Row]:
    return [Row(name_of(config, path), path, _view(config, path, format)) for path, format in formats.items()]


def write(config: Config, weights: Mapping[str, Encoded]) -> dict[str, Tensor]:
    tensors = {}
    for row in _rows(config, {path: encoded.format for path, encoded in weights.items()}):
        encoded = weights[row.paths[0]]
        name = str(type_of(encoded.format))
        data = blocks.pack(TYPES[name], encoded) if name in TYPES else encoded.codes
        tensors[row.theirs] = Tensor(name, row.write({row.paths[0]: data}.__getitem__))
    return tensors


def formats_in(
    config: Config, paths: Iterable[str], tensors: Mapping[str, Tensor]
) -> dict[str, Format | None]:
    """The format that a file gives each of those weights. A tensor that it lacks counts as float32."""
    types = {path: tensors.get(name_of(config, path), ("F32",))[0] for path in paths}
    if unknown := sorted(set(types.values()) - FORMATS.keys()):
        raise InputError(
            f"it has tensors of the type {some(unknown)}; the supported ones are {', '.join(FORMATS)}"
        )
    return {path: fitted(config, path, FORMATS[name]) for path, name in types.items()}


def read(
    config: Config, shapes: Mapping[str, Shape], tensors: Mapping[str, Tensor], ignored: tuple[str, ...]
) -> dict[str, Encoded]:
    formats, stored = formats_in(config, shapes, tensors), dict(shapes)
    for path, format in formats.items():
        if format is not None and type_of(format) in TYPES:
            with at(name_of(config, path)):
                format.check(shapes[path])
            stored[path] = (shapes[path][0], format.size_in_bits(shapes[path]) // 8 // shapes[path][0])
    found = {}
    arrays = {name: tensor.data for name, tensor in tensors.items()}
    for path, data in Layout(_rows(config, formats), ignored).read(arrays, stored):
        if (name := str(type_of(format := formats[path]))) in TYPES:
            unpacked = blocks.unpack(TYPES[name], data)
            found[path] = Encoded(format, unpacked.codes, unpacked.state)
        else:
            found[path] = Encoded(format, np.array(data), format and {})
    return found
