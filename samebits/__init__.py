"""Quantization-aware training in JAX: the weights that you train with are the weights that you ship.

The public names are those in `__all__` here, in `samebits.quant` and in `samebits.data`.
"""

from samebits import data, quant
from samebits.api.generating import generate
from samebits.api.inspecting import inspect
from samebits.api.loading import create, load
from samebits.api.planning import plan
from samebits.api.quantizing import quantize
from samebits.api.report import report
from samebits.api.sampling import sample
from samebits.api.scoring import evaluate
from samebits.api.shipping import export
from samebits.api.store import save
from samebits.api.training import finetune
from samebits.api.transcribing import transcribe
from samebits.api.verifying import verify
from samebits.calibration.sequential import calibrate
from samebits.errors import InputError, RunError
from samebits.layers.slots import reseed
from samebits.quant.recipe import Recipe, Rule
from samebits.train.config import DataOptions, TrainConfig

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
