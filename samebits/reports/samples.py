"""A few outputs of every model, side by side: transcripts, or continuations."""

import dataclasses
import difflib
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from samebits.data import midi
from samebits.data.error_rate import normalize
from samebits.data.mel import SAMPLE_RATE
from samebits.data.midi_events import read_notes
from samebits.data.speech import Clip
from samebits.errors import RunError
from samebits.models.base import LanguageModel
from samebits.reports.stages import Stage
from samebits.tasks.language.decoding import Sampling, continuation
from samebits.tasks.language.task import codec_of

_RECORDINGS, _PROMPTS, _PROMPT_TOKENS, _NEW_TOKENS = 5, 3, 32, 32
_PITCHES = "C C# D D# E F F# G G# A A# B".replace("#", "\N{MUSIC SHARP SIGN}").split()

Marked = list[tuple[str, bool]]
"""Pieces of a text, each with whether it differs from what it is compared with."""


@dataclasses.dataclass(frozen=True)
class Sample:
    title: str
    given: dict[str, str]
    """What the data has, by label."""
    outputs: dict[Stage, Marked]


@dataclasses.dataclass(frozen=True)
class Prompt:
    window: int
    ids: list[int]
    following: list[int]


def transcript_samples(clips: Sequence[Clip], heard: Mapping[Stage, Sequence[str]]) -> list[Sample]:
    """Recordings spread evenly over those on which the models disagree, and then over the others."""
    recordings = [clip for clip in clips if not clip.continues]
    disputed: list[int] = []
    agreed: list[int] = []
    for index, versions in enumerate(zip(*heard.values(), strict=True)):
        (disputed if len(set(map(normalize, versions))) > 1 else agreed).append(index)
    chosen = _spread(disputed, _RECORDINGS)
    samples = []
    for index in chosen + _spread(agreed, _RECORDINGS - len(chosen)):
        clip, texts = recordings[index], {stage: texts[index] for stage, texts in heard.items()}
        wanted = next(iter(texts.values())) if clip.text is None else clip.text
        title = clip.path.name + (f", from {clip.start / SAMPLE_RATE:.1f} s" if clip.start else "")
        outputs = {stage: _marked_words(text, wanted) for stage, text in texts.items()}
        samples.append(Sample(title, {} if clip.text is None else {"Reference": clip.text}, outputs))
    return samples


def _spread(items: Sequence[int], count: int) -> list[int]:
    return [items[i] for i in np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)]


def _marked_words(text: str, wanted: str) -> Marked:
    """Marks the words that `wanted` does not have there, after the normalization that WER uses."""
    pieces = re.split(r"(\s+)", text.strip())
    words = [(index, word) for index, piece in enumerate(pieces) for word in normalize(piece).split()]
    matcher = difflib.SequenceMatcher(None, [w for _, w in words], normalize(wanted).split(), autojunk=False)
    changes = (words[start:stop] for tag, start, stop, *_ in matcher.get_opcodes() if tag != "equal")
    wrong = {index for change in changes for index, _ in change}
    return [(piece, index in wrong) for index, piece in enumerate(pieces) if piece]


def prompts_of(windows: Sequence[Any]) -> list[Prompt]:
    """Takes prompts from a few windows: a document's start or, where an answer is scored, its question."""
    prompts = []
    for index in _spread(range(len(windows)), _PROMPTS):
        window = windows[index]
        longest = window["segments"] == np.bincount(window["segments"])[1:].argmax() + 1
        ids, answer = window["ids"][longest].tolist(), int(window["scored"][longest].argmax())
        cut = answer if answer > 1 else min(_PROMPT_TOKENS, -(-len(ids) // 2))
        prompts.append(Prompt(index, ids[:cut], ids[cut : cut + _NEW_TOKENS]))
    return prompts


def continued(model: LanguageModel, prompt: Prompt) -> list[int] | None:
    """The greedy continuation, or None if the model's logits are not finite."""
    count, rules = min(_NEW_TOKENS, model.max_positions - len(prompt.ids)), dict[str, Any]()
    if "tokenizer.json" in model.assets:
        codec = codec_of(model)
        rules = {"stop": codec.ending, "allowed": lambda _: np.ones(codec.size, bool)}
    elif model.plays_music:
        rules = {"stop": [midi.END], "allowed": midi.allowed_next}
    try:
        return list(continuation(model, prompt.ids, count, Sampling(), **rules))
    except RunError:
        return None


def continuation_samples(
    model: LanguageModel, prompts: Sequence[Prompt], written: Mapping[Stage, Sequence[list[int] | None]]
) -> list[Sample]:
    """The models' continuations, each marked from where it differs from the first model's."""
    samples = []
    for index, prompt in enumerate(prompts):
        start = _shown(model, prompt.ids)
        texts = {
            stage: "(its logits are not finite)"
            if (ids := rows[index]) is None
            else _after(model, prompt, ids)
            for stage, rows in written.items()
        }
        given = {"Prompt": start, "The data": _after(model, prompt, prompt.following)}
        outputs = {stage: _marked_rest(text, next(iter(texts.values()))) for stage, text in texts.items()}
        samples.append(Sample(f"Window {prompt.window + 1:,}", given, outputs))
    return samples


def _marked_rest(text: str, wanted: str) -> Marked:
    ours, theirs = (re.findall(r"\S+|\s+", each) for each in (text, wanted))
    same = next((i for i, piece in enumerate(ours) if theirs[i : i + 1] != [piece]), len(ours))
    return [
        (piece, new) for piece, new in (("".join(ours[:same]), False), ("".join(ours[same:]), True)) if piece
    ]


def _after(model: LanguageModel, prompt: Prompt, ids: list[int]) -> str:
    """New ids are read after the old, since a word or a note may span both."""
    before, whole = _shown(model, prompt.ids), _shown(model, prompt.ids + ids)
    return (whole[len(before) :] if whole.startswith(before) else _shown(model, ids)).strip()


def _shown(model: LanguageModel, ids: list[int]) -> str:
    """Text, the names of notes, or else the ids themselves."""
    if "tokenizer.json" in model.assets:
        return model.assets.tokenizer.decode(ids, skip_special_tokens=False)
    if not model.plays_music:
        return " ".join(map(str, ids))
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "sample.mid")
        notes = read_notes(path, frozenset(range(128))) if midi.write_midi(ids, path) else []
    names = ("drum" if n.program is None else f"{_PITCHES[n.pitch % 12]}{n.pitch // 12 - 1}" for n in notes)
    return " ".join(names)
