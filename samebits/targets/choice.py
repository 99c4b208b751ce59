"""Which target an export is for, when the user does not say."""

from pathlib import Path

from flax import nnx

from samebits import targets
from samebits.errors import InputError
from samebits.targets.base import Target
from samebits.targets.recipes import preset_target

_BY_SUFFIX = {
    ".bin": ("whisper-cpp",),
    ".gguf": ("gguf",),
    ".mlmodelc": ("coreml",),
    ".mlpackage": ("coreml",),
    ".onnx": ("onnx", "onnx-genai"),
    ".safetensors": ("safetensors", "mlx", "dmx"),
    ".xml": ("openvino",),
}
"""The targets whose output may have each suffix. The first is the default."""


def named_by(to: str | None, out: Path) -> Target | None:
    """The target that `to` names, which has to suit the suffix of `out`."""
    if to is None:
        return None
    target, suited = targets.target(to), _BY_SUFFIX.get(out.suffix.lower(), targets.NAMES)
    if to not in suited:
        raise InputError(f"{out.name}: is a name for {suited[0]}, and --to is {to}; change one of them")
    return target


def check_early(to: str | None, out: Path, recipe: str | None = None) -> None:
    """If the arguments alone decide the target, checks that it is installed. It needs no model."""
    of_preset = preset_target(recipe) if recipe else None
    suited = _BY_SUFFIX.get(out.suffix.lower())
    if named_by(to, out) or (to := suited[0] if suited and of_preset not in suited else of_preset):
        targets.target(str(to)).check_installed(to_run=False)


def choose(model: nnx.Module, out: Path, like: Path | None, trained_for: str | None) -> Target:
    """Picks the target of an export.

    It is the first of these that suits the suffix of `out`: `like`'s, `trained_for`, the recipe's, and
    OpenVINO.
    """
    fillable = (target for target in targets.all_targets() if "like" in target.options)
    of_like = like and next((target for target in fillable if target.recognizes(like)), None)
    of_recipe = targets.target_for(model)
    wanted = (of_like and of_like.name, trained_for, of_recipe and of_recipe.name)
    suited = _BY_SUFFIX.get(out.suffix.lower(), targets.NAMES)
    return targets.target(next((name for name in wanted if name in suited), suited[0]))  # type: ignore[arg-type]
