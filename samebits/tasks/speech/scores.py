"""Word error rate, task loss and distance from the teacher, in JAX or through a runtime.

- `wer` is the word errors over the reference's words, without case and punctuation. In scripts without
  spaces, such as Chinese, each character counts as a word.
- `kl` is the divergence from the teacher for each token of the teacher's own transcripts. `time_kl` is the
  part at time tokens.
- `runaways` and `teacher_runaways` count the transcripts that fall into a loop.
- `punctuation_kept` and `segments_kept` are the transcripts' marks and segments, over the teacher's.
- `state_error` is the relative L2 error of the encoder's output.
- `loss` is the task's loss for each token of the references as they are written. For references in capitals
  it mostly measures spelling, unless `--normalize-text` is given.

Whisper hears a recording of over 30 s as `transcribe` does, and then has no `loss`. An export without a
decoder borrows one from the teacher or from `--head-from`, and runs it in JAX.
"""

import collections
import dataclasses
import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from samebits import output
from samebits.data.entries import Directions
from samebits.data.error_rate import word_errors
from samebits.data.mel import SAMPLE_RATE
from samebits.data.sound import Sound
from samebits.data.speech import Clip
from samebits.data.subtitles import Segment, text_of
from samebits.data.transcript_style import count_marks
from samebits.data.windows import Window
from samebits.errors import InputError
from samebits.layers.compiled import compiled
from samebits.layers.dequantized import dequantized
from samebits.models.base import SpeechModel
from samebits.models.runtime import SpeechRuntime, Transcriber
from samebits.models.whisper import Whisper
from samebits.progress import bar
from samebits.tasks import losses
from samebits.tasks.base import Batch, Dataset, Task
from samebits.tasks.scores import Scores
from samebits.tasks.speech import long_form, transcription
from samebits.tasks.speech.arrays import pad_features, pad_tokens
from samebits.tasks.speech.labels import Labels
from samebits.tasks.speech.running import Encoded, Runner

_log = logging.getLogger(__name__)

_FIRST_KEY = b'{"reference": '

_logits = compiled(lambda model, *arrays: model.logits(*arrays))
_transcript_kl = compiled(lambda models, *arrays: losses.transcript_kl(*models, *arrays))
_task_loss = compiled(lambda model, *arrays: model.task_loss(*arrays))


def example_scores(
    task: Task, dataset: Dataset, runtime: SpeechRuntime | None = None, labels: Labels | None = None
) -> Scores:
    """Each recording's or window's scores, as far as they exist, and its transcript.

    `labels` gives the tokens that `loss` is of. The default is the references as they are written.
    """
    model, size = dequantized(task.model), task.batch_size
    teacher = model if task.teacher is task.model else task.teacher
    groups = list(_recordings(dataset.examples))
    scorer = _Scorer(Runner(model, runtime), teacher, labels or Labels(model), len(groups))
    knows_times = model.writes_text and all(x.writes_times for x in (model, teacher) if x is not None)
    long = {n: whole for n, group in enumerate(groups) if knows_times and (whole := _whole(group))}
    rows = [
        (n, window)
        for n, group in enumerate(groups)
        if n not in long
        for window in map(_as_scored, group, itertools.repeat(len(group) == 1))
    ]
    with jax.default_matmul_precision("highest"), bar("Evaluating", len(rows) + len(long)) as show:
        for start in range(0, len(rows), size):
            places, group = zip(*rows[start : start + size], strict=True)
            scorer.add(places, group, task.inputs(group + group[-1:] * (size - len(group))))
            show(start + len(group), "")
        for done, (place, recording) in enumerate(long.items(), start=len(rows) + 1):
            scorer.add_long(place, recording)
            show(done, "")
    if scorer.unspelled:
        _log.warning(
            "The loss leaves out %d transcripts with characters that the tokenizer lacks; "
            "try --normalize-text.",
            scorer.unspelled,
        )
    sums, transcripts = dict(scorer.sums), [" ".join(filter(None, texts)) for texts in scorer.heard]
    if model.writes_text:
        errors = (_word_errors(x[0], text, model) for x, text in zip(groups, transcripts, strict=True))
        sums = {"wer": np.array(list(errors), float), **sums}
    found = {name: rows for name, rows in sums.items() if rows[:, 1].any()}
    if not model.writes_text:
        return Scores(found)
    return Scores(found, transcripts, [] if teacher is None else list(map(" ".join, scorer.teacher_heard)))


def _recordings(examples: Sequence[Clip | Window]) -> Iterator[list[Clip | Window]]:
    """The pieces of each."""
    starts = [n for n, x in enumerate(examples) if not (n and isinstance(x, Clip) and x.continues)]
    return (list(examples[start:stop]) for start, stop in itertools.pairwise([*starts, len(examples)]))


def _whole(pieces: Sequence[Clip | Window]) -> Clip | None:
    """The recording that was split into these pieces, if there are several and none is missing."""
    clips = [piece for piece in pieces if isinstance(piece, Clip)]
    if len(clips) < 2 or any((a.path, a.stop) != (b.path, b.start) for a, b in itertools.pairwise(clips)):
        return None
    return dataclasses.replace(clips[0], stop=clips[-1].stop)


def _as_scored(example: Clip | Window, is_whole: bool) -> Window:
    """A piece of a split recording has no transcript of its own, and a window is scored with its times."""
    if isinstance(example, Window):
        return Window(example.clips, example.directions, timed=True, seed=example.seed)
    return Window.of(example if is_whole else dataclasses.replace(example, text=None))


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


def _word_errors(clip: Clip | Window, transcript: str, model: SpeechModel) -> tuple[int, int]:
    language, task = clip.directions.or_else(Directions(**model.options()))
    return (
        (0, 0)
        if clip.text is None
        else word_errors(clip.text, transcript, "en" if task == "translate" else language)
    )


class _Scorer:
    """`sums[name]` is `[recordings, 2]`, as in `Scores`, and `heard` has the texts of each one's pieces."""

    def __init__(self, runner: Runner, teacher: SpeechModel | None, labels: Labels, recordings: int) -> None:
        self.runner, self.model, self.labels = runner, runner.model, labels
        self.teacher = None if teacher is None else Runner(teacher)
        self.unspelled = 0
        self.sums: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros((recordings, 2)))
        self.heard: list[list[str]] = [[] for _ in range(recordings)]
        self.teacher_heard: list[list[str]] = [[] for _ in range(recordings)]

    def add(self, places: Sequence[int], windows: Sequence[Window], batch: Batch) -> None:
        """Scores the batch's first rows, which are those windows, as part of the recordings at `places`."""
        told, timed = [x.directions for x in windows], [x.timed for x in windows]
        encoded, wanted_rows = self._encode(batch, self.runner), None
        if self.teacher is not None:
            wanted = encoded if self.teacher == self.runner else self._encode(batch, self.teacher)
            wanted_rows = self.teacher.greedy(wanted, told, timed) if self.model.has_head else None
            self._add_distance(places, encoded, wanted, wanted_rows)
        if not self.model.writes_text:
            return
        self._add_loss(places, encoded, windows)
        if isinstance(self.runner.runtime, Transcriber):
            texts = [
                text_of(self._segments(Sound.of_array(x.clips[0].audio()), x.directions)) for x in windows
            ]
        else:
            same = wanted_rows if self.teacher == self.runner else None
            texts = list(map(self.model.detokenize, same or self.runner.greedy(encoded, told, timed)))
        for row, (place, text) in enumerate(zip(places, texts, strict=False)):
            self.heard[place].append(text)
            if wanted_rows is not None:
                self._compare_texts(place, text, self.model.detokenize(wanted_rows[row]))

    def add_long(self, place: int, recording: Clip) -> None:
        """Each model works through the recording in its own windows. The distances are on the teacher's."""
        sound, wanted = Sound.of_file(recording.path, recording.start, recording.stop), []
        if self.teacher is not None:
            for window in long_form.windows(self.teacher, sound, self._told(recording.directions)):
                encoded = window.encoded if self.teacher == self.runner else self.runner.encode(window.batch)
                self._add_distance([place], encoded, window.encoded, [window.tokens])
                wanted += window.segments
        found = wanted if self.teacher == self.runner else self._segments(sound, recording.directions)
        self.heard[place].append(text_of(found))
        self._compare_texts(place, text_of(found), text_of(wanted))
        self.sums["segments_kept"][place] += [sum(bool(x.text.strip()) for x in xs) for xs in (found, wanted)]

    def _told(self, directions: Directions) -> Directions:
        """The task has listened for a language already."""
        return directions.or_else(Directions("en")) if self.model.lacks_language else directions

    def _segments(self, sound: Sound, directions: Directions) -> list[Segment]:
        return list(transcription.segments(self.runner, sound, self._told(directions), timed=True))

    def _compare_texts(self, place: int, text: str, wanted: str) -> None:
        self.teacher_heard[place].append(wanted)
        self.sums["punctuation_kept"][place] += count_marks(text), count_marks(wanted)

    def _encode(self, batch: Batch, runner: Runner) -> Encoded:
        """Window by window where a program's is fixed. The teacher is run alike, so the frames line up."""
        sizes = (
            self.runner.runtime and self.runner.runtime.window,
            self.model.padded_to,
            self.teacher and self.teacher.model.padded_to,
        )
        window = next(filter(None, sizes), None)
        if not window or window == batch["features"].shape[1]:
            return runner.encode(batch)
        rows = []
        for features, length in zip(batch["features"], batch["lengths"], strict=True):
            parts = (features[start : min(start + window, length)] for start in range(0, length, window))
            results = (runner.encode(pad_features([part], window)) for part in parts)
            rows.append(np.concatenate([np.asarray(states)[0, : int(n[0])] for states, n in results]))
        padded = pad_features(rows, -(-max(map(len, rows)) // 128) * 128)
        return jnp.asarray(padded["features"]), jnp.asarray(padded["lengths"])

    def _exported_logits(self, encoded: Encoded, tokens: np.ndarray, counts: np.ndarray) -> np.ndarray | None:
        """The runtime is spared the padding."""
        length = max(int(counts.max()) - 1, 1)
        logits = self.runner.exported_logits(encoded[0], tokens[:, :length])
        return None if logits is None else np.pad(logits, ((0, 0), (0, tokens.shape[1] - 1 - length), (0, 0)))

    def _add_distance(
        self, places: Sequence[int], encoded: Encoded, wanted: Encoded, rows: list[list[int]] | None
    ) -> None:
        assert self.teacher is not None
        teacher, found, expected = self.teacher.model, np.asarray(encoded[0]), np.asarray(wanted[0])
        if found.shape == expected.shape and not isinstance(self.runner.runtime, Transcriber):
            for row, (place, frames) in enumerate(zip(places, np.asarray(encoded[1]), strict=False)):
                ours, theirs = found[row, :frames], expected[row, :frames]
                self.sums["state_error"][place] += [
                    np.square(x, dtype=float).sum() for x in (ours - theirs, theirs)
                ]
        if rows is None:
            return
        if teacher.sums_alignments:
            sums = _transcript_kl((teacher, self.model), wanted[0], *encoded)
            for place, row in zip(places, np.array(sums).T, strict=False):
                self.sums["kl"][place] += row
            return
        tokens, counts = pad_tokens(rows, teacher.max_tokens)
        teacher_logits, mask = _logits(teacher, *wanted, tokens, counts)
        if (logits := self._exported_logits(encoded, tokens, counts)) is None:
            same = self.teacher == self.runner
            logits = teacher_logits if same else _logits(self.model, *encoded, tokens, counts)[0]
        kl, masks = np.asarray(_kl(teacher_logits, logits)), {"kl": np.asarray(mask)}
        if isinstance(teacher, Whisper) and teacher.writes_times:
            masks["time_kl"] = masks["kl"] & (tokens[:, 1:] > teacher.special.no_timestamps)
        for name, chosen in masks.items():
            for place, values, real in zip(places, kl, chosen, strict=False):
                self.sums[name][place] += values[real].sum(dtype=float), real.sum()

    def _add_loss(self, places: Sequence[int], encoded: Encoded, windows: Sequence[Window]) -> None:
        limit, rows, scored = self.model.max_tokens, [], []
        for window in windows:
            is_spelled = window.text is not None and not self.model.unknown_characters(window.text)
            self.unspelled += window.text is not None and not is_spelled
            rows.append(self.labels.tokens(window) if is_spelled else self.model.tokenize(""))
            scored.append(is_spelled and len(rows[-1]) <= (limit or len(rows[-1])))
        if not any(scored):
            return
        rows += [self.model.tokenize("")] * (len(encoded[0]) - len(rows))
        tokens, counts = pad_tokens([row[:limit] for row in rows], limit)
        if (logits := self._exported_logits(encoded, tokens, counts)) is None:
            total, count = _task_loss(self.model, *encoded, tokens, counts)
        else:
            assert isinstance(self.model, Whisper)
            mask = self.model.scored(jnp.asarray(tokens), jnp.asarray(counts))
            each = losses.cross_entropy(jnp.asarray(logits), jnp.asarray(tokens[:, 1:]))
            total, count = jnp.where(mask, each, 0).sum(1), mask.sum(1)
        for place, is_scored, sums in zip(places, scored, np.array([total, count]).T, strict=False):
            self.sums["loss"][place] += sums if is_scored else 0


_kl = jax.jit(losses.kl_divergence)
