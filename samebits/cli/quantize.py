"""`samebits quantize`: a run that distils, and then `export`, `verify` and a score.

Its unfinished work lies in a hidden folder beside the output, which goes when the export has passed.
"""

import contextlib
import dataclasses
import gc
import hashlib
import io
import logging
import math
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

import samebits
from samebits import files, output, schema
from samebits.api.quantize import check_not_rounded_twice
from samebits.api.verify import checked
from samebits.calibration import activations
from samebits.calibration.methods import learned_codes
from samebits.calibration.planning import choice as planning
from samebits.calibration.sequential import roundable
from samebits.calibration.statistics.noise import forward_for
from samebits.errors import InputError
from samebits.layers.apply import apply_recipe, recipe_of
from samebits.layers.placement import sharded_weights
from samebits.layers.slots import slots, static_sites, uncalibrated
from samebits.layers.summary import summarize
from samebits.machine import current_device, release_freed_memory
from samebits.models.base import LanguageModel, Model
from samebits.storage import exports, manifest, run_folder, saved_model
from samebits.storage.loading import read_from
from samebits.storage.sources import as_model
from samebits.targets import choice
from samebits.targets.base import Check, ExportOptions, Target
from samebits.targets.recipes import resolve
from samebits.targets.verification import Verification
from samebits.tasks.base import Dataset, Metrics, Task
from samebits.tasks.options import DataOptions
from samebits.tasks.setup import task_for
from samebits.train import arguments, devices, memory, run
from samebits.train.config import TrainConfig
from samebits.train.optimizer import OptimizerOptions

_log = logging.getLogger(__name__)

_FEWEST_TOKENS, _TOKENS_PER_INPUT = 24_576, 8
"""A language model's calibration: in all, and for each input of its widest matrix."""
_SMALL_WHISPER, _MORE_BATCHES = 50e6, 40
"""A decoder gets only a hundred positions from each window. Under so many parameters, more are cheap.
At 3 bits or fewer, any speech model's rounding fits its data closely enough to need them."""
_CPU_STEP_WORK, _STEP_OVERHEAD, _FEWEST_STEPS = 1.8e13, 1000, 40
"""On a CPU, steps at 3 bits or fewer get about a quarter of an hour of one core. That is counted in
parameters times positions, and handling the weights costs a step as much as a thousand positions."""
_HELD_OUT = 8
"""Examples on which the result is scored."""
_RUN, _TEXT, _SPARE_TEXT = "run", "text.npy", "held-out.npy"
_KEY = "quantized"
"""In the export's manifest."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Outcome:
    request: str
    """A hash of all that the result depends on."""
    bytes_before: int
    bytes_after: int
    score: str
    """`kl` or, for an encoder without a head, `state_error`."""
    plain: float
    calibrated: float
    scored_on: str
    runaways: tuple[int, ...] = ()
    """How many transcripts or answers loop, how many of the float model's do, and how many there are."""
    client: str = ""
    """The command that runs the export. It has a local path, so the manifest leaves it out."""
    checks: tuple[Check, ...] = ()

    @property
    def verification(self) -> Verification:
        return Verification(self.checks)


def quantize(config: TrainConfig, batches: int | None) -> Outcome:
    """`config.out` is the export's place. `batches` of calibration default to what suits the model."""
    out = files.as_path(config.out, "out")
    if config.recipe is None and config.size is None:
        raise InputError("give --recipe, such as Q4_K_M or mlx-int4, or else --to and --size")
    arguments.check_size(config)
    choice.check_early(config.to, out, config.recipe)
    manifest.check_replaceable(out, "export")
    output.check_can_be_staged(out)
    with contextlib.ExitStack() as lock:
        outcome, work = _exported(config, batches, out, lock)
        if work is None:
            _log.info("%s was made by the same command, and is left as it is.", out)
            return outcome
        _free_memory()
        options = schema.select(DataOptions, config, head_from=None, batch_size=1)
        verified = checked(out, work / _RUN, config.data or work / _SPARE_TEXT, options, needs_runtime=False)
        outcome = dataclasses.replace(outcome, checks=verified.checks)
    if verified.passed:
        place = manifest.place_of(out)
        output.write_json(
            place,
            files.read_json(place) | {_KEY: dataclasses.asdict(dataclasses.replace(outcome, client=""))},
        )
        shutil.rmtree(work.parent, ignore_errors=True)
    return outcome


def _exported(
    config: TrainConfig, batches: int | None, out: Path, lock: contextlib.ExitStack
) -> tuple[Outcome, Path | None]:
    """All but the verification, and the folder of the work. There is none if `out` was finished already."""
    with sharded_weights(devices.mesh_of_this_host()):
        model = as_model(str(config.model))
    target, rounded = _checked(model, config, out)
    task = task_for(nnx.clone(model), None, options := schema.select(DataOptions, config))
    dataset = None if config.data is None else task.read(config.data)
    needs_data = config.size is not None or bool(roundable(rounded) or static_sites(rounded))
    config = _settled(
        dataclasses.replace(config, to=target.name), task, rounded, batches, needs_data=needs_data
    )
    memory.check_calibration(model)
    name = _name_of_request(model, rounded, config, dataset)
    if (earlier := _finished(out, name)) is not None:
        return dataclasses.replace(earlier, client=target.client_command(out, model)), None

    lock.enter_context(run_folder.locked(out.parent / f".{out.name}.unfinished"))
    (work := out.parent / f".{out.name}.unfinished" / name).mkdir(exist_ok=True)
    if dataset is None:
        count = config.calibration_batches + (config.steps or 0) if needs_data else 1
        _write_own_text(task, task.batch_size * count, work)
    data, mixes = config.data or work / _TEXT, dataset is not None and isinstance(model, LanguageModel)
    settings = {"model": model, "data": data, "out": work / _RUN, "own_text": mixes}
    job = run.train(
        *arguments.parse(config, settings, None, None), None, spare=_HELD_OUT * (dataset is not None)
    )
    task, scored = job.task, job.spare_data or job.task.read(work / _SPARE_TEXT)
    _free_memory()
    after = task.evaluate(scored) | task.runaway_answers()
    samebits.export(
        task.model,
        out,
        target.name,
        data=data if "batches" in target.options else None,
        options=dataclasses.replace(options, head_from=None),
    )
    # The calibrated weights make room for the plainly rounded ones.
    recipe, task.model = recipe_of(task.model), nnx.clone(task.teacher)
    _free_memory()
    apply_recipe(task.model, recipe, state="keep")
    if uncalibrated(task.model):
        activations.take_extremes(
            task.model,
            list(task.calibration_inputs(job.data, 4, guided=False)),
            forward_for(task.model, None),
        )
    before, score = task.evaluate(scored), "kl" if "kl" in after else "state_error"
    outcome = Outcome(
        request=name,
        bytes_before=_weight_bytes(read_from(model), model),
        bytes_after=_weight_bytes(out, model),
        score=score,
        plain=before[score],
        calibrated=after[score],
        scored_on=task.describe(dataclasses.replace(scored, rows=None))
        + " of its own text" * (dataset is None),
        runaways=_runaways(after),
        client=target.client_command(out, model),
    )
    return outcome, work


def _runaways(scores: Metrics) -> tuple[int, ...]:
    if "teacher_runaways" not in scores:
        return ()
    if scores["runaways"] > scores["teacher_runaways"]:
        _log.warning("The quantized model falls into loops more often than the float one; try more bits.")
    return scores["runaways"], scores["teacher_runaways"], scores.get("answers") or scores["recordings"]


def _free_memory() -> None:
    """Drops the programs of the phase that has ended, and the cycles that still hold its weights."""
    jax.clear_caches()
    gc.collect()
    release_freed_memory()


def _checked(model: Model, config: TrainConfig, out: Path) -> tuple[Target, Model]:
    """The target, and a copy with the recipe's formats and no scales. It refuses what would fail later."""
    if config.data is None and not isinstance(model, LanguageModel):
        raise InputError(f"a {model.family} model cannot make its own speech; give --data any recordings")
    if unfinished := run_folder.why_unfinished(read_from(model)):
        raise InputError(f"{unfinished}. Resume it by running the same `train` command again")
    rounded = nnx.clone(model)
    if config.recipe is not None:
        check_not_rounded_twice(model, config.recipe)
        apply_recipe(rounded, resolve(config.recipe, rounded), state="abstract")
        before = slots(model)
        is_same = all(slot.format in (None, before[path].format) for path, slot in slots(rounded).items())
        if is_same and static_sites(rounded).keys() <= static_sites(model).keys():
            raise InputError(f"--recipe {config.recipe} gives no weight a new format; use `samebits export`")
    target = choice.named_by(config.to, out) or choice.choose(rounded, out, None, None)
    target.check_installed(to_run=False)
    target.check_name(out)
    exports.check_place(out, None, model)
    target.adopt_tokenization(rounded)
    target.check_request(rounded, ExportOptions())
    if config.size is not None:
        planning.check_size(model, target, planning.parse_size(config.size))
    else:
        target.check_model(rounded, is_trained=False)
    return target, rounded


def _settled(
    config: TrainConfig, task: Task, rounded: Model, batches: int | None, *, needs_data: bool
) -> TrainConfig:
    """The run's settings. A recipe that data cannot help, such as float16, is only applied."""
    is_narrow = any(learned_codes.suits(slot.format) for slot in roundable(rounded).values())
    if is_narrow and config.steps is None:
        config = dataclasses.replace(config, steps=_affordable_steps(task))
    if isinstance(task.model, LanguageModel):
        widest = max(slot.shape[-1] for slot in slots(task.model).values() if slot.kind == "linear")
        # A tiny model has few statistics to estimate.
        tokens = max(min(_FEWEST_TOKENS, 64 * widest), _TOKENS_PER_INPUT * widest)
        batches = batches or math.ceil(tokens / task.random_inputs()["ids"].size)
        config = dataclasses.replace(config, plan_batches=max(batches // 24, 1))
    elif is_narrow or (task.model.writes_times and summarize(task.model).parameters < _SMALL_WHISPER):
        batches = batches or _MORE_BATCHES
    config = dataclasses.replace(config, calibration_batches=batches or config.calibration_batches, distill=1)
    return config if needs_data else dataclasses.replace(config, calibrate=False, steps=0)


def _affordable_steps(task: Task) -> int:
    if current_device().is_accelerator:
        return OptimizerOptions.steps
    batch = task.random_inputs()
    positions = (
        batch["ids"].size
        if "ids" in batch
        else task.batch_size * int(task.model.encoded_lengths(batch["lengths"])[0])
    )
    steps = int(_CPU_STEP_WORK / summarize(task.model).parameters / (positions + _STEP_OVERHEAD)) // 10 * 10
    return min(steps, OptimizerOptions.steps) if steps >= _FEWEST_STEPS else 0


def _name_of_request(model: Model, rounded: Model, config: TrainConfig, data: Dataset | None) -> str:
    """A hash of all that the result depends on. Files count by their contents."""
    settings = schema.plain(dataclasses.replace(config, model=None, recipe=None, data=None, out=None))
    texts = {name: rounded.assets.sha256(name) for name in sorted(rounded.assets)}
    parts = (
        settings,
        saved_model.fingerprint(model),
        texts,
        recipe_of(rounded).to_data(),
        data and data.fingerprint,
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _finished(out: Path, name: str) -> Outcome | None:
    described = manifest.read(out, "export") or {}
    if not isinstance(record := described.get(_KEY), dict) or record.get("request") != name:
        return None
    return None if manifest.changed_files(out, described.get("files", {})) else schema.build(Outcome, record)


def _write_own_text(task: Task, rows: int, work: Path) -> None:
    """That many rows to calibrate on, and a few more to score on."""
    if not (work / _SPARE_TEXT).exists():
        ids = task.own_text(rows + _HELD_OUT)
        for name, part in zip((_TEXT, _SPARE_TEXT), np.split(ids, [rows]), strict=True):
            np.save(buffer := io.BytesIO(), part)
            output.write_whole(work / name, buffer.getvalue())


def _weight_bytes(place: Path | None, model: Any) -> int:
    """Of the files that hold the weights. A checkpoint may have them in other formats too."""
    if place is None:
        return summarize(model).bytes
    own = list(place.glob("model*.safetensors")) or files.files_under(place)
    return sum(path.stat().st_size for path in own if path.suffix not in manifest.TEXT_SUFFIXES)
