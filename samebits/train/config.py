"""The settings of a training run. Each field is a key of the config file and a flag of `samebits train`."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

from samebits import schema
from samebits.errors import InputError
from samebits.quant.format import StateMode


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How files become batches, for training, evaluation and verification alike."""

    batch_size: int | None = None
    """Examples in one pass. The default is 2 recordings or 4 sequences."""
    sequence_length: int | None = None
    """Tokens in a sequence. The default is 256, or the model's limit if that is less."""
    tokenizer: str | None = None
    """A tokenizer.json, or a folder or hub id that has one, for a language model without its own."""
    head_from: str | None = None
    """A checkpoint that lends its head and tokenizer, frozen, to a speech encoder without them."""
    language: str | None = None
    """Whisper's language, as a code such as `de`. The default is the model's last one, or English."""
    task: Literal["transcribe", "translate"] | None = None
    """Whisper's task. The default is the model's last one, or `transcribe`."""
    max_examples: int | None = None
    """Use only this many recordings or sequences, from the start of the data."""
    skip_bad_rows: bool = False
    """Leave out rows of the data that cannot be used, and count them, instead of stopping."""
    normalize_text: bool = False
    """Respell transcripts as the speech model writes: in its letter case, without marks that it lacks."""

    def __post_init__(self) -> None:
        schema.check_positive(self, "batch_size", "sequence_length", "max_examples")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(DataOptions):
    model: str | None = None
    """A hub id, checkpoint, run or export; or `new:FAMILY` to start from random weights."""
    architecture: dict[str, Any] = dataclasses.field(default_factory=dict)
    """For `new:FAMILY`, the fields of the family's config that differ from its defaults."""
    recipe: str | None = None
    """A preset, a recipe file or `none`. The default is the recipe that the model carries."""
    state: StateMode | None = None
    """What training does to scales and tables, in place of every rule's own setting."""
    freeze: tuple[str, ...] = ()
    """Patterns of weights that do not train, besides the recipe's."""
    adapter_rank: int | None = None
    """Train matrices as Q(W + BA), through adapters of this rank; 0 trains them in full."""
    train_batch_norm: bool = False
    """Let the Conformer's batch norm use and update batch statistics."""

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
    """In a run that distils, calibration weighs each position and output by its effect on the predictions."""

    steps: int = 200
    """Optimizer steps. 0 gives calibration alone."""
    accumulate: int = 1
    """Passes whose gradients make one step."""
    learning_rate: float = 3e-5
    """AdamW's peak rate. It rises linearly and then falls along a cosine to zero. With 0, only scales and
    tables learn, and the weights take no memory for gradients or the optimizer."""
    state_learning_rate: float = 3e-4
    """The peak rate of learned scales and tables, relative to their size."""
    warmup: float = 0.05
    """The share of the steps over which the rate rises."""
    weight_decay: float = 0.0
    """On matrices only."""
    clip_norm: float = 1.0
    """The largest global norm of a gradient."""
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
    distributed: bool = False
    """Join the other hosts of a TPU pod or a cluster job. JAX_COORDINATOR_ADDRESS implies it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        schema.check_positive(
            self, "accumulate", "calibration_batches", "clip_norm", "eval_every", "save_every"
        )
        for name in (
            "steps",
            "learning_rate",
            "state_learning_rate",
            "weight_decay",
            "hidden_weight",
            "seed",
        ):
            if not 0 <= getattr(self, name) < float("inf"):
                raise InputError(f"{name} is {getattr(self, name)}; it must be zero or more")
        if (self.adapter_rank or 0) < 0:
            raise InputError(f"adapter_rank is {self.adapter_rank}; it must be zero or more")
        for name in ("distill", "warmup"):
            if not 0 <= (getattr(self, name) or 0) <= 1:
                raise InputError(f"{name} is {getattr(self, name)}; it must be from 0 to 1")
