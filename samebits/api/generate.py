"""`generate` and `sample`: text that a language model writes."""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from samebits import files, output, schema
from samebits.data.chat import read_template_options
from samebits.errors import InputError, check_count, check_type
from samebits.models.base import LanguageModel
from samebits.storage.sources import ModelLike, as_model
from samebits.tasks.language import decoding, own_text, prompts
from samebits.tasks.options import DataOptions
from samebits.tasks.setup import configure


def generate(
    model: ModelLike,
    prompt: str | files.PathLike | Sequence[int] | np.ndarray | Sequence[Mapping[str, Any]],
    *,
    max_tokens: int = 64,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    tokenizer: files.PathLike | None = None,
    chat: bool = False,
    stop: Iterable[int] | None = None,
    out: files.PathLike | None = None,
    template_options: Sequence[str] = (),
) -> Any:
    """Continues a prompt with a language model, in JAX.

    Decoding is greedy unless `temperature`, `top_k` or `top_p` is given.

    The sampling settings in `generation_config.json` are not used. An export is read back, and runs in JAX
    too.

    Args:
        model: A language model, a hub id, a checkpoint, a run or an export.
        prompt: Text, token ids, a list of chat messages or, for Aria, the path of a MIDI file.
        max_tokens: The most tokens to add.
        temperature: Divides the logits. The default is 1 with `top_k` or `top_p`.
        top_k: Draw from only this many of the likeliest tokens.
        top_p: Draw from only the likeliest tokens whose probabilities add up to this.
        seed: The same seed gives the same tokens.
        tokenizer: A tokenizer.json, or a folder or hub id that has one, for a model without its own.
        chat: Put a text prompt through the chat template, as a user's message.
        stop: Ids before which to end. The default is the model's end-of-text tokens.
        out: For a MIDI prompt, the file that gets the prompt's notes and the new ones.
        template_options: Variables for the chat template, each as in `enable_thinking=false`.

    Returns:
        The new text for text or messages, a list of the new ids for ids, and `out` for a MIDI file.

    Raises:
        InputError: If the model is not a language model, or the prompt does not fit it.
        RunError: If the model's logits are not finite.
    """
    check_count("max_tokens", max_tokens)
    check_type("stop", stop, Iterable | None, "a list of token ids")
    if temperature is None:
        temperature = 0.0 if top_k is None and top_p is None else 1.0
    settings = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    plain = {name: x.item() if isinstance(x, np.generic) else x for name, x in settings.items()}
    sampling = schema.build(decoding.Sampling, plain)
    model = as_model(model)
    if not isinstance(model, LanguageModel):
        raise InputError(f"a {model.family} model hears speech, and cannot continue a prompt; use `eval`")
    if tokenizer is not None:
        check_type("tokenizer", tokenizer, str | os.PathLike, "a path or a hub id")
        configure(model := nnx.clone(model), None, DataOptions(tokenizer=os.fspath(tokenizer)))
    ends = None if stop is None else set(stop)
    return prompts.continue_prompt(
        model,
        prompt,
        max_tokens,
        sampling,
        chat=chat,
        variables=read_template_options(template_options),
        stop=ends,
        out=out,
    )


def sample(
    model: ModelLike, out: files.PathLike, *, sequences: int = 256, length: int = 256, seed: int = 0
) -> Path:
    """Lets a language model write token ids to calibrate and distil on, for when you have no data.

    Each sequence starts from a uniformly random token, and goes on at temperature 1 (Liu et al., 2023).

    Args:
        model: A language model, a hub id, a checkpoint, a run or an export.
        out: A new `.npy` file. It gets ids `[sequences, length]`, which `data` takes.
        sequences: How many to write.
        length: The tokens in each.
        seed: The same seed gives the same ids.

    Returns:
        The path of the file.

    Raises:
        InputError: If `out` exists, or the model is not a language model or takes no sequence that long.
        RunError: If the model's logits are not finite.
    """
    out = files.as_path(out, "out")
    if out.suffix != ".npy" or out.exists() or not out.parent.is_dir():
        raise InputError(f"{out}: has to be a new .npy file in an existing folder; choose another --out")
    for name, value in {"sequences": sequences, "length": length, "seed": seed}.items():
        check_type(name, value, int, "a whole number")
    model = as_model(model)
    if not isinstance(model, LanguageModel):
        raise InputError(
            f"a {model.family} model writes no text of its own; any speech will do for distillation"
        )
    if sequences < 1 or seed < 0 or not 2 <= length <= model.max_positions:
        raise InputError(
            f"it takes 1 or more sequences of 2 to {model.max_positions} tokens, and a seed from 0"
        )
    np.save(buffer := io.BytesIO(), own_text.from_random_tokens(model, sequences, length, seed))
    output.write_whole(out, buffer.getvalue())
    return out
