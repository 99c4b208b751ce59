"""The settings that say how data becomes batches."""

import dataclasses
from typing import Literal

from samebits import schema
from samebits.errors import InputError


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How files become batches, for training, evaluation and verification alike."""

    batch_size: int | None = None
    """Examples in one pass. The default is 2 recordings or windows, 4 sequences, or conversations of about
    1,024 tokens in all."""
    sequence_length: int | None = None
    """Cut the data into sequences of this many tokens. Without it, conversations and prompts with their
    completions stay whole, and other text is cut at 256."""
    tokenizer: str | None = None
    """A tokenizer.json, or a folder or hub id that has one, for a language model without its own."""
    head_from: str | None = None
    """A checkpoint that lends its head and tokenizer, frozen, to a speech encoder without them."""
    language: str | None = None
    """Whisper's language, such as `de` or `german`. The default is each row's, then the model's own, then
    the one that it plainly hears, then English."""
    task: Literal["transcribe", "translate"] | None = None
    """Whisper's task. The default is each row's, then the model's own, then `transcribe`."""
    max_examples: int | None = None
    """Use only this many recordings or sequences, from the start of the data."""
    skip_bad_rows: bool = False
    """Leave out rows of the data that cannot be used, and count them, instead of stopping."""
    normalize_text: bool = False
    """Respell transcripts as the speech model writes: in its letter case, without marks that it lacks."""
    template_options: tuple[str, ...] = ()
    """Variables for the chat template, each as in `enable_thinking=false`."""

    def __post_init__(self) -> None:
        schema.check_positive(self, "batch_size", "sequence_length", "max_examples")


def as_options(options: DataOptions | None) -> DataOptions:
    """Checks the `options` argument of a public function."""
    if options is None:
        return DataOptions()
    if not isinstance(options, DataOptions):
        raise InputError(f"options is a {type(options).__name__}; give a samebits.DataOptions")
    plain = schema.plain_fields(schema.select(DataOptions, options))
    return schema.build(DataOptions, plain)
