"""Speech models' batches and losses."""

import dataclasses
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

from samebits.data import mel, speech
from samebits.data.bad_rows import BadRows
from samebits.data.entries import Directions
from samebits.data.rows import Source
from samebits.data.speech import Clip
from samebits.data.transcript_style import restyled
from samebits.errors import InputError, some
from samebits.layers.slots import slots
from samebits.machine import current_device
from samebits.models.base import SpeechModel
from samebits.models.runtime import Runtime, SpeechRuntime
from samebits.progress import track
from samebits.tasks import losses
from samebits.tasks.base import Batch, Dataset, Metrics, Objective, Task
from samebits.tasks.options import DataOptions
from samebits.tasks.scores import Scores
from samebits.tasks.speech import language, transcription
from samebits.tasks.speech import scores as speech_scores
from samebits.tasks.speech.arrays import LONGEST_FRAMES, encode, packed, pad_features, pad_tokens

_log = logging.getLogger(__name__)

_STYLE_SAMPLE = 200
_KEPT_STATE_BYTES, _KEPT_TRANSCRIPTS = 1 << 28, 100_000


class SpeechTask(Task):
    default_batch_size = 2
    unused_options = ("sequence_length", "template_options")
    model: SpeechModel
    teacher: SpeechModel | None

    def __init__(self, model: SpeechModel, teacher: SpeechModel | None, options: DataOptions) -> None:
        super().__init__(model, teacher, options)
        self._transcripts: dict[Clip, list[int]] = {}
        self._knows_style = options.normalize_text
        self._explained_wer = False
        self._kept_states: dict[Clip, np.ndarray] = {}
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

    def read(
        self, data: Source, *, need_labels: bool | None = False, runtime: Runtime | None = None
    ) -> Dataset:
        bad_rows = BadRows()
        recordings = speech.read_recordings(data, bad_rows, self.options.max_examples)
        recordings = language.under_options(recordings, self.options)
        labelled = any(recording.text is not None for recording in recordings)
        if need_labels is None:
            need_labels = labelled and self.model.writes_text
        if need_labels and recordings and not labelled:
            raise InputError(f"{data}: has no transcripts, so it can only be distilled on: give --distill 1")
        if self.options.normalize_text:
            recordings = [dataclasses.replace(r, text=r.text and self._restyled(r.text)) for r in recordings]
        elif need_labels:
            self._warn_about_style(recordings)
        clips = []
        for recording in recordings:
            with bad_rows.row(recording.place):
                self.model.check_directions(recording.directions)
                if need_labels:
                    self._check_transcript(recording)
                    clips.append(recording)
                else:
                    clips += recording.split((self.model.window or LONGEST_FRAMES) * mel.HOP)
        skipped = bad_rows.report(skip=self.options.skip_bad_rows)
        if not clips:
            raise InputError(f"{data}: has no recording that can be used")
        answers = labelled and self.model.writes_text
        return Dataset(clips, speech.fingerprint(clips), labelled, skipped, has_answers=answers)

    def check_labels(self, data: Source) -> None:
        self.read(data, need_labels=True)

    def describe(self, dataset: Dataset) -> str:
        minutes = sum(clip.seconds for clip in dataset.examples) / 60
        return f"{len(dataset.examples):,} recordings of {minutes:,.1f} minutes in all"

    def settle(self, dataset: Dataset, runtime: Runtime | None = None) -> None:
        """The model takes on a language that all rows have or, if no row has one, that it plainly hears."""
        shared = language.shared_directions(dataset.examples)
        if self.model.lacks_language and not any(clip.directions.language for clip in dataset.examples):
            assert runtime is None or isinstance(runtime, SpeechRuntime)
            clips = next(self.spread(dataset, 1))
            batch = self.inputs(clips + clips[-1:] * (self.batch_size - len(clips)))
            # Before calibration, a narrow model may hear nothing plainly.
            listener = self.teacher if self.teacher and self.teacher.lacks_language else self.model
            states = transcription.states_of(listener, runtime if listener is self.model else None, batch)[0]
            shared = shared._replace(language=language.heard_language(listener, states))
        for model in filter(None, (self.model, self.teacher)):
            model.adopt_directions(shared)

    def _restyled(self, text: str) -> str:
        return restyled(self.model.assets.tokenizer, text)

    def _warn_about_style(self, clips: Sequence[Clip]) -> None:
        """Once, if the transcripts take far more tokens than they would in the model's own spelling."""
        if self._knows_style or not self.model.writes_text:
            return
        self._knows_style = True
        texts = [clip.text for clip in clips[:: len(clips) // _STYLE_SAMPLE + 1] if clip.text]
        given, own = (sum(map(len, map(self.model.tokenize, t))) for t in (texts, map(self._restyled, texts)))
        if given > 1.2 * own > 0:
            _log.warning(
                "The transcripts do not look like the model's own text: they take %.1f times as many "
                "tokens, so their loss mostly measures spelling. --normalize-text would read %r as %r.",
                given / own,
                texts[0][:40],
                self._restyled(texts[0])[:40],
            )

    def _check_transcript(self, clip: Clip) -> None:
        if clip.text is None:
            raise InputError("has no transcript; add one, or give --distill 1, which needs none")
        if self.model.window and clip.stop - clip.start > self.model.window * mel.HOP:
            raise InputError(
                f"is {clip.seconds:.1f} s long, and a transcript cannot be split "
                f"to fit {self.model.window / 100:g} s; "
                "cut the recording and its text, or give --distill 1"
            )
        if lacking := self.model.unknown_characters(clip.text):
            mends = not self.model.unknown_characters(self._restyled(clip.text))
            raise InputError(
                f"its transcript has {some(list(map(repr, lacking)))}, which the tokenizer lacks; "
                + ("give --normalize-text" if mends else "spell it as the model would")
            )
        tokens = self.model.tokenize(clip.text)
        count, frames = len(tokens), self.model.window or (clip.stop - clip.start) // mel.HOP
        needed = self.model.min_frames(tokens)
        if needed and needed > self.model.encoded_lengths(jnp.asarray(frames)):
            raise InputError(
                f"its transcript of {count} tokens is too long for {clip.seconds:.1f} s of sound"
            )
        if count > (self.model.max_tokens or count):
            raise InputError(
                f"its transcript has {count} tokens, and the model takes {self.model.max_tokens}"
            )

    def inputs(self, examples: Sequence[Clip]) -> Batch:
        rows = [self.model.features(clip.audio()) for clip in examples]
        return pad_features(rows, self.model.window, self.model.padded_to)

    @staticmethod
    def is_batch(item: Any) -> bool:
        """A batch has `features: [batch, frames, mels]`, alone, first in a tuple or by name."""
        first = item[0] if isinstance(item, tuple) and item else item
        return getattr(first.get("features") if isinstance(first, Mapping) else first, "ndim", 0) == 3

    def calibration_inputs(self, dataset: Dataset, count: int, *, guided: bool = False) -> Iterator[Batch]:
        """Batches of one shape. With transcripts if the head is needed too: the teacher's if there is one."""
        clips = list(itertools.chain(*self.spread(dataset, count)))
        rows = [self.model.features(clip.audio()) for clip in clips]
        with_head = self._has_quantized_head() or (guided and self.model.has_head)
        labelled = with_head and self.model.head_reads_tokens and self.teacher is None
        if (size := self.model.padded_to) is not None and not labelled:
            rows = [row[start : start + size] for row in rows for start in range(0, len(row), size)]
            rows += rows[:1] * (-len(rows) % self.batch_size)
        elif self.model.window is None and not labelled:
            rows = packed(rows, self.batch_size)
        starts, frames = range(0, len(rows), self.batch_size), max(map(len, rows))
        batches = [pad_features(rows[start : start + self.batch_size], frames) for start in starts]
        if not with_head:
            return iter(batches)
        texts: list[list[int]] = [[] for _ in rows]
        if labelled:
            texts = [self.model.tokenize(clip.text or "", clip.directions) for clip in clips]
        elif self.model.head_reads_tokens and (teacher := self.teacher) is not None:
            told = [clip.directions for clip in clips] if self.model.window else []  # Else rows were joined.
            heard = (
                _transcribe(teacher, batch, told[start:])
                for start, batch in zip(starts, track(batches, "Transcribing the data"), strict=True)
            )
            texts = list(itertools.chain(*heard))
        tokens, counts = pad_tokens(texts, self.model.max_tokens)
        for start, batch in zip(starts, batches, strict=True):
            batch["tokens"], batch["counts"] = (x[start : start + self.batch_size] for x in (tokens, counts))
        return iter(batches)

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

    def collate(
        self, examples: Sequence[Clip], objective: Objective, augment: np.random.Generator | None
    ) -> Batch:
        batch = self.inputs(examples)
        if augment is not None:
            for row, clip in enumerate(examples):
                frames = (clip.stop - clip.start) // mel.HOP
                batch["features"][row] = mel.spec_augment(batch["features"][row], frames, augment)
        if objective.distill < 1 and (objective.user_loss is None or self.model.writes_text):
            rows = [self.model.tokenize(clip.text or "", clip.directions) for clip in examples]
            batch["tokens"], batch["counts"] = pad_tokens(rows, self.model.max_tokens)
        return batch

    def with_teacher(
        self, batch: Batch, examples: Sequence[Clip], objective: Objective, *, augmented: bool
    ) -> Batch:
        if objective.distill > 0:
            states = {}
            if self._prefetches and not augmented:
                states = {clip: self._encode_with_teacher(clip) for clip in examples}
                batch["teacher_states"] = np.concatenate([states[clip] for clip in examples])
            if self.model.has_head:
                rows = self._teacher_tokens(examples, states)
                batch["teacher_tokens"], batch["teacher_counts"] = pad_tokens(rows, self.model.max_tokens)
        return batch

    def _encode_with_teacher(self, clip: Clip) -> np.ndarray:
        """One clip at a time, so that the result does not depend on where a run was resumed."""
        if clip in self._kept_states:
            return self._kept_states[clip]
        states = np.asarray(encode(self.teacher, self.inputs([clip]))[0])
        # Each epoch visits every clip, so keeping the first ones hits more often than keeping the latest.
        if len(self._kept_states) * states.nbytes < _KEPT_STATE_BYTES:
            self._kept_states[clip] = states
        return states

    def _teacher_tokens(self, clips: Sequence[Clip], states: Mapping[Clip, np.ndarray]) -> list[list[int]]:
        """The teacher's transcripts, for a head that reads them. `states` has the clips already encoded."""
        if not self.model.head_reads_tokens:
            return [[] for _ in clips]
        teacher, heard = self.teacher, {}
        assert teacher is not None
        # A clip meets the same shapes in any company, so that a resumed run gets the same tokens.
        by_shape = defaultdict(list)
        for clip in dict.fromkeys(clip for clip in clips if clip not in self._transcripts):
            if clip in states:
                lengths = teacher.encoded_lengths(jnp.array([teacher.window], jnp.int32))
                heard[clip] = teacher.greedy(jnp.asarray(states[clip]), lengths, [clip.directions])[0]
            else:
                row = self.inputs([clip])
                by_shape[row["features"].shape].append((clip, row))
        size = self.batch_size if self._on_accelerator else 1
        for rows in by_shape.values():
            for start in range(0, len(rows), size):
                named, inputs = zip(*rows[start : start + size], strict=True)
                filled = itertools.islice(itertools.cycle(inputs), size)
                batch = jax.tree.map(lambda *parts: np.concatenate(parts), *filled)
                told = [clip.directions for clip in named]
                heard |= zip(named, _transcribe(teacher, batch, told), strict=False)
        if len(self._transcripts) < _KEPT_TRANSCRIPTS:
            self._transcripts |= heard
        return [heard[clip] if clip in heard else self._transcripts[clip] for clip in clips]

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
                transcripts = lengths, batch["teacher_tokens"], batch["teacher_counts"]
                logits, mask = model.logits(states, *transcripts)
                kl = losses.kl_divergence(teacher.logits(wanted, *transcripts)[0], logits)
                count = mask.sum()
                mean = jnp.where(mask, kl, 0).sum() / jnp.maximum(count, 1)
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
        return speech_scores.example_scores(self, dataset)

    def evaluate(
        self, dataset: Dataset, runtime: Runtime | None = None, transcripts: Path | None = None
    ) -> Metrics:
        """`transcripts` is a file to write each reference to, beside what was heard."""
        assert runtime is None or isinstance(runtime, SpeechRuntime)
        if not self.model.has_head and self.teacher is None:
            raise InputError("a bare encoder has no score of its own; give --head-from or --teacher")
        if transcripts is not None and not self.model.writes_text:
            raise InputError("there are no transcripts without a head and a tokenizer; give --head-from")
        self._warn_about_style(dataset.examples)
        scores = speech_scores.example_scores(self, dataset, runtime)
        if "wer" not in scores.sums and not self._explained_wer:
            self._explained_wer = True
            _log.warning("There is no WER: %s.", self._why_no_wer(dataset))
        if transcripts is not None:
            speech_scores.write_transcripts(transcripts, dataset.examples, scores.transcripts, self.model)
        recordings = sum(not clip.continues for clip in dataset.examples)
        return {"recordings": recordings} | {name: scores.mean(name) for name in scores.sums}

    def _why_no_wer(self, dataset: Dataset) -> str:
        if not self.model.has_head:
            return "the encoder has no head; borrow one with --head-from"
        if not self.model.writes_text:
            return "the model has no tokenizer.json; give --tokenizer"
        if dataset.labelled:
            return "the transcripts have no words"
        return "the data has no transcripts; give a listing with `text`, or a .txt beside each recording"


def _transcribe(model: SpeechModel, batch: Batch, directions: Sequence[Directions]) -> list[list[int]]:
    states, lengths = encode(model, batch)
    return model.greedy(states, lengths, directions)
