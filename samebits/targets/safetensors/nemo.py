"""NeMo's `.nemo` archives of FastConformer models. Nothing is unpacked to disk, and no pickle runs code."""

import json
import logging
import math
import pickle
import posixpath
import re
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from samebits import files, schema, yamls
from samebits.errors import InputError, at, require
from samebits.layers.slots import slots
from samebits.models.assets import Assets
from samebits.models.conformer import Conformer, ConformerConfig
from samebits.models.conformer.features import LOG_GUARD, FrontEnd
from samebits.targets.layout import Layout, Row
from samebits.targets.safetensors import sentencepieces
from samebits.targets.safetensors.reading import fill
from samebits.targets.sizes import declare

_log = logging.getLogger(__name__)

_CONFIG, _WEIGHTS = "model_config.yaml", "model_weights.ckpt"
_MAX_SMALL_FILE = 64 << 20

_RENAMED = (
    (r"subsampling\.layers", "pre_encode.conv"),
    (r"subsampling\.linear", "pre_encode.out"),
    (r"relative_k_proj", "linear_pos"),
    (r"o_proj", "linear_out"),
    (r"([qkv])_proj", r"linear_\1"),
    (r"bias_([uv])$", r"pos_bias_\1"),
    (r"conv\.norm", "conv.batch_norm"),
    (r"^ctc_head", "decoder.decoder_layers.0"),
    (r"^decoder\.embedding", "decoder.prediction.embed"),
    (r"^decoder\.lstm", "decoder.prediction.dec_rnn.lstm"),
    (r"^decoder\.decoder_projector", "joint.pred"),
    (r"^encoder_projector", "joint.enc"),
)
"""Our names and NeMo's, but for the joint's last layer, whose number depends on dropout."""

_SECOND_HEAD = "ctc_decoder."
_IGNORED = ("preprocessor.*", "*.num_batches_tracked", "encoder.pos_enc.*", f"{_SECOND_HEAD}*")

_SUPPORTED: dict[str, tuple[Any, tuple[Any, ...]]] = {
    "encoder.subsampling": ("dw_striding", ("dw_striding",)),
    "encoder.causal_downsampling": (False, (False,)),
    "encoder.self_attention_model": ("rel_pos", ("rel_pos",)),
    "encoder.att_context_size": (None, (None, [-1, -1])),
    "encoder.conv_norm_type": ("batch_norm", ("batch_norm",)),
    "encoder.conv_context_size": (None, (None,)),
    "encoder.reduction": (None, (None,)),
    "preprocessor.normalize": ("per_feature", ("per_feature",)),
    "preprocessor.window": ("hann", ("hann",)),
    "preprocessor.log": (True, (True,)),
    "preprocessor.log_zero_guard_type": ("add", ("add",)),
    "preprocessor.mel_norm": ("slaney", ("slaney",)),
    "preprocessor.exact_pad": (False, (None, False)),
    "preprocessor.mag_power": (2, (2,)),
    "preprocessor.lowfreq": (0, (0,)),
    "preprocessor.highfreq": (None, (None, 8000)),
    "preprocessor.frame_splicing": (1, (1,)),
    "tokenizer.type": ("bpe", ("bpe",)),
}
"""Settings that change the result without changing a tensor: what is assumed, and what is supported."""


def read(path: Path) -> Conformer:
    files.check_file(path)
    with at(path):
        try:
            with tarfile.open(path) as archive:
                return _read(_Archive(archive))
        except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
            reason = str(error).splitlines()[0].rstrip(":")
            raise InputError(f"is truncated, or is not a .nemo archive ({reason})") from None


class _Archive:
    def __init__(self, archive: tarfile.TarFile) -> None:
        self._archive, self._members = archive, {}
        for member in archive:
            files.inside(Path(), member.name, "a member")
            if not (member.isfile() or member.isdir()):
                raise InputError(
                    f"the member {member.name!r} is a link or a device; only plain files are read"
                )
            if member.isfile():
                self._members[posixpath.basename(member.name)] = member

    def open(self, name: str) -> IO[bytes]:
        if name not in self._members:
            raise InputError(f"has no {name}; save the model again with NeMo's save_to")
        file = self._archive.extractfile(self._members[name])
        assert file is not None
        return file

    def small_file(self, name: str) -> bytes:
        data = self.open(name).read(_MAX_SMALL_FILE + 1)
        if len(data) > _MAX_SMALL_FILE:
            raise InputError(f"{name} is larger than the {_MAX_SMALL_FILE >> 20} MB allowed for it")
        return data


class _Settings:
    """`model_config.yaml`, by dotted keys, with OmegaConf's `${references}` followed."""

    def __init__(self, data: Any) -> None:
        if not isinstance(data, dict) or not isinstance(data.get("encoder"), dict):
            raise InputError("has no `encoder` section, so this is not a speech recognition model")
        self._data = data

    def get(self, key: str, default: Any = None, depth: int = 0) -> Any:
        value = self._data
        for part in key.split("."):
            if not isinstance(value, dict) or part not in value:
                return default
            value = value[part]
        if isinstance(value, str) and (reference := re.fullmatch(r"\$\{(?:model\.)?([\w.]+)\}", value)):
            return value if depth > 8 else self.get(reference[1], value, depth + 1)
        return value

    def number(self, key: str, default: float | None = None) -> Any:
        value = self.get(key)
        value = default if value is None else value
        if isinstance(value, bool) or not isinstance(value, int | float) or not np.isfinite(value):
            raise InputError(f"{key} is {'missing' if value is None else repr(value)}; it must be a number")
        return value


class _StateDict(Mapping[str, np.ndarray]):
    """A pickle of named tensors. Each can be read once, so that a large model is not held twice."""

    def __init__(self, file: IO[bytes]) -> None:
        torch = require("torch", "torch")
        try:
            loaded = torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise InputError("holds something other than tensors, so it is not read") from None
        except Exception:  # A damaged pickle can raise anything.
            raise InputError("is truncated, or is not a PyTorch file") from None
        if not isinstance(loaded, dict):
            raise InputError(f"holds a {type(loaded).__name__}; only named tensors are read")
        for name, value in loaded.items():
            if not (
                isinstance(name, str) and isinstance(value, torch.Tensor) and value.layout == torch.strided
            ):
                raise InputError(f"{name} is of type {type(value).__name__}; only named tensors are read")
        self._tensors = dict(loaded)
        self.shapes = {name: tuple(tensor.shape) for name, tensor in loaded.items()}

    def __getitem__(self, name: str) -> np.ndarray:
        tensor = self._tensors.pop(name).detach()
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy()

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


def _read(archive: _Archive) -> Conformer:
    data = yamls.parse_yaml(files.decode_text(archive.small_file(_CONFIG), _CONFIG), _CONFIG)
    weights = archive.open(_WEIGHTS)
    with at(_WEIGHTS):
        tensors = _StateDict(weights)
    with at(_CONFIG):
        settings = _Settings(data)
        for key, (default, allowed) in _SUPPORTED.items():
            if (value := settings.get(key, default)) not in allowed:
                raise InputError(f"{key} is {value!r}; only {allowed[-1]!r} is supported")
        config = schema.build(ConformerConfig, _encoder(settings) | _head(settings, tensors.shapes))
        front_end = schema.plain(_front_end(settings, config.num_mel_bins))
    assets = {
        "preprocessor_config.json": json.dumps(
            {"feature_extractor_type": "ParakeetFeatureExtractor", **front_end}, indent=2
        ).encode()
    }
    if isinstance(name := settings.get("tokenizer.model_path"), str):
        name = posixpath.basename(name.removeprefix("nemo:"))
        pieces = archive.small_file(name)
        with at(name):
            assets["tokenizer.json"] = sentencepieces.tokenizer_json(pieces)
    model = declare(Conformer, config)
    model.assets = Assets(assets)
    fill(model, _layout(model, tensors.shapes), tensors)
    if any(name.startswith(_SECOND_HEAD) for name in tensors):
        _log.warning("The archive has two heads. Its transducer is read, and its auxiliary CTC head is not.")
    return model


def _encoder(settings: _Settings) -> dict[str, Any]:
    width, channels = (
        settings.number("encoder.d_model"),
        settings.number("encoder.subsampling_conv_channels", -1),
    )
    return {
        "hidden_size": width,
        "num_hidden_layers": settings.number("encoder.n_layers"),
        "num_attention_heads": settings.number("encoder.n_heads", 4),
        "intermediate_size": width * settings.number("encoder.ff_expansion_factor", 4),
        "attention_bias": settings.get("encoder.use_bias", True),
        "convolution_bias": settings.get("encoder.use_bias", True),
        "conv_kernel_size": settings.number("encoder.conv_kernel_size", 31),
        "num_mel_bins": settings.number("encoder.feat_in"),
        "subsampling_factor": settings.number("encoder.subsampling_factor", 4),
        "subsampling_conv_channels": width if channels == -1 else channels,
        "scale_input": settings.get("encoder.xscaling", True),
    }


def _head(settings: _Settings, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    """Sizes come from the tensors, since NeMo fills some of them in only when it builds the model."""
    if ctc := shapes.get("decoder.decoder_layers.0.weight"):
        return {"head": "ctc", "vocab_size": ctc[0]}
    embedding, last = shapes.get("decoder.prediction.embed.weight"), _joint_head(shapes)
    if not embedding or not shapes.get(f"{last}.weight"):
        return {}
    head = {
        "head": "rnnt",
        "vocab_size": embedding[0],
        "decoder_hidden_size": embedding[-1],
        "num_decoder_layers": sum(".lstm.weight_ih_l" in name for name in shapes),
        "joint_act": settings.get("joint.jointnet.activation", "relu"),
        "max_symbols_per_step": settings.number("decoding.greedy.max_symbols", 10),
    }
    if (extra := shapes[f"{last}.weight"][0] - embedding[0]) > 0:
        places = ("decoding.durations", "model_defaults.tdt_durations", "loss.tdt_kwargs.durations")
        durations = next(filter(None, map(settings.get, places)), None)
        if durations is None:
            raise InputError(f"the joint has {extra} outputs beyond the tokens, but {places[0]} is missing")
        head |= {"head": "tdt", "durations": durations}
    return head


def _joint_head(names: Mapping[str, object]) -> str:
    return "joint.joint_net.1" if "joint.joint_net.1.weight" in names else "joint.joint_net.2"


def _front_end(settings: _Settings, mels: int) -> FrontEnd:
    rate = settings.number("preprocessor.sample_rate", 16_000)
    guard = settings.get("preprocessor.log_zero_guard_value", LOG_GUARD)
    if not (isinstance(guard, float) and math.isclose(guard, LOG_GUARD, rel_tol=1e-3)):
        raise InputError(f"preprocessor.log_zero_guard_value is {guard!r}; only 2**-24 is supported")

    def samples(name: str, seconds: float) -> int:
        """NeMo takes either seconds, or a count of samples under another key."""
        if settings.get(f"preprocessor.n_{name}"):
            return settings.number(f"preprocessor.n_{name}")
        return round(rate * settings.number(f"preprocessor.{name}", seconds))

    window = samples("window_size", 0.02)
    fields = {
        "sampling_rate": rate,
        "hop_length": samples("window_stride", 0.01),
        "win_length": window,
        "n_fft": settings.number("preprocessor.n_fft", 1 << (int(window) - 1).bit_length()),
        "preemphasis": settings.get("preprocessor.preemph", 0.97),
    }
    with at("preprocessor"):
        return FrontEnd.of(mels, fields)


def nemo_name(path: str) -> str:
    for pattern, replacement in _RENAMED:
        path = re.sub(pattern, replacement, path)
    return path


def _layout(model: Conformer, names: Mapping[str, object]) -> Layout:
    rows = [Row(nemo_name(path).replace("joint.head", _joint_head(names)), path) for path in slots(model)]
    return Layout(rows, ignored=_IGNORED)
