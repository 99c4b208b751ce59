"""Marks in the parts of a message, which show whether and where a chat template writes each part."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

Message = dict[str, Any]

REASONING = ("reasoning_content", "thinking", "reasoning")
"""The usual names of an assistant's reasoning, in transformers' order of preference."""
TAG = re.compile(r"(<[^<>\s]+>|\[/?[A-Z][A-Z_ ]+\]|◁[^▷\s]+▷)")
"""What templates divide a text with, as in `<think>`, `<|im_end|>` and `[/INST]`."""
CALLS = "`tool_calls`"

# A mark is a number, so that it can stand for one, and so that no escaping changes it.
_FIRST, _LAST = "73051", "914682"
_MARK = re.compile(rf"{_FIRST}(\d{{7}}){_LAST}")


class Part(NamedTuple):
    """What one mark is in."""

    message: int
    name: str
    replaces: str = ""


class Marked:
    """A copy of `messages`, in which those at the indices `chosen` have marks.

    With `even_empty`, a message that has nothing to mark gets a mark as its content.
    """

    def __init__(
        self, messages: Sequence[Message], chosen: Collection[int], *, even_empty: bool = False
    ) -> None:
        self.parts: list[Part] = []
        self.messages = list(messages)
        for index in chosen:
            count = len(self.parts)
            self.messages[index] = self._message(messages[index], index)
            if even_empty and count == len(self.parts):
                self.messages[index]["content"] += self._mark(Part(index, "`content`"))

    def read(self, written: str) -> tuple[str, dict[int, int]]:
        """The text without the marks, and where each first stood in it, by its index in `parts`."""
        first, *rest = _MARK.split(written)
        pieces, length, places = [first], len(first), dict[int, int]()
        for digits, following in zip(rest[::2], rest[1::2], strict=True):
            if (number := int(digits)) < len(self.parts):
                places.setdefault(number, length)
                pieces.append(self.parts[number].replaces + following)
            else:
                pieces.append(_FIRST + digits + _LAST + following)
            length += len(pieces[-1])
        return "".join(pieces), places

    def of(self, index: int, places: Mapping[int, int]) -> dict[int, int]:
        """Those of the places that belong to one message."""
        return {number: place for number, place in places.items() if self.parts[number].message == index}

    def _mark(self, part: Part) -> str:
        self.parts.append(part)
        return f"{_FIRST}{len(self.parts) - 1:07}{_LAST}"

    def _message(self, message: Message, index: int) -> Message:
        marked = {**message, "content": self._text(message["content"], Part(index, "`content`"))}
        thoughts: dict[str, str] = {}  # One text under several names is one part.
        for key in (*REASONING, "thought", "tool_plan"):
            if isinstance(text := message.get(key), str):
                marked[key] = thoughts[text] = thoughts.get(text) or self._text(
                    text, Part(index, "reasoning")
                )
        if message.get("tool_calls"):
            marked["tool_calls"] = [self._call(call, Part(index, CALLS)) for call in message["tool_calls"]]
        return marked

    def _text(self, text: str, part: Part) -> str:
        """Marks both ends of each stretch between tags, inside its spaces: templates cut and trim there."""
        pieces = TAG.split(text)
        for number in range(0, len(pieces), 2):
            if words := pieces[number].strip():
                pieces[number] = pieces[number].replace(words, self._mark(part) + words + self._mark(part), 1)
        marked = "".join(pieces)
        if marked == text and (tags := text.strip()):
            return text.replace(tags, tags + self._mark(part), 1)
        return marked

    def _call(self, call: Mapping[str, Any], part: Part) -> dict[str, Any]:
        if isinstance(call.get("function"), Mapping):
            return {**call, "function": self._call(call["function"], part)}
        said = call.keys() & {"name", "arguments", "parameters"} or call.keys() - {"id", "type", "index"}
        return {key: self._value(item, part) if key in said else item for key, item in call.items()}

    def _value(self, value: Any, part: Part) -> Any:
        if isinstance(value, Mapping):
            return {key: self._value(item, part) for key, item in value.items()}
        if isinstance(value, list):
            return [self._value(item, part) for item in value]
        if type(value) in (int, float) and value:
            return int(self._mark(part._replace(replaces=str(value))))
        return self._text(value, part) if isinstance(value, str) else value
