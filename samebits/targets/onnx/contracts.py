"""The folders that ONNX clients open: NeMo's and optimum's layouts for onnx-asr, and one plain model."""

import json
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from onnx import TensorProto, helper

from samebits import output
from samebits.graph.tracing import Arrays, Input, Program
from samebits.models.conformer import Conformer
from samebits.models.whisper import Whisper
from samebits.targets import programs
from samebits.targets.onnx import names
from samebits.targets.onnx.builder import declare
from samebits.targets.onnx.lowering import lowering, traced, write
from samebits.targets.record import Record
from samebits.targets.safetensors.target import checkpoint

USE_CACHE = "use_cache_branch"
_NEVER = -100.0
"""A log-probability."""


def write_own(model: nnx.Module, out: Path, example: Any) -> None:
    arguments = programs.arguments_of(model, example)
    write(model, programs.own_model(arguments), Record.of_own(model, arguments), out / names.GRAPH)


def write_conformer(model: Conformer, out: Path) -> list[str]:
    """Writes the folder that onnx-asr opens, and returns notes for the user."""
    config, notes = model.config, []
    if model.head_reads_tokens:
        write(model, programs.nemo_encoder(model), Record.of(model, head=None), out / names.NEMO_ENCODER)
        write(model, decoder_joint(model), Record.of(model), out / names.NEMO_DECODER)
    else:
        write(model, programs.nemo_encoder(model), Record.of(model), out / names.GRAPH)
    model.assets.write(out)
    output.write_json(
        out / "config.json", checkpoint(model.family).write_config(model) | client_config(model)
    )
    _write_vocabulary(model, out)
    if config.window is not None:
        notes.append(
            f"The graph takes exactly {config.window} frames, so pad each clip's features with zeros."
        )
    return notes


def client_config(model: Conformer) -> dict[str, int]:
    """What onnx-asr reads in `config.json`."""
    config = model.config
    return {
        "features_size": config.num_mel_bins,
        "subsampling_factor": config.subsampling_conv_stride**config.subsampling_stages,
        "max_tokens_per_step": config.max_symbols_per_step,
    }


def vocabulary_files(model: Conformer | Whisper) -> dict[str, str]:
    """The texts from which onnx-asr takes the tokens, by file."""
    if not model.writes_text:
        return {}
    tokenizer, config = model.assets.tokenizer, model.config
    if isinstance(model, Conformer):
        token, blank = tokenizer.id_to_token, model.config.blank
        pieces = ("<blk>" if id == blank else token(id) or "<unk>" for id in range(config.vocab_size))
        marked = ("".join("▁" if c.isspace() else c for c in piece) for piece in pieces)
        return {"vocab.txt": "".join(f"{piece} {id}\n" for id, piece in enumerate(marked))}
    words = tokenizer.get_vocab(with_added_tokens=False)
    added = {token: id for token, id in tokenizer.get_vocab().items() if token not in words}
    return {
        name: json.dumps(dict(sorted(ids.items(), key=lambda item: item[1])))
        for name, ids in (("vocab.json", words), ("added_tokens.json", added))
    }


def _write_vocabulary(model: Conformer | Whisper, out: Path) -> None:
    for name, text in vocabulary_files(model).items():
        (out / name).write_bytes(text.encode())


def decoder_joint(model: Conformer) -> Program:
    """One step of a transducer. `outputs` has the tokens' log-probabilities, and then the durations'.

    Clients take a duration's place for its number of frames, so one that the model lacks gets a place too.
    """

    def function(model: Conformer, inputs: Arrays) -> Arrays:
        memory = jnp.stack([inputs["input_states_1"], inputs["input_states_2"]], axis=1)
        predicted, memory = model.decoder(inputs["targets"], memory)
        heard = model.encoder_projector(inputs["encoder_outputs"].swapaxes(1, 2))
        tokens, durations = model.joint(heard[:, :, None], predicted[:, None])
        parts, known = [durations], model.joint.durations
        if known != tuple(range(len(known))):
            by_frames = dict(zip(known, jnp.split(durations, len(known), axis=-1), strict=True))
            parts = [by_frames.get(n, 0 * durations[..., :1] + _NEVER) for n in range(max(known) + 1)]
        scores = jnp.concatenate([tokens, *parts], axis=-1)
        return {"outputs": scores, "output_states_1": memory[:, 0], "output_states_2": memory[:, 1]}

    config = model.config
    state = Input((config.num_decoder_layers, "batch", config.decoder_hidden_size))
    inputs = {
        "encoder_outputs": Input(("batch", config.hidden_size, "frames")),
        "targets": Input(("batch", 1), np.int32),
        "target_length": Input(["batch"], np.int32),
    }
    return Program(function, inputs | {"input_states_1": state, "input_states_2": state})


def write_whisper(model: Whisper, out: Path) -> None:
    write(model, programs.whisper_encoder(model), Record.of(model, decoder_layers=0), out / names.ENCODER)
    if not model.has_head:
        return
    _write_merged_decoder(model, out / names.DECODER)
    model.assets.write(out)
    output.write_json(out / "config.json", checkpoint(model.family).write_config(model))
    _write_vocabulary(model, out)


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
        choice = helper.make_node("If", [USE_CACHE], list(first.outputs), "decoder", **branches)
        outputs = [declare(name, x, named_sizes=name == "logits") for name, x in first.outputs.items()]
        flag = helper.make_tensor_value_info(USE_CACHE, TensorProto.BOOL, [1])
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
