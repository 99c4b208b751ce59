"""A language model's data: text, prompts with completions, conversations, token ids and MIDI, as windows."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from samebits.data import midi, tables
from samebits.data.bad_rows import BadRows
from samebits.data.chat import Variables
from samebits.data.conversation import ModelError, RowEncoder
from samebits.data.earlier_rules import EarlierEncoder
from samebits.data.rows import Rows, Source, to_builtins
from samebits.data.text_buckets import Buckets, WholeRows
from samebits.data.text_files import data_files, json_rows, kind_of, text_blocks
from samebits.data.text_rows import Conversation, Text, Tokens, read_row
from samebits.data.text_tokens import TextCodec, train_tokenizer
from samebits.data.text_windows import Packer
from samebits.errors import InputError, at

_log = logging.getLogger(__name__)

_IDS_AT_ONCE = 1 << 18


@dataclasses.dataclass(frozen=True)
class TextData:
    """What `read_windows` found."""

    windows: Buckets
    rows: int
    """How many rows and MIDI files were read. Running text has none."""
    skipped: int
    has_answers: bool
    """Whether any row has an assistant's turn, a completion of a prompt, or labels beside its ids."""


def read_windows(
    source: Source,
    length: int,
    vocab_size: int,
    codec: Callable[[], TextCodec],
    *,
    whole_up_to: tuple[int, str] | None = None,
    limit: int | None = None,
    skip_bad_rows: bool = False,
    template_options: Variables | None = None,
    earlier_rules: bool = False,
) -> TextData:
    """The data in windows of `length` tokens. Reading stops when there are `limit` windows.

    With `whole_up_to`, which is a number of tokens and the name of what takes no more, a row with an answer
    is never cut: it gets a longer window, or is a bad row. `codec` is called only if there is text.
    `earlier_rules` is for resuming a run of format version 2 or less.
    """
    encoder = (EarlierEncoder if earlier_rules else RowEncoder)(codec, template_options or {}, BadRows())
    packer = Packer(length, limit)
    whole = None if whole_up_to is None else WholeRows(packer, *whole_up_to, limit)
    reader = _Reader(packer, whole, vocab_size, encoder)
    try:
        for part in reader.until_full(_parts_of(source)):
            with reader.bad_rows.row():
                reader.read(part)
    except ModelError as error:
        raise InputError(f"{source}: {error}") from None
    finally:
        windows = Buckets([packer.finish()]) if whole is None else whole.finish()
    skipped = reader.bad_rows.report(skip=skip_bad_rows)
    if not windows:
        raise InputError(f"{source}: has nothing to predict; a document needs at least two tokens")
    if packer.split_answers:
        _log.warning(
            "%s: %d examples are longer than %d tokens and were split, so some answers see only part of "
            "their prompt; without --sequence-length they stay whole",
            *(source, packer.split_answers, length),
        )
    return TextData(windows, reader.rows, skipped, reader.has_answers)


def new_tokenizer(source: Source, vocab_size: int) -> dict[str, bytes]:
    """The files of a tokenizer trained on the data, or none if it has no text."""
    # Bad rows are passed over here, and reported by `read_windows`.
    kinds = {type(row) for row in _text_rows(source)}
    if not kinds:
        return {}
    texts = (text.encode(errors="replace").decode() for row in _text_rows(source) for text in _texts_of(row))
    return train_tokenizer(texts, vocab_size, chat=Conversation in kinds)


def _parts_of(source: Source, *, quiet: bool = False) -> Sequence[Source]:
    return [source] if isinstance(source, Rows) else data_files(source, quiet=quiet)


def _rows_of(part: Source, bad_rows: BadRows) -> Iterator[tuple[str, Any]]:
    """The place and the value of each row, as JSON would give it. In memory, a string is a row of text."""
    if isinstance(part, Rows):
        return ((place, {"text": row} if isinstance(row, str) else to_builtins(row)) for place, row in part)
    if tables.is_table(part):
        return ((place, to_builtins(row)) for place, row in tables.table_rows(part))
    return json_rows(part, bad_rows)


def _text_rows(source: Source) -> Iterator[Text | Conversation]:
    bad_rows = BadRows()
    for part in _parts_of(source, quiet=True):
        with bad_rows.row():
            if isinstance(part, Rows) or (kind := kind_of(part)) in ("rows", "table"):
                for _, value in _rows_of(part, bad_rows):
                    with bad_rows.row():
                        if not isinstance(row := read_row(value)[0], Tokens):
                            yield row
            elif kind == "text":
                yield from (Text("", block) for block in text_blocks(part))


def _texts_of(row: Text | Conversation) -> list[str]:
    if isinstance(row, Text):
        return [row.prompt, row.completion]
    return [message[key] for message in row.prompt + row.completion for key in ("role", "content")]


def check_ids(ids: np.ndarray, vocab_size: int) -> np.ndarray:
    """Returns `ids` if the model has every one of them."""
    if ids.size and not 0 <= ids.min() <= ids.max() < vocab_size:
        wrong = ids.min() if ids.min() < 0 else ids.max()
        raise InputError(
            f"the id {wrong} is not one of the model's 0 to {vocab_size - 1}; use the model's own tokenizer"
        )
    return ids


def _parts(path: Path, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Each part is mapped anew, since the pages of one mapping would add up as the process's memory."""
    step = max(_IDS_AT_ONCE // max(math.prod(shape[1:]), 1), 1)
    for start in range(0, shape[0] if math.prod(shape) else 0, step):
        yield np.array(np.lib.format.open_memmap(path, "r")[start : start + step])


class _Reader:
    def __init__(self, packer: Packer, whole: WholeRows | None, vocab_size: int, encoder: RowEncoder) -> None:
        self.packer, self.whole, self.vocab_size = packer, whole, vocab_size
        self.encoder, self.bad_rows = encoder, encoder.bad_rows
        self.rows, self.has_answers = 0, False

    def until_full(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            yield item
            if self.packer.full or (self.whole is not None and self.whole.full):
                return

    def _add(self, row: Tokens) -> None:
        add = self.whole.add if row.answered and self.whole is not None else self.packer.add_document
        add(check_ids(np.asarray(row.ids), self.vocab_size), row.scored)
        self.rows += bool(len(row.ids))
        self.has_answers |= row.answered

    def read(self, path: Source) -> None:
        if isinstance(path, Rows) or (kind := kind_of(path)) in ("rows", "table"):
            for place, value in self.until_full(_rows_of(path, self.bad_rows)):
                with self.bad_rows.row(place):
                    self._add(self.encoder.encode_row(value))
        elif kind == "text":
            self.packer.add_stream(self.encoder.encode_document(text_blocks(path)))
        elif kind == "midi":
            if self.vocab_size < midi.VOCAB_SIZE:
                raise ModelError(f"MIDI needs {midi.VOCAB_SIZE} tokens, and the model has {self.vocab_size}")
            self._add(Tokens(midi.midi_sequence(path, retime=self.encoder.retimes_midi)))
        else:
            with at(path):
                self._read_array(path)

    def _read_array(self, path: Path) -> None:
        try:
            ids = np.lib.format.open_memmap(path, "r")
        except (ValueError, OSError, EOFError, SyntaxError) as error:
            raise InputError(f"is truncated, or is not a NumPy array of numbers ({error})") from None
        if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2):
            raise InputError(
                f"holds {ids.dtype} {list(ids.shape)}; ids are integers, [tokens] or [documents, tokens]"
            )
        for part in _parts(path, ids.shape):
            check_ids(part, self.vocab_size)
        if ids.ndim == 1:
            self.packer.add_stream(_parts(path, ids.shape))
            return
        for row in self.until_full(itertools.chain.from_iterable(_parts(path, ids.shape))):
            self._add(Tokens(row))
