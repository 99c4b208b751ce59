"""Greedy transcription of audio of any length, in JAX or through a runtime."""

from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from samebits.data import mel
from samebits.data.entries import Directions
from samebits.data.speech import SHORTEST
from samebits.models.base import SpeechModel
from samebits.models.runtime import SpeechRuntime
from samebits.progress import track
from samebits.tasks.base import Batch
from samebits.tasks.speech.arrays import LONGEST_FRAMES, encode, pad_features
from samebits.tasks.speech.language import heard_language

_PAUSE = mel.SAMPLE_RATE // 5


def transcribe(model: SpeechModel, runtime: SpeechRuntime | None, samples: np.ndarray) -> str:
    """The text of mono samples at 16 kHz. Less than a twentieth of a second has none."""
    if len(samples) < SHORTEST:
        return ""
    window = (runtime and runtime.window) or model.window or model.padded_to
    longest = min(filter(None, (window, model.window)), default=LONGEST_FRAMES) * mel.HOP
    texts: list[str] = []
    told = Directions()
    with jax.default_matmul_precision("highest"):
        for piece in track(list(cut_at_pauses(samples, longest)), "Transcribing"):
            batch = pad_features([model.features(piece)[:window]], window)
            encoded = states_of(model, runtime, batch)
            if model.lacks_language and told.language is None:
                told = Directions(heard_language(model, encoded[0]))
            texts += decode(model, runtime, encoded, [told])
    return " ".join(filter(None, texts))


def cut_at_pauses(samples: np.ndarray, longest: int) -> Iterator[np.ndarray]:
    """Pieces of at most `longest` samples. Each ends in the quietest fifth of a second of its later half."""
    pause = min(_PAUSE, longest // 4)
    while len(samples) > longest:
        energy = np.cumsum(np.square(samples[longest // 2 : longest], dtype=float))
        cut = longest // 2 + int(np.argmin(energy[pause:] - energy[:-pause])) + pause // 2
        yield samples[:cut]
        samples = samples[cut:]
    yield samples


def states_of(model: SpeechModel, runtime: SpeechRuntime | None, batch: Batch) -> tuple[Array, Array]:
    """The states of the runtime's encoder if there is one, or else of the model's; and their real lengths."""
    if runtime is None:
        return encode(model, batch)
    states = runtime.encode(batch["features"], batch["lengths"])
    return jnp.asarray(states, jnp.float32), model.encoded_lengths(jnp.asarray(batch["lengths"]))


def decode(
    model: SpeechModel,
    runtime: SpeechRuntime | None,
    encoded: tuple[Array, Array],
    told: Sequence[Directions],
) -> list[str]:
    """Each row's text, from the runtime's decoder if it has one."""
    rows = runtime and runtime.greedy(np.asarray(encoded[0]), told)
    return list(map(model.detokenize, rows or model.greedy(*encoded, told)))
