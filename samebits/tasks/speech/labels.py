"""The tokens that a window is trained on: its label, with what the label lacks from the model as it began."""

import functools
import itertools
from collections.abc import Iterator, Sequence

from samebits.data import alignment
from samebits.data.entries import Directions
from samebits.data.mel import HOP, SAMPLE_RATE
from samebits.data.sound import Sound
from samebits.data.speech import Clip
from samebits.data.subtitles import Segment
from samebits.data.transcript_style import Lacks
from samebits.data.windows import Window
from samebits.models.base import SpeechModel
from samebits.models.whisper import Whisper
from samebits.tasks.speech import long_form, transcription
from samebits.tasks.speech.arrays import KEPT_TRANSCRIPTS, usual_tokens
from samebits.tasks.speech.running import Runner

_MOST_WINDOWS = 3
"""In which a model may work through one window's sound. One that hears nothing could take hundreds."""


class Labels:
    """Makes the tokens that each window is trained on.

    A `listener` is the model as the run began, whose own transcript supplies what a label lacks. Without one,
    each label stays as it is written, with the data's own times.

    `lacks` is what all the labels say nothing about, or None if their spelling is to be learned too.
    """

    def __init__(
        self, model: SpeechModel, listener: SpeechModel | None = None, lacks: Lacks | None = None
    ) -> None:
        self._model, self._listener, self._lacks = model, listener, lacks
        self._heard = functools.lru_cache(KEPT_TRANSCRIPTS)(self._listen)

    def lacks(self, text: str) -> Lacks:
        """What the model can add to this label."""
        if self._lacks is None or self._listener is None or not text:
            return Lacks()
        case, punctuation = self._lacks.of_row(text)
        return Lacks(case and self._can_write.case, punctuation and self._can_write.punctuation)

    @functools.cached_property
    def _can_write(self) -> Lacks:
        unknown = self._model.unknown_characters
        cased = any(not unknown(x) and not unknown(x.lower()) for x in "T\u0422\u03a4")  # Three alphabets.
        return Lacks(cased and self._model.tokenize("The") != self._model.tokenize("the"), not unknown(","))

    def needs_listener(self, clips: Sequence[Clip]) -> bool:
        return self._model.writes_times or any(any(self.lacks(clip.text or "")) for clip in clips)

    def tokens(self, window: Window) -> list[int]:
        row = self._row(window)
        if not window.previous:
            return row
        assert isinstance(self._model, Whisper)
        before = self._row(Window(window.previous, window.directions, window.timed))
        return self._model.with_previous(row, before, usual_tokens(self._model))

    def _row(self, window: Window) -> list[int]:
        model, told = self._model, window.directions
        own = told.or_else(Directions(**model.options())).or_else(Directions("en"))
        parts = list(self._parts(window.clips))
        lacks_times = window.timed and not all(part.is_cue for part in parts)
        heard: Sequence[Segment] = ()
        if self._listener is not None and (lacks_times or any(any(part.lacks) for part in parts)):
            heard = self._heard(window.clips, own)
        segments, is_heard = alignment.completed(
            parts, heard, "en" if own.task == "translate" else str(own.language)
        )
        rows = []
        # The borders of one clip alone say nothing about where its speech is.
        if window.timed and (is_heard or not lacks_times or len(window.clips) > 1 or window.cut_off):
            assert isinstance(model, Whisper)
            cut_off = None
            if (clip := window.cut_off) is not None:
                cut_off = window.samples / SAMPLE_RATE + (clip.cues[0].start if clip.cues else 0)
            rows.append(model.tokenize_timed(segments, told, cut_off))
        if not model.unknown_characters(text := " ".join(segment.text for segment in segments)):
            rows.append(model.tokenize(text, told))
        fitting = (row for row in rows if len(row) <= (model.max_tokens or len(row)))
        return next(fitting, None) or model.tokenize(window.text or "", told)

    def _parts(self, clips: Sequence[Clip]) -> Iterator[alignment.Part]:
        offset = 0.0
        for clip in clips:
            for segment in clip.cues or [Segment(0, clip.seconds, clip.text or "")]:
                if segment.text:
                    yield alignment.Part(
                        segment.shifted(offset), self.lacks(clip.text or ""), bool(clip.cues)
                    )
            offset += clip.seconds

    def _listen(self, clips: tuple[Clip, ...], told: Directions) -> list[Segment]:
        assert self._listener is not None
        runner = Runner(self._listener)
        sound = Sound.of_array(Window(clips).audio((self._model.window or 0) * HOP))
        if not self._model.writes_times:
            return list(transcription.segments(runner, sound, told, timed=False))
        windows = itertools.islice(long_form.windows(runner, sound, told), _MOST_WINDOWS)
        return [segment for window in windows for segment in window.segments]
