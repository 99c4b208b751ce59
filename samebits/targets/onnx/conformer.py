"""A Conformer in NeMo's layout, which onnx-asr opens: an encoder, and a transducer's decoder and joint."""

from collections.abc import Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from samebits.graph.tracing import Arrays, Input, Program
from samebits.models.conformer import Conformer
from samebits.targets import clients, programs
from samebits.targets.base import Check
from samebits.targets.onnx import names
from samebits.targets.onnx.graph import OnnxFile
from samebits.targets.onnx.lowering import write
from samebits.targets.onnx.session import Loaded
from samebits.targets.record import Record

_NEVER = -100.0
"""A log-probability."""


def write_graphs(model: Conformer, out: Path) -> tuple[str, ...]:
    encoder = names.NEMO_ENCODER if model.head_reads_tokens else names.GRAPH
    write(model, *programs.first_graph(model, ()), out / encoder)
    if model.head_reads_tokens:
        write(model, _decoder_joint(model), Record.of(model), out / names.NEMO_DECODER)
    note = f"The graph takes exactly {model.window} frames, so pad each clip's features with zeros."
    return () if model.window is None else (note,)


def client_config(model: Conformer) -> dict[str, int]:
    config = model.config
    return {
        "features_size": config.num_mel_bins,
        "subsampling_factor": config.subsampling_conv_stride**config.subsampling_stages,
        "max_tokens_per_step": config.max_symbols_per_step,
    }


def vocabulary_files(model: Conformer) -> dict[str, str]:
    token, config = model.assets.tokenizer.id_to_token, model.config
    pieces = ("<blk>" if id == config.blank else token(id) or "<unk>" for id in range(config.vocab_size))
    marked = ("".join("▁" if c.isspace() else c for c in piece) for piece in pieces)
    return {"vocab.txt": "".join(f"{piece} {id}\n" for id, piece in enumerate(marked))}


def runtime(graphs: Sequence[OnnxFile], model: Conformer) -> clients.NemoRuntime:
    return clients.NemoRuntime((encoder := Loaded(graphs[0])).name, encoder)


def check_decoder(graphs: Sequence[OnnxFile], model: Conformer, encoder: clients.Reference) -> Check:
    """Runs one step on random tokens and memory, beside the encoder's first frames."""
    states, config, generator = encoder.outputs[0]["outputs"], model.config, np.random.default_rng(0)
    memory = generator.uniform(-1, 1, (2, config.num_decoder_layers, len(states), config.decoder_hidden_size))
    inputs = {
        "encoder_outputs": states[..., :16],
        "targets": generator.integers(config.vocab_size, size=(len(states), 1), dtype=np.int32),
        "target_length": np.ones(len(states), np.int32),
        "input_states_1": memory[0].astype(np.float32),
        "input_states_2": memory[1].astype(np.float32),
    }
    run = Loaded(graphs[1], float_inputs=True)
    step = clients.Reference(model, _decoder_joint(model), [inputs])
    return step.check(f"decoder and joint in {run.name}", run)


def _decoder_joint(model: Conformer) -> Program:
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
