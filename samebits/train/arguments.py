"""From a config file, or the arguments of `samebits.finetune`, to checked settings and inputs."""

import dataclasses
import logging
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import optax

from samebits import files, schema, targets, yamls
from samebits.calibration.planning.choice import parse_size
from samebits.data.rows import Source, as_source
from samebits.errors import InputError, at, some
from samebits.quant.recipe import Recipe
from samebits.storage import hub
from samebits.storage.loading import NEW
from samebits.storage.run_folder import IN_MEMORY
from samebits.storage.sources import ModelLike, check_model_like
from samebits.targets.recipes import RecipeLike, check_name, is_preset
from samebits.tasks.base import UserLoss
from samebits.train.config import LENGTHS, TrainConfig
from samebits.train.optimizer import OptimizerOptions

_log = logging.getLogger(__name__)

_MAY_BE_OBJECTS = ("model", "teacher", "recipe", "data", "eval_data")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inputs:
    """What a run is made from. In its `TrainConfig`, `IN_MEMORY` stands for each object."""

    model: ModelLike
    teacher: ModelLike | None
    recipe: RecipeLike | None
    data: Source
    eval_data: Source | None
    optimizer: optax.GradientTransformation | None
    loss: UserLoss | None


def read_config(path: files.PathLike) -> TrainConfig:
    """Reads a YAML or JSON config. Its relative paths are relative to the file."""
    path = Path(path)
    data = yamls.read_yaml(path)
    with at(path):
        config = schema.build(TrainConfig, data)
    moved: dict[str, Any] = {}
    for name in ("data", "eval_data", "like", "out"):
        if (value := getattr(config, name)) is not None:
            moved[name] = path.parent / files.as_path(value, name)
    for name in ("model", "teacher", "head_from", "tokenizer", "recipe"):
        value = getattr(config, name)
        if value is None or value.startswith(NEW) or (name == "recipe" and is_preset(value)):
            continue
        if (beside := path.parent / Path(value).expanduser()).exists() or not hub.looks_like_hub_id(value):
            moved[name] = str(beside)
    return dataclasses.replace(config, **moved)


def parse(
    config: TrainConfig | files.PathLike | None,
    settings: Mapping[str, Any],
    optimizer: Any,
    loss: UserLoss | None,
) -> tuple[TrainConfig, Inputs]:
    """Applies the `settings` to the config, and takes the objects among them apart from the plain values."""
    if not isinstance(config, TrainConfig | str | os.PathLike | None):
        raise InputError(
            f"the first argument is a {type(config).__name__}; it takes a TrainConfig or a config file, "
            "and a model goes in model="
        )
    base = (
        config
        if isinstance(config, TrainConfig)
        else TrainConfig()
        if config is None
        else read_config(config)
    )
    lengths = dict.fromkeys(LENGTHS) if any(settings.get(name) is not None for name in LENGTHS) else {}
    merged = vars(base) | lengths | dict(settings)
    given = {name: _builtin(value) for name, value in merged.items()}
    in_memory = [name for name in _MAY_BE_OBJECTS if not isinstance(given[name], str | None)]
    config = schema.build(TrainConfig, given | dict.fromkeys(in_memory, IN_MEMORY))
    needed = {"MODEL": config.model, "--data": config.data, "--out": config.out}
    if missing := [flag for flag, value in needed.items() if value is None]:
        raise InputError(f"training needs {' and '.join(missing)}, on the command line or in the config file")
    if config.steps is not None and config.epochs is not None:
        raise InputError("--steps and --epochs both set the length of the run; leave one out")
    check_size(config)
    _check_names(config, in_memory)
    for name in {"model", "teacher"}.intersection(in_memory):
        check_model_like(given[name], name)
    if "recipe" in in_memory and not isinstance(given["recipe"], Recipe):
        raise InputError(
            f"recipe is a {type(given['recipe']).__name__}; give a preset's name, a file or a Recipe"
        )
    return config, Inputs(
        model=given["model"],
        teacher=given["teacher"] if config.teacher else None,
        recipe=given["recipe"],
        data=as_source(given["data"]),
        eval_data=None if config.eval_data is None else as_source(given["eval_data"], "eval_data"),
        optimizer=None if optimizer is None else _checked_optimizer(optimizer, config),
        loss=loss,
    )


def _check_names(config: TrainConfig, in_memory: Collection[str]) -> None:
    """Finds a mistyped name before anything is downloaded or loaded."""
    if config.to is not None:
        targets.target(config.to)
    if config.like is not None:
        hub.locate(config.like)
    if config.recipe is not None and "recipe" not in in_memory:
        check_name(config.recipe)
    for name in ("model", "teacher", "head_from", "tokenizer"):
        source = getattr(config, name)
        if source and name not in in_memory and not source.startswith(NEW) and not hub.is_hub_id(source):
            hub.locate(source)


def check_size(config: TrainConfig) -> None:
    if config.size is None:
        return
    parse_size(config.size)
    if config.recipe is not None:
        raise InputError(f"--size makes a recipe, and the recipe {config.recipe} is given too; leave one out")
    if config.to is None:
        raise InputError("--size needs --to, the target among whose formats the plan chooses")
    if str(config.model).startswith(NEW):
        raise InputError("--size measures trained weights, and this model's are random; give --recipe")


def _builtin(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if isinstance(value, np.generic) else value


def _checked_optimizer(optimizer: Any, config: TrainConfig) -> optax.GradientTransformation:
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise InputError(
            f"optimizer is {optimizer!r:.60}; give an optax transformation, such as optax.adamw(1e-4)"
        )
    names = [field.name for field in dataclasses.fields(OptimizerOptions) if field.name != "steps"]
    if unused := [name for name in names if getattr(config, name) != getattr(TrainConfig, name)]:
        _log.warning("Your optimizer replaces the default one, so these have no effect: %s.", some(unused))
    return optimizer
