"""Audio files of any common format, rate and channel count, as mono at 16 kHz.

A truncated recording is refused, unless its format cannot show the cut. That is so for raw AAC, MP3 without a
Xing header, and a stream that was written without its length.
"""

import contextlib
import io
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from samebits import files
from samebits.data import audio_headers
from samebits.data.embedded_audio import EmbeddedAudio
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
_MISSING_SECONDS = 0.25
"""How much sooner than its header says a file may end. Codecs' delays and padding are shorter."""


AudioFile = Path | EmbeddedAudio


def read_audio(path: files.PathLike, start: int = 0, stop: int | None = None) -> np.ndarray:
    """Reads an audio file as mono float32 samples at 16 kHz.

    Args:
        path: A file of any common format and rate. Its channels are averaged.
        start: The first sample to return, counted at 16 kHz.
        stop: The sample to stop before. The default is the end.

    Returns:
        The samples, from -1 to 1.

    Raises:
        InputError: If the file is missing, is damaged or holds no audio.
    """
    return read_samples(files.as_path(path, "path"), start, stop)


def open_audio(file: AudioFile) -> BinaryIO:
    return files.check_file(file).open("rb") if isinstance(file, Path) else io.BytesIO(file.read_bytes())


def read_samples(file: AudioFile, start: int, stop: int | None) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.float32), *pieces(file, start, stop)])


def pieces(file: AudioFile, start: int, stop: int | None) -> Iterator[np.ndarray]:
    """The samples from `start` to `stop`, as they are decoded."""
    # A whole second is a sample at any rate, and the one before `start` lets the resampler settle.
    second = max(start // SAMPLE_RATE - 1, 0) if _can_seek(file, start) else 0
    position = second * SAMPLE_RATE
    for piece in _decode(file, second):
        if position + len(piece) > start:
            yield piece[max(start - position, 0) : None if stop is None else stop - position]
        position += len(piece)
        if stop is not None and position >= stop:
            break


def _can_seek(file: AudioFile, start: int) -> bool:
    """Whether it is worth it, and gives the very samples that decoding from the beginning gives."""
    if start < 4 * SAMPLE_RATE:
        return False
    with _container(file) as container:
        stream = container.streams.audio[0]
        is_lossless = stream.codec_context.name.startswith(("pcm_", "flac"))
        return is_lossless and container.format.name in ("wav", "w64", "aiff", "flac")


def count_samples(path: AudioFile) -> int:
    """Decodes the whole file, and so checks it."""
    with open_audio(path) as file:
        if audio_headers.is_cut_short(file):
            raise InputError(f"{path}: is truncated: it ends before its header says; copy it again")
    count = sum(map(len, _decode(path)))
    if not count:
        raise InputError(f"{path}: holds no sound")
    return count


def _decode(path: AudioFile, second: int = 0) -> Iterator[np.ndarray]:
    with _container(path) as container:
        for samples in _resampled(_frames_from(container, second) if second else _whole(container, path)):
            if not np.isfinite(samples).all():
                raise InputError(f"{path}: holds samples that are not numbers")
            yield samples


@contextlib.contextmanager
def _container(path: AudioFile) -> Iterator[Any]:
    import av

    # Tags are often in a Windows code page, and are not used. PyAV stopped on them before version 19.
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        with (
            open_audio(path) as file,
            av.open(file, "r", options={"format_whitelist": _DEMUXERS}, **lenient) as container,
        ):
            if not container.streams.audio:
                raise InputError(f"{path}: has no audio stream")
            yield container
    except av.FFmpegError as error:
        raise InputError(f"{path}: is damaged, or is not audio ({error.strerror})") from None


def _frames_from(container: Any, second: int) -> Iterator[Any]:
    """The decoded frames, of which the first is cut to begin at that second."""
    import av

    stream = container.streams.audio[0]
    container.seek(int(second / stream.time_base), stream=stream)
    for frame in container.decode(stream):
        early = round((second - frame.pts * frame.time_base) * frame.sample_rate)
        if early <= 0:
            yield frame
        elif early < frame.samples:
            queue, frame.pts = av.AudioFifo(), None
            queue.write(frame)
            queue.read(early)
            yield queue.read()


def _whole(container: Any, path: AudioFile) -> Iterator[Any]:
    """The decoded frames. Where the file states its duration, and FFmpeg need not guess it, they reach it."""
    end = 0.0
    for frame in container.decode(audio=0):
        end = max(end, frame.time or 0) + frame.samples / frame.sample_rate
        yield frame
    states_it = container.format.name in ("flac", "matroska,webm") and len(container.streams) == 1
    if states_it and (stated := (container.duration or 0) / 1e6) > end + _MISSING_SECONDS:
        raise InputError(f"{path}: is truncated: it has {end:.1f} s of its {stated:.1f} s; copy it again")


def _resampled(frames: Iterable[Any]) -> Iterator[np.ndarray]:
    """Files that were joined end to end change their rate or their channels midway."""
    import av

    for _, alike in itertools.groupby(frames, lambda f: (f.sample_rate, f.layout.name, f.format.name)):
        resampler = av.AudioResampler(format="flt", rate=SAMPLE_RATE)
        for frame in itertools.chain(alike, [None]):
            for part in resampler.resample(frame):
                yield part.to_ndarray().reshape(part.samples, -1).mean(axis=1)
