"""Word error rate, task loss and distance from the teacher, in JAX or through a runtime."""

import collections
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from samebits.data.speech import Clip, word_error_rate
from samebits.layers.compiled import compiled
from samebits.models.base import SpeechModel
from samebits.models.runtime import SpeechRuntime
from samebits.train import losses
from samebits.train.progress import track
from samebits.train.speech_arrays import encode, pad_features, pad_tokens
from samebits.train.task import Batch, Dataset, Metrics, Task

Encoded = tuple[Array, Array]

_logits = compiled(lambda model, *arrays: model.logits(*arrays))
_task_loss = compiled(lambda model, *arrays: model.task_loss(*arrays))


def score(task: Task, dataset: Dataset, runtime: SpeechRuntime | None) -> Metrics:
    """`kl` is per token, on the teacher's own transcripts; `state_error` is a relative L2 error."""
    clips, size = dataset.examples, task.batch_size
    scorer = _Scorer(task.model, task.teacher, runtime)
    # A piece of a split recording has no transcript of its own.
    alone = [not (a.continues or (b and b.continues)) for a, b in itertools.zip_longest(clips, clips[1:])]
    pieces: list[str] = []
    with jax.default_matmul_precision("highest"):
        for start in track(range(0, len(clips), size), "Evaluating"):
            group = list(clips[start : start + size])
            batch = task.inputs(group + group[-1:] * (size - len(group)))
            texts = [clip.text if ok else None for clip, ok in zip(group, alone[start:], strict=False)]
            pieces += scorer.add(batch, texts)
    metrics: Metrics = {"recordings": sum(not clip.continues for clip in clips)}
    if pieces and dataset.labelled:
        metrics["wer"] = word_error_rate(*_pairs(clips, pieces))
    return metrics | scorer.means()


def _pairs(clips: Sequence[Clip], pieces: Sequence[str]) -> tuple[list[str], list[str]]:
    references: list[str] = []
    hypotheses: list[str] = []
    for clip, piece in zip(clips, pieces, strict=True):
        if clip.text is not None and clip.continues:
            hypotheses[-1] += f" {piece}"
        elif clip.text is not None:
            references.append(clip.text)
            hypotheses.append(piece)
    return references, hypotheses


class _Scorer:
    def __init__(
        self, model: SpeechModel, teacher: SpeechModel | None, runtime: SpeechRuntime | None
    ) -> None:
        self.model, self.teacher, self.runtime = model, teacher, runtime
        self.sums: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))

    def means(self) -> Metrics:
        means = {name: float(total / count) for name, (total, count) in self.sums.items() if count}
        return {name: value**0.5 if name == "state_error" else value for name, value in means.items()}

    def add(self, batch: Batch, texts: Sequence[str | None]) -> list[str]:
        """Scores the first `len(texts)` rows, and returns their transcripts."""
        real = np.arange(len(batch["lengths"])) < len(texts)
        encoded = self._encode(batch, self._student_states)
        if self.teacher is not None:
            teacher = self.teacher
            same = teacher is self.model and self.runtime is None
            self._add_distance(
                encoded, encoded if same else self._encode(batch, lambda part: encode(teacher, part)), real
            )
        if not self.model.has_head or "tokenizer.json" not in self.model.assets:
            return []
        self._add_loss(encoded, [*texts, *[None] * (len(real) - len(texts))])
        rows = self.runtime and self.runtime.greedy(np.asarray(encoded[0]))
        return [self.model.detokenize(row) for row in (rows or self.model.greedy(*encoded))[: len(texts)]]

    def _student_states(self, batch: Batch) -> Encoded:
        if self.runtime is None:
            return encode(self.model, batch)
        states = self.runtime.encode(batch["features"], batch["lengths"])
        return jnp.asarray(states, jnp.float32), self.model.encoded_lengths(jnp.asarray(batch["lengths"]))

    def _encode(self, batch: Batch, run: Callable[[Batch], Encoded]) -> Encoded:
        """Window by window where the runtime's is fixed. The teacher is run alike, so the frames line up."""
        window = self.runtime and self.runtime.window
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

    def _add_distance(self, encoded: Encoded, wanted: Encoded, real: np.ndarray) -> None:
        assert self.teacher is not None
        found, expected = np.asarray(encoded[0]), np.asarray(wanted[0])
        if found.shape == expected.shape:
            frames = (np.arange(found.shape[1]) < np.asarray(encoded[1])[:, None]) & real[:, None]
            self.sums["state_error"] += [
                np.square(x[frames], dtype=float).sum() for x in (found - expected, expected)
            ]
        if self.model.has_head:
            transcripts = pad_tokens(self.teacher.greedy(*wanted), self.teacher.max_tokens)
            teacher_logits, mask = _logits(self.teacher, *wanted, *transcripts)
            logits = self._exported_logits(encoded[0], transcripts[0])
            if logits is None:
                logits = _logits(self.model, *encoded, *transcripts)[0]
            kl, mask = np.asarray(_kl(teacher_logits, logits))[real], np.asarray(mask)[real]
            self.sums["kl"] += [kl[mask].sum(dtype=float), mask.sum()]

    def _add_loss(self, encoded: Encoded, texts: Sequence[str | None]) -> None:
        rows, limit = [self.model.tokenize(text or "") for text in texts], self.model.max_tokens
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
        self.sums["loss"] += [np.asarray(total)[scored].sum(), np.asarray(count)[scored].sum()]


_kl = jax.jit(losses.kl_divergence)
