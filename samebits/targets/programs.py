"""The graphs that clients expect, as short functions over a model. More than one target writes each."""

import dataclasses
import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from samebits.errors import InputError
from samebits.graph.tracing import Arrays, Input, Program
from samebits.layers.attention import GrowingCache, KVCache
from samebits.layers.operations import log_softmax
from samebits.models.base import LanguageModel, SpeechModel
from samebits.models.conformer import Conformer
from samebits.models.whisper import Whisper
from samebits.targets.record import Argument, Record

FEATURES, STATES = "input_features", "last_hidden_state"


def arguments_of(model: nnx.Module, example: Any, *, free: bool = True) -> tuple[Argument, ...]:
    """The inputs of a user's own model, from one array, a tuple of arrays or a dict of them.

    A built-in family has no example, and so gets none.
    """
    if example is None:
        return ()
    if isinstance(example, Mapping):
        given = dict(example)
    else:
        values = example if isinstance(example, tuple | list) else (example,)
        named = (p.name for p in inspect.signature(model).parameters.values() if p.kind < p.VAR_POSITIONAL)
        given = {next(named, f"input_{number}"): value for number, value in enumerate(values)}
    if not given or not all(isinstance(value, np.ndarray | np.generic | Array) for value in given.values()):
        raise InputError(
            "example has to be an array, or a tuple or a dict of arrays: what the model is called with"
        )
    batch = next((x.shape[0] for x in given.values() if x.ndim), None)
    return tuple(
        Argument(
            name,
            ("batch", *x.shape[1:]) if free and x.shape[:1] == (batch,) else x.shape,
            "float32" if x.dtype.name in ("float64", "bfloat16") else x.dtype.name,
            isinstance(example, Mapping),
            _range_of(np.asarray(x, np.float64)),
        )
        for name, x in given.items()
    )


def _range_of(values: np.ndarray) -> tuple[float, float] | None:
    """None for an example that only shows a shape, as one of zeros does."""
    finite = values[np.isfinite(values)]
    return (float(finite.min()), float(finite.max())) if finite.size and np.ptp(finite) else None


def own_model(arguments: Sequence[Argument]) -> Program:
    """The program that calls a user's own model.

    The result is `output`. A tuple's parts are `output_0` and so on, and a dict's keep their names.
    """

    def function(model: Any, inputs: Arrays) -> Arrays:
        try:
            result = model(**inputs) if arguments[0].keyword else model(*(inputs[x.name] for x in arguments))
        except (TypeError, ValueError, IndexError) as error:
            shapes = ", ".join(f"{x.name} {list(x.shape)}" for x in arguments)
            raise InputError(
                f"{_users_line(error)}the model cannot be called with {shapes} under a trace, where arrays "
                f"have no values and the batch has no fixed size: {str(error).splitlines()[0]}"
            ) from error
        parts = jax.tree.leaves_with_path(result)
        names = (jax.tree_util.keystr(path, simple=True, separator="_") for path, _ in parts)
        prefix = [] if isinstance(result, Mapping) else ["output"]
        return {"_".join(filter(None, [*prefix, name])): x for name, (_, x) in zip(names, parts, strict=True)}

    return Program(function, {x.name: Input(x.shape, x.dtype) for x in arguments})


def _users_line(error: Exception) -> str:
    ours = ("flax", "jax", "numpy", "samebits")
    lines = [
        f"{frame.f_code.co_filename}:{line}: "
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ours
    ]
    return lines[-1] if lines else ""


def nemo_encoder(model: Conformer) -> Program:
    """A Conformer's encoder as NeMo exports it.

    NeMo's names and channels-first layout. A CTC model also gives `logprobs: [batch, frames', vocab]`.
    """

    def function(model: Conformer, inputs: Arrays) -> Arrays:
        model.hear_padding(None)  # A program gets a copy of the model, and this graph masks by `length`.
        states = model.encode(inputs["audio_signal"].swapaxes(1, 2), inputs["length"])
        ctc = {"logprobs": log_softmax(model.ctc_head(states))} if model.config.head == "ctc" else {}
        return ctc | {
            "outputs": states.swapaxes(1, 2),
            "encoded_lengths": model.encoded_lengths(inputs["length"]),
        }

    features = Input(("batch", model.config.num_mel_bins, model.window or "frames"))
    return Program(function, {"audio_signal": features, "length": Input(["batch"], np.int64)})


def whisper_encoder(model: Whisper) -> Program:
    def function(model: Whisper, inputs: Arrays) -> Arrays:
        return {STATES: model.encode(inputs[FEATURES].swapaxes(1, 2))}

    return Program(function, {FEATURES: Input(("batch", model.config.num_mel_bins, model.window))})


_ENCODERS: dict[str, Callable[[Any], Program]] = {"conformer": nemo_encoder, "whisper": whisper_encoder}


def first_graph(model: nnx.Module, arguments: tuple[Argument, ...]) -> tuple[Program, Record]:
    """A speech model's encoder, with any CTC head; or else a user's own model, which takes `arguments`."""
    if not isinstance(model, SpeechModel):
        return own_model(arguments), Record.of_own(model, arguments)
    left_out = model.without_head if model.head_reads_tokens else {}
    return _ENCODERS[model.family](model), Record.of(model, **left_out)


@dataclasses.dataclass(frozen=True)
class Caches:
    """A model's caches as a graph's inputs and outputs, with the batch first."""

    empty: Sequence[Any]
    """Each layer's cache, by its shapes alone."""
    name: Callable[[str, int, str], str]
    """From `past` or `present`, a tensor's layer, and its part: `key`, `value`, `conv` or `recurrent`."""
    attention: Any = GrowingCache
    """The class of an attention layer's cache in the graph."""
    key_dtype: Any = np.float32
    """Of the graph's keys and values."""
    channels_last: bool = False
    """Whether a convolution's state is `[batch, taps, channels]`, as in the model, and not transposed."""

    @classmethod
    def of(cls, model: LanguageModel, name: Callable[[str, int, str], str]) -> "Caches":
        return cls(jax.eval_shape(lambda: model.new_cache(1, 1)), name)

    def _shapes(self, past: int | str = "") -> dict[tuple[int, str], tuple[int | str, ...]]:
        shapes: dict[tuple[int, str], tuple[int | str, ...]] = {}
        for layer, cache in enumerate(self.empty):
            if isinstance(cache, KVCache):
                heads, size = cache.keys.shape[2:]
                shapes |= {(layer, part): (heads, past, size) for part in ("key", "value")}
            else:
                shapes |= {
                    (layer, "conv"): cache.conv.shape[1:] if self.channels_last else cache.conv.shape[:0:-1],
                    (layer, "recurrent"): cache.recurrent.shape[1:],
                }
        return shapes

    @property
    def grow(self) -> bool:
        return any(isinstance(cache, KVCache) for cache in self.empty)

    def inputs(self, batch: int | str, past: int | str = "past_sequence") -> dict[str, Input]:
        shapes = self._shapes(past).items()
        return {self.name("past", *key): Input((batch, *shape), self._dtype(*key)) for key, shape in shapes}

    def _dtype(self, layer: int, part: str) -> Any:
        return self.key_dtype if part in ("key", "value") else np.float32

    def _turned(self, conv: Array) -> Array:
        return conv if self.channels_last else conv.swapaxes(1, 2)

    def states(self) -> dict[str, str]:
        return {self.name("past", *key): self.name("present", *key) for key in self._shapes()}

    def read(self, inputs: Arrays, positions: Array, real: Array | None = None) -> list[Any]:
        """`positions` are those of the new tokens, and `real` covers the past ones too."""
        past = {key: inputs[self.name("past", *key)].astype(np.float32) for key in self._shapes()}
        new = None if real is None else real[:, real.shape[1] - positions.shape[1] :]
        return [
            self.attention(past[layer, "key"], past[layer, "value"], positions, real)
            if isinstance(cache, KVCache)
            else type(cache)(self._turned(past[layer, "conv"]), past[layer, "recurrent"], new)
            for layer, cache in enumerate(self.empty)
        ]

    def write(self, caches: Sequence[Any]) -> dict[str, Array]:
        found: dict[tuple[int, str], Array] = {}
        for layer, cache in enumerate(caches):
            if isinstance(cache, self.attention):
                found |= {(layer, "key"): cache.keys, (layer, "value"): cache.values}
            else:
                found |= {(layer, "conv"): self._turned(cache.conv), (layer, "recurrent"): cache.recurrent}
        return {self.name("present", *key): x.astype(self._dtype(*key)) for key, x in found.items()}


def whisper_decoder(model: Whisper, memory: Callable[[Any, Arrays], Sequence[Array]]) -> Program:
    """Whisper's decoder with its cache, under optimum's names.

    `memory(decoder, inputs)` gives each layer's keys and then values for the audio.
    """
    config = model.config
    heads = config.decoder_attention_heads
    empty = jax.eval_shape(lambda: KVCache.empty(1, 1, heads, config.d_model // heads))
    caches = Caches(
        [empty] * config.decoder_layers,
        lambda tense, layer, part: optimum_name(tense, layer, f"decoder.{part}"),
    )

    def function(model: Any, inputs: Arrays) -> Arrays:
        ids, heard = inputs["input_ids"], memory(model.decoder, inputs)
        past = inputs[caches.name("past", 0, "key")].shape[2]
        pairs = [(k.swapaxes(1, 2), v.swapaxes(1, 2)) for k, v in zip(heard[::2], heard[1::2], strict=True)]
        logits, longer = model.decoder(ids, pairs, caches.read(inputs, past + jnp.arange(ids.shape[1])[None]))
        return {"logits": logits, **caches.write(longer)}

    inputs = {
        "input_ids": Input(("batch", "sequence"), np.int64),
        "encoder_hidden_states": Input(("batch", "frames", config.d_model)),
    }
    return Program(function, inputs | caches.inputs("batch"), caches.states())


def audio_memory(decoder: Any, inputs: Arrays) -> list[Array]:
    """For `whisper_decoder`: computed from the encoder's states, as `[batch, heads, frames, size]`."""
    return [x.swapaxes(1, 2) for pair in decoder.remember(inputs["encoder_hidden_states"]) for x in pair]


def optimum_name(tense: str, layer: int | str, part: str) -> str:
    return f"{'past_key_values' if tense == 'past' else tense}.{layer}.{part}"
