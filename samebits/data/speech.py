"""Checked recordings, and the pieces of them that fit a model's window."""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from samebits.data import audio
from samebits.data.bad_rows import BadRows
from samebits.data.entries import Directions, Entry
from samebits.data.listings import read_listing
from samebits.data.mel import SAMPLE_RATE
from samebits.data.rows import Source
from samebits.data.subtitles import Segment, timed_segments
from samebits.errors import InputError
from samebits.progress import track

SHORTEST = SAMPLE_RATE // 20
_OVERHANG = SAMPLE_RATE // 10
"""How far a listed span may pass the end of its file, since listings round their durations."""
_LONGEST_PAUSE = 5
"""Seconds. A longer stretch without a cue may hold speech that nobody wrote down, so it is not learned."""


@dataclasses.dataclass(frozen=True, slots=True)
class Clip:
    """Samples `start` to `stop` of a file. A later piece of a split recording has `continues` set."""

    path: audio.AudioFile
    start: int
    stop: int
    text: str | None
    place: str
    continues: bool = False
    directions: Directions = Directions()  # noqa: RUF009
    cues: tuple[Segment, ...] | None = None
    """The parts of `text`, if the data has their times. They count from `start`."""
    cue: int | None = None
    """As in `Entry`."""

    @property
    def samples(self) -> int:
        return self.stop - self.start

    @property
    def seconds(self) -> float:
        return self.samples / SAMPLE_RATE

    def audio(self) -> np.ndarray:
        return audio.read_samples(self.path, self.start, self.stop)

    def split(self, longest: int) -> list["Clip"]:
        """Equal pieces of at most `longest` samples. Each keeps the whole recording's text."""
        count = -(-(self.stop - self.start) // longest)
        edges = [self.start + (self.stop - self.start) * index // count for index in range(count + 1)]
        return [
            dataclasses.replace(self, start=start, stop=stop, continues=start > self.start)
            for start, stop in itertools.pairwise(edges)
        ]

    def with_times_read(self) -> "Clip":
        """With any time tokens of the text as `cues`."""
        if self.text is None or (found := timed_segments(self.text, self.seconds)) is None:
            return self
        return self.part(0, found[1], found[0])

    def part(self, start: float, end: float, cues: Sequence[Segment]) -> "Clip":
        """The span between those seconds, in which only these cues are said."""
        first, last = (min(self.start + round(x * SAMPLE_RATE), self.stop) for x in (start, end))
        text, own = " ".join(cue.text for cue in cues), tuple(cue.shifted(-start) for cue in cues)
        return dataclasses.replace(self, start=first, stop=last, text=text, cues=own, cue=None)

    def cut_at_cues(self, fits: Callable[["Clip"], bool]) -> Iterator["Clip"]:
        """Itself if it `fits`, or else pieces with as many whole cues as do."""
        if not self.cues or fits(self):
            yield self
            return
        start, taken = 0.0, list[Segment]()
        for cue in self.cues:
            edge = taken[-1].end if taken else 0.0
            is_near = cue.start - edge <= _LONGEST_PAUSE
            if not (is_near and fits(self.part(start, cue.end, [*taken, cue]))):
                if taken:
                    yield self.part(start, edge, taken)
                start, taken = edge if is_near and fits(self.part(edge, cue.end, [cue])) else cue.start, []
            taken.append(cue)
        yield self.part(start, taken[-1].end, taken)


def join_cues(clips: Sequence[Clip]) -> Iterator[Clip]:
    """Makes one clip of each unbroken run of a recording's subtitles. Other clips stay."""
    # Along such a run, the cues' numbers and their places in the list grow alike.
    runs = itertools.groupby(
        enumerate(clips), lambda x: x[1].cue is not None and (x[1].path, x[1].cue - x[0])
    )
    for is_run, numbered in runs:
        run = [clip for _, clip in numbered]
        if not is_run:
            yield from run
            continue
        run.sort(key=lambda clip: clip.start)
        start = 0 if run[0].cue == 0 and run[0].start <= _LONGEST_PAUSE * SAMPLE_RATE else run[0].start
        whole = dataclasses.replace(run[0], start=start, stop=max(clip.stop for clip in run))
        cues: list[Segment] = []
        for clip in (clip for clip in run if clip.text):
            begin, end = ((x - start) / SAMPLE_RATE for x in (clip.start, clip.stop))
            if cues and end <= cues[-1].end:  # Two people speak at once.
                cues[-1] = cues[-1]._replace(text=f"{cues[-1].text} {clip.text}")
            else:
                cues.append(Segment(max(begin, cues[-1].end) if cues else begin, end, str(clip.text)))
        yield from [whole.part(0, whole.seconds, cues)] if cues else run


def read_recordings(source: Source, bad_rows: BadRows, limit: int | None = None) -> list[Clip]:
    """Every recording that decodes, of the first `limit`. The others are noted as bad rows."""
    clips, count_samples = [], functools.lru_cache(maxsize=16)(audio.count_samples)
    for entry in track(read_listing(source, bad_rows, limit), "Checking the recordings"):
        with bad_rows.row(entry.place):
            bad_rows.note_text(entry.text or "")
            clips.append(_clip(entry, count_samples(entry.path)))
    return clips


def _clip(entry: Entry, samples: int) -> Clip:
    offset, duration = entry.span or (0, None)
    start = round(offset * SAMPLE_RATE)
    stop = samples if duration is None else start + round(duration * SAMPLE_RATE)
    if stop > samples + _OVERHANG or start >= samples:
        if duration is None or abs(stop - start - samples) > _OVERHANG:
            raise InputError(
                f"{entry.path}: ends at {samples / SAMPLE_RATE:.2f} s, before its offset and duration or its "
                "start and end, which are read as seconds"
            )
        start, stop = 0, samples  # The file is the segment, and the times are those of its source.
    if min(stop, samples) - start < SHORTEST:
        raise InputError(f"{entry.path}: is under {SHORTEST / SAMPLE_RATE} s long")
    place = entry.place or str(entry.path)
    return Clip(
        entry.path, start, min(stop, samples), entry.text, place, directions=entry.directions, cue=entry.cue
    )


def _sha256(path: audio.AudioFile) -> str:
    with audio.open_audio(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def fingerprint(clips: Sequence[Clip]) -> str:
    digest, file_hash = hashlib.sha256(), functools.lru_cache(maxsize=16)(_sha256)
    for clip in clips:
        digest.update(
            repr((file_hash(clip.path), clip.start, clip.stop, clip.text, *(clip.cues or ()))).encode()
        )
    return digest.hexdigest()


def train_transcript_tokenizer(texts: Sequence[str], size: int, special: Sequence[str] = ()) -> bytes:
    """The `tokenizer.json` of a character-based BPE with at most `size` entries."""
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=["<unk>", *special], show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    if tokenizer.get_vocab_size() > size:
        raise InputError(
            f"the transcripts' characters need {tokenizer.get_vocab_size()} tokens; raise vocab_size"
        )
    return tokenizer.to_str().encode()
