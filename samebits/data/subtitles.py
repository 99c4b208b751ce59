"""Text with times: reading it from a transcript with time tokens, and writing it as subtitles."""

import html
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from samebits.errors import InputError

Format = Literal["text", "srt", "vtt", "json"]

_TIME = re.compile(r"<\|(\d+(?:\.\d+)?)\|>")
_PROMPT = re.compile(r"<\|(startof\w+|endoftext|no(timestamps|speech|captions)|transcribe|translate)\|>")


class Segment(NamedTuple):
    """What is said from `start` to `end`, in seconds."""

    start: float
    end: float
    text: str

    def shifted(self, seconds: float) -> "Segment":
        return Segment(self.start + seconds, self.end + seconds, self.text)


def timed_segments(text: str, seconds: float) -> tuple[tuple[Segment, ...], float] | None:
    """The segments of a transcript with Whisper's time tokens, and the time up to which it tells all.

    A start with no text after it begins speech that the transcript leaves out. Without times, it gives None.

    >>> timed_segments("<|0.00|> Good day.<|1.60|><|2.00|>", 30)
    ((Segment(start=0.0, end=1.6, text='Good day.'),), 2.0)
    """
    if found := _PROMPT.search(text):
        raise InputError(f"the transcript has the special token {found[0]}; keep only words and timestamps")
    if len(parts := _TIME.split(text)) == 1:
        return None
    texts, times = [part.strip() for part in parts[::2]], list(map(float, parts[1::2]))
    for earlier, later in itertools.pairwise(times):
        if later < earlier:
            raise InputError(f"its timestamps go back from {earlier:g} to {later:g} s")
    spans = zip([0.0, *times], [*times, seconds], texts, strict=True)
    segments = tuple(Segment(start, min(end, seconds), words) for start, end, words in spans if words)
    for start, end, words in segments:
        if start >= end:
            raise InputError(
                f"its timestamps leave no time for {words[:40]!r}, at {start:g} s of {seconds:.2f} s of sound"
            )
    is_cut = bool(segments) and not any(texts[-2:])
    return segments, min(times[-1], seconds) if is_cut else seconds


def text_of(segments: Iterable[Segment]) -> str:
    """Joins the text of a model's segments, which begin with a space where their script has one."""
    return "".join(segment.text for segment in segments).strip()


def formatted(segments: Sequence[Segment], format: Format, **more: str) -> str:
    """A model's segments as text, or as a file's content. A JSON object also gets the keys of `more`."""
    if format == "text":
        return text_of(segments)
    cues = [x._replace(text=" ".join(x.text.split())) for x in segments if x.text.strip()]
    if format == "json":
        listed = [{"start": round(x.start, 3), "end": round(x.end, 3), "text": x.text} for x in cues]
        return json.dumps({**more, "text": text_of(segments), "segments": listed}, ensure_ascii=False)
    if format == "vtt":
        blocks = ["WEBVTT", *(f"{_span(x, '.')}\n{html.escape(x.text, quote=False)}" for x in cues)]
    else:  # SubRip has no escapes, and takes a line with an arrow for the next cue's times.
        blocks = [f"{n}\n{_span(x, ',')}\n{re.sub('--+>', '->', x.text)}" for n, x in enumerate(cues, 1)]
    return "\n".join(f"{block}\n" for block in blocks)


def _span(segment: Segment, point: str) -> str:
    def clock(ms: int) -> str:
        return f"{ms // 3_600_000:02}:{ms // 60_000 % 60:02}:{ms // 1000 % 60:02}{point}{ms % 1000:03}"

    start = round(1000 * segment.start)
    return f"{clock(start)} --> {clock(max(round(1000 * segment.end), start + 1))}"
