"""From a user's data to checked clips that fit the model."""

import dataclasses
import functools
import logging
from collections.abc import Sequence

import jax.numpy as jnp

from samebits.data import mel, speech
from samebits.data.bad_rows import BadRows
from samebits.data.rows import Source
from samebits.data.speech import Clip
from samebits.data.transcript_style import as_sentence, restyled
from samebits.errors import InputError, some
from samebits.models.base import SpeechModel
from samebits.tasks.base import Dataset
from samebits.tasks.options import DataOptions
from samebits.tasks.speech import language
from samebits.tasks.speech.arrays import LONGEST_FRAMES, usual_tokens

_log = logging.getLogger(__name__)

_STYLE_SAMPLE = 200


def read(
    model: SpeechModel, data: Source, options: DataOptions, need_labels: bool | None, *, reads_times: bool
) -> Dataset:
    """See `Task.read`. Unless it `reads_times`, time tokens are text, and each cue of subtitles is a clip."""
    bad_rows = BadRows()
    recordings = language.under_options(speech.read_recordings(data, bad_rows, options.max_examples), options)
    labelled = any(recording.text is not None for recording in recordings)
    if need_labels is None:
        need_labels = labelled and model.writes_text
    if need_labels and recordings and not labelled:
        raise InputError(f"{data}: has no transcripts, so it can only be distilled on: give --distill 1")
    good = []
    for recording in recordings:
        with bad_rows.row(recording.place):
            model.check_directions(recording.directions)
            recording = recording.with_times_read() if reads_times else recording
            if options.normalize_text:
                recording = _respelled(model, recording)
            if need_labels:
                for part in recording.cut_at_cues(lambda _: False):
                    _check_transcript(model, part)
            good.append(recording)
    longest = (model.window or LONGEST_FRAMES) * mel.HOP

    def fits(clip: Clip) -> bool:
        return clip.samples <= longest and (
            not model.window or token_cost(model, clip) <= usual_tokens(model)
        )

    clips: list[Clip] = []
    for recording in speech.join_cues(good) if reads_times and model.writes_times else good:
        clips += recording.cut_at_cues(fits) if need_labels else recording.split(longest)
    skipped = bad_rows.report(skip=options.skip_bad_rows)
    if not clips:
        raise InputError(f"{data}: has no recording that can be used")
    return Dataset(
        clips, speech.fingerprint(clips), labelled, skipped, has_answers=labelled and model.writes_text
    )


def token_cost(model: SpeechModel, clip: Clip, *, as_written: bool = False) -> int:
    """About how many tokens the clip takes in a row, with its times."""
    text = clip.text or ""
    return len(model.tokenize(text if as_written else as_sentence(text))) + 2 * len(clip.cues or ())


def _respelled(model: SpeechModel, clip: Clip) -> Clip:
    respell = functools.partial(restyled, model.assets.tokenizer)
    cues = clip.cues and tuple(cue._replace(text=respell(cue.text)) for cue in clip.cues)
    return dataclasses.replace(clip, text=clip.text and respell(clip.text), cues=cues)


def warn_about_style(model: SpeechModel, texts: Sequence[str]) -> None:
    """Warns if the transcripts take far more tokens than they would in the model's own spelling."""
    texts = texts[:: len(texts) // _STYLE_SAMPLE + 1]
    respelled = [restyled(model.assets.tokenizer, text) for text in texts]
    given, own = (sum(map(len, map(model.tokenize, form))) for form in (texts, respelled))
    if given > 1.2 * own > 0:
        _log.warning(
            "The transcripts do not look like the model's own text: they take %.1f times as many "
            "tokens, so their loss mostly measures spelling. --normalize-text would read %r as %r.",
            given / own,
            texts[0][:40],
            respelled[0][:40],
        )


def _check_transcript(model: SpeechModel, clip: Clip) -> None:
    if clip.text is None:
        raise InputError("has no transcript; add one, or give --distill 1, which needs none")
    if model.window and clip.samples > model.window * mel.HOP:
        raise InputError(
            f"is {clip.seconds:.1f} s long, and a transcript cannot be split to fit {model.window / 100:g} s "
            "without times; add subtitles or timestamps, cut the recording and its text, or give --distill 1"
        )
    if lacking := model.unknown_characters(clip.text):
        mends = not model.unknown_characters(restyled(model.assets.tokenizer, clip.text))
        raise InputError(
            f"its transcript has {some(list(map(repr, lacking)))}, which the tokenizer lacks; "
            + ("give --normalize-text" if mends else "spell it as the model would")
        )
    tokens = model.tokenize(clip.text)
    count, frames = len(tokens), model.window or clip.samples // mel.HOP
    needed = model.min_frames(tokens)
    if needed and needed > model.encoded_lengths(jnp.asarray(frames)):
        raise InputError(f"its transcript of {count} tokens is too long for {clip.seconds:.1f} s of sound")
    if count > (model.max_tokens or count):
        raise InputError(f"its transcript has {count} tokens, and the model takes {model.max_tokens}")
