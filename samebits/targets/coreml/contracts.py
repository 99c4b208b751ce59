"""The functions of a traced package: a language model's, or an encoder for whisper.cpp or FluidAudio."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from samebits.graph.tracing import Arrays, Input, Program
from samebits.layers.attention import attend_to_cache
from samebits.layers.basic import LayerNorm
from samebits.layers.mask import Mask
from samebits.layers.operations import exporting, log_softmax
from samebits.layers.site import Site
from samebits.models.base import LanguageModel
from samebits.models.conformer import Conformer
from samebits.models.whisper import Whisper
from samebits.targets import programs
from samebits.targets.coreml.conformer.matching import HEADROOM
from samebits.targets.coreml.substitutes import CHUNK
from samebits.targets.coreml.token_rows import CANDIDATES

PREFILL, DECODE = "prefill", "decode"
FEATURES, STATES = "logmel_data", "output"
MEL, MEL_LENGTH, ENCODED = "mel", "mel_length", "encoder"


def whisper_encoder(model: Whisper) -> Program:
    def function(model: Whisper, inputs: Arrays) -> Arrays:
        return {STATES: model.encode(inputs[FEATURES].swapaxes(1, 2))}

    return Program(function, {FEATURES: Input((1, model.config.num_mel_bins, model.window))})


def conformer_encoder(model: Conformer, window: int) -> Program:
    def function(model: Conformer, inputs: Arrays) -> Arrays:
        model.hear_padding(None)  # A program gets a copy of the model, and this one masks by the length.
        if model.config.scale_input and exporting():
            _make_headroom(model)
        return {
            ENCODED: model.encode(inputs[MEL].swapaxes(1, 2), inputs[MEL_LENGTH]).swapaxes(1, 2),
            "encoder_length": model.encoded_lengths(inputs[MEL_LENGTH]),
        }

    return Program(
        function, {MEL: Input((1, model.config.num_mel_bins, window)), MEL_LENGTH: Input([1], np.int32)}
    )


def _make_headroom(model: Conformer) -> None:
    """Divides all that is added to the first layer's residual stream, and adjusts the norms that read it."""
    first: Any = model.encoder.layers[0]
    branches = (
        first.feed_forward1.linear2,
        first.self_attn.o_proj,
        first.conv.pointwise_conv2,
        first.feed_forward2.linear2,
    )
    for layer in (model.encoder.subsampling.linear, *branches):
        layer.output = nnx.Sequential(layer.output, lambda x: x * (1 / HEADROOM))
    first.residual = nnx.List(
        [site if site.quantizer is None else _at_full_size(site) for site in first.residual]
    )
    for _, norm in nnx.iter_children(first):
        if isinstance(norm, LayerNorm):
            norm.eps /= HEADROOM**2


def _at_full_size(site: Site) -> nnx.Module:
    return nnx.Sequential(lambda x: x * HEADROOM, site, lambda x: x * (1 / HEADROOM))


def language_model(model: LanguageModel, lengths: Sequence[int], capacity: int) -> dict[str, Program]:
    """`nL` and `tL` for each length, and two functions that share a state with room for `capacity` tokens."""
    found = {}
    for length in lengths:
        found[f"n{length}"] = Program(
            _next_token, {"ids": Input((1, length), np.int32), "last": Input([1], np.int32)}
        )
        found[f"t{length}"] = Program(_scores, {"ids": Input((CANDIDATES, length), np.int32)})
    return found | {
        PREFILL: _stateful(model, min(CHUNK, capacity), capacity),
        DECODE: _stateful(model, 1, capacity),
    }


def _next_token(model: LanguageModel, inputs: Arrays) -> Arrays:
    hidden = jnp.take(model.hidden(inputs["ids"])[0], inputs["last"], axis=0, mode="clip")
    return {"lp": log_softmax(model.project(hidden, model.head_matrix()))}


def _scores(model: LanguageModel, inputs: Arrays) -> Arrays:
    ids = inputs["ids"]
    return {
        "lp": jnp.take_along_axis(log_softmax(model(ids[:, :-1])), ids[:, 1:, None], -1, mode="clip")[..., 0]
    }


class FixedCache(NamedTuple):
    """Keys and values `[1, kv_heads, capacity, size]`. No op in it has a size or an index that varies."""

    keys: Array
    values: Array
    position_ids: Array
    real: None = None

    def positions(self, time: int) -> Array:
        return self.position_ids

    def attend(self, q: Array, k: Array, v: Array, mask: Mask, scale: float) -> tuple[Array, "FixedCache"]:
        places = jnp.arange(self.keys.shape[2])
        chosen = (places[:, None] == self.position_ids).astype(k.dtype)
        kept = 1 - chosen.sum(1, keepdims=True)
        keys, values = (
            old * kept + jnp.einsum("ct,bthd->bhcd", chosen, new)
            for old, new in ((self.keys, k), (self.values, v))
        )
        visible = mask.allows(self.position_ids[..., None], places)
        y = attend_to_cache(q.swapaxes(1, 2), keys, values, visible, scale)
        return y.swapaxes(1, 2), self._replace(keys=keys, values=values)


def _stateful(model: LanguageModel, time: int, capacity: int) -> Program:
    """`position` counts the tokens that the state has seen."""
    caches = programs.Caches.of(
        model, lambda tense, layer, part: f"{tense}_{part}_{layer}".removeprefix("past_")
    )
    # The Neural Engine is reported to fail on a state with a short last axis, or one from a transpose.
    caches = dataclasses.replace(caches, attention=FixedCache, channels_last=True)

    def function(model: Any, inputs: Arrays) -> Arrays:
        positions = inputs["position"][None] + jnp.arange(time)
        logits, longer = model.extend(inputs["ids"], caches.read(inputs, positions))
        return {"logits": logits, **caches.write(longer)}

    inputs = {"ids": Input((1, time), np.int32), "position": Input([1], np.int32)}
    return Program(function, inputs | caches.inputs(1, capacity), caches.states())
