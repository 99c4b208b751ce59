"""A Whisper's sizes and weights as whisper.cpp has them, and back. The tensors have OpenAI's names."""

import dataclasses
import re
from collections.abc import Mapping

import numpy as np
from flax import nnx

from samebits.errors import InputError, at
from samebits.layers.slots import Slot, slots
from samebits.models.whisper import WhisperConfig
from samebits.quant.format import Encoded, Format
from samebits.quant.ggml import TYPES
from samebits.targets.decoders import encoded_weights
from samebits.targets.gguf import blocks
from samebits.targets.gguf.container import Tensor
from samebits.targets.gguf.tensors import FORMATS, type_of
from samebits.targets.layout import Layout, Row
from samebits.targets.whisper_cpp.container import File, Sizes

TABLE = "decoder.embed_tokens.weight"

_RENAMED = (
    (r"embed_positions\.weight", "positional_embedding"),
    ("embed_tokens", "token_embedding"),
    (r"encoder\.layer_norm", "encoder.ln_post"),
    (r"decoder\.layer_norm", "decoder.ln"),
    ("layers", "blocks"),
    ("final_layer_norm", "mlp_ln"),
    ("_layer_norm", "_ln"),
    ("self_attn", "attn"),
    ("encoder_attn", "cross_attn"),
    ("q_proj", "query"),
    ("k_proj", "key"),
    ("v_proj", "value"),
    ("out_proj", "out"),
    ("fc1", "mlp.0"),
    ("fc2", "mlp.2"),
)


def sizes_of(config: WhisperConfig) -> Sizes:
    width = config.d_model
    if (config.encoder_ffn_dim, config.decoder_ffn_dim) != (4 * width,) * 2:
        raise InputError(
            f"whisper.cpp needs encoder_ffn_dim and decoder_ffn_dim to be 4 * d_model, {4 * width}"
        )
    encoder = config.max_source_positions, width, config.encoder_attention_heads, config.encoder_layers
    decoder = config.max_target_positions, width, config.decoder_attention_heads, config.decoder_layers
    return Sizes(config.vocab_size, *encoder, *decoder, config.num_mel_bins)


def config_of(sizes: Sizes) -> WhisperConfig:
    return WhisperConfig(
        num_mel_bins=sizes.mels,
        d_model=sizes.encoder_width,
        max_source_positions=sizes.encoder_positions,
        encoder_layers=sizes.encoder_layers,
        encoder_attention_heads=sizes.encoder_heads,
        encoder_ffn_dim=4 * sizes.encoder_width,
        decoder_layers=sizes.decoder_layers,
        decoder_attention_heads=sizes.decoder_heads,
        decoder_ffn_dim=4 * sizes.decoder_width,
        max_target_positions=sizes.decoder_positions,
        vocab_size=sizes.vocabulary,
    )


def format_in(type: str, slot: Slot) -> Format | None:
    """The one format that a weight can have in a file of this type."""
    if slot.kind == "vector" or slot.is_head or ".embed_positions." in slot.path:
        return None
    return FORMATS["F16" if slot.kind == "conv" else type]


def name_of(path: str) -> str:
    for ours, theirs in _RENAMED:
        path = re.sub(ours, theirs, path)
    return path


def _row(path: str) -> Row:
    return Row(name_of(path), path, (lambda x: x[:, None]) if re.search(r"conv\d\.bias", path) else None)


def write(model: nnx.Module) -> dict[str, Tensor]:
    found = {}
    for path, encoded in encoded_weights(model).items():
        type, row = str(type_of(encoded.format)), _row(path)
        data = blocks.pack(TYPES[type], encoded) if type in TYPES else encoded.codes
        found[row.theirs] = Tensor(type, row.write({path: data}.__getitem__))
    return found


def read(file: File, model: nnx.Module) -> dict[str, Encoded]:
    """Reads the file's tensors by the paths of `model`, which has the file's sizes."""
    by_path = {path: slot for path, slot in slots(model).items() if not slot.is_head}
    formats, shapes = {path: format_in(file.type, slot) for path, slot in by_path.items()}, {}
    (layout := Layout(list(map(_row, by_path)))).check_names(file.tensors.keys())
    for row, (path, format) in zip(layout.rows, formats.items(), strict=True):
        shapes[path], type = by_path[path].shape, type_of(format)
        if (found := file.tensors[row.theirs].type) != type:
            raise InputError(f"{row.theirs} is {found}, where whisper.cpp needs {type} in a {file.type} file")
        if format is not None and type in TYPES:
            with at(row.theirs):
                format.check(shapes[path])
            shapes[path] = shapes[path][0], format.size_in_bits(shapes[path]) // 8 // shapes[path][0]
    arrays = {name: tensor.data for name, tensor in file.tensors.items()}
    return {path: _encoded(formats[path], data) for path, data in layout.read(arrays, shapes)}


def _encoded(format: Format | None, data: np.ndarray) -> Encoded:
    if (type := type_of(format)) in TYPES:
        return blocks.unpack(TYPES[type], data)
    return Encoded(format, np.array(data), format and {})


def in_float16(file: File, decoded: Mapping[str, np.ndarray]) -> File:
    """The file with these values in place of its quantized tensors."""
    halves = {name: Tensor("F16", x.astype(np.float16).view(np.uint16)) for name, x in decoded.items()}
    return dataclasses.replace(file, type="F16", tensors=file.tensors | halves) if halves else file
