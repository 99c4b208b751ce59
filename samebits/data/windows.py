"""Windows of a fixed length, filled with several clips, as a model meets them in a long recording."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from samebits.data.entries import Directions
from samebits.data.mel import SAMPLE_RATE
from samebits.data.speech import Clip
from samebits.data.variation import varied

_FEWEST = 8
"""A small set is packed less tightly, so that it still makes this many windows."""
_OPEN = 8
"""A clip goes into the first of this many latest windows that has room for it."""
_ALONE_EVERY, _SILENT_EVERY = 8, 32
"""One window in so many keeps a single clip, as in dictation, and one in so many has no speech."""
_TIMED_SHARE, _PREVIOUS_SHARE = 2 / 3, 0.4
_CUT_OFF_SECONDS = (0.3, 5)
"""How much of a segment may be heard at the end of a window, and still be left to the next."""


@dataclasses.dataclass(frozen=True, slots=True)
class Window:
    """Clips laid end to end. A window without clips is faint noise, drawn from `seed`."""

    clips: tuple[Clip, ...]
    directions: Directions = Directions()  # noqa: RUF009
    timed: bool = False
    """Whether its transcript has timestamps."""
    previous: tuple[Clip, ...] = ()
    """The clips whose transcript is given as the previous text."""
    cut_off: Clip | None = None
    """The beginning of another clip, which fills the window. The transcript only marks where it starts."""
    seed: int = 0
    variation: int | None = None
    """If given, the seed of a change to the speed, level and noise. The clips' own times then do not hold."""

    @classmethod
    def of(cls, example: "Clip | Window") -> "Window":
        return example if isinstance(example, Window) else cls((example,), example.directions)

    @property
    def samples(self) -> int:
        return sum(clip.samples for clip in self.clips)

    @property
    def text(self) -> str | None:
        texts = [clip.text for clip in self.clips]
        return None if None in texts else " ".join(filter(None, texts))

    def audio(self, size: int) -> np.ndarray:
        """Silence or slowed speech is at most `size` samples long. With 0, speech does not grow longer."""
        if self.clips:
            audio = np.concatenate([clip.audio() for clip in (*self.clips, self.cut_off) if clip])
            return audio if self.variation is None else varied(audio, self.variation, size or len(audio))
        generator = np.random.default_rng(self.seed)
        level, length = 10 ** generator.uniform(-5, -2), generator.integers(size // 4, 2 * size)
        return generator.normal(0, level, min(int(length), size)).astype(np.float32)


def pack(clips: Sequence[Clip], size: int, cost: Callable[[Clip], int], budget: int) -> list[Window]:
    """Each clip once, in windows of at most `size` samples, and a few windows of silence among them.

    The clips of a window have the same directions. If there are several, their `cost` is within the `budget`.
    """
    # A piece of a split recording has the text of the whole.
    clips = [
        dataclasses.replace(a, text=None, cues=None, continues=False)
        if a.continues or (b and b.continues)
        else a
        for a, b in itertools.zip_longest(clips, clips[1:])
    ]
    groups: list[list[tuple[Clip, int]]] = []
    latest: dict[Directions, collections.deque] = collections.defaultdict(
        lambda: collections.deque(maxlen=_OPEN)
    )
    most = max(len(clips) // _FEWEST, 1)

    def fits(group: Sequence[tuple[Clip, int]]) -> bool:
        samples, spent = sum(clip.samples for clip, _ in group), sum(own for _, own in group)
        return len(group) <= most and samples <= size and spent <= budget

    for item in zip(clips, map(cost, clips), strict=True):
        candidates = latest[item[0].directions]
        if (group := next((group for group in candidates if fits([*group, item])), None)) is None:
            groups.append(group := [])
            if len(groups) % _ALONE_EVERY:
                candidates.append(group)
        group.append(item)
    windows = []
    for number, group in enumerate(groups, start=1):
        windows.append(Window(tuple(clip for clip, _ in group), told := group[0][0].directions))
        if number % _SILENT_EVERY == _SILENT_EVERY // 2:
            windows.append(Window((), told, seed=number))
    return windows


def linked(windows: Sequence[Window], size: int) -> list[Window]:
    """Gives a share of the windows timestamps, and a share the text of the one before.

    A timed window that is nearly full also gets the beginning of the next, as decoding would cut it off.
    """
    found = []
    for number, window in enumerate(windows):
        before, after = (
            windows[n].clips if 0 <= n < len(windows) and windows[n].directions == window.directions else ()
            for n in (number - 1, number + 1)
        )
        # Multiples of an irrational number give even shares in any few windows, at any interval.
        timed = number * (math.sqrt(5) - 1) / 2 % 1 < _TIMED_SHARE
        previous = before if (number * math.sqrt(2) + 0.5) % 1 < _PREVIOUS_SHARE else ()
        cut_off = _cut_off(after[0], size - window.samples) if timed and after and window.clips else None
        found.append(dataclasses.replace(window, timed=timed, previous=previous, cut_off=cut_off))
    return found


def _cut_off(clip: Clip, room: int) -> Clip | None:
    """The clip's first `room` samples, if its first segment begins in them and goes on well beyond."""
    seconds, (least, most) = room / SAMPLE_RATE, _CUT_OFF_SECONDS
    start, end = clip.cues[0][:2] if clip.cues else (0, clip.seconds)
    if clip.text == "" or not least < seconds - start < most or end < seconds + 1:
        return None
    return dataclasses.replace(clip, stop=clip.start + room)
