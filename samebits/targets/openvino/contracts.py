"""The folders that OpenVINO's clients open: WhisperPipeline's, LLMPipeline's, and one plain model."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx
from jax import Array

from samebits.errors import require
from samebits.graph.tracing import Arrays, Input, Program
from samebits.layers import operations
from samebits.models.base import LanguageModel, Model
from samebits.models.whisper import Whisper
from samebits.targets import programs
from samebits.targets.openvino.graph import DECODER, ENCODER, MODEL
from samebits.targets.record import Record


def write(model: nnx.Module, out: Path, example: Any) -> None:
    for name, graph in _graphs(model, example).items():
        _write_graph(model, *graph, out / name)


def write_first_graph(model: Model, out: Path) -> Path:
    name, graph = next(iter(_graphs(model, None).items()))
    return _write_graph(model, *graph, out / name)


def _write_graph(model: nnx.Module, program: Program, record: Record, xml: Path) -> Path:
    require("openvino", "openvino")
    from samebits.targets.openvino import lowering

    lowering.write(model, program, record, xml)
    return xml


def _graphs(model: nnx.Module, example: Any) -> Mapping[str, tuple[Program, Record]]:
    if isinstance(model, LanguageModel):
        return {MODEL: (_language_model(model), Record.of(model))}
    first = programs.first_graph(model, programs.arguments_of(model, example))
    if not isinstance(model, Whisper):
        return {MODEL: first}
    if not model.has_head:
        return {ENCODER: first}
    return {ENCODER: first, DECODER: (programs.whisper_decoder(model, _remembered), Record.of(model))}


def _language_model(model: LanguageModel) -> Program:
    """Prompts of a batch are padded on the left, where `attention_mask` is zero."""
    caches = programs.Caches.of(model, programs.optimum_name)

    def function(model: LanguageModel, inputs: Arrays) -> Arrays:
        real = inputs["attention_mask"] != 0
        logits, longer = model.extend(inputs["input_ids"], caches.read(inputs, inputs["position_ids"], real))
        return {"logits": logits, **caches.write(longer)}

    ids = Input(("batch", "sequence"), np.int64)
    # Without attention layers, nothing else would give the length of the past.
    total = "past_sequence + sequence" if caches.grow else "total_sequence"
    inputs = {
        "input_ids": ids,
        "attention_mask": dataclasses.replace(ids, shape=("batch", total)),
        "position_ids": ids,
    }
    return Program(function, inputs | caches.inputs("batch"), caches.states())


def _remembered(decoder: Any, inputs: Arrays) -> list[Array]:
    names = (f"{layer}.encoder.{part}" for layer in range(len(decoder.layers)) for part in ("key", "value"))
    return [
        operations.bind("remember", x, x, state=f"past_key_values.{name}present.{name}")
        for name, x in zip(names, programs.audio_memory(decoder, inputs), strict=True)
    ]
