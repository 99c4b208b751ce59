"""Whisper in optimum's layout, which onnx-asr opens: an encoder, and one decoder for all calls."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from onnx import TensorProto, helper

from samebits.graph.tracing import Arrays, Input, Program
from samebits.models.whisper import Whisper
from samebits.targets import clients, programs
from samebits.targets.base import Check
from samebits.targets.onnx import names
from samebits.targets.onnx.builder import declare
from samebits.targets.onnx.graph import OnnxFile
from samebits.targets.onnx.lowering import lowering, traced, write
from samebits.targets.onnx.session import Loaded
from samebits.targets.record import Record

_USE_CACHE = "use_cache_branch"


def write_graphs(model: Whisper, out: Path) -> tuple[str, ...]:
    write(model, *programs.first_graph(model, ()), out / names.ENCODER)
    if model.has_head:
        _write_merged_decoder(model, out / names.DECODER)
    return ()


def client_config(model: Whisper) -> dict[str, int]:
    return {}


def vocabulary_files(model: Whisper) -> dict[str, str]:
    tokenizer = model.assets.tokenizer
    words = tokenizer.get_vocab(with_added_tokens=False)
    added = {token: id for token, id in tokenizer.get_vocab().items() if token not in words}
    return {
        name: json.dumps(dict(sorted(ids.items(), key=lambda item: item[1])))
        for name, ids in (("vocab.json", words), ("added_tokens.json", added))
    }


class WhisperSessions(clients.WhisperRuntime):
    def __init__(self, graphs: Sequence[OnnxFile], model: Whisper) -> None:
        encoder = Loaded(graphs[0])
        self._decoder = functools.cache(lambda: Loaded(graphs[1]))
        super().__init__(encoder.name, encoder, model, has_decoder=len(graphs) > 1)

    def decoding(self, states: np.ndarray) -> clients.Decoding:
        return _decoding(self._decoder(), states)


def _decoding(decoder: Loaded, states: np.ndarray) -> clients.Decoding:
    inputs = {"encoder_hidden_states": states, _USE_CACHE: np.array([False])}
    for past in decoder.session.get_inputs():
        if past.name.startswith("past"):
            inputs[past.name] = np.zeros((0, past.shape[1], 0, past.shape[3]), np.float32)

    def extend(ids: np.ndarray) -> np.ndarray:
        found = dict(decoder(inputs | {"input_ids": ids}))
        logits, inputs[_USE_CACHE] = found.pop("logits"), np.array([True])
        inputs.update({name.replace("present", "past_key_values"): x for name, x in found.items() if len(x)})
        return logits

    return extend


runtime = WhisperSessions


def check_decoder(graphs: Sequence[OnnxFile], model: Whisper, encoder: clients.Reference) -> Check:
    decoder, states = Loaded(graphs[1], float_inputs=True), encoder.outputs[0][programs.STATES]
    decoding = functools.partial(_decoding, decoder)
    return clients.check_whisper_decoder(f"decoder in {decoder.name}", decoding, model, states, clients.LIMIT)


def _write_merged_decoder(model: Whisper, path: Path) -> None:
    """The first call computes the audio's keys and values. Later ones take them, and return empty ones."""
    config = model.config
    heads, size = config.decoder_attention_heads, config.d_model // config.decoder_attention_heads
    parts = [
        (layer, f"encoder.{part}") for layer in range(config.decoder_layers) for part in ("key", "value")
    ]
    past, present = ([programs.optimum_name(tense, *part) for part in parts] for tense in ("past", "present"))
    later = programs.whisper_decoder(model, lambda _, inputs: [inputs[name] for name in past])
    inputs = _by_layer({**later.inputs, **dict.fromkeys(past, Input(("batch", heads, "audio", size)))})

    def start(model: Whisper, given: Arrays) -> Arrays:
        # Clients fill the cache inputs of the first call with anything, so none of them is read.
        empty = jnp.zeros((given["input_ids"].shape[0], heads, 0, size))
        heard = programs.audio_memory(model.decoder, given)
        found = later.function(
            model, {**given, **dict.fromkeys(later.states, empty), **dict(zip(past, heard, strict=True))}
        )
        return _by_layer({**found, **dict(zip(present, heard, strict=True))})

    def go_on(model: Whisper, given: Arrays) -> Arrays:
        return _by_layer(
            {**later.function(model, given), **dict.fromkeys(present, jnp.zeros((0, heads, 1, size)))}
        )

    first, rest = (traced(model, Program(function, inputs)) for function in (start, go_on))
    with lowering(model, [first, rest], path) as g:
        branches = {
            "else_branch": g.body(first, "first", "first/"),
            "then_branch": g.body(rest, "later", "later/"),
        }
        choice = helper.make_node("If", [_USE_CACHE], list(first.outputs), "decoder", **branches)
        outputs = [declare(name, x, named_sizes=name == "logits") for name, x in first.outputs.items()]
        flag = helper.make_tensor_value_info(_USE_CACHE, TensorProto.BOOL, [1])
        declared = [*(declare(name, x) for name, x in first.inputs.items()), flag]
        g.save(
            helper.make_graph([choice], path.stem, [], outputs),
            declared,
            g.with_tensors(Record.of(model)),
            path,
        )


def _by_layer(tensors: dict[str, Any]) -> dict[str, Any]:
    """optimum's order, by which clients pair each input of the cache with its output."""
    return dict(sorted(tensors.items(), key=lambda item: int((item[0] + ".-1").split(".")[1])))
