"""One row of speech data: which columns hold the audio and the transcript, and where the audio is."""

import dataclasses
import difflib
import os
import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from samebits.data import audio
from samebits.data.bad_rows import BadRows
from samebits.data.embedded_audio import AudioStore, as_wav
from samebits.data.languages import language_code
from samebits.data.mel import SAMPLE_RATE
from samebits.data.spans import Span, is_time, read_span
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
_LETTERS_TO_A_DIGIT = 10
_LANGUAGE_COLUMNS = ("language", "lang", "locale", "sourcelang", "languagecode")
_TASK_COLUMNS = ("task", "taskname")
_TASKS = {"asr": "transcribe", "transcription": "transcribe", "ast": "translate", "translation": "translate"}


class Directions(NamedTuple):
    """What a row says that a multilingual model should be told. None leaves it to the model."""

    language: str | None = None
    """As `language_code` gives it."""
    task: str | None = None

    def or_else(self, other: "Directions") -> "Directions":
        return Directions(self.language or other.language, self.task or other.task)


@dataclasses.dataclass(frozen=True, slots=True)
class Entry:
    """A recording as a listing gives it, before its audio is checked."""

    path: audio.AudioFile
    text: str | None
    place: str | None = None
    """The listing and the line that name it."""
    span: Span | None = None
    directions: Directions = Directions()  # noqa: RUF009
    cue: int | None = None
    """Its number, from 0, if it is a cue of subtitles."""


def read_entry(
    given: Mapping[Any, Any], folder: Path, place: str, bad_rows: BadRows, store: AudioStore | None = None
) -> Entry:
    """Reads one row of a listing.

    Paths are relative to `folder`. With a `store`, the row may hold the audio's bytes or samples.
    """
    row = _by_key(given)
    for key in AUDIO_COLUMNS:
        if isinstance(row.get(key), Mapping):
            row = {name: value for name, value in _by_key(row[key]).items() if is_time(name)} | row
    used = [
        next((key for key in keys if key in row), "")
        for keys in (TEXT_COLUMNS, _LANGUAGE_COLUMNS, _TASK_COLUMNS)
    ]
    text, language, task = map(row.get, used)
    if not isinstance(text, str | None):
        raise InputError(f"the transcript is {text!r:.60}, not text")
    for key in TEXT_COLUMNS[:-1]:
        if isinstance(other := row.get(key), str) and other.strip() and not are_alike(text or "", other):
            raise InputError(
                f"`{used[0]}` and `{key}` differ; remove or rename the one that is not the transcript"
            )
    known = (*used, *AUDIO_COLUMNS, "samplingrate", "samplerate", "")
    bad_rows.note_unused(
        str(name)
        for name in given
        if (key := column_key(str(name))) in row and key not in known and not is_time(key)
    )
    task = str(task or "").strip().lower()
    directions = Directions(language_code(str(language or "")) or None, _TASKS.get(task, task) or None)
    text = None if text is None else clean_transcript(text)
    return Entry(_audio_of(row, folder, store), text, place, read_span(row), directions)


def _by_key(row: Mapping[Any, Any]) -> dict[str, Any]:
    return {column_key(str(key)): value for key, value in row.items() if value is not None}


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


def are_alike(a: str, b: str) -> bool:
    """Whether two texts are one transcript, but for case, punctuation and numbers that are spelt out."""
    a, b = sorted((column_key(unicodedata.normalize("NFKD", text)) for text in (a, b)), key=len)
    letters = re.sub(r"\d", "", a)
    if a == b or not letters:
        return a == b
    blocks = difflib.SequenceMatcher(None, letters, b, autojunk=False).get_matching_blocks()
    shared = sum(block.size for block in blocks if block.size >= min(3, len(letters)))
    spelt_out = _LETTERS_TO_A_DIGIT * (len(a) - len(letters))
    return shared >= 0.7 * len(letters) and shared + spelt_out >= 0.5 * len(b)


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
    """Finds the audio file that a row names.

    Paths are relative to the listing. Corpora leave out their audio folder, the extension, or both.
    """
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
