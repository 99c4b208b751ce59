"""Calling an exported graph as its client does, and comparing what it computes with the model.

Nothing here knows a runtime. It is given a function from a graph's inputs to its outputs, both by name.
"""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from samebits.data.entries import Directions
from samebits.errors import InputError
from samebits.graph.tracing import Program
from samebits.layers import foreign
from samebits.layers.compiled import compiled, compiled_by_layer
from samebits.layers.slots import sites, static_sites
from samebits.models.base import LanguageModel, Model
from samebits.models.runtime import SpeechRuntime
from samebits.models.whisper import Whisper
from samebits.models.whisper_prompt import Decoded
from samebits.targets import programs
from samebits.targets.base import Batch, Check, compare_outputs, relative_l2
from samebits.targets.record import Argument, Record
from samebits.targets.static_checks import check_rounded

Run = Callable[[Batch], Batch]
Decoding = Callable[[np.ndarray], np.ndarray]
"""Takes the next `ids: [batch, time]` of some sequences, and gives their logits. It keeps its own cache."""

LIMIT = 5e-5
"""About ten times what float32's order of summation alone causes in whisper-tiny."""
_BFLOAT16_LIMIT = 3e-2
"""About ten times the error of one rounding to bfloat16."""
_TIMES_NOISE = 10
_STEPS = (1, 1, 3, 1, 1, 1)
"""The tokens in each call after the prefix, counted from the end."""

_decode = compiled(Whisper.decode)
forward = compiled(lambda model, ids: model(ids))
log_probabilities = compiled(lambda model, ids: jax.nn.log_softmax(model(ids)))


class NemoRuntime(SpeechRuntime):
    """Runs `programs.nemo_encoder`."""

    def __init__(self, name: str, run: Run) -> None:
        self.name, self.run = name, run

    def encode(self, features: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return self.run(nemo_inputs({"features": features, "lengths": lengths}))["outputs"].swapaxes(1, 2)


class WhisperRuntime(SpeechRuntime):
    """Runs `programs.whisper_encoder`, and any decoder. `model` supplies the prompt, and computes nothing."""

    def __init__(self, name: str, run: Run, model: Whisper, has_decoder: bool) -> None:
        self.name, self.run, self.model, self.has_decoder = name, run, model, has_decoder

    @abc.abstractmethod
    def decoding(self, states: np.ndarray) -> Decoding:
        """Starts a transcript for each row of the encoder's states."""

    def encode(self, features: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return self.run(whisper_inputs({"features": features}))[programs.STATES]

    def decoder_logits(self, states: np.ndarray, tokens: np.ndarray) -> np.ndarray | None:
        return self.decoding(states)(tokens) if self.has_decoder else None

    def search(
        self, states: np.ndarray, directions: Sequence[Directions], *, timed: bool
    ) -> list[Decoded] | None:
        if not self.has_decoder:
            return None
        prompt, extend = self.model.prompt(timed=timed), self.decoding(states)
        prefixes = self.model.prefixes(len(states), directions, timed)
        first = extend(prefixes.astype(np.int64))
        search = prompt.advance(prompt.begin(prefixes, self.model.max_tokens), first[:, -1])
        while search.goes_on:
            last = np.asarray(search.tokens, np.int64)[:, int(search.place) - 1, None]
            search = prompt.advance(search, extend(last)[:, -1])
        return prompt.results(search, first[:, 0])


def nemo_inputs(batch: Batch) -> Batch:
    return {
        "audio_signal": batch["features"].swapaxes(1, 2),
        "length": np.asarray(batch["lengths"], np.int64),
    }


def whisper_inputs(batch: Batch) -> Batch:
    return {programs.FEATURES: batch["features"].swapaxes(1, 2)}


_ENCODER_INPUTS = {"conformer": nemo_inputs, "whisper": whisper_inputs}


def own_inputs(arguments: Sequence[Argument], batches: Sequence[Any]) -> list[Batch]:
    """Each batch's arrays by name. None, or no batch, stands for random inputs in the example's range."""
    found: list[Batch] = []
    generator = np.random.default_rng(0)
    for batch in batches or [None]:
        if batch is None:
            batch = {x.name: _drawn(x, generator) for x in arguments}
        if not isinstance(batch, Mapping):
            parts = batch if isinstance(batch, tuple | list) else [batch]
            batch = dict(zip((x.name for x in arguments), parts, strict=False))
        for x in arguments:
            if x.name not in batch or np.shape(batch[x.name])[1:] != x.shape[1:]:
                raise InputError(f"the data has no {x.name} of shape {list(x.shape)}, which the export takes")
        arrays = ((x, np.asarray(batch[x.name], x.dtype)) for x in arguments)
        found.append(
            {
                x.name: values if "batch" in x.shape else np.resize(values, [*map(int, x.shape)])
                for x, values in arrays
            }
        )
    return found


def _drawn(x: Argument, generator: np.random.Generator) -> np.ndarray:
    shape = [3 if isinstance(size, str) else size for size in x.shape]
    if np.dtype(x.dtype).kind == "f":
        return generator.normal(size=shape) if x.range is None else generator.uniform(*x.range, shape)
    low, high = x.range or (0, 255 if x.dtype == "uint8" else 1)
    return generator.integers(int(low), int(high), shape, endpoint=True)


class Reference:
    """A program's outputs from the training forward pass, to compare a runtime's with."""

    def __init__(self, model: nnx.Module, program: Program, inputs: Sequence[Batch]) -> None:
        self._model, self._function, self.inputs = (
            without_sites(model),
            compiled_by_layer(program.function),
            inputs,
        )
        self._rounding = model if static_sites(model) else None
        self.least_limit = 0.0
        """Above zero if the model's own code casts to bfloat16, where the export keeps float32."""
        if not isinstance(model, Model) and inputs:
            traced = jax.make_jaxpr(lambda batch: program.function(nnx.clone(self._model), batch))(inputs[0])
            self.least_limit = _BFLOAT16_LIMIT * ("bf16[" in str(traced))
        self.outputs = [self._run(batch) for batch in inputs]

    @classmethod
    def of_first_graph(cls, model: nnx.Module, record: Record | None, batches: Sequence[Any]) -> "Reference":
        """For `programs.first_graph`, whose file has that record."""
        arguments = (record or Record()).arguments
        program = programs.first_graph(model, arguments)[0]
        if isinstance(model, Model):
            return cls(model, program, list(map(_ENCODER_INPUTS[model.family], batches)))
        return cls(model, program, own_inputs(arguments, batches))

    @property
    def part(self) -> str:
        """What a check's name calls the first graph."""
        return "encoder" if isinstance(self._model, Model) else "outputs"

    def _run(self, inputs: Batch) -> Batch:
        return jax.device_get(self._function(self._model, inputs))

    def check(self, name: str, run: Run, *, judged: bool = True) -> Check:
        """The worst of all outputs.

        A deep model may amplify float32's own rounding past the usual limit. So where that limit is passed,
        the inputs are moved by one unit in the last place, and the limit is ten times the effect of that.
        """
        checks = []
        for inputs, expected in zip(self.inputs, self.outputs, strict=True):
            found = run(inputs)
            if missing := expected.keys() - found.keys():
                return Check(name, False, f"the export has no output {min(missing)}")
            error = max(relative_l2(found[key], expected[key]) for key in expected)
            limit = usual = max(LIMIT, self.least_limit)
            if judged and error > limit:
                moved = self._run(
                    {
                        k: np.nextafter(x, np.inf, dtype=x.dtype) if x.dtype.kind == "f" else x
                        for k, x in inputs.items()
                    }
                )
                limit = max(
                    limit, _TIMES_NOISE * max(relative_l2(moved[key], expected[key]) for key in expected)
                )
            check = worst(
                compare_outputs(name, found[k], expected[k], limit if judged else None) for k in expected
            )
            why = f"; the limit is {_TIMES_NOISE} times this model's own float32 noise" * (limit > usual)
            why += "; the model rounds to bfloat16, and the export does not" * bool(self.least_limit)
            checks.append(dataclasses.replace(check, detail=check.detail + why))
        return worst(checks)

    def check_rounded(self, name: str, open_export: Callable[[], Run], limit: float = LIMIT) -> list[Check]:
        """The export as it is, if the model has static sites."""
        if self._rounding is None:
            return []
        run = open_export()
        found = [
            {key: x for key, x in run(inputs).items() if key in expected}
            for inputs, expected in zip(self.inputs, self.outputs, strict=True)
        ]

        def compute(model: nnx.Module) -> list[Batch]:
            return [self._function(model, inputs) for inputs in self.inputs]

        return [check_rounded(name, self._rounding, compute, found, max(limit, self.least_limit))]


def check_whisper_decoder(
    name: str, start: Callable[[np.ndarray], Decoding], model: Any, states: np.ndarray, limit: float | None
) -> Check:
    """Compares an exported decoder with the model on random tokens: a prefix, and then a few at a time."""
    shape = len(states), min(16, model.max_tokens)
    tokens = np.random.default_rng(0).integers(model.config.vocab_size, size=shape, dtype=np.int32)
    found = np.concatenate(in_steps(start(states), tokens), axis=1)
    return compare_outputs(name, found, np.asarray(_decode(without_sites(model), states, tokens)), limit)


def check_language(
    start: Callable[[], Decoding],
    model: LanguageModel,
    rows: Iterable[np.ndarray],
    limit: float | None,
    *,
    cached: bool = True,
) -> list[Check]:
    """Compares a runtime's logits with the model's, for whole prompts and through the cache."""
    prompts, steps = [], []
    for row in rows:
        expected = np.asarray(forward(model, row[None]))
        prompts.append(compare_outputs("prompt", start()(row[None]), expected, limit))
        if cached:
            pieces = in_steps(start(), row[None])
            found = np.concatenate(pieces[1:] or pieces, axis=1)
            steps.append(compare_outputs("cached steps", found, expected[:, -found.shape[1] :], limit))
    return [
        worst(prompts),
        worst(steps) if cached else Check("cached steps", None, "not run: the graph has no cache"),
    ]


def check_rounded_language(
    name: str,
    open_export: Callable[[], Callable[[], Decoding]],
    model: LanguageModel,
    rows: Sequence[np.ndarray],
    limit: float = LIMIT,
) -> list[Check]:
    """Checks an export with static activations as it really runs, on the first two rows of ids."""
    if not static_sites(model):
        return []
    start, prompts = open_export(), [row[None] for row in rows[:2]]
    found = [start()(ids) for ids in prompts]
    return [check_rounded(name, model, lambda model: [forward(model, x) for x in prompts], found, limit)]


def in_steps(extend: Decoding, ids: np.ndarray) -> list[np.ndarray]:
    """The logits of a prefix of `ids: [batch, time]`, and then of a few tokens at a time."""
    cuts = sorted(ids.shape[1] - taken for taken in itertools.accumulate(_STEPS) if taken < ids.shape[1])
    return [extend(part) for part in np.split(ids, cuts, axis=1)]


def without_sites(model: Any) -> Any:
    """A copy for inference that rounds no activation, and has no bfloat16 modules."""
    copy = nnx.clone(model)
    copy.eval()
    foreign.widen(copy)
    for site in sites(copy).values():
        site.stop_rounding()
    return copy


def worst(checks: Iterable[Check]) -> Check:
    return max(checks, key=lambda check: (check.passed is False, check.error))
