"""Continuing each kind of prompt: text, a conversation, token ids or a MIDI file."""

import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from samebits import files
from samebits.data import midi
from samebits.data.chat import Variables, read_messages
from samebits.data.text import check_ids
from samebits.errors import InputError, at
from samebits.models.base import LanguageModel
from samebits.models.text_settings import TextSettings
from samebits.tasks.language.decoding import Sampling, continuation
from samebits.tasks.language.task import codec_of


def continue_prompt(
    model: LanguageModel,
    prompt: Any,
    max_tokens: int,
    sampling: Sampling,
    *,
    chat: bool,
    variables: Variables,
    stop: set[int] | None,
    out: files.PathLike | None,
) -> Any:
    """See `samebits.generate`."""
    if isinstance(prompt, os.PathLike) or (isinstance(prompt, str) and model.plays_music):
        return _continue_midi(model, Path(prompt), out, max_tokens, sampling, stop)
    if out is not None:
        raise InputError("`out` is for a MIDI prompt to Aria; other results are returned, so leave it out")
    has_messages = isinstance(prompt, list | tuple) and any(isinstance(item, Mapping) for item in prompt)
    if isinstance(prompt, str) or has_messages:
        return _continue_text(
            model, prompt, variables if chat or has_messages else None, max_tokens, sampling, stop
        )
    if chat:
        raise InputError("`chat` needs text or messages as the prompt, not token ids")
    try:
        ids = [operator.index(item) for item in prompt]  # type: ignore[arg-type]
    except TypeError:
        raise InputError(f"the prompt has to be text or one list of token ids, not {prompt!r:.60}") from None
    with at("the prompt"):
        check_ids(np.array(ids), model.vocab_size)
    return list(
        continuation(model, ids, max_tokens, sampling, stop=_end_ids(model) if stop is None else stop)
    )


def _end_ids(model: LanguageModel) -> set[int]:
    own = getattr(model.config, "eos_token_id", None)
    return {*TextSettings.of(model).ends, *([] if own is None else [own])}


def _continue_text(
    model: LanguageModel,
    prompt: Any,
    variables: Variables | None,
    max_tokens: int,
    sampling: Sampling,
    stop: set[int] | None,
) -> str:
    """With `variables`, even none, the prompt goes through the chat template."""
    codec = codec_of(model)
    if variables is not None:
        messages = read_messages([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt)
        ids = codec.encode(codec.chat_for(variables).prompt(messages, variables))
    else:
        # With nothing to go on, the model starts as it does after the end of a document.
        ids = codec.encode_prompt(prompt) or codec.ending
    if stop is None:
        stop = _end_ids(model)
    known = np.ones(codec.size, bool)  # A padded table has ids that stand for no text.
    new = list(continuation(model, ids, max_tokens, sampling, stop=stop, allowed=lambda _: known))
    # Some decoders drop the space that starts a text, so the new ids are decoded after the old.
    before, whole = codec.tokenizer.decode(ids), codec.tokenizer.decode(ids + new)
    return whole[len(before) :] if whole.startswith(before) else codec.tokenizer.decode(new)


def _continue_midi(
    model: LanguageModel,
    prompt: Path,
    out: files.PathLike | None,
    max_tokens: int,
    sampling: Sampling,
    stop: set[int] | None,
) -> Path:
    if not model.plays_music:
        raise InputError(
            f"{prompt}: a file is a prompt only for Aria, with its {midi.VOCAB_SIZE} MIDI tokens"
        )
    piece = midi.midi_sequence(prompt)[:-1]
    if out is None:
        raise InputError("the continued piece needs a place; name a .mid file with --out")
    out = files.as_path(out, "out")
    if out.is_dir() or (out.exists() and out.samefile(prompt)):
        raise InputError(f"{out}: is {'a folder' if out.is_dir() else 'the prompt'}; name a new .mid file")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{out}: cannot be written ({error.strerror}); choose another place") from None
    context = _last_notes(piece, max(model.max_positions - max_tokens, model.max_positions // 2))

    def allowed(ids: Sequence[int]) -> np.ndarray:
        mask = midi.allowed_next(ids)
        mask[midi.END] &= len(ids) > len(context)  # A finished piece is a prompt too.
        return mask

    stop = {midi.END, *(stop or ())}
    midi.write_midi(
        [*piece, *continuation(model, context, max_tokens, sampling, stop=stop, allowed=allowed)], out
    )
    return out


def _last_notes(piece: list[int], room: int) -> list[int]:
    """The piece's opening tokens, and as many whole notes from its end as fit in `room` tokens."""
    opening = piece.index(midi.START) + 1
    start = max(opening, len(piece) - room + opening)
    while start < len(piece) and not midi.allowed_next(piece[start - 2 : start])[midi.NEXT_SEGMENT]:
        start += 1
    return piece[:opening] + piece[start:]
