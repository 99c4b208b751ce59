"""Word error rate, task loss and distance from the teacher, in JAX or through a runtime."""

import collections
import functools
import itertools
import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from samebits import output
from samebits.data.entries import Directions
from samebits.data.error_rate import word_errors
from samebits.data.mel import SAMPLE_RATE
from samebits.data.speech import Clip
from samebits.errors import InputError
from samebits.layers.compiled import compiled
from samebits.layers.dequantized import dequantized
from samebits.models.base import SpeechModel
from samebits.models.runtime import SpeechRuntime
from samebits.progress import track
from samebits.tasks import losses
from samebits.tasks.base import Batch, Dataset, Task
from samebits.tasks.scores import Scores
from samebits.tasks.speech import transcription
from samebits.tasks.speech.arrays import encode, pad_features, pad_tokens

_log = logging.getLogger(__name__)

_FIRST_KEY = b'{"reference": '

Encoded = tuple[Array, Array]

_logits = compiled(lambda model, *arrays: model.logits(*arrays))
_task_loss = compiled(lambda model, *arrays: model.task_loss(*arrays))


def example_scores(task: Task, dataset: Dataset, runtime: SpeechRuntime | None = None) -> Scores:
    """Each recording's `wer`, `state_error`, `kl` and `loss`, as far as they exist, and its transcript.

    `kl` is per token, on the teacher's own transcripts; `state_error` is a relative L2 error.
    """
    clips, size = dataset.examples, task.batch_size
    model = dequantized(task.model)
    scorer = _Scorer(model, model if task.teacher is task.model else task.teacher, runtime, len(clips))
    # A piece of a split recording has no transcript of its own.
    alone = [not (a.continues or (b and b.continues)) for a, b in itertools.zip_longest(clips, clips[1:])]
    pieces: list[str] = []
    with jax.default_matmul_precision("highest"):
        for start in track(range(0, len(clips), size), "Evaluating"):
            group = list(clips[start : start + size])
            batch = task.inputs(group + group[-1:] * (size - len(group)))
            texts = [clip.text if ok else None for clip, ok in zip(group, alone[start:], strict=False)]
            pieces += scorer.add(start, batch, texts, [clip.directions for clip in group])
    if scorer.unspelled:
        _log.warning(
            "The loss leaves out %d transcripts with characters that the tokenizer lacks; "
            "try --normalize-text.",
            scorer.unspelled,
        )
    starts = [index for index, clip in enumerate(clips) if not clip.continues]
    sums = {name: np.add.reduceat(rows, starts) for name, rows in scorer.sums.items()}
    spans = itertools.pairwise([*starts, len(clips)]) if pieces else ()
    transcripts = [" ".join(filter(None, pieces[start:stop])) for start, stop in spans]
    if transcripts:
        errors = (
            _word_errors(clips[start], text, model) for start, text in zip(starts, transcripts, strict=True)
        )
        sums = {"wer": np.array(list(errors), float), **sums}
    return Scores({name: rows for name, rows in sums.items() if rows[:, 1].any()}, transcripts)


def check_transcripts_place(path: Path) -> None:
    """Refuses a file that holds anything but earlier transcripts, such as the data's own labels."""
    if not path.parent.is_dir():
        raise InputError(f"{path.parent}: no such folder; choose another place for --transcripts")
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_FIRST_KEY)) in (b"", _FIRST_KEY):
                return
    if path.is_file() or path.is_dir():
        raise InputError(f"{path}: exists and was not written by --transcripts; name a new file")


def write_transcripts(path: Path, clips: Sequence[Clip], heard: Sequence[str], model: SpeechModel) -> None:
    """A line of JSON for each recording."""
    lines = []
    for clip, text in zip((clip for clip in clips if not clip.continues), heard, strict=True):
        errors, words = _word_errors(clip, text, model)
        row = {"reference": clip.text, "heard": text, "errors": errors, "words": words}
        place = {"audio": str(clip.path), "offset": clip.start / SAMPLE_RATE}
        lines.append(json.dumps(row | place, ensure_ascii=False) + "\n")
    output.write_whole(path, "".join(lines).encode(errors="backslashreplace"))


def _word_errors(clip: Clip, transcript: str, model: SpeechModel) -> tuple[int, int]:
    language, task = clip.directions.or_else(Directions(**model.options()))
    return (
        (0, 0)
        if clip.text is None
        else word_errors(clip.text, transcript, "en" if task == "translate" else language)
    )


class _Scorer:
    """`sums[name]` is `[clips, 2]`, as in `Scores`."""

    def __init__(
        self, model: SpeechModel, teacher: SpeechModel | None, runtime: SpeechRuntime | None, clips: int
    ) -> None:
        self.model, self.teacher, self.runtime = model, teacher, runtime
        self.unspelled = 0
        self.sums: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros((clips, 2)))

    def add(
        self, start: int, batch: Batch, texts: Sequence[str | None], told: Sequence[Directions]
    ) -> list[str]:
        """Scores the first `len(texts)` rows as the clips from `start` on, and returns their transcripts."""
        places = range(start, start + len(texts))
        encoded = self._encode(batch, functools.partial(transcription.states_of, self.model, self.runtime))
        if self.teacher is not None:
            teacher = self.teacher
            same = teacher is self.model and self.runtime is None
            self._add_distance(
                encoded,
                encoded if same else self._encode(batch, lambda part: encode(teacher, part)),
                places,
                told,
            )
        if not self.model.writes_text:
            return []
        self._add_loss(encoded, [*texts, *[None] * (len(batch["lengths"]) - len(texts))], places, told)
        return transcription.decode(self.model, self.runtime, encoded, told)[: len(texts)]

    def _encode(self, batch: Batch, run: Callable[[Batch], Encoded]) -> Encoded:
        """Window by window where a program's is fixed. The teacher is run alike, so the frames line up."""
        sizes = (
            self.runtime and self.runtime.window,
            self.model.padded_to,
            self.teacher and self.teacher.padded_to,
        )
        window = next(filter(None, sizes), None)
        if not window or window == batch["features"].shape[1]:
            return run(batch)
        rows = []
        for features, length in zip(batch["features"], batch["lengths"], strict=True):
            parts = (features[start : min(start + window, length)] for start in range(0, length, window))
            results = (run(pad_features([part], window)) for part in parts)
            rows.append(np.concatenate([np.asarray(states)[0, : int(n[0])] for states, n in results]))
        padded = pad_features(rows, -(-max(map(len, rows)) // 128) * 128)
        return jnp.asarray(padded["features"]), jnp.asarray(padded["lengths"])

    def _exported_logits(self, states: Array, tokens: np.ndarray) -> np.ndarray | None:
        return (
            None if self.runtime is None else self.runtime.decoder_logits(np.asarray(states), tokens[:, :-1])
        )

    def _add_distance(
        self, encoded: Encoded, wanted: Encoded, places: range, told: Sequence[Directions]
    ) -> None:
        assert self.teacher is not None
        found, expected = np.asarray(encoded[0]), np.asarray(wanted[0])
        if found.shape == expected.shape:
            for row, (place, frames) in enumerate(zip(places, np.asarray(encoded[1]), strict=False)):
                ours, theirs = found[row, :frames], expected[row, :frames]
                self.sums["state_error"][place] = [
                    np.square(x, dtype=float).sum() for x in (ours - theirs, theirs)
                ]
        if self.model.has_head:
            transcripts = pad_tokens(self.teacher.greedy(*wanted, told), self.teacher.max_tokens)
            teacher_logits, mask = _logits(self.teacher, *wanted, *transcripts)
            logits = self._exported_logits(encoded[0], transcripts[0])
            if logits is None:
                logits = _logits(self.model, *encoded, *transcripts)[0]
            kl = np.asarray(_kl(teacher_logits, logits))
            for place, values, real in zip(places, kl, np.asarray(mask), strict=False):
                self.sums["kl"][place] = values[real].sum(dtype=float), real.sum()

    def _add_loss(
        self, encoded: Encoded, texts: Sequence[str | None], places: range, told: Sequence[Directions]
    ) -> None:
        spelled = [None if text is None or self.model.unknown_characters(text) else text for text in texts]
        self.unspelled += spelled.count(None) - list(texts).count(None)
        texts = spelled
        rows = [self.model.tokenize(text or "", own) for text, own in itertools.zip_longest(texts, told)]
        limit = self.model.max_tokens
        scored = np.array(
            [
                text is not None and len(row) <= (limit or len(row))
                for text, row in zip(texts, rows, strict=True)
            ]
        )
        if not scored.any():
            return
        tokens, counts = pad_tokens([row[:limit] for row in rows], limit)
        if (logits := self._exported_logits(encoded[0], tokens)) is None:
            total, count = _task_loss(self.model, *encoded, tokens, counts)
        else:
            mask = _logits(self.model, *encoded, tokens, counts)[1]
            each = losses.cross_entropy(jnp.asarray(logits), jnp.asarray(tokens[:, 1:]))
            total, count = jnp.where(mask, each, 0).sum(1), mask.sum(1)
        self.sums["loss"][places] = np.where(scored, [total, count], 0).T[: len(places)]


_kl = jax.jit(losses.kl_divergence)
