"""Finding a model's files, on disk or on the Hugging Face hub."""

import contextlib
import re
import sys
from pathlib import Path

from samebits.errors import InputError
from samebits.files import PathLike
from samebits.models import assets

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    "model.safetensors-*",
)
_FILE_SUFFIXES = (
    ".xml",
    ".onnx",
    ".mil",
    ".mlmodelc",
    ".mlpackage",
    ".nemo",
    ".safetensors",
    ".json",
    ".xz",
    ".yaml",
    ".yml",
)


def is_hub_id(source: PathLike) -> bool:
    """Whether `source` is to be looked for on the hub. A local folder of its first name has precedence."""
    return (
        isinstance(source, str) and looks_like_hub_id(source) and not Path(source.partition("/")[0]).exists()
    )


def looks_like_hub_id(name: str) -> bool:
    return bool(_HUB_ID.fullmatch(name)) and not name.endswith(_FILE_SUFFIXES)


def locate(source: PathLike, *, weights: bool = True) -> Path:
    """A local path for `source`. From the hub come only data files: no remote code is fetched or run."""
    if not is_hub_id(source):
        path = Path(source).expanduser()
        if not path.exists():
            raise InputError(f"{source}: no such file or folder")
        return path
    from huggingface_hub import errors, snapshot_download, utils

    patterns = [*assets.NAMES, *(_WEIGHTS if weights else ())]
    try:
        with contextlib.nullcontext() if sys.stderr.isatty() else utils.disable_progress_bars():
            return Path(snapshot_download(str(source), allow_patterns=patterns))
    except (OSError, errors.HFValidationError) as error:
        offline = isinstance(error, errors.LocalEntryNotFoundError | errors.OfflineModeIsEnabled)
        cause = (
            "it is not in the cache, and the hub did not serve it" if offline else "the hub has no such model"
        )
        raise InputError(
            f"{source}: no such file or folder, and {cause}; check the name, or give a path"
        ) from None
