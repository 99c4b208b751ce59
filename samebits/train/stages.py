"""The stages of a run, and `choose_stages`, which decides every default that depends on anything.

docs/training.md gives the reason for each rule.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

from samebits import schema
from samebits.errors import InputError
from samebits.train.config import TrainConfig
from samebits.train.optimizer import OptimizerOptions

_USUAL_ERROR = 0.08
"""The relative rounding error that the usual rates suit, which is about that of four bits."""
_COARSE_ERROR = 0.16
"""From this error on, which lies between those of four bits and three, steps gain on calibration."""
_RUINOUS_ERROR, _GENTLE_STATE_GROWTH = 0.35, 2
"""Under this error, calibration leaves narrow codes so near their best that high rates only add noise."""
_FEWEST_TEXT_STEPS, _FEWEST_PACKED_STEPS, _FEWEST_STEPS, _MOST_PASSES = 20, 30, 60, 10
"""A small set of answers is repeated until it makes that many steps, but no more often than this."""
_RELATIVE_RATE, _STEPS_AT_FULL_RATE, _LEAST_SHARE = 2e-3, 100, 0.25
"""A language model's peak rate for learning answers, relative to the size of its weights. Data that makes
fewer steps in a pass gets that share of it."""
_ENOUGH_TO_SPARE, _HELD_OUT = 100, (4, 64)
"""From this many examples on, a fiftieth is held out, within those bounds."""
_EVALUATIONS, _EVAL_EVERY = 5, 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class Steps:
    """Optimizer steps `start + 1` to `stop`. Unless they are `quantized`, they go around every quantizer."""

    start: int
    stop: int
    quantized: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Calibrate:
    """Chooses codes and scales for the weights as they are after `step` steps.

    With no `batches` of data it only rounds them plainly. `guided` weighs errors by their effect on the
    model's predictions. `own_batches` of the batches are text that the model writes itself. With
    `ranges_only`, the batches set the static activations' ranges, and the weights are rounded plainly. With
    `learns_codes`, codes of 3 bits or fewer are improved after they have been rounded.
    """

    step: int
    batches: int
    guided: bool
    own_batches: int = 0
    ranges_only: bool = False
    learns_codes: bool = False


Stage = Steps | Calibrate


@dataclasses.dataclass(frozen=True, kw_only=True)
class Facts:
    """What the defaults depend on, besides the settings."""

    is_built_in: bool = True
    is_new: bool = False
    """True if the model starts from random weights."""
    writes_text: bool = False
    """True for a language model."""
    hears_speech: bool = False
    is_float_checkpoint: bool = True
    """True if it was loaded with trained weights, none of them quantized."""
    newly_quantized: bool = True
    """True if the recipe gives a weight or an activation a format that it did not have."""
    can_calibrate: bool = True
    has_narrow_codes: bool = False
    """True if any matrix has codes of 3 bits or fewer."""
    rounds_activations: bool = False
    has_wide_sites: bool = False
    """True if every activation that is rounded has static integers of 8 bits or more."""
    lacks_ranges: bool = False
    """True if a static site has not been calibrated."""
    rounding_error: float = 0.0
    """The relative error of the quantized matrices under plain rounding."""
    weight_size: float | None = None
    """For a language model, the root mean square of a typical matrix."""
    has_answers: bool = False
    buckets: tuple[tuple[int, int], ...] = ((1, 1),)
    """For each shape of example, how many the data has and how many make a batch."""
    is_packed: bool = False
    """True if examples hold several of the data's rows, so that a step learns from more of them."""
    has_teacher: bool = False
    has_own_loss: bool = False
    has_own_optimizer: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class Choices:
    config: TrainConfig
    """The settings, with a value for each one that was left to the run."""
    stages: tuple[Stage, ...]
    held_out: int
    """How many examples are kept from training, to be evaluated on."""
    steps_per_pass: float
    tunes_scales: bool
    """True if the run distils after calibration, where scales learn without flipping codes."""


def choose_stages(config: TrainConfig, facts: Facts, held_out: int | None = None) -> Choices:
    """Settles what is learned, for how long, how fast, and in which stages. A given setting is always kept.

    `held_out` is that of a run which has begun.
    """
    distill = _distill(config, facts)
    learns_answers = facts.has_answers and distill < 1 and not facts.has_own_loss and config.steps != 0
    may_calibrate = config.calibrate is not False and not facts.is_new
    tunes_scales = may_calibrate and distill == 1
    # The rules that depend on the formats' width were measured with these settings alone.
    is_usual = (
        facts.is_built_in
        and may_calibrate
        and facts.newly_quantized
        and not (facts.has_own_loss or facts.has_own_optimizer or config.state)
    )
    refines = is_usual and distill == 1 and not config.quantize_from
    has_wide_weights = facts.rounding_error < _COARSE_ERROR
    is_wide = has_wide_weights and not facts.rounds_activations

    (examples, size), *others = facts.buckets
    if held_out is None:
        can_spare = learns_answers and config.eval_data is None and examples >= _ENOUGH_TO_SPARE
        held_out = min(max(examples // 50, _HELD_OUT[0]), _HELD_OUT[1]) if can_spare else 0
    per_pass = sum(math.ceil(n / k) for n, k in ((examples - held_out, size), *others)) / config.accumulate

    has_rates = config.learning_rate is not None or config.state_learning_rate is not None
    if config.steps is not None:
        steps = config.steps
    elif config.epochs is not None:
        steps = math.ceil(config.epochs * per_pass)
    elif learns_answers and facts.is_new:
        steps = max(math.ceil(per_pass), OptimizerOptions.steps)
    elif learns_answers:
        of_speech = _FEWEST_PACKED_STEPS if facts.is_packed else _FEWEST_STEPS
        fewest = _FEWEST_TEXT_STEPS if facts.weight_size else of_speech
        steps = math.ceil(min(math.ceil(fewest / per_pass), _MOST_PASSES) * per_pass)
    else:
        is_done = refines and (is_wide or (has_wide_weights and facts.has_wide_sites))
        steps = 0 if is_done and not (has_rates or facts.has_teacher) else OptimizerOptions.steps

    growth = state_growth = max(facts.rounding_error / _USUAL_ERROR, 1) ** 2 if refines else 1
    if refines and facts.has_narrow_codes and facts.rounding_error < _RUINOUS_ERROR:
        growth, state_growth = 1, _GENTLE_STATE_GROWTH
    rate = growth * OptimizerOptions.learning_rate
    if learns_answers and not facts.is_new:
        rate = _rate_for_answers(facts, steps, per_pass)
    rate = _given(config.learning_rate, _two_digits(rate))
    state_rate = _two_digits(state_growth * OptimizerOptions.state_learning_rate)

    rounds_last = is_usual and distill == 0 and facts.is_float_checkpoint and facts.can_calibrate and is_wide
    often = min(math.ceil(steps / _EVALUATIONS), _EVAL_EVERY) if held_out else _EVAL_EVERY
    config = dataclasses.replace(
        config,
        distill=distill,
        steps=steps,
        learning_rate=rate,
        state_learning_rate=_given(config.state_learning_rate, state_rate),
        quantize_from=_given(config.quantize_from, steps if rounds_last and rate else 0),
        eval_every=_given(config.eval_every, often),
        vary_speech=_given(config.vary_speech, refines and facts.hears_speech and facts.has_narrow_codes),
    )
    if config.vary_speech and not (facts.hears_speech and distill == 1):
        raise InputError("--vary-speech is for a speech model that only distils (--distill 1); leave it out")
    own = 0
    if config.own_text and not facts.writes_text:
        raise InputError("--own-text means nothing for a model that writes no text by itself; leave it out")
    if _given(config.own_text, learns_answers and facts.weight_size):
        # Rounding that suits only the data would cost the model what else it knows.
        least = config.calibration_batches // (4 if learns_answers else 2)
        own = max(config.calibration_batches - (examples - held_out) // size, least)
    stages = _stages(config, facts, steps, min(own, config.calibration_batches - 1))
    return Choices(
        config=config, stages=stages, held_out=held_out, steps_per_pass=per_pass, tunes_scales=tunes_scales
    )


def needs_labels(config: TrainConfig, *, has_teacher: bool, has_own_loss: bool) -> bool | None:
    """Whether every row has to have its labels. None means that they are used if the data has them."""
    if has_own_loss:
        return None
    without, with_answers = (
        _distill(config, Facts(has_teacher=has_teacher, has_answers=answers)) < 1 for answers in (False, True)
    )
    return without if without == with_answers else None


def _distill(config: TrainConfig, facts: Facts) -> float:
    if config.distill is not None:
        return config.distill
    if facts.has_teacher:
        return 0.5 if facts.has_own_loss else 1.0
    if facts.has_own_loss or config.quantize_from or (facts.has_answers and config.steps != 0):
        return 0.0
    return float(facts.newly_quantized and not facts.is_new)


def _rate_for_answers(facts: Facts, steps: int, per_pass: float) -> float:
    """Lower for little text, lest it be learned by heart, and for a long run, whose noise adds up."""
    peak = OptimizerOptions.learning_rate
    if facts.weight_size:
        peak = _RELATIVE_RATE * facts.weight_size * min(max(per_pass / _STEPS_AT_FULL_RATE, _LEAST_SHARE), 1)
    return peak / math.sqrt(min(max(steps / OptimizerOptions.steps, 1), 16))


def _stages(config: TrainConfig, facts: Facts, steps: int, own_batches: int) -> tuple[Stage, ...]:
    # A user's own model may well have random weights, unless it is worth distilling from.
    by_default = facts.newly_quantized and not facts.is_new and (facts.is_built_in or bool(config.distill))
    calibrates, in_float = _given(config.calibrate, by_default), config.quantize_from or 0
    guided = config.guided_rounding and bool(config.distill or in_float)
    stages: list[Stage] = [Steps(start=0, stop=in_float, quantized=False)] if in_float else []
    if calibrates:
        batches, learns = config.calibration_batches, config.learn_codes and facts.has_narrow_codes
        stages.append(
            Calibrate(
                step=in_float, batches=batches, guided=guided, own_batches=own_batches, learns_codes=learns
            )
        )
    elif facts.lacks_ranges:
        stages.append(
            Calibrate(step=in_float, batches=config.calibration_batches, guided=False, ranges_only=True)
        )
    elif in_float:
        stages.append(Calibrate(step=in_float, batches=0, guided=False))
    return ending_at(stages, steps)


def ending_at(stages: Sequence[Stage], steps: int) -> tuple[Stage, ...]:
    """The same stages, with as many quantized steps at the end as make `steps` in all."""
    kept = [stage for stage in stages if not (isinstance(stage, Steps) and stage.quantized)]
    start = max((stage.stop for stage in kept if isinstance(stage, Steps)), default=0)
    return (*kept, Steps(start=start, stop=steps, quantized=True)) if steps > start else tuple(kept)


def _given(value: Any, default: Any) -> Any:
    return default if value is None else value


def _two_digits(rate: float) -> float:
    """So that the rate is the same on any machine."""
    return float(f"{rate:.2g}")


_KINDS: dict[str, Any] = {"steps": Steps, "calibrate": Calibrate}


def to_data(stage: Stage) -> dict[str, Any]:
    """The stage as `run.json` holds it."""
    return {"kind": type(stage).__name__.lower(), **schema.plain(stage)}


def from_data(data: Any) -> Stage:
    if not isinstance(data, Mapping) or data.get("kind") not in _KINDS:
        raise InputError(f"{data!r:.80} is not a stage; restore the file from a copy")
    return schema.build(_KINDS[data["kind"]], {key: value for key, value in data.items() if key != "kind"})
