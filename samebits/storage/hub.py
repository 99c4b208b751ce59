"""Finding a model's files, on disk or on the Hugging Face hub."""

import contextlib
import errno
import logging
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from samebits.errors import InputError, RunError, some
from samebits.files import PathLike, as_path
from samebits.models import assets
from samebits.progress import bar
from samebits.targets.safetensors import adapter
from samebits.targets.safetensors.target import check_config
from samebits.targets.safetensors.tensors import INDEX, weight_files

_log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?")
"""With a branch, a tag or a commit after the `@`."""
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    "model.safetensors-*",
    adapter.CONFIG,
    adapter.WEIGHTS,
)
_OTHER_WEIGHTS = (("openvino_*.xml", "openvino_*.bin"), ("*.nemo",))
"""What is looked for next, in turn."""
_LOCAL_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)
_FILE_SUFFIXES = (
    ".xml",
    ".onnx",
    ".mil",
    ".mlmodelc",
    ".mlpackage",
    ".nemo",
    ".gguf",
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
        path = as_path(source, "the model")
        if not path.exists():
            raise InputError(f"{source}: no such file or folder")
        return path
    return _download(str(source), weights=weights)


def _download(name: str, *, weights: bool) -> Path:
    from huggingface_hub import errors, hf_hub_download, snapshot_download, utils

    repository, _, revision = name.partition("@")

    def fetch(patterns: Sequence[str]) -> Path:
        return Path(snapshot_download(repository, revision=revision or None, allow_patterns=list(patterns)))

    try:
        with contextlib.ExitStack() as stack:
            if (
                _log.isEnabledFor(logging.INFO) or not sys.stderr.isatty()
            ):  # Else the library's own bars show.
                stack.enter_context(utils.disable_progress_bars())
                stack.enter_context(bar(f"Downloading {name}"))
            # As in transformers, all files come from the config's commit. A mirror may list a later one.
            with contextlib.suppress(errors.EntryNotFoundError):
                config = hf_hub_download(repository, "config.json", revision=revision or None)
                revision = Path(config).parent.name
            folder = fetch(assets.NAMES)
            if not weights:
                return folder
            if (folder / "config.json").exists():
                check_config(folder / "config.json")
            for patterns in (_WEIGHTS, *_OTHER_WEIGHTS):
                folder = fetch([*assets.NAMES, *patterns])
                if found := sorted(path for pattern in patterns for path in folder.glob(pattern)):
                    # A shard may have any name. Without the hub, a snapshot is whatever the cache has.
                    for shard in _missing_shards(folder):
                        hf_hub_download(repository, shard, revision=revision or None)
                    return _model_among(name, found)
            raise InputError(
                f"{name}: has no model.safetensors, PEFT adapter, OpenVINO model or .nemo archive; "
                "download any other file yourself, and give its path"
            )
    except InputError:
        raise
    except errors.GatedRepoError:
        raise InputError(f"{name}: is gated; accept its terms on the hub, and run `hf auth login`") from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{name}: the repository has no such branch, tag or commit") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"{name}: no such file or folder, and the hub has no such model; check the name, give a path, "
            "or run `hf auth login` if it is private"
        ) from None
    except Exception as error:  # The errors of the library's HTTP client have no base class of the library's.
        if isinstance(error, OSError) and error.errno in _LOCAL_FAULTS:
            raise RunError(f"{name}: cannot be cached ({error}); set HF_HOME to another place") from None
        return _cached(name, error, weights=weights)


def _missing_shards(folder: Path) -> list[str]:
    shards = weight_files(folder) if (folder / INDEX).exists() else []
    return [path.relative_to(folder).as_posix() for path in shards if not path.exists()]


def _model_among(name: str, weights: Sequence[Path]) -> Path:
    if weights[0].suffix != ".nemo":
        return weights[0].parent
    if len(weights) > 1:
        raise InputError(f"{name}: has several archives; name one of {some(weights)}")
    return weights[0]


def _cached(name: str, error: Exception, *, weights: bool) -> Path:
    """What the cache has, when the hub does not answer. Other libraries cache fewer of a model's files."""
    from huggingface_hub import constants, try_to_load_from_cache

    needed = _WEIGHTS[:2] if weights else ("tokenizer.json",)
    repository, _, revision = name.partition("@")
    reason = error.__cause__ or error
    cause = (
        "HF_HUB_OFFLINE keeps the hub offline"
        if constants.HF_HUB_OFFLINE
        else f"the hub did not serve it ({type(reason).__name__}: {' '.join(str(reason).split()):.200})"
    )
    for file in needed:
        if isinstance(found := try_to_load_from_cache(repository, file, revision=revision or None), str):
            if weights and (missing := _missing_shards(Path(found).parent)):
                raise RunError(
                    f"{name}: the download lacks {some(missing)}, since {cause}. "
                    "Run the command again; the finished files are kept"
                ) from error
            _log.warning("%s: only the files in the cache are read, since %s.", name, cause)
            return Path(found).parent
    raise InputError(
        f"{name}: no such file or folder, and it is not in the cache at {constants.HF_HUB_CACHE}; {cause}. "
        "Check the name, load it once while online, or give a path"
    ) from None
