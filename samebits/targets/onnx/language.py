"""A language model's graph with its cache, under our own names or onnxruntime-genai's."""

import dataclasses
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from samebits import output
from samebits.graph.nodes import Builder, Value
from samebits.graph.tracing import Arrays, Input, Program
from samebits.layers.attention import KVCache
from samebits.models.base import LanguageModel
from samebits.models.text_settings import TextSettings
from samebits.targets import programs
from samebits.targets.onnx import lowering, passes
from samebits.targets.onnx.names import GENAI_CONFIG, GRAPH, LAST_INDEX, TOKENS, TOTAL_LENGTH
from samebits.targets.record import Record


def write_plain(model: LanguageModel, out: Path, dtype: type[np.floating]) -> None:
    """One sequence at a time. The lengths are inputs, since WebGPU would compute them on the CPU.

    `dtype` is that of attention and its cache.
    """
    caches = programs.Caches.of(model, lambda tense, layer, part: f"{tense}_{part}_{layer}")
    caches = dataclasses.replace(caches, key_dtype=dtype)

    def function(model: LanguageModel, inputs: Arrays) -> Arrays:
        time = inputs[TOKENS].shape[1]
        positions = inputs[TOTAL_LENGTH] - time + jnp.arange(time)[None]
        logits, longer = model.extend(inputs[TOKENS], caches.read(inputs, positions))
        return {"logits": logits, **caches.write(longer)}

    lengths = {LAST_INDEX: Input([1], np.int32), TOTAL_LENGTH: Input([], np.int32)}
    program = Program(function, {TOKENS: Input((1, "sequence"), np.int64), **caches.inputs(1), **lengths})
    decoder = passes.Decoder(
        lambda b: (b.inputs[LAST_INDEX], b.inputs[TOTAL_LENGTH]), model.max_positions, dtype
    )
    lowering.write(model, program, Record.of(model), out / GRAPH, decoder)


def write_genai(model: LanguageModel, out: Path, dtype: type[np.floating]) -> None:
    """That client pads the prompts of a batch on the right."""
    caches = dataclasses.replace(programs.Caches.of(model, _genai_name), key_dtype=dtype)

    def function(model: LanguageModel, inputs: Arrays) -> Arrays:
        logits, longer = model.extend(inputs["input_ids"], caches.read(inputs, inputs["position_ids"]))
        return {"logits": logits, **caches.write(longer)}

    ids, mask = Input(("batch", "sequence"), np.int64), Input(("batch", "total_sequence"), np.int64)
    program = Program(
        function, {"input_ids": ids, "attention_mask": mask, "position_ids": ids, **caches.inputs("batch")}
    )
    decoder = passes.Decoder(_lengths_of_mask, model.max_positions, dtype)
    lowering.write(model, program, Record.of(model), out / GRAPH, decoder)
    output.write_json(out / GENAI_CONFIG, genai_config(model))


def _genai_name(tense: str, layer: int | str, part: str) -> str:
    return (
        programs.optimum_name(tense, layer, part) if part in ("key", "value") else f"{tense}.{layer}.{part}"
    )


def _lengths_of_mask(b: Builder) -> tuple[Value, Value]:
    mask = b.inputs["attention_mask"]
    counts = b.op("reduce", mask, shape=mask.shape[:1], kind="sum", axes=(1,))
    return b.cast(b.op("sub", counts, b.size(1)), np.int32), b.cast(b.size(mask.shape[1]), np.int32)


def genai_config(model: LanguageModel) -> dict[str, Any]:
    caches, text = programs.Caches.of(model, _genai_name), TextSettings.of(model)
    attention = [cache.keys.shape[2:] for cache in caches.empty if isinstance(cache, KVCache)]
    parts = ("key", "value", "conv", "recurrent")[: 2 if len(attention) == len(caches.empty) else 4]
    kv_heads, size = attention[0] if attention else (1, 8)
    ends = text.ends or [getattr(model.config, "eos_token_id", model.vocab_size - 1)]
    ids = {
        f"{role}_token_id": ends[0] if (id := text.token_id(role)) is None else id for role in ("bos", "pad")
    }
    settings = model.assets.json("config.json") | text.generation
    names = {
        tense: {f"{tense}_{part}_names": _genai_name(tense, "%d", part) for part in parts}
        for tense in ("past", "present")
    }
    decoder = {
        "filename": GRAPH,
        "session_options": {"provider_options": []},
        "num_hidden_layers": len(caches.empty),
        "num_key_value_heads": kv_heads,
        "head_size": size,
        "inputs": {name: name for name in ("input_ids", "attention_mask", "position_ids")} | names["past"],
        "outputs": {"logits": "logits"} | names["present"],
    }
    sizes = {"context_length": model.max_positions, "vocab_size": model.vocab_size}
    sampling = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")
    return {
        "model": {"type": "decoder", "decoder": decoder, "eos_token_id": ends, **ids, **sizes},
        "search": {
            "max_length": model.max_positions,
            "past_present_share_buffer": size % 8 == 0,  # Only GroupQueryAttention writes its cache in place.
            **{name: settings[name] for name in sampling if settings.get(name) is not None},
        },
    }
