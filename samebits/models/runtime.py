"""An exported model running outside JAX, as evaluation sees it."""

import abc
from collections.abc import Sequence

import numpy as np

from samebits.data.entries import Directions
from samebits.data.subtitles import Segment
from samebits.models.whisper_prompt import Decoded


class Runtime:
    name: str
    """What runs the model, for the report: "OpenVINO 2026.4", say."""


class LanguageRuntime(Runtime, abc.ABC):
    max_length: int | None = None
    """The longest `ids` that it takes. Shorter ones always work."""

    @abc.abstractmethod
    def logits(self, ids: np.ndarray) -> np.ndarray:
        """Logits or log-probabilities `[batch, time, vocab]` of int32 `ids: [batch, time]`."""


class SpeechRuntime(Runtime, abc.ABC):
    window: int | None = None
    """The feature frames that it takes at once, if they are fixed."""

    @abc.abstractmethod
    def encode(self, features: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """As `SpeechModel.encode`."""

    def decoder_logits(self, states: np.ndarray, tokens: np.ndarray) -> np.ndarray | None:
        """Next-token logits `[batch, n, vocab]` from an exported decoder, or None if there is none."""
        return None

    def search(
        self, states: np.ndarray, directions: Sequence[Directions], *, timed: bool
    ) -> list[Decoded] | None:
        """As `Whisper.search` through an exported decoder, or None if there is none."""
        return None


class Transcriber(SpeechRuntime):
    """A runtime with a search of its own. It shows no states, so `encode` gives what its decoder takes."""

    @abc.abstractmethod
    def transcribe(self, samples: np.ndarray, directions: Directions) -> list[Segment]:
        """Of mono samples at 16 kHz, of any length."""
