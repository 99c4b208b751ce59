"""State files: one module's tensors as `torch.save` writes them, each file named by its MD5."""

import hashlib
import http.client
import io
import logging
import math
import re
import urllib.parse
import urllib.request
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from samebits import files
from samebits.errors import InputError, at, require, some
from samebits.layers.apply import apply_recipe, recipe_of
from samebits.layers.slots import Slot, slots
from samebits.targets.dmx.config import URL, Config, Entry, read_config

_log = logging.getLogger(__name__)

FOLDER = "checkpoints"

_TIMEOUT_SECONDS = 60
# The vendor's own files also hold the buffers of its casts. These change the result unless they are as made.
_SWITCHES = (
    (r"smoothquant\.(enabled|a_dynamic|b_dynamic)", 0, "SmoothQuant"),
    (r".*_cast\.scale", 1, "a calibrated scale"),
    (r".*_cast\.(zero_point|observer_enabled)", 0, "a calibrated scale"),
    (r".*_cast\.fake_quant_enabled", 1, "switching a cast off"),
)


def write_state(folder: Path, tensors: Mapping[str, np.ndarray]) -> str:
    """Writes a state file, and returns its name.

    PyTorch caches downloads by name, so the name is a hash of the content.
    """
    torch, buffer = require("torch", "torch"), io.BytesIO()
    torch.save({name: torch.tensor(values) for name, values in tensors.items()}, buffer)
    name = f"{_md5(buffer.getvalue())}.pth"
    folder.mkdir(exist_ok=True)
    (folder / name).write_bytes(buffer.getbuffer())
    return name


def local_files(config: Config) -> dict[str, Path]:
    """The state files that lie beside the config, by module. Only a URL's last part counts: folders move."""
    found = {}
    for path, entry in config.entries.items():
        if entry.url and (name := _file_name(entry.url)):
            places = (
                files.inside(config.path.parent, own, config.path) for own in (f"{FOLDER}/{name}", name)
            )
            if file := next((place for place in places if place.is_file()), None):
                found[path] = file
    return found


def _left_out(config: Config, loaded: Mapping[str, Path]) -> list[str]:
    return [entry.name for path, entry in config.entries.items() if entry.url and path not in loaded]


def warn_left_out(config: Config) -> None:
    if names := _left_out(config, {}):
        _log.warning(
            "%s: left out the %s of %s: nothing is fetched, so the model keeps its own weights there. "
            "samebits.targets.dmx.fetch_states(model, config) loads them.",
            config.path,
            URL,
            some(names, limit=2),
        )


def load_local(model: nnx.Module, config: Config) -> None:
    found = local_files(config)
    if names := _left_out(config, found):
        raise InputError(
            f"{config.path}: the weights of {some(names, limit=2)} are in a {URL} whose file is not in "
            f"{FOLDER}/. Put it there; or move the config out, and call fetch_states or give it as --recipe"
        )
    _load(
        model,
        config,
        {path: config.entries[path] for path in found},
        lambda entry, _: files.check_file(found[entry.module.path]).read_bytes(),
    )


def fetch_states(model: nnx.Module, config: files.PathLike) -> None:
    """Downloads every `state_dict_url` of a d-Matrix config, and puts those weights in the model.

    URLs are `https`, `http` or `file`. Only tensors are unpickled, and a name that is an MD5 is checked. The
    model keeps its recipe, and stays as it was if any file cannot be used.
    """
    parsed = read_config(Path(config), model)
    _load(model, parsed, {path: entry for path, entry in parsed.entries.items() if entry.url}, _download)
    apply_recipe(model, recipe_of(model))


def _load(
    model: nnx.Module, config: Config, entries: Mapping[str, Entry], get: Callable[[Entry, int], bytes]
) -> None:
    by_path = slots(model)
    new: dict[int, tuple[Slot, np.ndarray]] = {}
    for entry in entries.values():
        own = {name: by_path[path] for name, path in entry.module.parameters.items()}
        # Room for float64 tensors, sparsity scores of the same size, and the buffers.
        limit = 16 * sum(math.prod(slot.shape) for slot in own.values()) + (1 << 20)
        with at(f"{config.path}, line {entry.fields.lines[URL]}: {entry.name}: {_file_name(str(entry.url))}"):
            for name, values in _parse(get(entry, limit), _file_name(str(entry.url)), own).items():
                other, earlier = new.setdefault(id(own[name].weight), (own[name], values))
                if other is not own[name] and not np.array_equal(earlier, values):
                    raise InputError(
                        f"differs from {other.path}, to which it is tied; keep one of the two files"
                    )
    for slot, values in new.values():
        slot.set_latent(values)


def _parse(data: bytes, file_name: str, own: Mapping[str, Slot]) -> dict[str, np.ndarray]:
    if re.fullmatch(r"[0-9a-f]{32}\.pth", file_name) and _md5(data) != file_name[:32]:
        raise InputError("its MD5 is not that in its name, so it is truncated or changed; get it again")
    torch = require("torch", "torch")
    try:
        state = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle raises nearly anything.
        raise InputError(f"is damaged, or holds more than tensors ({type(error).__name__})") from None
    if not isinstance(state, dict) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise InputError("is not a module's state dict")
    tensors = {}
    for name, tensor in state.items():
        if name not in own:
            _check_buffer(str(name), tensor)
        elif tuple(tensor.shape) != own[name].shape:
            raise InputError(
                f"{name} has shape {list(tensor.shape)}, not the model's {list(own[name].shape)}"
            )
        else:
            tensors[name] = tensor.detach().float().numpy()
    return tensors


def _check_buffer(name: str, tensor: Any) -> None:
    if not re.match(r"(\w+_casts?|smoothquant|weight_sparsifier|approximator)\.", name):
        raise InputError(f"the module has no place for its tensor {name!r}")
    for pattern, default, feature in _SWITCHES:
        if re.fullmatch(pattern, name) and (tensor != default).any():
            raise InputError(f"{name} asks for {feature}, which is not implemented")


def _download(entry: Entry, limit: int) -> bytes:
    try:
        with urllib.request.urlopen(download_url(str(entry.url)), timeout=_TIMEOUT_SECONDS) as response:
            data = response.read(limit + 1)
    except InputError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InputError(f"{entry.url} could not be fetched ({error})") from None
    if len(data) > limit:
        raise InputError(f"is larger than the {limit:,} bytes that this module's state can take")
    return data


def download_url(url: str) -> str:
    """The URL of a state file itself. d-Matrix's configs link to its web page on the hub."""
    parts = urllib.parse.urlsplit(url)
    if parts.scheme not in ("https", "http", "file"):
        raise InputError(f"{url} is not an https, http or file URL")
    return url.replace("/blob/", "/resolve/", 1) if parts.hostname == "huggingface.co" else url


def _file_name(url: str) -> str:
    return urllib.parse.unquote(re.split(r"[?#]", url)[0]).rpartition("/")[2]


def _md5(data: bytes) -> str:
    return hashlib.md5(data, usedforsecurity=False).hexdigest()
