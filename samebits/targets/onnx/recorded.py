"""Reading, running and checking the graphs that say which tensor holds which weight."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from flax import nnx

from samebits.errors import InputError, at
from samebits.models.conformer import Conformer
from samebits.models.runtime import SpeechRuntime
from samebits.models.whisper import Whisper
from samebits.quant.format import Encoded
from samebits.quant.ort import ORTActivations, ORTInt
from samebits.quant.recipe import Recipe, Rule
from samebits.quant.static import ChannelInt
from samebits.targets import clients, programs, record
from samebits.targets.base import Batch, Check
from samebits.targets.onnx import contracts, nbits, qdq
from samebits.targets.onnx.graph import OnnxFile, attribute
from samebits.targets.onnx.presets import input_site
from samebits.targets.onnx.qdq_import import Quantized
from samebits.targets.onnx.session import Loaded
from samebits.targets.onnx.stored import HALF_TYPES
from samebits.targets.static_import import channel_weight


def record_of(graph: OnnxFile) -> record.Record | None:
    """The graph's record of its tensors. It is None for another writer's graph, and most language models."""
    text = {entry.key: entry.value for entry in graph.proto.metadata_props}.get(record.KEY, "")
    if '"tensors"' not in text:
        return None
    with at(graph.path):
        return record.Record.parse(text)


def contents(graphs: Sequence[OnnxFile]) -> record.Contents | None:
    records = [found for graph in graphs if (found := record_of(graph))]
    if len(records) < len(graphs):
        return None
    tensors, static, roundings = {}, {}, []
    for graph, described in zip(graphs, records, strict=True):
        quantized = None if described.is_static else Quantized(graph)
        for tensor in described.tensors:
            with at(f"{graph.path}: {tensor.path}"):
                tensors[tensor.path] = _read(graph if quantized is None else quantized.plain, tensor)
        for site in described.sites:
            with at(f"{graph.path}: {site.path}"):
                static[site.path] = _read_site(graph, site)
        if quantized is not None:
            roundings.append(
                quantized.restore(tensors, {x.path: x.parts["codes"] for x in described.tensors})
            )
    return record.Contents(
        records[-1], tensors, Recipe(activations=activation_rules(graphs)), static, roundings
    )


def activation_rules(graphs: Sequence[OnnxFile]) -> list[Rule]:
    """Returns a rule for the input site of each product at accuracy level 4."""
    rules: list[Rule] = []
    for graph in graphs:
        rounding = {node.input[1] for node in graph.all_nodes if attribute(node, "accuracy_level") == 4}
        rules += [
            Rule(input_site(tensor.path), ORTActivations(block_size=tensor.format.block_size))
            for tensor in (record_of(graph) or record.Record()).tensors
            if isinstance(tensor.format, ORTInt) and tensor.parts["codes"] in rounding
        ]
    return list(dict.fromkeys(rules))


def _arrays(graph: OnnxFile, tensor: record.Tensor) -> Any:
    if missing := [name for name in tensor.parts.values() if name not in graph.constants]:
        raise InputError(f"has lost its tensor {missing[0]}; give the graph as samebits wrote it")
    return {part: graph.values(graph.constants[name], name) for part, name in tensor.parts.items()}


def _read_site(graph: OnnxFile, site: record.Tensor) -> Encoded:
    found = qdq.site_from(_arrays(graph, site))
    if found.format != site.format or not qdq.rounds_with(graph, site.parts):
        raise InputError(f"is not rounded as {site.format}; give the graph as samebits wrote it")
    return found


def _read(graph: OnnxFile, tensor: record.Tensor) -> Encoded:
    arrays = _arrays(graph, tensor)
    if isinstance(tensor.format, ORTInt):
        matrix = nbits.from_arrays(arrays, tensor.format, tensor.shape[:2])
        return Encoded(tensor.format, matrix.codes.reshape(tensor.shape), matrix.state)
    values = arrays["codes"].T if tensor.transposed else arrays["codes"]
    if isinstance(tensor.format, ChannelInt):
        return channel_weight(
            values.astype(np.int16) - tensor.format.stored_zero, arrays["scale"], tensor.shape, tensor.format
        )
    if values.dtype != HALF_TYPES.get(tensor.format, np.float32):
        raise InputError(
            f"is {values.dtype}, not {tensor.format or 'float32'}; give the graph as samebits wrote it"
        )
    return record.floats(tensor, values)


class WhisperSessions(clients.WhisperRuntime):
    def __init__(self, graphs: Sequence[OnnxFile], model: Whisper, *, float_inputs: bool = False) -> None:
        encoder = Loaded(graphs[0], float_inputs=float_inputs)
        self._decoder = functools.cache(lambda: Loaded(graphs[1], float_inputs=float_inputs))
        super().__init__(encoder.name, encoder, model, has_decoder=len(graphs) > 1)

    def decoding(self, states: np.ndarray) -> clients.Decoding:
        decoder = self._decoder()
        inputs = {"encoder_hidden_states": states, contracts.USE_CACHE: np.array([False])}
        for past in decoder.session.get_inputs():
            if past.name.startswith("past"):
                inputs[past.name] = np.zeros((0, past.shape[1], 0, past.shape[3]), np.float32)

        def extend(ids: np.ndarray) -> np.ndarray:
            found = dict(decoder(inputs | {"input_ids": ids}))
            logits, inputs[contracts.USE_CACHE] = found.pop("logits"), np.array([True])
            inputs.update(
                {name.replace("present", "past_key_values"): x for name, x in found.items() if len(x)}
            )
            return logits

        return extend


def runtime(graphs: Sequence[OnnxFile], model: nnx.Module) -> SpeechRuntime:
    if isinstance(model, Whisper):
        return WhisperSessions(graphs, model)
    return clients.NemoRuntime((encoder := Loaded(graphs[0])).name, encoder)


def check(graphs: Sequence[OnnxFile], model: nnx.Module, batches: Sequence[Batch]) -> list[Check]:
    """Compares the graphs' outputs in ONNX Runtime with the model's.

    The strict checks run without int8 activations, which turn a float's last bit into a whole step.
    """
    if isinstance(model, Whisper):
        whisper = WhisperSessions(graphs, model, float_inputs=True)
        reference = clients.Reference(
            model, programs.whisper_encoder(model), list(map(clients.whisper_inputs, batches))
        )
        checks = [reference.check(f"encoder in {whisper.name}", whisper.run)]
        checks += reference.check_rounded(f"encoder in {whisper.name}", lambda: Loaded(graphs[0]))
        if whisper.has_decoder and model.has_head:
            states = reference.outputs[0][programs.STATES]
            checks.append(
                clients.check_whisper_decoder(
                    f"decoder in {whisper.name}", whisper, model, states, clients.LIMIT
                )
            )
        return checks
    run = Loaded(graphs[0], float_inputs=True)
    if not isinstance(model, Conformer):
        arguments = (record_of(graphs[0]) or record.Record()).arguments
        inputs = clients.own_inputs(arguments, batches)
        reference, name = (
            clients.Reference(model, programs.own_model(arguments), inputs),
            f"outputs in {run.name}",
        )
        return [reference.check(name, run), *reference.check_rounded(name, lambda: Loaded(graphs[0]))]
    reference = clients.Reference(
        model, programs.nemo_encoder(model), list(map(clients.nemo_inputs, batches))
    )
    checks = [reference.check(f"encoder in {run.name}", run)]
    checks += reference.check_rounded(f"encoder in {run.name}", lambda: Loaded(graphs[0]))
    if len(graphs) > 1 and model.head_reads_tokens:
        step = clients.Reference(
            model, contracts.decoder_joint(model), [_one_step(model, reference.outputs[0]["outputs"])]
        )
        checks.append(step.check(f"decoder and joint in {run.name}", Loaded(graphs[1], float_inputs=True)))
    return checks


def _one_step(model: Conformer, states: np.ndarray) -> Batch:
    """Random tokens and memory, beside the encoder's first frames."""
    config, generator, batch = model.config, np.random.default_rng(0), len(states)
    memory = generator.uniform(
        -1, 1, (2, config.num_decoder_layers, batch, config.decoder_hidden_size)
    ).astype("f4")
    return {
        "encoder_outputs": states[..., :16],
        "targets": generator.integers(config.vocab_size, size=(batch, 1), dtype=np.int32),
        "target_length": np.ones(batch, np.int32),
        "input_states_1": memory[0],
        "input_states_2": memory[1],
    }
