"""`transcribe`: speech to text, in JAX or in an export's runtime."""

import math
import os
from collections.abc import Iterator, Sequence
from typing import Literal, get_args, overload

import jax
import numpy as np
from jax import Array

from samebits import files
from samebits.data import audio as audio_files
from samebits.data import subtitles
from samebits.data.entries import Directions
from samebits.data.sound import Sound
from samebits.errors import InputError, suggest
from samebits.layers.dequantized import dequantized
from samebits.models.base import SpeechModel
from samebits.models.runtime import SpeechRuntime
from samebits.progress import bar
from samebits.storage.sources import ModelLike, as_model, open_model
from samebits.tasks.options import DataOptions, as_options
from samebits.tasks.setup import borrow_original_head, configure
from samebits.tasks.speech import transcription
from samebits.tasks.speech.running import Runner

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
    format: subtitles.Format = "text",
) -> str | list[str]:
    """Transcribes speech of any length, by greedy decoding.

    Args:
        model: A model, a hub id, a checkpoint, a run, or an export, which runs in its target's runtime.
        audio: A file, or mono float samples at 16 kHz, or a list of either, which gives a list of texts.
        language: Whisper's language, as a code such as `de`.
        task: Whisper's task.
        head_from: A checkpoint that lends its head to a bare encoder. The default is the one it began as.
        tokenizer: A tokenizer.json, or a folder or hub id that has one, for a model without its own.
        format: `text` for the words alone; `srt` or `vtt` for the content of a subtitle file; or `json` for
            an object with the `text` and its `segments`, each with a `start` and an `end` in seconds.

    Returns:
        The text, or a list of texts for a list of recordings.

    Raises:
        InputError: If the audio cannot be read, or the model has no way to write text.
    """
    several = isinstance(audio, list | tuple) and not (
        audio and isinstance(audio[0], float | int | np.number)
    )
    options = as_options(DataOptions(language=language, task=task, head_from=head_from, tokenizer=tokenizer))
    if format not in get_args(subtitles.Format):
        raise InputError(f"format is {format!r}; {suggest(format, get_args(subtitles.Format))}")
    found = transcripts(model, audio if several else [audio], options, timed=format != "text")  # type: ignore[arg-type, list-item]
    texts = [subtitles.formatted(segments, format) for segments in found]
    return texts if several else texts[0]


def transcripts(
    source: ModelLike, recordings: Sequence[Audio], options: DataOptions, *, timed: bool
) -> Iterator[list[subtitles.Segment]]:
    """Each recording's segments, as soon as they are known. All are checked before the model is loaded."""
    sounds = list(map(_sound, recordings))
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
    runner = Runner(dequantized(model), runtime)
    for sound in sounds:
        segments, seconds = [], math.ceil(sound.samples / model.sample_rate)
        with jax.default_matmul_precision("highest"), bar("Transcribing, in seconds", seconds) as show:
            for segment in transcription.segments(runner, sound, Directions(), timed=timed):
                segments.append(segment)
                show(min(int(segment.end), seconds), "")
        yield segments


def _sound(audio: Audio) -> Sound:
    if isinstance(audio, str | os.PathLike):
        path = files.as_path(audio, "audio")
        return Sound.of_file(path, 0, audio_files.count_samples(path))
    samples = np.asarray(audio)
    if samples.ndim != 1 or samples.dtype.kind != "f":
        raise InputError(
            f"the audio is {samples.dtype} of shape {list(samples.shape)}; give a path, or one channel of "
            "float samples from -1 to 1 at 16 kHz"
        )
    if not np.isfinite(samples).all():
        raise InputError("the audio holds samples that are not numbers")
    return Sound.of_array(samples.astype(np.float32, copy=False))
