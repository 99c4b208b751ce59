"""What differs between the kinds of model in Core ML: the options, the functions, and how they are run."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from samebits.errors import InputError
from samebits.graph.tracing import Program
from samebits.layers.slots import slots, static_sites
from samebits.models.base import LanguageModel, Model
from samebits.models.conformer import Conformer
from samebits.models.runtime import LanguageRuntime, Runtime, SpeechRuntime
from samebits.quant import CoreMLInt, Float16, Format
from samebits.targets import clients, programs
from samebits.targets.base import Batch, Check, ExportOptions, compare_outputs
from samebits.targets.coreml import conformer, contracts
from samebits.targets.coreml.conformer import heads
from samebits.targets.coreml.conformer.family import WINDOWS, ProgramRuntime
from samebits.targets.coreml.conformer.graph import check_window
from samebits.targets.coreml.conformer.matching import Signature
from samebits.targets.coreml.container import Container
from samebits.targets.coreml.running import CORE_ML_LIMIT, Case, Runner, check_cases
from samebits.targets.coreml.token_rows import CANDIDATES, checked_lengths, windows
from samebits.targets.record import Record

_CAPACITY = 1024
_LIMIT = 1e-3
"""Relative L2, in float32. A layer norm's epsilon is stored in float16, where 1e-5 has only 8 bits."""


class Functions(NamedTuple):
    programs: Mapping[str, Program]
    record: Record
    positions: int = 0
    """How many positions of a sequence they reach."""


class OwnModel:
    """A user's own model, with one function of fixed shapes. Each family changes what it has to."""

    leaves_head = False

    def check_options(self, options: ExportOptions) -> None:
        if options.contract is not None:
            raise InputError(f"--contract is {options.contract!r}; only a Conformer has one")

    def has_builder(self, model: Any, options: ExportOptions) -> bool:
        """Whether a new program comes from the family's own builder, and is not traced."""
        return False

    def refused_formats(self, model: Any) -> tuple[type[Format], ...]:
        return ()

    def padded_to(self, model: Any, options: ExportOptions) -> int | None:
        return None

    def functions(self, model: Any, options: ExportOptions) -> Functions:
        _refuse_sizes(options)
        arguments = programs.arguments_of(model, options.example, free=False)
        program, described = programs.first_graph(model, arguments)
        return Functions({"main": program}, described, _CAPACITY)

    def write_head(self, model: Any, out: Path, options: ExportOptions) -> tuple[str, ...]:
        """Writes a head that the program lacks beside it, and returns notes for the user."""
        return ()

    def runtime(self, container: Container, model: Any) -> Runtime:
        """Only the built-in families have one, since samebits scores a user's own model in JAX."""
        raise NotImplementedError

    def reference(self, container: Container, model: Any, batches: Sequence[Batch]) -> clients.Reference:
        return clients.Reference.of_first_graph(model, container.record, batches)

    def check(self, container: Container, model: Any, batches: Sequence[Batch]) -> list[Check]:
        runner, reference = Runner(container), self.reference(container, model, batches)
        cases = [
            Case("main", _with_axes(given), np.ravel(expected), np.ravel, output)
            for given, outputs in zip(reference.inputs, reference.outputs, strict=True)
            for output, expected in outputs.items()
        ]

        def run(given: Batch) -> Batch:
            return {name: runner.run("main", _with_axes(given), output=name) for name in reference.outputs[0]}

        judge = functools.partial(compare_outputs, limit=max(_LIMIT, reference.least_limit))
        checks = check_cases(container, cases, judge)
        return checks + reference.check_rounded("main", lambda: run, _rounded_limit(runner))


class WhisperEncoder(OwnModel):
    leaves_head = True

    def functions(self, model: Any, options: ExportOptions) -> Functions:
        _refuse_sizes(options)
        described = Record.of(model, **model.without_head)
        return Functions({"main": contracts.whisper_encoder(model)}, described)

    def runtime(self, container: Container, model: Any) -> Runtime:
        return _Encoder(Runner(container))

    def reference(self, container: Container, model: Any, batches: Sequence[Batch]) -> clients.Reference:
        inputs = [{contracts.FEATURES: row.T[None]} for batch in batches for row in batch["features"]]
        return clients.Reference(model, contracts.whisper_encoder(model), inputs)


class ConformerEncoder(OwnModel):
    """It is traced only if it has static activations."""

    def check_options(self, options: ExportOptions) -> None:
        conformer.check_options(options)

    def has_builder(self, model: Any, options: ExportOptions) -> bool:
        return not static_sites(model)

    def refused_formats(self, model: Any) -> tuple[type[Format], ...]:
        return () if static_sites(model) else (CoreMLInt,)

    def padded_to(self, model: Any, options: ExportOptions) -> int | None:
        return None if static_sites(model) else conformer.padded_to(model, options)

    def functions(self, model: Any, options: ExportOptions) -> Functions:
        program = contracts.conformer_encoder(model, _window(model, options))
        return Functions({"main": program}, Record.of(model, **model.without_head))

    def write_head(self, model: Any, out: Path, options: ExportOptions) -> tuple[str, ...]:
        return heads.write(model, out, _window(model, options))

    def runtime(self, container: Container, model: Any) -> Runtime:
        return ProgramRuntime(container, _signature(container, model))

    def reference(self, container: Container, model: Any, batches: Sequence[Batch]) -> clients.Reference:
        signature = _signature(container, model)
        inputs = [signature.inputs(batch["features"][0, : batch["lengths"][0]]) for batch in batches]
        return clients.Reference(model, contracts.conformer_encoder(model, signature.window), inputs)


class Language(OwnModel):
    def functions(self, model: Any, options: ExportOptions) -> Functions:
        lengths = checked_lengths(options.lengths, model.max_positions)
        capacity = min(_CAPACITY, model.max_positions) if options.window is None else options.window
        if not 2 <= capacity <= model.max_positions:
            raise InputError(
                f"--window is {capacity}; give a number of tokens from 2 to {model.max_positions}"
            )
        found = contracts.language_model(model, lengths, capacity)
        return Functions(found, Record.of(model), max(capacity, *lengths))

    def runtime(self, container: Container, model: Any) -> Runtime:
        return _Decoder(Runner(container))

    def check(self, container: Container, model: Any, batches: Sequence[Batch]) -> list[Check]:
        ids, decoder = [batch["ids"] for batch in batches], _Decoder(runner := Runner(container))
        cases = _language_cases(container, clients.without_sites(model), ids)
        length = min(decoder.chunk + 2, decoder.max_length or 0, model.max_positions)
        rows = list(windows(ids, length, model.vocab_size)[:1].astype(np.int32))
        checks = check_cases(container, cases, functools.partial(compare_outputs, limit=_LIMIT))
        return checks + clients.check_rounded_language(
            "prompt", lambda: lambda: decoder.logits, model, rows, _rounded_limit(runner)
        )


class Hybrid(Language):
    def has_builder(self, model: Any, options: ExportOptions) -> bool:
        is_float = all(isinstance(slot.format, Float16 | None) for slot in slots(model).values())
        return is_float and options.window is None and not static_sites(model)


_FAMILIES = {
    None: OwnModel(),
    "conformer": ConformerEncoder(),
    "deltanet": Hybrid(),
    "whisper": WhisperEncoder(),
}


def family_of(model: nnx.Module) -> OwnModel:
    return _FAMILIES.get(model.family if isinstance(model, Model) else None, Language())


def _refuse_sizes(options: ExportOptions) -> None:
    if options.window is not None or options.lengths is not None:
        raise InputError("this model's sizes are fixed; leave out --window and --lengths")


def _rounded_limit(runner: Runner) -> float:
    return CORE_ML_LIMIT if runner.is_core_ml else _LIMIT


def _window(model: Conformer, options: ExportOptions) -> int:
    if options.contract == "unmasked" or (model.window and options.window not in (None, model.window)):
        raise InputError(
            "with static activations, a Conformer has FluidAudio's contract, and any window that it was "
            "trained with; leave out --contract and --window"
        )
    window = model.window or (WINDOWS["fluidaudio"] if options.window is None else options.window)
    check_window(model.config, window)
    return window


class _Encoder(SpeechRuntime):
    def __init__(self, runner: Runner) -> None:
        self.runner, self.name = runner, runner.name

    def encode(self, features: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [self.runner.run("main", {contracts.FEATURES: row.T[None]}) for row in features]
        )


def _signature(container: Container, model: Conformer) -> Signature:
    function = container.program.functions["main"]
    return Signature(function, model.config, *function.inputs)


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


def _with_axes(inputs: Batch) -> Batch:
    return {name: np.atleast_1d(x) for name, x in inputs.items()}


def _language_cases(container: Container, model: LanguageModel, batches: Sequence[np.ndarray]) -> list[Case]:
    """Each function once, and the state through up to three chunks and some single tokens."""
    lengths = sorted(int(name[1:]) for name in container.program.functions if name.startswith("t"))
    ids = np.resize(windows(batches, lengths[-1], model.vocab_size), (CANDIDATES, lengths[-1]))
    ids, cases = ids.astype(np.int32), []
    expected = np.asarray(clients.log_probabilities(model, ids))
    for length in lengths:
        last = np.array([length * 2 // 3], np.int32)
        cases.append(Case(f"n{length}", {"ids": ids[:1, :length], "last": last}, expected[0, last]))
        scores = np.take_along_axis(expected[:, : length - 1], ids[:, 1:length, None], -1)[..., 0]
        cases.append(Case(f"t{length}", {"ids": ids[:, :length]}, scores))
    decoder = _Decoder(Runner(container))
    row = windows(
        batches, min(3 * decoder.chunk + 5, decoder.max_length or 0, model.max_positions), model.vocab_size
    )[0]
    logits, sequence = np.asarray(clients.forward(model, row[None].astype(np.int32)))[0], object()
    for name, inputs in decoder.calls(row):
        part = logits[inputs["position"][0] :][: inputs["ids"].shape[1]]
        cases.append(Case(name, inputs, part, lambda x: x[0], sequence=sequence))
    return cases
