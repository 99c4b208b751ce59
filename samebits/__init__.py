"""Quantization-aware training in JAX: the weights that you train with are the weights that you ship.

The public names are those in `__all__` here, in `samebits.quant` and in `samebits.data`.
"""

from samebits import data, quant
from samebits.api.evaluate import evaluate
from samebits.api.export import export
from samebits.api.inspect import inspect
from samebits.api.quantize import quantize
from samebits.api.sample import sample
from samebits.api.transcribe import transcribe
from samebits.api.verify import verify
from samebits.calibration.planning import plan
from samebits.calibration.sequential import calibrate
from samebits.errors import InputError, RunError
from samebits.layers.slots import reseed
from samebits.quant.recipe import Recipe, Rule
from samebits.reports import report
from samebits.storage.loading import create, load
from samebits.storage.saved_model import save
from samebits.tasks.language.prompts import generate
from samebits.train.config import DataOptions, TrainConfig
from samebits.train.run import finetune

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
