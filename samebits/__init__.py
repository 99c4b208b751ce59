"""Quantization-aware training in JAX: the weights that you train with are the weights that you ship.

The public names are those in `__all__` here, in `samebits.quant` and in `samebits.data`. Each is
imported when it is first used, so that `samebits --help` does not wait for JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samebits import data, quant
    from samebits.api.calibrate import calibrate
    from samebits.api.evaluate import evaluate
    from samebits.api.export import export
    from samebits.api.finetune import finetune
    from samebits.api.generate import generate, sample
    from samebits.api.inspect import inspect
    from samebits.api.load import create, load, save
    from samebits.api.plan import plan
    from samebits.api.quantize import quantize
    from samebits.api.report import report
    from samebits.api.transcribe import transcribe
    from samebits.api.verify import verify
    from samebits.errors import InputError, RunError
    from samebits.layers.slots import reseed
    from samebits.quant.recipe import Recipe, Rule
    from samebits.tasks.options import DataOptions
    from samebits.train.config import TrainConfig

__all__ = [
    "DataOptions",
    "InputError",
    "Recipe",
    "Rule",
    "RunError",
    "TrainConfig",
    "calibrate",
    "create",
    "data",
    "evaluate",
    "export",
    "finetune",
    "generate",
    "inspect",
    "load",
    "plan",
    "quant",
    "quantize",
    "report",
    "reseed",
    "sample",
    "save",
    "transcribe",
    "verify",
]

_HOMES = {
    "DataOptions": "tasks.options",
    "InputError": "errors",
    "Recipe": "quant.recipe",
    "Rule": "quant.recipe",
    "RunError": "errors",
    "TrainConfig": "train.config",
    "create": "api.load",
    "reseed": "layers.slots",
    "sample": "api.generate",
    "save": "api.load",
}
"""Any other function is in the module of `api` that has its name."""


def __getattr__(name: str) -> Any:
    if name in ("data", "quant", "targets"):
        return importlib.import_module(f"samebits.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'samebits' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"samebits.{_HOMES.get(name, f'api.{name}')}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
