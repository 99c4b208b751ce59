"""Scores for `quality.py`: of our exports and the vendors' alike, from their files, with 95% intervals."""

import functools
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

import samebits
from samebits.data.error_rate import normalize, word_error_rate
from samebits.layers.compiled import compiled
from samebits.layers.dequantized import dequantized
from samebits.storage.sources import as_model
from samebits.targets.onnx import names
from samebits.targets.onnx.graph import OnnxFile
from samebits.targets.onnx.session import Session
from samebits.targets.onnx.whisper import WhisperSessions
from samebits.targets.openvino.graph import ENCODER
from samebits.targets.openvino.runtime import OpenVinoRuntime
from samebits.tasks import losses
from samebits.tasks.base import Dataset
from samebits.tasks.language import scores as language_scores
from samebits.tasks.scores import Scores
from samebits.tasks.setup import task_for
from samebits.tasks.speech.arrays import encode, pad_tokens


@compiled
def _distances(teacher: Any, wanted: Any, states: Any, lengths: Any, *transcripts: Any) -> tuple[Any, Any]:
    """Each row's KL and its tokens, with the teacher's head on both encoders' states."""
    if teacher.sums_alignments:
        return losses.transcript_kl(teacher, teacher, wanted, states, lengths)
    (theirs, mask), (ours, _) = (teacher.logits(x, lengths, *transcripts) for x in (wanted, states))
    return jnp.where(mask, losses.kl_divergence(theirs, ours), 0).sum(1), mask.sum(1)


def summary(scores: Scores, *keys: str) -> dict[str, Any]:
    return {name: [scores.mean(name), *(scores.interval(name) or ())] for name in keys}


class SpeechJudge:
    """Puts an encoder in front of the float decoder. Unlike `samebits eval`, it runs the teacher once."""

    def __init__(self, checkpoint: str, data: Path, count: int | None = None) -> None:
        """With `count`, on so many recordings, spread evenly over the data."""
        self.teacher = samebits.load(checkpoint)
        self.task = task_for(self.teacher, None, samebits.DataOptions())
        clips = self.task.read(data).examples
        chosen = np.linspace(0, len(clips) - 1, count or len(clips)).round().astype(int)
        self.clips = sorted((clips[index] for index in chosen), key=lambda clip: clip.seconds)

    @functools.cached_property
    def _wanted(self) -> list[Any]:
        found = []
        for start in range(0, len(self.clips), 6):
            batch = self.task.inputs(self.clips[start : start + 6])
            encoded = encode(self.teacher, batch)
            found.append((batch, encoded, pad_tokens(self.teacher.greedy(*encoded), self.teacher.max_tokens)))
        return found

    def __call__(self, path: Any, *, exact: bool = True) -> dict[str, Any]:
        """Scores a path or a model; or, given None, the float model itself. `exact` is for OpenVINO."""
        if path is None:
            run = lambda batch: next(encoded[0] for own, encoded, _ in self._wanted if own is batch)  # noqa: E731
        elif isinstance(path, Path) and (path / ENCODER).exists():
            runtime = OpenVinoRuntime(path / ENCODER, None, self.teacher, exact=exact)
            run = lambda batch: runtime.encode(**batch)  # noqa: E731
        elif isinstance(path, Path) and (path / names.ENCODER).exists():
            session = WhisperSessions([OnnxFile(path / names.ENCODER)], self.teacher)
            run = lambda batch: session.encode(**batch)  # noqa: E731
        else:
            model = dequantized(as_model(path))
            run = lambda batch: encode(model, batch)[0]  # noqa: E731
        distances, heard = [], []
        for batch, (wanted, lengths), transcripts in self._wanted:
            states = run(batch)
            distances += np.array(_distances(self.teacher, wanted, states, lengths, *transcripts)).T.tolist()
            heard += map(self.teacher.detokenize, self.teacher.greedy(states, lengths))
        words = [len(normalize(clip.text).split()) for clip in self.clips]
        errors = [
            (word_error_rate([c.text], [h]) * n, n) for c, h, n in zip(self.clips, heard, words, strict=True)
        ]
        return summary(
            Scores({"kl": np.array(distances, float), "wer": np.array(errors, float)}), "kl", "wer"
        )


class TextJudge:
    """On `windows` of 256 tokens, spread evenly over the text."""

    def __init__(self, checkpoint: str, data: Path, windows: int, *, with_kl: bool = True) -> None:
        self.teacher, self.with_kl = samebits.load(checkpoint), with_kl
        self.task = task_for(self.teacher, None, samebits.DataOptions(batch_size=1))
        self.dataset = Dataset([rows[0] for rows in self.task.spread(self.task.read(data), windows)], "")

    def __call__(self, path: Path | str) -> dict[str, Any]:
        graph, teacher = Path(path) / "model.onnx", self.teacher if self.with_kl else None
        runtime = Session(OnnxFile(graph), self.teacher.max_positions) if graph.exists() else None
        task = task_for(self.teacher if runtime else samebits.load(path), teacher, samebits.DataOptions())
        scores = language_scores.example_scores(task, self.dataset, runtime)
        return summary(scores, *["kl"] * self.with_kl, "perplexity")
