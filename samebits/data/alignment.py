"""Completing a label from a model's own transcript of the same speech.

The words are always the label's. Case, punctuation and times come from the model where the label has none.
"""

import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from samebits.data.error_rate import TURKIC, UNSPACED, lowered
from samebits.data.subtitles import Segment
from samebits.data.transcript_style import Lacks, as_sentence, is_mark

_TRUSTED = 0.25
"""The share of a label's words that the model has to have heard, for the rest of its transcript to count."""
_SLACK = 0.5
"""Seconds by which the model's segments may pass a clip's borders."""
_SENTENCE_END = re.compile("[.?!]")


class Part(NamedTuple):
    """A label, over a span of the sound. `is_cue` says that its times are the data's own, and stay."""

    segment: Segment
    lacks: Lacks
    is_cue: bool


@dataclasses.dataclass
class _Word:
    before: str
    text: str
    after: str
    """The marks that follow it."""
    space: str
    segment: int
    key: str
    """What it is compared by."""


def completed(
    parts: Sequence[Part], heard: Sequence[Segment], language: str = "en"
) -> tuple[list[Segment], bool]:
    """The parts' words in segments, and whether the model has made out any of the parts.

    >>> part = Part(Segment(0, 4, "GOOD DAY ZORBLAT I SAID"), Lacks(True, True), False)
    >>> heard = [Segment(0.2, 2, " Good day, Sorblad."), Segment(2.5, 3.5, " I said.")]
    >>> [tuple(segment) for segment in completed([part], heard)[0]]
    [(0.2, 2, 'Good day, Zorblat.'), (2.5, 3.5, 'I said.')]
    """
    labels = [part.segment for part in parts]
    ours, theirs = _words(labels, language), _words(heard, language)
    matches = _matches(ours, theirs)
    segments: list[Segment] = []
    trusts_any, starts_sentence = False, True
    for number, pairs in itertools.groupby(zip(ours, matches, strict=True), lambda pair: pair[0].segment):
        (words, places), part = zip(*pairs, strict=True), parts[number]
        agreed = sum(n is not None and theirs[n].key == x.key for x, n in zip(words, places, strict=True))
        if agreed >= _TRUSTED * len(words):
            trusts_any = True
            starts_sentence = _restyle(words, places, theirs, part.lacks, starts_sentence, language)
            found = [part.segment._replace(text=_text(words))]
            found = found if part.is_cue else _cut(part.segment, words, places, theirs, heard)
        else:
            text = part.segment.text
            found = [part.segment._replace(text=as_sentence(text) if part.lacks.case else text)]
        for segment in found:
            segments.append(segment._replace(start=max(segment.start, segments[-1].end if segments else 0)))
    return segments, trusts_any


def _words(segments: Sequence[Segment], language: str) -> list[_Word]:
    """In a script without spaces, each character is a word."""
    words = []
    for number, text in enumerate(" ".join(segment.text.split()) for segment in segments):
        kinds = "".join(
            " " if unicodedata.category(c)[0] in "PSZ" else "u" if UNSPACED.match(c) else "w" for c in text
        )
        for found in re.finditer("(?<=.)['\u2019](?=.)", text):
            if kinds[found.start() - 1 : found.end() + 1] == "w w":
                kinds = f"{kinds[: found.start()]}w{kinds[found.end() :]}"
        # A text of marks alone, such as a musical note, is one word.
        spans = [found.span() for found in re.finditer("w+|u", kinds)] or [(0, len(text))] * bool(text)
        before = text[: spans[0][0]] if spans else ""
        for (start, end), following in itertools.zip_longest(spans, spans[1:]):
            gap = text[end : following[0]] if following else f"{text[end:]} "
            after, space, next_before = gap.rpartition(" ") if " " in gap else (gap, "", "")
            key = lowered(text[start:end], turkish=language in TURKIC).casefold().replace("\u2019", "'")
            words.append(_Word(before, text[start:end], after, space, number, key))
            before = next_before
    return words


def _matches(ours: Sequence[_Word], theirs: Sequence[_Word]) -> list[int | None]:
    """For each of our words, the place of the one that stands for it in the alignment with fewest edits.

    Where the texts differ, their last words are paired, so that "five hundred" gets the comma of "500,".
    """
    import jiwer

    matches: list[int | None] = [None] * len(ours)
    if ours and theirs:
        label, heard = (" ".join("".join(word.key.split()) for word in words) for words in (ours, theirs))
        chunks = jiwer.process_words(label, heard).alignments[0]
        for _, (first, *others) in itertools.groupby(chunks, lambda chunk: chunk.type == "equal"):
            last = [first, *others][-1]
            count = min(last.ref_end_idx - first.ref_start_idx, last.hyp_end_idx - first.hyp_start_idx)
            places = range(first.hyp_start_idx, first.hyp_start_idx + count)
            matches[last.ref_end_idx - count : last.ref_end_idx] = places
    return matches


def _restyle(
    words: Sequence[_Word],
    places: Sequence[int | None],
    theirs: Sequence[_Word],
    lacks: Lacks,
    starts_sentence: bool,
    language: str,
) -> bool:
    """Changes the words in place, and returns whether the last one ends a sentence."""
    agrees = [n is not None and theirs[n].key == word.key for word, n in zip(words, places, strict=True)]
    for index, (word, place) in enumerate(zip(words, places, strict=True)):
        other = None if place is None else theirs[place]
        is_capital = other is not None and other.text[0].isupper()
        # The model's sentence may begin with this word only because it missed the one before.
        is_late = bool(
            index and place and places[index - 1] is None and _SENTENCE_END.search(theirs[place - 1].after)
        )
        if lacks.case and other is not None and agrees[index] and not is_late:
            word.text = other.text
        elif lacks.case:
            word.text = lowered(word.text, turkish=language in TURKIC)
            is_name = (
                is_capital and not is_late and other is not None and not re.fullmatch("i('.*)?", other.key)
            )
            if is_name or (language == "en" and re.fullmatch("i('(m|d|ll|ve))?", word.key)):
                word.text = word.text.capitalize()
        if starts_sentence and any(lacks) and (is_capital or not agrees[index]):
            word.text = word.text[0].upper() + word.text[1:]
        if lacks.punctuation and place is not None and not word.after:
            is_last = index + 1 == len(words)
            following = None if is_last else places[index + 1]
            both_agree = agrees[index] and following == place + 1 and agrees[index + 1]
            _punctuate(word, theirs[place : following or place + 1], both_agree)
        starts_sentence = bool(_SENTENCE_END.search(word.after))
    return starts_sentence


def _punctuate(word: _Word, theirs: Sequence[_Word], both_agree: bool) -> None:
    """`theirs` has the model's word for this one, and then any that the label does not have."""
    if word.key == theirs[0].key and not word.before and theirs[0].before in ("¿", "¡"):
        word.before = theirs[0].before
    for other in theirs:
        marks = "".join(c for c in other.after if is_mark(c) or c == " ").rstrip()
        if not (other.space or UNSPACED.match(other.text)):  # A hyphen, say.
            if both_agree and marks == other.after:
                word.after, word.space = marks, ""
        elif marks and not (
            other.key != word.key and marks == "." and re.fullmatch("[A-Z].{,2}", other.text)
        ):
            word.after = marks  # The dot of "Mr." ends no sentence.


def _cut(
    span: Segment,
    words: Sequence[_Word],
    places: Sequence[int | None],
    theirs: Sequence[_Word],
    heard: Sequence[Segment],
) -> list[Segment]:
    """The words, cut where the model ends a segment within the span."""

    def segment_at(place: int | None, side: int) -> Segment | None:
        """The model's segment, if this is its first word (-1) or its last (1)."""
        if place is None:
            return None
        is_inside = 0 <= place + side < len(theirs) and theirs[place + side].segment == theirs[place].segment
        return None if is_inside else heard[theirs[place].segment]

    first, last = segment_at(places[0], -1), segment_at(places[-1], 1)
    start = first.start if first and span.start - _SLACK <= first.start < span.end - _SLACK else span.start
    found, begin = [], 0
    matched = ((index, place) for index, place in enumerate(places, start=1) if place is not None)
    for (index, a), (_, b) in itertools.pairwise(matched):
        ended, begun = heard[theirs[a].segment], heard[theirs[b].segment]
        if max(start, span.start) < ended.end <= begun.start < span.end - _SLACK:
            found.append(Segment(start, ended.end, _text(words[begin:index])))
            start, begin = begun.start, index
    end = last.end if last and max(start, span.start) < last.end <= span.end + _SLACK else span.end
    return [*found, Segment(start, end, _text(words[begin:]))]


def _text(words: Sequence[_Word]) -> str:
    return "".join(word.before + word.text + word.after + word.space for word in words).strip()
