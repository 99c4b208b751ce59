"""Running a file in whisper.cpp itself, as the `pywhispercpp` package has built it."""

import ctypes
import functools
import importlib.metadata
import os
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from samebits.data.entries import Directions
from samebits.data.subtitles import Segment
from samebits.errors import RunError, require
from samebits.models.runtime import Transcriber
from samebits.quant.ggml import TYPES
from samebits.targets.gguf.container import Tensor

PACKAGE, _EXTRA = "_pywhispercpp", "whisper-cpp"

_SILENT = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p)(lambda *_: None)


class _Settings(ctypes.Structure):
    """`whisper_context_params`, with room for the fields that stay as they are."""

    _fields_ = (("use_gpu", ctypes.c_bool), ("flash_attn", ctypes.c_bool), ("rest", ctypes.c_char * 254))


@functools.cache
def _library() -> Any:
    """whisper.cpp's C functions. The package's own bindings cannot give tokens to the decoder."""
    library = ctypes.CDLL(require(PACKAGE, _EXTRA).__file__)
    library.whisper_log_set(_SILENT, None)
    library.whisper_context_default_params.restype = _Settings
    library.whisper_init_from_file_with_params.restype = ctypes.c_void_p
    library.whisper_get_logits.restype = ctypes.POINTER(ctypes.c_float)
    library.whisper_version.restype = ctypes.c_char_p
    return library


def _threads() -> int:
    """Its threads spin while they wait, so there may be no more than there are cores to run on."""
    process = psutil.Process()
    return min(len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count() or 1, 8)


def _pointer(array: np.ndarray) -> Any:
    return array.ctypes.data_as(ctypes.c_void_p)


def ggml_values(tensor: Tensor) -> np.ndarray:
    """A quantized tensor's values, from ggml's own decoder."""
    format, data = TYPES[tensor.type], np.array(tensor.data)
    values = np.empty((len(data), data.shape[1] // format.block_bytes * format.block_size(())), np.float32)
    decode = getattr(_library(), f"dequantize_row_q{tensor.type[1:]}")
    decode(_pointer(data), _pointer(values), ctypes.c_int64(values.size))
    return values


class WhisperCpp(Transcriber):
    """A file, loaded in whisper.cpp. `own` has the language and the task for rows that state none.

    Its default flash attention also attends to the zeros that pad the encoder's frames to a multiple of 256.
    The `exact` settings have it off, and run on the CPU.
    """

    def __init__(self, path: Path, own: Directions, *, exact: bool) -> None:
        self._path, self._own, self._exact = path, own, exact
        version = importlib.metadata.version("pywhispercpp")
        self.name = f"whisper.cpp {_library().whisper_version().decode()} (pywhispercpp {version})"

    def _settings(self, library: Any) -> Any:
        settings = library.whisper_context_default_params()
        if self._exact:
            settings.use_gpu = settings.flash_attn = False
        return settings

    @functools.cached_property
    def _context(self) -> ctypes.c_void_p:
        load = _library().whisper_init_from_file_with_params
        if not (context := load(os.fsencode(self._path), self._settings(_library()))):
            raise RunError(f"{self._path}: {self.name} cannot load it")
        weakref.finalize(self, _library().whisper_free, pointer := ctypes.c_void_p(context))
        return pointer

    def _check(self, status: int) -> None:
        if status:
            raise RunError(f"{self._path}: {self.name} failed with the status {status}")

    def encode(self, features: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return features

    def decoder_logits(self, states: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        return np.stack([self.logits(*row) for row in zip(states, tokens, strict=True)])

    def logits(self, features: np.ndarray, tokens: np.ndarray, prompt: int = 1) -> np.ndarray:
        """Those after the first `prompt` tokens, which go in together, and after each later one."""
        library, context, mel = _library(), self._context, np.ascontiguousarray(features.T, np.float32)
        self._check(library.whisper_set_mel(context, _pointer(mel), *mel.shape[::-1]))
        self._check(library.whisper_encode(context, 0, _threads()))
        found, start = [], 0
        for stop in range(prompt, len(tokens) + 1):
            new = np.array(tokens[start:stop], np.int32)
            self._check(library.whisper_decode(context, _pointer(new), len(new), start, _threads()))
            shape = len(new), library.whisper_n_vocab(context)
            found.append(np.ctypeslib.as_array(library.whisper_get_logits(context), shape)[-1].copy())
            start = stop
        return np.stack(found)

    def transcribe(self, samples: np.ndarray, directions: Directions) -> list[Segment]:
        """Each call loads the file anew, since the random numbers of its retries go on from the last call."""
        package, told = require(PACKAGE, _EXTRA), directions.or_else(self._own)
        settings = package.whisper_full_default_params(package.WHISPER_SAMPLING_GREEDY)
        settings.language, settings.translate = told.language or "en", told.task == "translate"
        settings.n_threads, settings.print_progress = _threads(), False
        assert self._context  # The package would not say that it failed to load.
        context = package.whisper_init_from_file_with_params(str(self._path), self._settings(package))
        try:
            self._check(package.whisper_full(context, settings, samples, len(samples)))
            return [
                Segment(
                    package.whisper_full_get_segment_t0(context, number) / 100,
                    package.whisper_full_get_segment_t1(context, number) / 100,
                    package.whisper_full_get_segment_text(context, number).decode(errors="replace"),
                )
                for number in range(package.whisper_full_n_segments(context))
            ]
        finally:
            package.whisper_free(context)
