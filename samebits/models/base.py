"""What training, evaluation and the targets may assume of a model."""

import dataclasses
import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from flax import nnx
from jax import Array

from samebits.data.entries import Directions
from samebits.data.speech import train_transcript_tokenizer
from samebits.data.transcript_style import unknown_characters
from samebits.errors import InputError
from samebits.layers.apply import apply_recipe, recipe_of
from samebits.layers.basic import matmul
from samebits.layers.chains import Chain
from samebits.layers.site import Site
from samebits.layers.slots import initialize, slots
from samebits.layers.weight import Weight
from samebits.models.assets import Assets
from samebits.models.carried import Carried


@dataclasses.dataclass(frozen=True, kw_only=True)
class Origin:
    """Where a model's weights began. It is carried through runs and exports."""

    source: str | None = None
    """The hub id or the absolute path of the float checkpoint, if there was one."""
    sha256: str | None = None
    """Of the weight files that were first read."""
    head_sha256: str | None = None
    """Of a speech model's values outside its encoder, which shows whether they have been trained."""
    deployed: str | None = dataclasses.field(default=None, compare=False)
    """The absolute path of the export or deployed model that was last read, which no export may replace."""


def call(function: Callable[..., Any], batch: Any) -> Any:
    """Calls `function` on a batch, which is one argument, a tuple of arguments or a dict of keyword ones."""
    if isinstance(batch, Mapping):
        return function(**batch)
    return function(*batch) if isinstance(batch, tuple) else function(batch)


class Model(nnx.Module):
    """`Family(config)` declares the weights, without values; `Family.random(config)` also fills them."""

    family: ClassVar[str]
    config_type: ClassVar[type]
    modality: ClassVar[Literal["language", "speech"]]
    table_damping: ClassVar[float] = 0.0
    """What calibration adds to the damping of a tied table. It is rounded for the head, and the more freely
    its rows make up for errors there, the further they move from what is looked up."""

    def __init__(self, config: Any) -> None:
        self.config = config
        self.assets = Assets()
        self.carried = Carried()
        self.origin = Origin()

    @classmethod
    def random(cls, config: Any, seed: int = 0) -> Self:
        model = cls(config)
        initialize(model, seed)
        model.eval()
        return model

    def folds(self) -> dict[str, list[tuple[Weight, Weight]]]:
        """The folds that a recipe may name, each as pairs of a matrix and the scale that it absorbs."""
        return {}

    def chains(self) -> list[Chain]:
        """Where equalization can move a layer's input outliers into its weights, with no new operation."""
        return []

    def other_operands(self) -> list[Site]:
        """The sites on queries and keys, and on any product's input that is not its layer's `input`."""
        return []

    def ease_rounding(self, paths: Collection[str], batches: Sequence[Any]) -> None:
        """Changes the float weights, but no prediction, so that those at `paths` lose less to rounding."""

    def predict(self, batch: Any) -> Any:
        """Runs the model on a batch of its plain inputs, as calibration does."""
        return call(self, batch)

    def options(self) -> dict[str, Any]:
        """The `language` and `task` that `set_options` last set."""
        return {"language": None, "task": None}

    def set_options(self, *, language: str | None, task: str | None, train_batch_norm: bool) -> None:
        """Applies a user's settings; None changes nothing. One that the family lacks is an error."""
        for name, value in (("language", language), ("task", task), ("train-batch-norm", train_batch_norm)):
            if value:
                raise InputError(f"--{name} means nothing for a {self.modality} model; leave it out")

    @property
    def has_head(self) -> bool:
        """False for a speech encoder that was deployed without its head."""
        return True

    def head_paths(self) -> list[str]:
        """The weights that an export may leave behind, since the application has its own copy of them."""
        return []

    def head_modules(self) -> list[str]:
        """Patterns that name all of `head_paths`."""
        return sorted({path.partition(".")[0] for path in self.head_paths()})

    def mark_head_untrained(self) -> None:
        """Records the head's present values as those that `head_has_changed` compares with."""

    def head_has_changed(self) -> bool:
        """Whether leaving the head out of an export would lose training or quantization."""
        return False

    def take_head(self, donor: Self) -> None:
        """Gives a model without a head a frozen copy of the donor's, and its tokenizer."""
        raise NotImplementedError


class LanguageModel(Model):
    """A causal model of token ids."""

    modality = "language"

    @property
    def plays_music(self) -> bool:
        """Whether its tokens are those of MIDI files, not of text."""
        return False

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def max_positions(self) -> int:
        raise NotImplementedError

    def hidden(self, ids: Array, segments: Array | None = None) -> Array:
        """`[batch, time] -> [batch, time, width]`, after the last norm.

        Each run of equal values in `segments: [batch, time]` is a document of its own; 0 marks padding.
        """
        raise NotImplementedError

    def head_matrix(self) -> Array:
        """The output head `[vocab, width]`, quantized. It is separate so that chunked losses get it once."""
        raise NotImplementedError

    def project(self, hidden: Array, head: Array) -> Array:
        """Logits `[..., vocab]` of `hidden: [..., width]` under `head_matrix()`."""
        return matmul(hidden, head)

    def __call__(self, ids: Array, segments: Array | None = None) -> Array:
        """`[batch, time] -> [batch, time, vocab]`."""
        return self.project(self.hidden(ids, segments), self.head_matrix())

    def new_cache(self, batch: int, capacity: int) -> Any:
        """An empty pytree of fixed shapes with room for `capacity` tokens."""
        raise NotImplementedError

    def extend(self, ids: Array, cache: Any) -> tuple[Array, Any]:
        """Logits `[batch, time, vocab]` of `ids: [batch, time]` after those cached, and the new cache."""
        raise NotImplementedError


class Draws(NamedTuple):
    """Random transcripts of a batch. Each array begins with the axes `[draws, batch]`."""

    tokens: Array
    counts: Array
    starts: Array
    """The frame at which each token was emitted."""


class SpeechModel(Model):
    """An `encoder` of features and, unless it was deployed without one, a head that turns states into text.

    Every weight whose path is not under `encoder.` belongs to the head. In the head's methods, `states` is
    `[batch, frames', width]`, `lengths: [batch]` counts its real frames, `tokens: [batch, n]` is padded on
    the right with zeros, and `counts: [batch]` counts the real tokens.
    """

    modality = "speech"
    sample_rate: ClassVar[int] = 16_000
    without_head: ClassVar[Mapping[str, Any]]
    """The fields of the config that make it a bare encoder."""
    sums_alignments: ClassVar[bool] = False
    """True if many alignments with the frames give one transcript, as under CTC or a transducer.

    A token that comes a frame late then changes no word, so such models are compared through `draw`.
    """

    @property
    def has_head(self) -> bool:
        raise NotImplementedError

    @property
    def writes_text(self) -> bool:
        """Whether it has both a head and a tokenizer."""
        return self.has_head and "tokenizer.json" in self.assets

    @property
    def writes_times(self) -> bool:
        """Whether its transcripts can have timestamps, as Whisper's can."""
        return False

    @property
    def window(self) -> int | None:
        """The number of feature frames in every input, or None if the model takes any number."""
        return None

    @property
    def padded_to(self) -> int | None:
        """If it encodes any number of frames in pieces whose padding it hears: the frames in a piece."""
        return None

    def hear_padding(self, frames: int | None) -> None:
        """Sets `padded_to`. A model with a `window` stays as it is."""

    @property
    def max_tokens(self) -> int | None:
        """The longest result of `tokenize` that the head can take."""
        return None

    @property
    def head_reads_tokens(self) -> bool:
        """Whether `logits` depends on the transcript."""
        return self.has_head

    def features(self, audio: np.ndarray) -> np.ndarray:
        """Mono float32 samples to `[frames, mels]`, 100 frames a second, padded to `window` if set."""
        raise NotImplementedError

    def encode(self, features: Array, lengths: Array | None = None) -> Array:
        """`[batch, frames, mels] -> [batch, frames', width]`. `lengths: [batch]` counts the real frames."""
        raise NotImplementedError

    def encoded_lengths(self, lengths: Array) -> Array:
        """The real frames of `encode`'s result, from those of its input."""
        raise NotImplementedError

    def check_directions(self, directions: Directions) -> None:
        """Refuses a row's language or task, if the model would have to be told it and cannot be."""

    def adopt_directions(self, directions: Directions) -> None:
        """Makes them the model's own, if it takes any."""

    @property
    def lacks_language(self) -> bool:
        """Whether it takes a language, and has been given none."""
        return False

    def detect_language(self, states: Array, logits: Callable[[np.ndarray], Any] | None = None) -> str | None:
        """The code of a language that it plainly hears in all of these states.

        `logits(tokens)` may stand in for the head, unless it gives None.
        """
        return None

    def tokenize(self, text: str, directions: Directions | None = None) -> list[int]:
        """The `tokens` of a transcript, with any special ones."""
        raise NotImplementedError

    def unknown_characters(self, text: str) -> list[str]:
        """Those of a transcript for which `tokenize` has only the unknown token."""
        return unknown_characters(self.assets.tokenizer, text)

    def new_tokenizer(self, texts: Sequence[str]) -> bytes:
        """The `tokenizer.json` of a BPE trained on these transcripts, for a model with random weights.

        The last id is left free for the blank.
        """
        return train_transcript_tokenizer(texts, self.config.vocab_size - 1)

    def min_frames(self, tokens: Sequence[int]) -> int:
        """The fewest encoded frames that can carry these tokens."""
        return 0

    def detokenize(self, tokens: Sequence[int]) -> str:
        raise NotImplementedError

    def greedy(self, states: Array, lengths: Array, directions: Sequence[Directions] = ()) -> list[list[int]]:
        """The best tokens of each row, in the form of `tokenize`. It compiles what it needs itself.

        `directions` are those of the first rows, where they have their own.
        """
        raise NotImplementedError

    def token_times(self, states: Array, lengths: Array) -> list[list[tuple[int, float, float]]] | None:
        """Each row's greedy tokens with their starts and ends in seconds, if its frames tell them."""
        return None

    def task_loss(self, states: Array, lengths: Array, tokens: Array, counts: Array) -> tuple[Array, Array]:
        """Each row's negative log-likelihood of its transcript, and the number of tokens that it scores."""
        raise NotImplementedError

    def logits(self, states: Array, lengths: Array, tokens: Array, counts: Array) -> tuple[Array, Array]:
        """The head's logits `[batch, ..., classes]` on these transcripts, and the mask of real ones."""
        raise NotImplementedError

    def draw(self, states: Array, lengths: Array, key: Array) -> Draws:
        """Transcripts drawn from the model's own distribution, if it `sums_alignments`."""
        raise NotImplementedError

    def drawn_losses(self, states: Array, lengths: Array, draws: Draws) -> Array:
        """`[draws, batch]`: the negative log-probability that `draw` gives each of these transcripts."""
        raise NotImplementedError

    def predict(self, batch: Any) -> Any:
        """The encoder's states or, if the batch has `tokens`, the result of `logits`."""
        if not (isinstance(batch, Mapping) and "tokens" in batch):
            return call(self.encode, batch)
        states = self.encode(batch["features"], batch["lengths"])
        return self.logits(states, self.encoded_lengths(batch["lengths"]), batch["tokens"], batch["counts"])

    def attach_head(self, donor: Self) -> None:
        """Makes the donor's head modules and their config this model's, after checking that they fit."""
        raise NotImplementedError

    def take_head(self, donor: Self) -> None:
        self.attach_head(nnx.clone(donor))
        self.assets = self.assets.updated(donor.assets)
        by_path = slots(self)
        head = {path: by_path[path].encoded() for path in self.head_paths() if not by_path[path].is_alias}
        for path, encoded in head.items():
            by_path[path].weight.reset()
            by_path[path].set_unquantized(encoded.decode())
        recipe = recipe_of(self)
        apply_recipe(
            self, dataclasses.replace(recipe, frozen=(*recipe.frozen, *self.head_modules())), state="keep"
        )
        self.mark_head_untrained()

    def head_paths(self) -> list[str]:
        return [path for path in slots(self) if not path.startswith("encoder.")]

    def head_sha256(self) -> str:
        digest, by_path = hashlib.sha256(), slots(self)
        for path in self.head_paths():
            if not by_path[path].is_alias:
                digest.update(np.ascontiguousarray(by_path[path].value()).data)
        return digest.hexdigest()

    def mark_head_untrained(self) -> None:
        self.origin = dataclasses.replace(self.origin, head_sha256=self.head_sha256())

    def head_has_changed(self) -> bool:
        return self.has_head and self.origin.head_sha256 not in (None, self.head_sha256())
