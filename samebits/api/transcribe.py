"""`transcribe`: speech to text, in JAX or in an export's runtime."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, overload

import numpy as np
from jax import Array

from samebits import files
from samebits.data import audio as audio_files
from samebits.errors import InputError
from samebits.layers.dequantized import dequantized
from samebits.models.base import SpeechModel
from samebits.models.runtime import SpeechRuntime
from samebits.storage.sources import ModelLike, as_model, open_model
from samebits.tasks.options import DataOptions, as_options
from samebits.tasks.setup import borrow_original_head, configure
from samebits.tasks.speech import transcription

Audio = files.PathLike | np.ndarray | Array
Task = Literal["transcribe", "translate"]


@overload
def transcribe(model: ModelLike, audio: Audio, **options: str | None) -> str: ...  # type: ignore[overload-overlap]
@overload
def transcribe(model: ModelLike, audio: Sequence[Audio], **options: str | None) -> list[str]: ...
def transcribe(  # type: ignore[misc]
    model: ModelLike,
    audio: Audio | Sequence[Audio],
    *,
    language: str | None = None,
    task: Task | None = None,
    head_from: str | None = None,
    tokenizer: str | None = None,
) -> str | list[str]:
    """Transcribes speech of any length, by greedy decoding.

    Args:
        model: A model, a hub id, a checkpoint, a run, or an export, which runs in its target's runtime.
        audio: A file, or mono float samples at 16 kHz, or a list of either, which gives a list of texts.
            Audio that is longer than the model takes is cut at its quietest moments.
        language: Whisper's language, as a code such as `de`.
        task: Whisper's task.
        head_from: A checkpoint that lends its head to a bare encoder. The default is the one it began as.
        tokenizer: A tokenizer.json, or a folder or hub id that has one, for a model without its own.

    Returns:
        The text, or a list of texts for a list of recordings.

    Raises:
        InputError: If the audio cannot be read, or the model has no way to write text.
    """
    several = isinstance(audio, list | tuple) and not (
        audio and isinstance(audio[0], float | int | np.number)
    )
    options = as_options(DataOptions(language=language, task=task, head_from=head_from, tokenizer=tokenizer))
    texts = list(transcripts(model, audio if several else [audio], options))  # type: ignore[arg-type, list-item]
    return texts if several else texts[0]


def transcripts(source: ModelLike, recordings: Sequence[Audio], options: DataOptions) -> Iterator[str]:
    """Each recording's text, as soon as it is known. All of them are checked before the model is loaded."""
    for recording in recordings:
        if isinstance(recording, str | os.PathLike):
            audio_files.count_samples(Path(recording).expanduser())
        else:
            _samples(recording)
    model, runtime, origin = open_model(source)
    if not isinstance(model := as_model(model), SpeechModel):
        raise InputError(f"a {model.family} model writes text from text; use `samebits generate`")
    assert runtime is None or isinstance(runtime, SpeechRuntime)
    borrow_original_head(model, origin, options)
    configure(model, None, options)
    if not model.has_head:
        raise InputError(
            "this encoder has no head to write text with; borrow a checkpoint's with --head-from"
        )
    model = dequantized(model)
    for recording in recordings:
        yield transcription.transcribe(model, runtime, _samples(recording))


def _samples(audio: Audio) -> np.ndarray:
    if isinstance(audio, str | os.PathLike):
        return audio_files.read_audio(Path(audio).expanduser())
    samples = np.asarray(audio)
    if samples.ndim != 1 or samples.dtype.kind != "f":
        raise InputError(
            f"the audio is {samples.dtype} of shape {list(samples.shape)}; give a path, or one channel of "
            "float samples from -1 to 1 at 16 kHz"
        )
    if not np.isfinite(samples).all():
        raise InputError("the audio holds samples that are not numbers")
    return samples.astype(np.float32, copy=False)
