"""Audio files of any common format, rate and channel count, as mono at 16 kHz."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from samebits import files
from samebits.data.mel import SAMPLE_RATE
from samebits.errors import InputError

SUFFIXES = frozenset(
    (
        ".aac",
        ".aif",
        ".aiff",
        ".flac",
        ".m4a",
        ".mp3",
        ".mp4",
        ".oga",
        ".ogg",
        ".opus",
        ".wav",
        ".wave",
        ".webm",
    )
)
# Playlists and other formats that name further files or hosts are left out.
_DEMUXERS = "aac,aiff,au,caf,flac,matroska,mov,mp3,nistsphere,ogg,w64,wav"


def read_audio(path: files.PathLike, start: int = 0, stop: int | None = None) -> np.ndarray:
    """Float32 samples `start` to `stop`. Channels are averaged."""
    pieces, position = [np.zeros(0, np.float32)], 0
    for piece in _decode(Path(path)):
        if position + len(piece) > start:
            pieces.append(piece[max(start - position, 0) : None if stop is None else stop - position])
        position += len(piece)
        if stop is not None and position >= stop:
            break
    return np.concatenate(pieces)


def count_samples(path: Path) -> int:
    """Decodes the whole file, and so checks it."""
    count = sum(map(len, _decode(path)))
    if not count:
        raise InputError(f"{path}: holds no sound")
    return count


def _decode(path: Path) -> Iterator[np.ndarray]:
    import av

    try:
        with (
            files.check_file(path).open("rb") as file,
            av.open(file, mode="r", options={"format_whitelist": _DEMUXERS}) as container,
        ):
            if not container.streams.audio:
                raise InputError(f"{path}: has no audio stream")
            resampler = av.AudioResampler(format="flt", rate=SAMPLE_RATE)
            for frame in itertools.chain(container.decode(audio=0), [None]):
                for part in resampler.resample(frame):
                    samples = part.to_ndarray().reshape(part.samples, -1).mean(axis=1)
                    if not np.isfinite(samples).all():
                        raise InputError(f"{path}: holds samples that are not numbers")
                    yield samples
    except av.FFmpegError as error:
        raise InputError(f"{path}: is damaged, or is not audio ({error.strerror})") from None
