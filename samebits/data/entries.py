"""One row of speech data: which columns hold the audio and the transcript, and where the audio is."""

import dataclasses
import math
import os
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samebits.data import audio
from samebits.data.embedded_audio import AudioStore, as_wav
from samebits.data.mel import SAMPLE_RATE
from samebits.errors import InputError

# Column names in order of preference, without case, spaces or punctuation.
AUDIO_COLUMNS = (
    "audiofilepath",
    "audiopath",
    "audiofile",
    "audio",
    "filename",
    "filepath",
    "wavfilename",
    "path",
    "file",
    "wav",
)
TEXT_COLUMNS = ("text", "transcript", "transcription", "sentence", "normalizedtext")
_LONGEST_SECONDS = 1e9


@dataclasses.dataclass(frozen=True, slots=True)
class Entry:
    """A recording as a listing gives it, before its audio is checked."""

    path: audio.AudioFile
    text: str | None
    place: str | None = None
    """The listing and the line that name it."""
    span: tuple[float, float | None] | None = None
    """An offset and a duration in seconds, where the entry is part of a file."""


def read_entry(row: Mapping[Any, Any], folder: Path, place: str, store: AudioStore | None = None) -> Entry:
    """Paths are relative to `folder`. With a `store`, the row may hold the audio's bytes or samples."""
    row = {column_key(str(key)): value for key, value in row.items() if value is not None}
    text = next((row[key] for key in TEXT_COLUMNS if key in row), None)
    if not isinstance(text, str | None):
        raise InputError(f"the transcript is {text!r:.60}, not text")
    offset = _seconds(row, "offset")
    span = None if offset is None else (offset, _seconds(row, "duration"))
    return Entry(_audio_of(row, folder, store), None if text is None else clean_transcript(text), place, span)


def _audio_of(row: Mapping[str, Any], folder: Path, store: AudioStore | None) -> audio.AudioFile:
    """Audio that the row holds itself has precedence, since a path beside it is often another machine's."""
    given = [_as_record(row[key], row) for key in AUDIO_COLUMNS if key in row]
    name = next((os.fspath(r["path"]) for r in given if isinstance(r.get("path"), str | os.PathLike)), "")
    if store is not None:
        for record in given:
            if record.get("bytes") is not None:
                return store.add(record["bytes"], name or "its audio")
            if record.get("array") is not None:
                return store.add(as_wav(record["array"], record.get("sampling_rate")), name or "its audio")
    if not name.strip():
        others = "" if store is None else ', or {"bytes": ...} or {"array": ..., "sampling_rate": ...}'
        raise InputError(f"names no audio file; give its path as `audio`{others}")
    return find_audio(folder, name)


def _as_record(value: Any, row: Mapping[str, Any]) -> Mapping[str, Any]:
    """An audio cell in the form that `datasets` has: `path`, `bytes`, or `array` with `sampling_rate`."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, bytes | bytearray | memoryview):
        return {"bytes": value}
    if isinstance(value, list) or getattr(value, "ndim", 0) > 0:
        return {"array": value, "sampling_rate": row.get("samplingrate", row.get("samplerate", SAMPLE_RATE))}
    return {"path": value}


def _seconds(row: Mapping[str, Any], key: str) -> float | None:
    if row.get(key) in (None, ""):
        return None
    value = row[key]
    if isinstance(value, str) and not re.fullmatch(r"\s*[1-9]\d{0,2},\d{3}\s*", value):
        value = value.replace(",", ".")  # A decimal comma, unless it could set off thousands.
    try:
        seconds = float(value)
    except (TypeError, ValueError, OverflowError):
        seconds = math.nan
    if isinstance(value, bool) or not 0 <= seconds < _LONGEST_SECONDS:
        raise InputError(f"{key} is {row[key]!r:.60}, not a number of seconds such as 1.5")
    return seconds


def column_key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def clean_transcript(text: str) -> str:
    if found := re.search("[\0-\x08\x0e-\x1b\ud800-\udfff]", text):
        raise InputError(f"the transcript has {found[0]!a}, which is not a character of any text; remove it")
    return " ".join(unicodedata.normalize("NFC", text).split())


def find_audio(folder: Path, name: str) -> Path:
    if (path := locate_audio(folder, name)) is None:
        shown = name.strip()[:200]
        raise InputError(f"{folder / (shown if shown.isprintable() else ascii(shown)[1:-1])}: no such file")
    return path


def locate_audio(folder: Path, name: str) -> Path | None:
    """Paths are relative to the listing. Corpora leave out their audio folder, the extension, or both."""
    name = name.strip()
    # macOS stores accents decomposed, and Windows writes backslashes.
    forms = [name, *(unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))]
    # Windows and macOS do not tell `.wav` from `.WAV`, so their listings may have either.
    for stem, dot, ending in [form.rpartition(".") for form in forms]:
        forms += [stem + dot + ending.lower(), stem + dot + ending.upper()] if dot else []
    suffixes = ["", *sorted(audio.SUFFIXES), *sorted(map(str.upper, audio.SUFFIXES))]
    try:
        for suffix in suffixes:
            for parent in (folder, folder / "clips", folder / "wavs"):
                for form in dict.fromkeys(forms):
                    if (path := parent / f"{form}{suffix}").is_file():
                        return path
    except OSError:  # The name is too long to be one.
        pass
    return None
