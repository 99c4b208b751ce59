"""The one step from a row of text or a conversation to its ids, and to which of them are scored."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from samebits.data.bad_rows import BadRows
from samebits.data.chat import DATE, Variables, is_learned
from samebits.data.marks import Message
from samebits.data.text_rows import Conversation, Text, Tokens, read_row
from samebits.data.text_tokens import TextCodec
from samebits.data.turns import Span
from samebits.errors import InputError

_log = logging.getLogger(__name__)


class ModelError(Exception):
    """Carries an `InputError` that is the model's fault past the collection of bad rows."""


class RowEncoder:
    """Turns a row into token ids, and says which of them are scored.

    `codec` is called only for a row that has text. `variables` are for the chat template.
    """

    retimes_midi = True

    def __init__(self, codec: Callable[[], TextCodec], variables: Variables, bad_rows: BadRows) -> None:
        self._codec, self._variables, self.bad_rows = codec, variables, bad_rows
        self._forgets = False

    def codec(self, *, chat: bool = False) -> TextCodec:
        try:
            codec = self._codec()
            _ = codec.ending, chat and codec.chats
        except InputError as error:
            raise ModelError(error) from None
        return codec

    def encode_document(self, blocks: Iterable[str]) -> Iterator[list[int]]:
        """The ids of a file of plain text, in parts."""
        return self.codec().encode_document(blocks)

    def encode_row(self, value: Any) -> Tokens:
        """`value` is a row in any layout, as JSON would give it."""
        row, unused = read_row(value)
        self.bad_rows.note_unused(unused)
        if isinstance(row, Tokens):
            return row
        if isinstance(row, Text):
            return self._text(row)
        if row.as_text is not None and not self.codec().templates:
            return self._text(row.as_text)
        return self._conversation(row)

    def _text(self, row: Text) -> Tokens:
        if not row.prompt:
            self.bad_rows.note_text(row.completion)
        if not row.completion:
            return Tokens([])
        codec = self.codec()
        prompt, completion = self._encode_pair(codec, row)
        ids = prompt + completion + (codec.ending if completion[-1:] != codec.ending else [])
        return Tokens(ids, np.arange(len(ids)) >= len(prompt), answered=bool(row.prompt))

    def _encode_pair(self, codec: TextCodec, row: Text) -> tuple[list[int], list[int]]:
        """The prompt has the tokens that it has when it is used alone."""
        if row.prompt:
            return codec.encode_prompt(row.prompt), codec.encode_after(row.prompt, row.completion)
        ids = codec.encode_prompt(row.completion)
        return ids[: len(codec.opening)], ids[len(codec.opening) :]

    def _conversation(self, row: Conversation) -> Tokens:
        codec, messages = self.codec(chat=True), row.prompt + row.completion
        learned = [
            index
            for index, message in enumerate(row.completion, start=len(row.prompt))
            if message["role"] == "assistant" and is_learned(message)
        ]
        text, spans = self._render(codec, messages, {**self._variables, **row.variables}, learned)
        ids, scored = codec.encode_spans(text, spans)
        if not scored[1:].any():
            raise InputError("the conversation has no assistant turn to learn from")
        return Tokens(ids, scored, answered=True)

    def _render(
        self, codec: TextCodec, messages: Sequence[Message], variables: Variables, learned: Sequence[int]
    ) -> tuple[str, list[Span]]:
        chat = codec.chat_for(variables)
        unused = variables.keys() - chat.variables - ({DATE} if codec.reads_date else set())
        self.bad_rows.note_unused(f"{name} (by the chat template)" for name in unused)
        return chat.render(messages, variables, learned, self._note_forgetting)

    def _note_forgetting(self) -> None:
        if not self._forgets:
            _log.warning(
                "The chat template drops the reasoning of earlier turns, as it does when the model runs, so "
                "that reasoning is not scored. To learn it too, add a row that ends with each such turn."
            )
        self._forgets = True
