"""A speech model's parts, each in the export's runtime where that has it, and otherwise in JAX."""

import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from samebits.data.entries import Directions
from samebits.models.base import SpeechModel
from samebits.models.runtime import SpeechRuntime
from samebits.models.whisper import Whisper
from samebits.models.whisper_prompt import Decoded
from samebits.tasks.base import Batch
from samebits.tasks.speech.arrays import encode

_log = logging.getLogger(__name__)

Encoded = tuple[Array, Array]
"""The encoder's states, and their real lengths."""


class Runner(NamedTuple):
    model: SpeechModel
    runtime: SpeechRuntime | None = None

    def encode(self, batch: Batch) -> Encoded:
        if self.runtime is None:
            return encode(self.model, batch)
        states = self.runtime.encode(batch["features"], batch["lengths"])
        return jnp.asarray(states, jnp.float32), self.model.encoded_lengths(jnp.asarray(batch["lengths"]))

    def exported_logits(self, states: Array, ids: np.ndarray) -> np.ndarray | None:
        return None if self.runtime is None else self.runtime.decoder_logits(np.asarray(states), ids)

    def search(self, states: Array, told: Sequence[Directions], *, timed: bool) -> list[Decoded]:
        assert isinstance(self.model, Whisper)
        rows = self.runtime and self.runtime.search(np.asarray(states), told, timed=timed)
        return rows or self.model.search(states, told, timed=timed)

    def greedy(
        self, encoded: Encoded, told: Sequence[Directions], timed: Sequence[bool] = ()
    ) -> list[list[int]]:
        """Each row's tokens. `timed` says which of the first rows get timestamps."""
        if not any(timed) and (self.runtime is None or not isinstance(self.model, Whisper)):
            return self.model.greedy(*encoded, told)
        kinds = [*timed, *[any(timed)] * len(encoded[0])][: len(encoded[0])]
        rows = {kind: self.search(encoded[0], told, timed=kind) for kind in set(kinds)}
        return [rows[kind][index].tokens for index, kind in enumerate(kinds)]

    def with_language(self, told: Directions, states: Array) -> Directions:
        """If neither these directions nor the model has a language: with one that is plainly heard."""
        if told.language is not None or not self.model.lacks_language:
            return told
        language = self.model.detect_language(states, functools.partial(self.exported_logits, states))
        if language not in (None, "en"):
            _log.warning(
                "No language is given, and the model hears %r, which is used; --language chooses another.",
                language,
            )
        return told._replace(language=language)
