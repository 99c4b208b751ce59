"""Packages that are traced from a model's forward pass: writing, reading, running and checking them."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from samebits import schema
from samebits.errors import InputError, at
from samebits.graph.tracing import Program, trace
from samebits.graph.weights import Weights
from samebits.layers.apply import adopt
from samebits.layers.compiled import compiled
from samebits.layers.slots import slots
from samebits.models.base import LanguageModel, Model
from samebits.models.conformer import Conformer, ConformerConfig
from samebits.models.runtime import LanguageRuntime, Runtime, SpeechRuntime
from samebits.models.whisper import Whisper
from samebits.quant.format import Encoded
from samebits.quant.recipe import Recipe
from samebits.targets import clients, programs, record
from samebits.targets.base import Batch, Check, ExportOptions, Written, compare_outputs
from samebits.targets.coreml import compressed, contracts, lowering
from samebits.targets.coreml.building import built
from samebits.targets.coreml.conformer import heads
from samebits.targets.coreml.conformer.family import WINDOWS
from samebits.targets.coreml.container import Container
from samebits.targets.coreml.deltanet.calls import checked_lengths, windows
from samebits.targets.coreml.running import CORE_ML_LIMIT, Case, Runner, check_cases
from samebits.targets.coreml.substitutes import substitutes

_CAPACITY = 1024
_LIMIT = 1e-3
"""Relative L2, in float32. A layer norm's epsilon is stored in float16, where 1e-5 has only 8 bits."""

_log_probabilities = compiled(lambda model, ids: jax.nn.log_softmax(model(ids)))
_logits = compiled(lambda model, ids: model(ids))


def write(model: nnx.Module, out: Path, options: ExportOptions) -> Written:
    functions, described, positions = _functions(model, options)
    package = lowering.Package(Weights(model))
    bodies = {
        name: package.function(
            trace(model, program, lowering.KERNELS, substitutes(positions)), program.states
        )
        for name, program in functions.items()
    }

    def metadata() -> dict[str, str]:
        tensors, sites = tuple(package.tensors.values()), tuple(package.sites.values())
        return {record.KEY: dataclasses.replace(described, tensors=tensors, sites=sites).dump()}

    with built(bodies, metadata) as container:
        notes = container.save(out)
    if isinstance(model, Conformer):
        notes += heads.write(model, out, _window(model, options))
    return Written(notes=notes)


def _window(model: Conformer, options: ExportOptions) -> int:
    if options.contract == "unmasked" or (model.window and options.window not in (None, model.window)):
        raise InputError(
            "with static activations, a Conformer has FluidAudio's contract, and any window that it was "
            "trained with; leave out --contract and --window"
        )
    window = model.window or (WINDOWS["fluidaudio"] if options.window is None else options.window)
    if window < 1 or model.config.subsampled(window) < 2:
        raise InputError(
            f"--window is {window}; it must be more than {model.config.subsampling_factor} feature frames"
        )
    return window


def _functions(model: nnx.Module, options: ExportOptions) -> tuple[Mapping[str, Program], record.Record, int]:
    """The programs by name, the record, and how many positions they reach."""
    if isinstance(model, LanguageModel):
        lengths = checked_lengths(options.lengths, model.max_positions)
        capacity = min(_CAPACITY, model.max_positions) if options.window is None else options.window
        if not 2 <= capacity <= model.max_positions:
            raise InputError(
                f"--window is {capacity}; give a number of tokens from 2 to {model.max_positions}"
            )
        return (
            contracts.language_model(model, lengths, capacity),
            record.Record.of(model),
            max(capacity, *lengths),
        )
    if isinstance(model, Conformer):
        program = contracts.conformer_encoder(model, _window(model, options))
        return {"main": program}, record.Record.of(model, head=None), 0
    if options.window is not None or options.lengths is not None:
        raise InputError("this model's sizes are fixed; leave out --window and --lengths")
    if isinstance(model, Whisper):
        by_path = slots(model)
        if model.head_has_changed() or any(by_path[path].format for path in model.head_paths()):
            raise InputError(
                "the model's decoder is trained or quantized, and Core ML gets only the encoder; "
                "keep the decoder frozen, as the `coreml-*` recipes do"
            )
        return {"main": contracts.whisper_encoder(model)}, record.Record.of(model, decoder_layers=0), 0
    arguments = programs.arguments_of(model, options.example, free=False)
    return {"main": programs.own_model(arguments)}, record.Record.of_own(model, arguments), _CAPACITY


def record_of(container: Container) -> record.Record | None:
    with at(container.path):
        return record.Record.parse(text) if (text := container.metadata.get(record.KEY)) else None


def contents(container: Container, described: record.Record) -> record.Contents:
    container.require_weights()
    found: dict[str, list[Any]] = {}
    for op, constant in container.program.constants():
        found.setdefault(op.name, []).append(constant)
        for key, arguments in op.inputs.items():  # coremltools moves the arguments of a constexpr into it.
            if constant in arguments:
                found.setdefault(f"{op.name.rpartition('_')[0]}_{key}", []).append(constant)
    tensors = {}
    for tensor in described.tensors:
        with at(f"{container.path}: {tensor.path}"):
            tensors[tensor.path] = _read(
                tensor, {part: found.get(name, []) for part, name in tensor.parts.items()}
            )
    sites = {}
    for site in described.sites:
        with at(f"{container.path}: {site.path}"):
            sites[site.path] = _read_site(container, site, found)
    return record.Contents(described, tensors, sites=sites)


def read(container: Container, described: record.Record) -> Model:
    found = contents(container, described)
    if described.family != Conformer.family:
        return found.model()
    model, head = heads.read(container, schema.build(ConformerConfig, described.config))
    adopt(model, {**found.tensors, **head}, Recipe(frozen=model.head_modules()), found.sites)
    return model


def _read_site(container: Container, site: record.Tensor, constants: Mapping[str, Sequence[Any]]) -> Encoded:
    ops = (op for function in container.program.functions.values() for op in function.ops)
    users = {
        op.kind
        for op in ops
        if all([*op.inputs.get(x, ())] == [site.parts[x]] for x in ("scale", "zero_point"))
    }
    if users != {"quantize", "dequantize"} or not all(name in constants for name in site.parts.values()):
        raise InputError("is not rounded in the program; give the package as samebits wrote it")
    state = {part: _one_array(constants[name]).values.astype(np.float32) for part, name in site.parts.items()}
    return Encoded(site.format, None, state)


def _one_array(constants: Sequence[Any]) -> compressed.Array:
    if not constants:
        raise InputError("is not in the program; give the package as samebits wrote it")
    first, *others = constants
    values = first.array()
    apart = (other for other in others if first.offset is None or other.offset != first.offset)
    if any(other.array().tobytes() != values.tobytes() for other in apart):
        raise InputError("differs between the functions; they have to be one model")
    return compressed.Array(first.dtype, values)


def _read(tensor: record.Tensor, parts: Mapping[str, Sequence[Any]]) -> Encoded:
    arrays = {part: _one_array(constants) for part, constants in parts.items()}
    if "codes" in arrays:
        return record.floats(tensor, arrays["codes"].values)
    return compressed.encoded_of(arrays, tensor.shape)


class _Encoder(SpeechRuntime):
    def __init__(self, runner: Runner) -> None:
        self.runner, self.name = runner, runner.name

    def encode(self, features: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [self.runner.run("main", {contracts.FEATURES: row.T[None]}) for row in features]
        )


class _MaskedEncoder(SpeechRuntime):
    def __init__(self, runner: Runner, model: Conformer) -> None:
        self.runner, self.name, self.config = runner, runner.name, model.config
        self.window: int = runner.container.program.functions["main"].inputs[0].shape[-1]

    def inputs(self, features: np.ndarray) -> Batch:
        padded = np.pad(features, ((0, self.window - len(features)), (0, 0)))
        return {contracts.MEL: padded.T[None], contracts.MEL_LENGTH: np.array([len(features)], np.int32)}

    def encode(self, features: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        if features.shape[1] > self.window:
            raise InputError(f"features has {features.shape[1]} frames, and the program takes {self.window}")
        rows = (self.inputs(row[:length]) for row, length in zip(features, lengths, strict=True))
        states = np.concatenate([self.runner.run("main", x, output=contracts.ENCODED) for x in rows]).mT
        return states[:, : self.config.subsampled(features.shape[1])]


class _Decoder(LanguageRuntime):
    """Whole chunks go through `prefill`, and the other tokens through `decode`."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.name = runner, runner.name
        inputs = runner.container.program.functions[contracts.PREFILL].inputs
        self.chunk = inputs[0].shape[1]
        self.max_length = min((x.shape[2] for x in inputs if x.name.startswith("key_")), default=_CAPACITY)

    def calls(self, ids: np.ndarray) -> list[tuple[str, Batch]]:
        whole = (len(ids) - 1) // self.chunk * self.chunk
        spans = [(contracts.PREFILL, start, self.chunk) for start in range(0, whole, self.chunk)]
        spans += [(contracts.DECODE, start, 1) for start in range(whole, len(ids))]
        ids = np.asarray(ids, np.int32)
        return [
            (name, {"ids": ids[None, at : at + n], "position": np.array([at], np.int32)})
            for name, at, n in spans
        ]

    def logits(self, ids: np.ndarray) -> np.ndarray:
        rows = []
        for row in ids:
            state = self.runner.new_state(contracts.PREFILL)
            rows.append(np.concatenate([self.runner.run(*call, state) for call in self.calls(row)], axis=1))
        return np.concatenate(rows)


def runtime(container: Container, model: Model) -> Runtime:
    if isinstance(model, Conformer):
        return _MaskedEncoder(Runner(container), model)
    return (_Decoder if isinstance(model, LanguageModel) else _Encoder)(Runner(container))


def check(
    container: Container, described: record.Record, model: nnx.Module, batches: Sequence[Batch]
) -> list[Check]:
    runner = Runner(container)
    rounded_limit = CORE_ML_LIMIT if runner.is_core_ml else _LIMIT
    if isinstance(model, LanguageModel):
        ids, decoder = [batch["ids"] for batch in batches], _Decoder(runner)
        cases = _language_cases(container, clients.without_sites(model), ids)
        rows = windows(
            ids, min(decoder.chunk + 2, decoder.max_length or 0, model.max_positions), model.vocab_size
        )
        return check_cases(
            container, cases, functools.partial(compare_outputs, limit=_LIMIT)
        ) + clients.check_rounded_language(
            "prompt", lambda: lambda: decoder.logits, model, list(rows[:1].astype(np.int32)), rounded_limit
        )
    program, inputs = _program_and_inputs(runner, described, model, batches)
    reference = clients.Reference(model, program, inputs)
    cases = [
        Case("main", _with_axes(given), np.ravel(expected), np.ravel, output)
        for given, outputs in zip(inputs, reference.outputs, strict=True)
        for output, expected in outputs.items()
    ]

    def run(given: Batch) -> Batch:
        return {name: runner.run("main", _with_axes(given), output=name) for name in reference.outputs[0]}

    judge = functools.partial(compare_outputs, limit=max(_LIMIT, reference.least_limit))
    return check_cases(container, cases, judge) + reference.check_rounded("main", lambda: run, rounded_limit)


def _with_axes(inputs: Batch) -> Batch:
    return {name: np.atleast_1d(x) for name, x in inputs.items()}


def _program_and_inputs(
    runner: Runner, described: record.Record, model: nnx.Module, batches: Sequence[Batch]
) -> tuple[Program, Sequence[Batch]]:
    if isinstance(model, Whisper):
        rows = (row for batch in batches for row in batch["features"])
        return contracts.whisper_encoder(model), [{contracts.FEATURES: row.T[None]} for row in rows]
    if isinstance(model, Conformer):
        encoder = _MaskedEncoder(runner, model)
        clips = (batch["features"][0, : min(batch["lengths"][0], encoder.window)] for batch in batches)
        return contracts.conformer_encoder(model, encoder.window), list(map(encoder.inputs, clips))
    return programs.own_model(described.arguments), clients.own_inputs(described.arguments, batches)


def _language_cases(container: Container, model: LanguageModel, batches: Sequence[np.ndarray]) -> list[Case]:
    """Each function once, and the state through up to three chunks and some single tokens."""
    lengths = sorted(int(name[1:]) for name in container.program.functions if name.startswith("t"))
    ids = np.resize(windows(batches, lengths[-1], model.vocab_size), (contracts.CANDIDATES, lengths[-1]))
    ids, cases = ids.astype(np.int32), []
    expected = np.asarray(_log_probabilities(model, ids))
    for length in lengths:
        last = np.array([length * 2 // 3], np.int32)
        cases.append(Case(f"n{length}", {"ids": ids[:1, :length], "last": last}, expected[0, last]))
        scores = np.take_along_axis(expected[:, : length - 1], ids[:, 1:length, None], -1)[..., 0]
        cases.append(Case(f"t{length}", {"ids": ids[:, :length]}, scores))
    decoder = _Decoder(Runner(container))
    row = windows(
        batches, min(3 * decoder.chunk + 5, decoder.max_length or 0, model.max_positions), model.vocab_size
    )[0]
    logits, sequence = np.asarray(_logits(model, row[None].astype(np.int32)))[0], object()
    for name, inputs in decoder.calls(row):
        part = logits[inputs["position"][0] :][: inputs["ids"].shape[1]]
        cases.append(Case(name, inputs, part, lambda x: x[0], sequence=sequence))
    return cases
