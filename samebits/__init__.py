"""Quantization-aware training in JAX: the weights that you train with are the weights that you ship.

The public names are those in `__all__` here, in `samebits.quant` and in `samebits.data`.
"""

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
