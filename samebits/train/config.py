"""The settings of a training run. Each field is a key of the config file and a flag of `samebits train`."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

from samebits import schema
from samebits.errors import InputError
from samebits.quant.format import StateMode
from samebits.tasks.options import DataOptions


class Unset:
    """Marks a default that a run may replace by its own choice. The same number from the user is kept."""


class _UnsetInt(Unset, int):
    pass


class _UnsetFloat(Unset, float):
    pass


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(DataOptions):
    """The settings of `samebits.finetune`."""

    model: str | None = None
    """A hub id, checkpoint, run or export; or `new:FAMILY` to start from random weights."""
    architecture: dict[str, Any] = dataclasses.field(default_factory=dict)
    """For `new:FAMILY`, the fields of the family's config that differ from its defaults."""
    recipe: str | None = None
    """A preset, a recipe file or `none`. The default is the recipe that the model carries."""
    to: str | None = None
    """The target that the model is for. A recipe that it cannot hold is refused before any training."""
    size: int | str | None = None
    """In place of a recipe: plan one for the target `to` within this size, such as 300MB, and train that."""
    plan_batches: int = 2
    """With `size`, how many batches of the training data each weight's sensitivity is measured on."""
    state: StateMode | None = None
    """What training does to scales and tables, in place of every rule's own setting."""
    freeze: tuple[str, ...] = ()
    """Patterns of weights that do not train, besides the recipe's."""
    adapter_rank: int | None = None
    """Train matrices as Q(W + BA), through adapters of this rank; 0 trains them in full."""
    train_batch_norm: bool = False
    """Let the Conformer's batch norm use and update batch statistics."""
    quantize_from: int = _UnsetInt(0)
    """Take this many steps in float first. New formats are then fitted, and calibrated, on the result. With
    `--distill 0`, pretrained float weights and a recipe of 4 bits or more, the default is all steps."""

    data: Path | None = None
    """Training data."""
    eval_data: Path | None = None
    """Data on which to evaluate, and to choose `RUN/best`."""
    out: Path | None = None
    """The run folder."""

    teacher: str | None = None
    """The model to distil from. The default is the model as loaded, if the recipe quantizes it further."""
    distill: float | None = None
    """The share of distillation in the loss: 0 is fine-tuning on the data's labels, 1 needs no labels. The
    default is 1 where there is a teacher, and otherwise 0."""
    hidden_weight: float = 0.0
    """In distillation, the weight of the relative squared error of the last hidden states, beside the KL."""
    augment: bool = False
    """SpecAugment on speech."""
    calibrate: bool | None = None
    """Start from error-compensated rounding. The default is yes for newly quantized pretrained weights."""
    calibration_batches: int = 16
    """How many batches of the training data calibration uses."""
    guided_rounding: bool = True
    """In a run that distils or begins in float, calibration weighs each position and output by its effect on
    the predictions."""

    steps: int = _UnsetInt(200)
    """Optimizer steps. 0 gives calibration alone, and is the default for distilling into 4 bits or more."""
    accumulate: int = 1
    """Passes whose gradients make one step."""
    learning_rate: float = _UnsetFloat(3e-5)
    """AdamW's peak rate. With 0, only scales and tables learn, and the weights take no memory for gradients
    or the optimizer. In distillation after calibration, the default grows as the formats get narrower."""
    state_learning_rate: float = _UnsetFloat(3e-4)
    """The peak rate of learned scales and tables, relative to their size. In distillation after
    calibration, the default grows as the formats get narrower."""
    warmup: float = 0.05
    """The share of the steps over which the rate rises linearly."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """After the warm-up, the rate falls to zero along a cosine or a line, or stays."""
    weight_decay: float = 0.0
    """On matrices only."""
    clip_norm: float = 1.0
    """The largest global norm of a gradient."""
    ema_decay: float | None = None
    """Evaluate, save and return an exponential moving average of the parameters, with this decay."""
    seed: int = 0
    """For the order of the data, augmentation and random weights."""
    eval_every: int = 100
    """Steps between evaluations."""
    save_every: int = 100
    """Steps between checkpoints."""

    dtype: Literal["float32", "bfloat16"] = "float32"
    """Of the steps' activations and products. Weights, the optimizer and evaluation stay float32."""
    remat: bool | None = None
    """Compute each layer again in the backward pass. The default is yes if memory is short."""
    workers: int = 2
    """Threads that read and prepare batches ahead of the steps. With 0, the training thread does it."""
    distributed: bool = False
    """Join the other hosts of a TPU pod or a cluster job. JAX_COORDINATOR_ADDRESS implies it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        schema.check_positive(
            self, "accumulate", "calibration_batches", "plan_batches", "clip_norm", "eval_every", "save_every"
        )
        for name in (
            "steps",
            "learning_rate",
            "state_learning_rate",
            "weight_decay",
            "hidden_weight",
            "seed",
            "quantize_from",
            "workers",
        ):
            if not 0 <= getattr(self, name) < float("inf"):
                raise InputError(f"{name} is {getattr(self, name)}; it must be zero or more")
        if (self.adapter_rank or 0) < 0:
            raise InputError(f"adapter_rank is {self.adapter_rank}; it must be zero or more")
        if self.ema_decay is not None and not 0 < self.ema_decay < 1:
            raise InputError(f"ema_decay is {self.ema_decay}; it must be between 0 and 1, such as 0.99")
        if self.quantize_from > self.steps:
            raise InputError(f"quantize_from is {self.quantize_from}; it must be at most steps, {self.steps}")
        for name in ("distill", "warmup"):
            if not 0 <= (getattr(self, name) or 0) <= 1:
                raise InputError(f"{name} is {getattr(self, name)}; it must be from 0 to 1")
