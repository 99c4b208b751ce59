"""Where each turn of the assistant lies in a chat template's output, and whether all of it is there.

A turn runs from the end of the generation prompt through the text that closes it. Many templates write a turn
differently once others follow it, so turns are found by writing the conversation again with marks in it.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from samebits.data.marks import CALLS, REASONING, TAG, Marked, Message
from samebits.errors import InputError

Span = tuple[int, int]

_PIECE = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)
_CLOSER = rf"{TAG.pattern}\s*(?={TAG.pattern})"
"""A tag that closes a turn, known by the next message's tag right after it."""


class Writer(Protocol):
    def __call__(self, messages: Sequence[Message], *, prompt: bool = False) -> str:
        """The template's text, with the generation prompt if asked; or no text, if the template refuses."""


class _Probe(NamedTuple):
    marked: Marked
    text: str
    places: Mapping[int, int]

    def of(self, index: int) -> dict[int, int]:
        return self.marked.of(index, self.places)


def shared_characters(a: str, b: str) -> int:
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _shared(a: str, b: str) -> int:
    """The length of what both begin with, in whole tags and words."""
    pairs = zip(_PIECE.finditer(a), _PIECE.finditer(b), strict=False)
    return next((x.start() for x, y in pairs if x[0] != y[0]), min(len(a), len(b)))


class Turns:
    """Finds the assistant's turns in a rendered conversation.

    `text` is what `write` makes of `messages`. `learned` are the indices of the turns that are scored.
    """

    def __init__(self, write: Writer, messages: Sequence[Message], text: str, learned: Sequence[int]) -> None:
        self._write, self._messages, self._text, self._learned = write, messages, text, learned

    def _probe(self, marked: Marked, count: int | None = None, *, prompt: bool = False) -> _Probe:
        """Writes the first `count` of the marked messages."""
        return _Probe(marked, *marked.read(self._write(marked.messages[:count], prompt=prompt)))

    @functools.cached_property
    def _whole(self) -> _Probe:
        return self._probe(Marked(self._messages, self._learned))

    def check_written(self) -> bool:
        """Refuses a turn that the template leaves a part out of. Returns whether it forgets old reasoning.

        Forgetting is to leave out text that it did write while the turn was the last, and to keep the rest.
        """
        marked, text, places = self._whole
        missing = {number: part for number, part in enumerate(marked.parts) if number not in places}
        for index in sorted({part.message for part in missing.values()}):
            if not text:
                raise _not_found(index)
            as_last = self._probe(marked, index + 1).places if self._whole.of(index) else {}
            lost = {
                part.name: None
                for number, part in missing.items()
                if part.message == index and (part.name == CALLS or number not in as_last)
            }
            if lost:
                raise InputError(
                    f"message {index + 1}: the chat template leaves out all or part of its "
                    f"{' and '.join(lost)}, which would not be learned; remove that, or give --tokenizer a "
                    "folder whose template writes it"
                )
        return bool(missing)

    def check_inside(self, index: int, spans: Sequence[Span]) -> None:
        """Refuses a turn that is not all within the template's own `{% generation %}` blocks."""
        if self._whole.text != self._text:
            said = self._messages[index]
            inside = "".join(self._text[start:end] for start, end in spans)
            if said.get("tool_calls") or said.get(REASONING[0]) or said["content"].strip() not in inside:
                raise _not_found(index)
            return
        for number, place in self._whole.of(index).items():
            if not any(start <= place <= end for start, end in spans):
                raise InputError(
                    f"message {index + 1}: the chat template writes its "
                    f"{self._whole.marked.parts[number].name} "
                    "outside {% generation %} and {% endgeneration %}, where it would not be learned"
                )

    def span(self, index: int) -> Span:
        before = self._write(self._messages[:index], prompt=True) if index else ""
        through = self._write(self._messages[: index + 1]) if index + 1 < len(self._messages) else self._text
        start = len(before) if before and self._text.startswith(before) else None
        end = len(through) if through and self._text.startswith(through) else None
        places = self._whole.of(index).values() if self._whole.text == self._text else ()
        if start is not None and end is not None and start < end and all(start <= n <= end for n in places):
            return start, end

        own = self._whole if places else self._probe(Marked(self._messages, [index], even_empty=True))
        if own.text != self._text or not (places := own.of(index).values()):
            raise _not_found(index)
        if start is None or start > min(places):
            start = self._start(index, min(places))
        if end is None or end < max(places):
            end = self._end(index, own)
        return start, end

    def _start(self, index: int, first: int) -> int:
        """Where the text after the previous message stops being the generation prompt."""
        if index:
            marked = Marked(self._messages, [index - 1], even_empty=True)
            whole, asked = self._probe(marked), self._probe(marked, index, prompt=True)
            if whole.text == self._text and (both := whole.places.keys() & asked.places.keys()):
                last = max(both, key=whole.places.__getitem__)
                if (place := whole.places[last]) <= first:
                    return place + _shared(asked.text[asked.places[last] :], self._text[place:first])
        # There is no prompt for a turn that opens the conversation. It begins where a plain answer would.
        plain = [*self._messages[:index], {"role": "assistant", "content": "a"}, *self._messages[index + 1 :]]
        if not (found := self._probe(Marked(plain, [index]))).places:
            raise _not_found(index)
        return _shared(found.text[: min(found.places.values())], self._text[:first])

    def _end(self, index: int, own: _Probe) -> int:
        """Where the text after the turn's last mark has had what closes the turn when it is the last."""
        number, place = max(own.of(index).items(), key=lambda item: item[::-1])
        alone = self._probe(own.marked, index + 1)
        if not alone.text:  # A template may refuse a conversation that ends before its user has spoken.
            asked = [{"role": "user", "content": "a"}, own.marked.messages[index]]
            alone = _Probe(own.marked, *own.marked.read(self._write(asked)))
        if number not in alone.places:
            raise _not_found(index)
        closing = alone.text[alone.places[number] :]
        following = self._next_message(index)
        if following < place:
            raise InputError(
                f"message {index + 1}: the chat template writes message {index + 2} in the middle of it; "
                "give what the assistant says after a tool's result as a message of its own"
            )
        if self._text.startswith(closing, place):
            return place + len(closing)
        length = _closed_after(closing, self._text[place:following])
        if length is None and self._messages[index].get("tool_calls"):
            raise _not_found(index)
        return place + (_shared(closing, self._text[place:following]) if length is None else length)

    def _next_message(self, index: int) -> int:
        """Where the content of the next message begins."""
        changed = list(self._messages)
        changed[index + 1] = {**changed[index + 1], "content": "\ufdd2" + changed[index + 1]["content"]}
        if not (text := self._write(changed)):
            raise _not_found(index)
        return shared_characters(text, self._text)


def _closed_after(closing: str, gap: str) -> int | None:
    """How much of `gap`, the text up to the next message's content, is a changed form of `closing`.

    A call may have gained an id, the last tag may be another, and what ends a whole conversation is gone.
    """
    ours = theirs = 0
    for tag in TAG.finditer(closing):
        if (found := gap.find(tag[0], theirs)) >= 0:
            ours, theirs = tag.end(), found + len(tag[0])
    if ours:
        same = _shared(closing[ours:], gap[theirs:])
        ours, theirs = ours + same, theirs + same
    other = re.compile(rf"[^\n]*?{_CLOSER}").match(gap, theirs)
    if other and TAG.search(closing, ours):
        return other.end()
    return theirs or None


def late_ending(write: Writer) -> str:
    """The tag with which a template closes an answer only once another message follows, if it does so."""
    roles = ("user", "assistant", "user")
    marked = Marked([{"role": role, "content": "a"} for role in roles], [1])
    (last, alone), (text, places) = (marked.read(write(marked.messages[:count])) for count in (2, 3))
    if not alone or not places or last[max(alone.values()) :]:
        return ""
    found = re.match(rf"\s*{_CLOSER}", text[max(places.values()) :])
    return found[0] if found else ""


def _not_found(index: int) -> InputError:
    return InputError(
        f"message {index + 1} cannot be found in the chat template's output; "
        "enclose the assistant's part of the template in {% generation %} and {% endgeneration %}"
    )
