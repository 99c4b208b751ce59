"""How runs of format version 2 or less turned rows into ids. Such a run resumes on the same ids.

Nothing else uses this: it repeats the beginning-of-text token, puts a tokenizer's prefix space before a
completion, knows no date, and may score only a part of a turn.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jinja2

from samebits.data.chat import NOW, ChatTemplate, Variables
from samebits.data.conversation import RowEncoder
from samebits.data.marks import Message
from samebits.data.text_rows import LAYOUT_COLUMNS, Text, Tokens
from samebits.data.text_tokens import TextCodec
from samebits.data.turns import Span, shared_characters
from samebits.errors import InputError

_MARK = "\ufdd2"
_PRECEDENCE = (
    {"messages"},
    {"prompt", "completion"},
    {"text"},
    {"conversations"},
    {"conversation"},
    {"instruction", "output"},
    {"instruction", "response"},
)


class EarlierEncoder(RowEncoder):
    retimes_midi = False

    def encode_row(self, value: Any) -> Tokens:
        if isinstance(value, dict):
            row = {key.strip().lower(): item for key, item in value.items() if item is not None}
            taken = next((columns for columns in _PRECEDENCE if columns <= row.keys()), LAYOUT_COLUMNS)
            unread = (LAYOUT_COLUMNS - taken) | ({"context"} if "input" in row else set())
            value = {key: item for key, item in row.items() if key not in unread}
        return super().encode_row(value)

    def encode_document(self, blocks: Iterable[str]) -> Iterator[list[int]]:
        return itertools.chain([self.codec().opening], self.codec().encode_stream(blocks))

    def _encode_pair(self, codec: TextCodec, row: Text) -> tuple[list[int], list[int]]:
        return codec.opening + codec.encode(row.prompt), codec.encode(row.completion)

    def _render(
        self, codec: TextCodec, messages: Sequence[Message], variables: Variables, learned: Sequence[int]
    ) -> tuple[str, list[Span]]:
        variables = {NOW: jinja2.Undefined(), "documents": jinja2.Undefined(), **variables}
        messages = codec.chat.with_arguments(messages, variables)
        text, spans = codec.chat.with_blocks(messages, variables)
        every = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        spans = spans or [_find_turn(codec.chat, text, messages, index, variables) for index in every]
        unlearned = {number for number, index in enumerate(every) if index not in learned}
        return text, [span for number, span in enumerate(spans) if number not in unlearned]


def _find_turn(
    chat: ChatTemplate, text: str, messages: Sequence[Message], index: int, variables: Variables
) -> Span:
    before = chat.attempt(messages[:index], variables, prompt=True) if index else ""
    start = len(before) if before and text.startswith(before) else None
    if start and (through := chat.attempt(messages[: index + 1], variables)) and text.startswith(through):
        return start, len(through)
    for kept in (("role", "tool_calls"), ("role",)):
        stand_in = {key: item for key, item in messages[index].items() if key in kept} | {"content": _MARK}
        upto = [*messages[:index], stand_in]
        head, found, tail = chat.attempt([*upto, *messages[index + 1 :]], variables).partition(_MARK)
        if found and text.endswith(tail):
            break
    else:
        raise InputError(f"message {index + 1} cannot be found in the chat template's output")
    last = chat.attempt(upto, variables) or chat.attempt(
        [{"role": "user", "content": "a"}, stand_in], variables
    )
    if not tail.startswith(ending := last.partition(_MARK)[2]):
        ending = re.sub(r"[^>\s]*\Z", "", ending[: shared_characters(ending, tail)])
    changed = shared_characters(head, text)
    return changed if start is None else min(start, changed), len(text) - len(tail) + len(ending)
