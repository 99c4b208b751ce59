"""Speech models' batches and losses."""

import dataclasses
import functools
import itertools
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from samebits.data import mel, speech, windows
from samebits.data.bad_rows import BadRows
from samebits.data.repetition import loops
from samebits.data.rows import Source
from samebits.data.speech import Clip
from samebits.data.transcript_style import Lacks
from samebits.data.windows import Window
from samebits.errors import InputError
from samebits.layers.dequantized import in_float
from samebits.layers.slots import slots
from samebits.machine import current_device
from samebits.models.base import SpeechModel
from samebits.models.runtime import Runtime, SpeechRuntime
from samebits.models.whisper import Whisper
from samebits.progress import track
from samebits.tasks import losses
from samebits.tasks.base import Batch, Dataset, Metrics, Objective, Task
from samebits.tasks.options import DataOptions
from samebits.tasks.scores import Scores
from samebits.tasks.speech import language, reading
from samebits.tasks.speech import scores as speech_scores
from samebits.tasks.speech.arrays import (
    KEPT_TRANSCRIPTS,
    encode,
    packed,
    pad_features,
    pad_tokens,
    usual_tokens,
)
from samebits.tasks.speech.labels import Labels
from samebits.tasks.speech.running import Runner

_log = logging.getLogger(__name__)

_KEPT_STATE_BYTES = 1 << 28

Example = Clip | Window


@dataclasses.dataclass(frozen=True)
class _Windows(Dataset):
    size: int = 0
    """The samples in a full one."""

    def without(self, indices: Sequence[int]) -> Dataset:
        """No window keeps any sound or text of those that are taken out."""
        return dataclasses.replace(
            self, examples=windows.linked(super().without(indices).examples, self.size)
        )


class SpeechTask(Task):
    """Trains and scores a speech model.

    Its examples are clips. A Whisper with timestamps trains and is calibrated on windows of them.
    """

    default_batch_size = 2
    unused_options = ("sequence_length", "template_options")
    model: SpeechModel
    teacher: SpeechModel | None

    def __init__(self, model: SpeechModel, teacher: SpeechModel | None, options: DataOptions) -> None:
        super().__init__(model, teacher, options)
        self.labels = Labels(model)
        self._transcripts: dict[Example, list[int]] = {}
        self._knows_style = options.normalize_text
        self._explained_wer = self._earlier_rules = False
        self._kept_states: dict[Example, np.ndarray] = {}
        self._on_accelerator = current_device().is_accelerator
        # An accelerator runs the teacher faster inside the step, on the whole batch.
        self._prefetches = not self._on_accelerator and jax.device_count() == 1 and bool(model.window)

    @staticmethod
    def pair(model: SpeechModel, teacher: Any | None, head_donor: Any | None) -> None:
        if (
            teacher is not None
            and (family := getattr(teacher, "family", type(teacher).__name__)) != model.family
        ):
            raise InputError(f"the teacher is a {family} model, and the model is a {model.family}")
        donor = teacher if head_donor is None else head_donor
        for borrower in (model, teacher):
            if donor is not None and donor.has_head and borrower is not None and not borrower.has_head:
                borrower.take_head(donor)

    def check(self, objective: Objective, *, augment: bool) -> None:
        if not self.model.has_head and objective.distill < 1 and objective.user_loss is None:
            raise InputError(
                "there is nothing to learn: a bare encoder has no task loss. Give --teacher, or a narrower "
                "--recipe to distil from the encoder as loaded, or --head-from CHECKPOINT to train on "
                "transcripts"
            )
        if self.teacher is None or not objective.distill:
            return
        self.teacher.hear_padding(self.model.padded_to)  # Their frames have to line up.
        batch = self.random_inputs()
        shapes = [nnx.eval_shape(lambda m: m.encode(**batch), m).shape for m in (self.model, self.teacher)]
        if self.model.has_head and self.model.config.vocab_size != self.teacher.config.vocab_size:
            raise InputError("the teacher has another vocabulary than the model; choose another teacher")
        if shapes[0] != shapes[1] and (objective.hidden_weight or not self.model.has_head):
            raise InputError(
                f"the teacher's states are {shapes[1][-1]} wide, and the model's {shapes[0][-1]}; "
                "choose a teacher as wide as the model"
            )

    def prepare_new_model(self, data: Source) -> None:
        if not self.model.has_head or "tokenizer.json" in self.model.assets:
            return
        texts = [
            clip.text
            for clip in speech.read_recordings(data, BadRows(), self.options.max_examples)
            if clip.text
        ]
        if not texts:
            raise InputError(f"{data}: has no transcripts to train a tokenizer on; give one with --tokenizer")
        self.model.assets = self.model.assets.updated({"tokenizer.json": self.model.new_tokenizer(texts)})

    def fix_reading(self, date: str | None, *, earlier_rules: bool) -> str | None:
        """Under the earlier rules, each clip is alone in its window, with its label as written."""
        self._earlier_rules = earlier_rules
        return None

    def read(
        self, data: Source, *, need_labels: bool | None = False, runtime: Runtime | None = None
    ) -> Dataset:
        return reading.read(self.model, data, self.options, need_labels, reads_times=not self._earlier_rules)

    def check_labels(self, data: Source) -> None:
        self.read(data, need_labels=True)

    def for_training(self, dataset: Dataset, *, as_written: bool, is_new: bool) -> Dataset:
        if self._earlier_rules:
            return dataset
        if dataset.has_answers and not is_new:
            (listener := in_float(self.model)).eval()
            lacks = Lacks.shared_by([clip.text for clip in dataset.examples])
            if (labels := Labels(self.model, listener, None if as_written else lacks)).needs_listener(
                dataset.examples
            ):
                self.labels = labels
            self._knows_style |= not as_written
        return self._in_windows(dataset, as_written=as_written)

    def _in_windows(self, dataset: Dataset, *, as_written: bool = False) -> Dataset:
        if isinstance(dataset, _Windows) or self._earlier_rules or not self.model.writes_times:
            return dataset
        cost = functools.partial(reading.token_cost, self.model, as_written=as_written)
        size = self._window_samples
        found = windows.pack(
            dataset.examples, size, cost if dataset.has_answers else lambda _: 0, usual_tokens(self.model)
        )
        changes = {"examples": windows.linked(found, size), "rows": len(dataset.examples), "size": size}
        return _Windows(**{**vars(dataset), **changes})

    @property
    def _window_samples(self) -> int:
        return (self.model.window or 0) * mel.HOP

    def describe(self, dataset: Dataset) -> str:
        clips = [clip for example in dataset.examples for clip in Window.of(example).clips]
        minutes = sum(clip.seconds for clip in clips) / 60
        packed = f", in {len(dataset.examples):,} windows" * isinstance(dataset, _Windows)
        return f"{len(clips):,} recordings of {minutes:,.1f} minutes in all{packed}"

    def settle(self, dataset: Dataset, runtime: Runtime | None = None) -> None:
        """The model takes on a language that all rows have or, if no row has one, that it plainly hears."""
        shared = language.shared_directions(dataset.examples)
        if self.model.lacks_language and not any(clip.directions.language for clip in dataset.examples):
            assert runtime is None or isinstance(runtime, SpeechRuntime)
            chosen = next(self.spread(dataset, 1))
            clips = [example for example in chosen if example.samples] or chosen
            batch = self.inputs(clips + clips[-1:] * (self.batch_size - len(clips)))
            # Before calibration, a narrow model may hear nothing plainly.
            runner = Runner(self.model, runtime)
            if self.teacher is not None and self.teacher.lacks_language:
                runner = Runner(self.teacher)
            heard = runner.with_language(shared, runner.encode(batch)[0])
            shared = shared if heard.language == "en" else heard
        for model in filter(None, (self.model, self.teacher)):
            model.adopt_directions(shared)

    def _features(self, example: Example) -> np.ndarray:
        return self.model.features(Window.of(example).audio(self._window_samples))

    def inputs(self, examples: Sequence[Example]) -> Batch:
        return pad_features(list(map(self._features, examples)), self.model.window, self.model.padded_to)

    @staticmethod
    def is_batch(item: Any) -> bool:
        """A batch has `features: [batch, frames, mels]`, alone, first in a tuple or by name."""
        first = item[0] if isinstance(item, tuple) and item else item
        return getattr(first.get("features") if isinstance(first, Mapping) else first, "ndim", 0) == 3

    def calibration_inputs(self, dataset: Dataset, count: int, *, guided: bool = False) -> Iterator[Batch]:
        """Batches of one shape. If the head is needed too, they have the float model's own transcripts."""
        chosen = list(
            map(Window.of, itertools.chain(*self.spread(dataset := self._in_windows(dataset), count)))
        )
        if isinstance(dataset, _Windows):
            chosen = windows.linked(chosen, dataset.size)
        rows = list(map(self._features, chosen))
        if (size := self.model.padded_to) is not None:
            rows = [row[start : start + size] for row in rows for start in range(0, len(row), size)]
            rows += rows[:1] * (-len(rows) % self.batch_size)
        elif self.model.window is None:
            rows = packed(rows, self.batch_size)
        starts, frames = range(0, len(rows), self.batch_size), max(map(len, rows))
        batches = [pad_features(rows[start : start + self.batch_size], frames) for start in starts]
        if not (self._has_quantized_head() or (guided and self.model.has_head)):
            return iter(batches)
        texts: list[list[int]] = [[] for _ in rows]
        if self.model.head_reads_tokens:
            own = chosen if self.model.window else []  # Else rows were joined.
            runner = Runner(in_float(self.model))
            heard = (
                _transcribe(runner, batch, own[start : start + self.batch_size])
                for start, batch in zip(starts, track(batches, "Transcribing the data"), strict=True)
            )
            texts = list(itertools.chain(*heard))
        if isinstance(dataset, _Windows):
            texts = [row[: usual_tokens(self.model)] for row in texts]
            texts = list(map(self._after, chosen, texts, [[], *texts]))
        tokens, counts = self._pad_tokens(texts, chosen if isinstance(dataset, _Windows) else ())
        for start, batch in zip(starts, batches, strict=True):
            batch["tokens"], batch["counts"] = (x[start : start + self.batch_size] for x in (tokens, counts))
        return iter(batches)

    def _after(self, window: Window, row: list[int], before: list[int]) -> list[int]:
        """The row, behind the one `before` it if the window has previous text."""
        if not (window.previous and isinstance(self.model, Whisper)):
            return row
        return self.model.with_previous(row, before, usual_tokens(self.model))

    def _pad_tokens(
        self, rows: Sequence[list[int]], examples: Sequence[Example]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Windows' rows differ widely in length, and each width would cost a compilation."""
        if any(isinstance(example, Window) for example in examples):
            return pad_tokens(rows, self.model.max_tokens, usual_tokens(self.model))
        return pad_tokens(rows, self.model.max_tokens)

    def _has_quantized_head(self) -> bool:
        by_path = slots(self.model)
        return any(by_path[path].format for path in self.model.head_paths())

    def random_inputs(self) -> Batch:
        """Tones that glide and swell, over a little noise."""
        time = np.arange(min(self.model.window or 400, 1000) * mel.HOP) / mel.SAMPLE_RATE
        tones = sum(np.sin(2 * np.pi * n * (120 * time + 9 * np.sin(3 * time))) / n for n in range(1, 12))
        noise = np.random.default_rng(0).normal(0, 0.003, len(time))
        audio = (0.1 * tones * np.sin(7 * time) ** 2 + noise).astype(np.float32)
        return pad_features([self.model.features(audio)], self.model.window)

    def varied(self, examples: Sequence[Example], generator: np.random.Generator) -> list[Window]:
        seeds = generator.integers(1 << 62, size=len(examples)).tolist()
        return [dataclasses.replace(Window.of(x), variation=n) for x, n in zip(examples, seeds, strict=True)]

    def collate(
        self, examples: Sequence[Example], objective: Objective, augment: np.random.Generator | None
    ) -> Batch:
        batch = self.inputs(examples)
        if augment is not None:
            for row, example in enumerate(examples):
                if frames := example.samples // mel.HOP:
                    batch["features"][row] = mel.spec_augment(batch["features"][row], frames, augment)
        if objective.user_loss is not None and self.model.writes_text:
            rows = [self.model.tokenize(clip.text or "", clip.directions) for clip in examples]
            batch["tokens"], batch["counts"] = self._pad_tokens(rows, examples)
        return batch

    def with_teacher(
        self, batch: Batch, examples: Sequence[Example], objective: Objective, *, augmented: bool
    ) -> Batch:
        if objective.distill < 1 and objective.user_loss is None:
            rows = [self.labels.tokens(Window.of(example)) for example in examples]
            batch["tokens"], batch["counts"] = self._pad_tokens(rows, examples)
        if objective.distill > 0:
            states = {}
            if self._prefetches and not augmented:
                states = {example: self._encode_with_teacher(example) for example in examples}
                batch["teacher_states"] = np.concatenate([states[example] for example in examples])
            if self.model.has_head and not self.model.sums_alignments:
                rows = self._teacher_rows(examples, states)
                batch["teacher_tokens"], batch["teacher_counts"] = self._pad_tokens(rows, examples)
        return batch

    def _encode_with_teacher(self, example: Example) -> np.ndarray:
        """One example at a time, so that the result does not depend on where a run was resumed."""
        if example in self._kept_states:
            return self._kept_states[example]
        states = np.asarray(encode(self.teacher, self.inputs([example]))[0])
        # Each epoch visits every example, so keeping the first ones hits more often than keeping the latest.
        if len(self._kept_states) * states.nbytes < _KEPT_STATE_BYTES and _comes_again(example):
            self._kept_states[example] = states
        return states

    def _teacher_rows(
        self, examples: Sequence[Example], states: Mapping[Example, np.ndarray]
    ) -> list[list[int]]:
        """The teacher's transcripts. `states` has those already encoded."""
        own = list(map(Window.of, examples))
        before = {x: Window(x.previous, x.directions, x.timed) for x in own if x.previous}
        heard = self._teacher_tokens([*examples, *before.values()], states)
        return [
            self._after(x, heard[key], heard[before[x]] if x in before else [])
            for x, key in zip(own, examples, strict=True)
        ]

    def _teacher_tokens(
        self, examples: Sequence[Example], states: Mapping[Example, np.ndarray]
    ) -> dict[Example, list[int]]:
        assert self.teacher is not None
        runner, heard = Runner(self.teacher), {}
        # An example meets the same shapes in any company, so that a resumed run gets the same tokens.
        by_shape = defaultdict(list)
        for example in dict.fromkeys(x for x in examples if x not in self._transcripts):
            window = Window.of(example)
            if example in states:
                lengths = self.teacher.encoded_lengths(jnp.array([self.teacher.window], jnp.int32))
                encoded = jnp.asarray(states[example]), lengths
                heard[example] = runner.greedy(encoded, [window.directions], [window.timed])[0]
            else:
                row = self.inputs([example])
                by_shape[row["features"].shape, window.timed].append((example, row))
        size = self.batch_size if self._on_accelerator else 1
        for rows in by_shape.values():
            for start in range(0, len(rows), size):
                named, inputs = zip(*rows[start : start + size], strict=True)
                filled = itertools.islice(itertools.cycle(inputs), size)
                batch = jax.tree.map(lambda *parts: np.concatenate(parts), *filled)
                heard |= zip(named, _transcribe(runner, batch, list(map(Window.of, named))), strict=False)
        if len(self._transcripts) < KEPT_TRANSCRIPTS:
            self._transcripts |= {x: tokens for x, tokens in heard.items() if _comes_again(x)}
        return {x: heard[x] if x in heard else self._transcripts[x] for x in examples}

    @staticmethod
    def loss(model: Any, teacher: Any | None, batch: Any, objective: Objective) -> tuple[Array, Array]:
        """Distillation is the KL on the teacher's own transcripts or, without a head, the states' error."""
        states = model.encode(batch["features"], batch["lengths"])
        lengths = model.encoded_lengths(batch["lengths"])
        mean = count = jnp.zeros(())
        if objective.distill > 0:
            assert teacher is not None
            if (wanted := batch.get("teacher_states")) is None:
                wanted = teacher.encode(batch["features"], batch["lengths"])
            frames = jnp.arange(states.shape[1]) < lengths[:, None]
            if model.has_head:
                if model.sums_alignments:
                    kl, counted = losses.transcript_kl(teacher, model, wanted, states, lengths)
                else:
                    transcripts = lengths, batch["teacher_tokens"], batch["teacher_counts"]
                    logits, counted = model.logits(states, *transcripts)
                    kl = losses.kl_divergence(teacher.logits(wanted, *transcripts)[0], logits)
                count = counted.sum()
                mean = jnp.where(counted > 0, kl, 0).sum() / jnp.maximum(count, 1)
                if objective.hidden_weight:
                    mean += objective.hidden_weight * losses.relative_squared_error(wanted, states, frames)
            else:
                mean, count = losses.relative_squared_error(wanted, states, frames), frames.sum()
            mean *= objective.distill
        if objective.distill < 1:
            total, counts = model.task_loss(states, lengths, batch["tokens"], batch["counts"])
            count = counts.sum()
            mean += (1 - objective.distill) * total.sum() / jnp.maximum(count, 1)
        return mean * count, count

    def example_scores(self, dataset: Dataset) -> Scores:
        return speech_scores.example_scores(self, dataset, labels=self.labels)

    def evaluate(
        self, dataset: Dataset, runtime: Runtime | None = None, transcripts: Path | None = None
    ) -> Metrics:
        """`transcripts` is a file to write each reference to, beside what was heard."""
        assert runtime is None or isinstance(runtime, SpeechRuntime)
        if not self.model.has_head and self.teacher is None:
            raise InputError("a bare encoder has no score of its own; give --head-from or --teacher")
        if transcripts is not None and not self.model.writes_text:
            raise InputError("there are no transcripts without a head and a tokenizer; give --head-from")
        if not self._knows_style and self.model.writes_text:
            self._knows_style = True
            reading.warn_about_style(self.model, [x.text for x in dataset.examples if x.text])
        scores = speech_scores.example_scores(self, dataset, runtime, self.labels)
        if "wer" not in scores.sums and not self._explained_wer:
            self._explained_wer = True
            _log.warning("There is no WER: %s.", self._why_no_wer(dataset))
        if transcripts is not None:
            speech_scores.write_transcripts(transcripts, dataset.examples, scores.transcripts, self.model)
        recordings = sum(not clip.continues for x in dataset.examples for clip in Window.of(x).clips)
        texts = {"runaways": scores.transcripts, "teacher_runaways": scores.teacher_transcripts}
        counts = {name: sum(map(loops, heard)) for name, heard in texts.items() if heard}
        return {"recordings": recordings} | {name: scores.mean(name) for name in scores.sums} | counts

    def _why_no_wer(self, dataset: Dataset) -> str:
        if not self.model.has_head:
            return "the encoder has no head; borrow one with --head-from"
        if not self.model.writes_text:
            return "the model has no tokenizer.json; give --tokenizer"
        if dataset.labelled:
            return "the transcripts have no words"
        return "the data has no transcripts; give a listing with `text`, or a .txt beside each recording"


def _comes_again(example: Example) -> bool:
    return Window.of(example).variation is None


def _transcribe(runner: Runner, batch: Batch, rows: Sequence[Window]) -> list[list[int]]:
    """`rows` are the first of the batch."""
    return runner.greedy(runner.encode(batch), [x.directions for x in rows], [x.timed for x in rows])
