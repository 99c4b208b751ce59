"""The one step from a row of text or a conversation to its ids, and to which of them are scored."""

import itertools
from collections.abc import Callable

import numpy as np

from samebits.data.bad_rows import BadRows
from samebits.data.chat import DATE, Variables, is_learned
from samebits.data.text_rows import Conversation, Row, Text, Tokens
from samebits.data.text_tokens import TextCodec
from samebits.errors import InputError


class ModelError(Exception):
    """Carries an `InputError` that is the model's fault past the collection of bad rows."""


class RowEncoder:
    """`codec` is called only for a row that has text. `variables` are for the chat template."""

    def __init__(self, codec: Callable[[], TextCodec], variables: Variables, bad_rows: BadRows) -> None:
        self._codec, self._variables, self._bad_rows = codec, variables, bad_rows

    def codec(self, *, chat: bool = False) -> TextCodec:
        try:
            codec = self._codec()
            _ = codec.ending, chat and codec.chats
        except InputError as error:
            raise ModelError(error) from None
        return codec

    def encode(self, row: Row) -> Tokens:
        if isinstance(row, Tokens):
            return row
        if isinstance(row, Text):
            return self._text(row)
        if row.as_text is not None and not self.codec().templates:
            return self._text(row.as_text)
        return self._conversation(row)

    def _text(self, row: Text) -> Tokens:
        if not row.prompt:
            self._bad_rows.note_text(row.completion)
        if not row.completion:
            return Tokens([])
        # The two are encoded apart, so that the prompt has the tokens that it has when it is used alone.
        codec = self.codec()
        prompt, completion = codec.opening + codec.encode(row.prompt), codec.encode(row.completion)
        ids = prompt + completion + (codec.ending if completion[-1:] != codec.ending else [])
        return Tokens(ids, np.arange(len(ids)) >= len(prompt), answered=bool(row.prompt))

    def _conversation(self, row: Conversation) -> Tokens:
        codec, variables = self.codec(chat=True), {**self._variables, **row.variables}
        chat = codec.chat_for(variables)
        unused = variables.keys() - chat.variables - ({DATE} if codec.reads_date else set())
        self._bad_rows.note_unused(f"{name} (by the chat template)" for name in unused)
        text, spans = chat.render(row.prompt + row.completion, variables)
        given = sum(message["role"] == "assistant" for message in row.prompt)
        learned = [is_learned(message) for message in row.completion if message["role"] == "assistant"]
        spans = spans[given:]
        if not all(learned):
            if len(spans) != len(learned):
                raise InputError(
                    "`weight` cannot be honoured: the chat template does not mark each turn once"
                )
            spans = list(itertools.compress(spans, learned))
        ids, scored = codec.encode_spans(text, spans)
        if not scored[1:].any():
            raise InputError("the conversation has no assistant turn to learn from")
        return Tokens(ids, scored, answered=True)
