"""The settings of a training run. Each field is a key of the config file and a flag of `samebits train`.

They are in groups, as `--help` shows them. This module imports no JAX, so that the help is quick.
"""

import dataclasses
from pathlib import Path
from typing import Any, Literal

from samebits import schema
from samebits.errors import InputError
from samebits.tasks.options import DataOptions

LENGTHS = ("steps", "epochs")
"""Either one, given as a flag or an argument, replaces both in a config file."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class CommonSettings:
    """What most runs need."""

    data: Path | None = None
    """Training data. Answers in it, such as transcripts or an assistant's turns, are learned."""
    out: Path | None = None
    """The run folder."""
    recipe: str | None = None
    """A preset, a recipe file or `none`. The default is the recipe that the model carries."""
    epochs: float | None = None
    """Passes over the data. Without this or `steps`, the length of the run follows from the data, or is
    200 steps."""
    steps: int | None = None
    """Optimizer steps, in place of `epochs`. 0 gives calibration alone."""
    learning_rate: float | None = None
    """AdamW's peak rate. The default follows from the model, the data and the formats, and is
    otherwise 3e-5. With 0, only scales and tables learn."""
    eval_data: Path | None = None
    """Data on which to evaluate, at step 0, every `eval_every` steps and at the end. `RUN/best` has the
    lowest objective on it. Without it, a large set of answers has a little held out."""
    distill: float | None = None
    """The share of distillation in the loss: 0 learns the data, and 1 only imitates the teacher. The default
    is 0 for data with answers, unless there is a `teacher`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class FormatSettings:
    """How the weights are quantized."""

    to: str | None = None
    """The target that the model is for. A recipe that it cannot hold is refused before any training.
    It is `export`'s default, and text is tokenized as in its runtime. Without it, a recipe that its own
    target cannot hold gets a warning."""
    like: Path | None = None
    """The Core ML Conformer that `export` will fill. If that program hears its padding, so does the run."""
    contract: Literal["fluidaudio", "unmasked"] | None = None
    """The inputs of the new Core ML Conformer that `export` will write. An `unmasked` one hears padding."""
    window: int | None = None
    """The feature frames of that new program."""
    size: int | str | None = None
    """In place of a recipe: plan one for the target `to` within this size, such as 300MB, and train that."""
    plan_batches: int = 2
    """With `size`, how many batches of the training data each weight's sensitivity is measured on."""
    state: Literal["fixed", "learned", "tuned", "refit"] | None = None
    """What training does to scales and tables, in place of every rule's own setting."""
    quantize_from: int | None = None
    """Take this many steps in float, and only then round the weights. The default is all the steps when
    pretrained float weights are fine-tuned into 4 bits or more, and otherwise 0. The optimizer's state goes
    on. Such a run learns from labels, unless it has a `teacher` or a `distill`."""
    calibrate: bool | None = None
    """Choose the rounding from data. The default is yes for newly quantized pretrained weights."""
    calibration_batches: int = 16
    """How many batches of the training data calibration uses."""
    own_text: bool | None = None
    """Let a language model write some of those batches itself. The default is yes if it learns answers. It
    then writes at least a quarter of them, and otherwise at least half."""
    guided_rounding: bool = True
    """In a run that distils or begins in float, calibration weighs each position and output by its effect on
    the predictions."""
    learn_codes: bool = True
    """For codes of 3 bits or fewer, calibration goes on to improve the codes and scales together."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class LearningSettings:
    """Which weights learn, and from what."""

    teacher: str | None = None
    """The model to distil from. The default is the model as loaded, if the recipe quantizes it further."""
    hidden_weight: float = 0.0
    """In distillation, the weight of the relative squared error of the last hidden states, beside the KL."""
    freeze: tuple[str, ...] = ()
    """Patterns of weights that do not train, besides the recipe's."""
    adapter_rank: int | None = None
    """Train matrices as Q(W + BA), through adapters of this rank; 0 trains them in full."""
    train_batch_norm: bool = False
    """Let the Conformer's batch norm use and update batch statistics."""
    labels_as_written: bool = False
    """Also learn the transcripts' lack of case or punctuation. By default the model then keeps its own."""
    augment: bool = False
    """SpecAugment on speech. The teacher hears the same masked input."""
    vary_speech: bool | None = None
    """Change the speed, level and noise of a recording each time that a step hears it. It is for a run that
    only distils, and is the default if that run quantizes to 3 bits or fewer. A take is up to 12% faster or
    slower, from 15 dB softer to 5 dB louder, and over noise that is 10 to 45 dB below it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerSettings:
    """The optimizer and its schedule."""

    accumulate: int = 1
    """Batches whose gradients make one step. Each counts by its tokens."""
    state_learning_rate: float | None = None
    """The peak rate of learned scales and tables, relative to their size. The default is 3e-4, or more in
    distillation into narrow formats."""
    warmup: float = 0.05
    """The share of the steps over which the rate rises linearly."""
    schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """After the warm-up, the rate falls to zero along a cosine or a line, or stays."""
    weight_decay: float = 0.0
    """AdamW's weight decay, on matrices only."""
    clip_norm: float = 1.0
    """The largest global norm of a gradient."""
    ema_decay: float | None = None
    """Evaluate, save and return an exponential moving average of the parameters, with this decay. It is
    corrected for its start, as Adam's moments are, and begins anew at `quantize_from`."""
    seed: int = 0
    """The random seed for the order of the data, augmentation and random weights."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunningSettings:
    """Checkpoints, memory and devices."""

    eval_every: int | None = None
    """Steps between evaluations. The default is 100, or a fifth of a shorter run that holds data out."""
    save_every: int = 100
    """Steps between checkpoints."""
    dtype: Literal["float32", "bfloat16"] = "float32"
    """The type of the steps' activations and products. Weights, the optimizer and evaluation stay float32."""
    remat: bool | None = None
    """Compute each layer again in the backward pass. The default is yes if memory is short."""
    workers: int = 2
    """Threads that read and prepare batches ahead of the steps. With 0, the training thread does it. The
    batches do not depend on their number."""
    distributed: bool = False
    """Join the other hosts of a TPU pod or a cluster job. JAX_COORDINATOR_ADDRESS implies it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(
    RunningSettings, OptimizerSettings, LearningSettings, FormatSettings, DataOptions, CommonSettings
):
    """The settings of `samebits.finetune`. The run chooses a value for those that are left as None."""

    model: str | None = None
    """A hub id, checkpoint, run or export; or `new:FAMILY` to start from random weights."""
    architecture: dict[str, Any] = dataclasses.field(default_factory=dict)
    """For `new:FAMILY`, the fields of the family's config that differ from its defaults."""

    def __post_init__(self) -> None:
        super().__post_init__()
        schema.check_positive(
            self, "accumulate", "calibration_batches", "plan_batches", "clip_norm", "eval_every", "save_every"
        )
        schema.check_positive(self, "epochs", "window")
        for name in (
            "steps",
            "epochs",
            "learning_rate",
            "state_learning_rate",
            "weight_decay",
            "hidden_weight",
            "seed",
            "quantize_from",
            "workers",
            "adapter_rank",
        ):
            if not 0 <= (getattr(self, name) or 0) < float("inf"):
                raise InputError(f"{name} is {getattr(self, name)}; it must be zero or more")
        if self.ema_decay is not None and not 0 < self.ema_decay < 1:
            raise InputError(f"ema_decay is {self.ema_decay}; it must be between 0 and 1, such as 0.99")
        if self.steps is not None and (self.quantize_from or 0) > self.steps:
            raise InputError(f"quantize_from is {self.quantize_from}; it must be at most steps, {self.steps}")
        for name in ("distill", "warmup"):
            if not 0 <= (getattr(self, name) or 0) <= 1:
                raise InputError(f"{name} is {getattr(self, name)}; it must be from 0 to 1")
