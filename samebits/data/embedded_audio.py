"""Audio that a row holds itself, as encoded bytes or as samples. It waits in a temporary file."""

import dataclasses
import functools
import io
import numbers
import tempfile
import threading
import weakref
from typing import IO, Any

import numpy as np
from scipy.io import wavfile

from samebits.errors import InputError, RunError

_MOST_CHANNELS = 8
_LOUDEST = 100
"""Float samples beyond this are integers that were never scaled."""


@dataclasses.dataclass(frozen=True, slots=True)
class EmbeddedAudio:
    """The bytes of one audio file in an `AudioStore`. It is read as a path is."""

    store: "AudioStore"
    offset: int
    size: int
    name: str

    def __str__(self) -> str:
        return self.name

    def read_bytes(self) -> bytes:
        return self.store.read(self.offset, self.size)


class AudioStore:
    """Random access to the audio of rows that can only be read in order, without holding it in memory."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def add(self, data: Any, name: str) -> EmbeddedAudio:
        if not isinstance(data, bytes | bytearray | memoryview) or not len(data):
            raise InputError(f"the audio's bytes are {data!r:.40}, not the contents of an audio file")
        try:
            offset = self._file.seek(0, io.SEEK_END)
            size = self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise RunError(
                f"{tempfile.gettempdir()}: cannot hold the data's audio ({error.strerror}); "
                "set TMPDIR to a folder with more room"
            ) from None
        return EmbeddedAudio(self, offset, size, name)

    def read(self, offset: int, size: int) -> bytes:
        with self._lock:
            self._file.seek(offset)
            return self._file.read(size)


def as_wav(array: Any, rate: Any) -> bytes:
    """A WAV file of samples, so that they are checked, mixed and resampled as any file's are.

    `array` is floats from -1 to 1, or int16, with the channels on either axis.
    """
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 1000 <= float(rate) <= 768_000:
        raise InputError(
            f"the audio's sampling_rate is {rate!r:.40}; give its samples a second, such as 16000"
        )
    try:
        samples = np.asarray(array)
    except (ValueError, TypeError):
        raise InputError("the audio's array is not an array of numbers") from None
    if samples.ndim == 2 and samples.shape[0] < samples.shape[1]:
        samples = samples.T
    has_channels = samples.ndim == 2 and 0 < samples.shape[1] <= _MOST_CHANNELS
    is_float = samples.dtype.kind == "f" and not (np.abs(samples) > _LOUDEST).any()
    if not (samples.ndim == 1 or has_channels) or not (is_float or samples.dtype == np.int16):
        raise InputError(
            f"the audio is {samples.dtype} of shape {list(samples.shape)}; give float samples from -1 to 1, "
            f"or int16, in up to {_MOST_CHANNELS} channels"
        )
    wavfile.write(file := io.BytesIO(), round(float(rate)), samples.astype("<f4" if is_float else "<i2", "C"))
    return file.getvalue()
