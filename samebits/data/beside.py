"""Transcripts that lie in files of their own: Kaldi's, and a text or subtitles beside each recording."""

import html
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from samebits import files
from samebits.data.bad_rows import BadRows
from samebits.data.entries import Directions, Entry, clean_transcript, find_audio, locate_audio
from samebits.data.languages import language_code
from samebits.data.spans import read_span
from samebits.errors import InputError

KALDI = "wav.scp"
_TEXTS, _SUBTITLES = (".normalized.txt", ".txt", ".lab"), (".srt", ".vtt")
_TIMES = re.compile(r"\s*(\S+?)\s*-->\s*(\S+).*")


def numbered_lines(path: Path, text: str) -> Iterator[tuple[str, str]]:
    """The place and the text of each line that is not blank."""
    numbered = enumerate(text.split("\n"), start=1)
    return ((f"{path}, line {number}", line.strip()) for number, line in numbered if line.strip())


def _by_id(path: Path) -> dict[str, tuple[str, str]]:
    """The place and the rest of each line, by its first word. A file that is not there has no lines."""
    found: dict[str, tuple[str, str]] = {}
    for place, line in numbered_lines(path, files.read_text(path) if path.exists() else ""):
        name, *rest = line.split(maxsplit=1)
        if found.setdefault(name, (place, "".join(rest)))[0] != place:
            raise InputError(f"{place}: {name} is listed twice")
    return found


def kaldi(listing: Path, bad_rows: BadRows) -> Iterator[Entry]:
    """Reads Kaldi's `wav.scp`, and any `segments`, `text` and `utt2lang` beside it."""
    recordings = _by_id(listing)
    segments, texts, languages = (
        _by_id(listing.with_name(name)) for name in ("segments", "text", "utt2lang")
    )
    for name, (place, line) in (segments or recordings).items():
        with bad_rows.row(place):
            recording, span = name, None
            if segments:
                if len(fields := line.split()) != 3:
                    raise InputError("expected an utterance, a recording, a start and an end")
                recording, start, end = fields
                span = read_span({"start": start, "end": "" if end in ("-1", "-1.0") else end})
            if recording not in recordings:
                raise InputError(f"{recording} is not in {KALDI}")
            text = clean_transcript(texts[name][1]) if name in texts else None
            directions = Directions(language_code(languages[name][1]) if name in languages else None)
            yield Entry(_kaldi_audio(listing.parent, recordings[recording][1]), text, place, span, directions)
    unheard = (place for name, (place, _) in texts.items() if name not in (segments or recordings))
    bad_rows.messages += [f"{place}: its utterance has no recording" for place in unheard]


def _kaldi_audio(folder: Path, name: str) -> Path:
    """Kaldi's paths are relative to the recipe, which is usually two folders up."""
    if name.endswith("|") or re.search(r"\.ark:\d+$", name):
        raise InputError(
            f"{KALDI} has {name[:80]!r}; commands are not run, nor archives read, so list audio files"
        )
    found = (locate_audio(parent, name) for parent in (folder, *folder.absolute().parents[:2], Path()))
    return next(filter(None, found), None) or find_audio(folder, name)


def with_own_transcripts(
    recordings: Sequence[Path], others: Sequence[Path], bad_rows: BadRows
) -> Iterator[Entry]:
    """Pairs recordings with the transcripts that lie beside them.

    `a.wav` takes its text from `a.txt` or `a.wav.txt` among `others`, or its parts from `a.srt`.
    """
    by_name = {(path.parent, path.name.lower()): path for path in others}
    for recording in recordings:
        stems = recording.stem.lower(), recording.name.lower()
        places = ((recording.parent, stem + suffix) for suffix in _SUBTITLES + _TEXTS for stem in stems)
        if (file := next((by_name[place] for place in places if place in by_name), None)) is None:
            yield Entry(recording, None)
            continue
        with bad_rows.row():
            text = files.read_text(file) if file.stat().st_size else ""
            if file.suffix.lower() in _SUBTITLES:
                yield from _cues(recording, file, text, bad_rows)
                continue
            with bad_rows.row(file):
                if re.match(r"0\s+\d{4,}\s|\d+\.\d+\s+\d+\.\d+\s", text):
                    raise InputError("begins with two times; keep only the words")
                yield Entry(recording, clean_transcript(text) or None, str(file))


def _cues(recording: Path, path: Path, text: str, bad_rows: BadRows) -> Iterator[Entry]:
    lines = [*text.split("\n"), ""]
    if not (starts := [number for number, line in enumerate(lines) if "-->" in line]):
        raise InputError(f"{path}: has no times, as in 00:00:01,000 --> 00:00:02,500")
    for cue, start in enumerate(starts):
        with bad_rows.row(place := f"{path}, line {start + 1}"):
            end = next(number for number in range(start + 1, len(lines)) if not lines[number].strip())
            words = " ".join(lines[start + 1 : end])
            if (times := _TIMES.fullmatch(lines[start])) is None or "-->" in words:
                raise InputError("expected two times, the text, and then a blank line")
            plain = html.unescape(re.sub(r"<[^<>]*>|\{\\[^{}]*\}", "", words))
            span = read_span({"start": times[1], "end": times[2]})
            yield Entry(recording, clean_transcript(plain), place, span, cue=cue)
