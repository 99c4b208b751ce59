"""Reading, writing, checking and running a FastConformer program."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from samebits.errors import InputError, at, some
from samebits.layers.apply import adopt
from samebits.layers.dequantized import dequantized
from samebits.layers.slots import slots
from samebits.models.conformer import Conformer, ConformerConfig
from samebits.models.conformer.config import HEAD_FIELDS
from samebits.models.runtime import SpeechRuntime
from samebits.progress import track
from samebits.quant.recipe import Recipe
from samebits.targets.base import Batch, Check, ExportOptions, Written, compare_outputs
from samebits.targets.coreml.conformer import graph, heads
from samebits.targets.coreml.conformer.constants import Constants
from samebits.targets.coreml.conformer.matching import Match, Signature, match
from samebits.targets.coreml.container import Container
from samebits.targets.coreml.evaluator import Evaluator
from samebits.targets.coreml.running import Case, Runner, check_cases

WINDOWS = {"fluidaudio": 1501, "unmasked": 404}
"""The default window of each contract."""
_LIMIT = 1e-3
"""The program rounds the attention scale to float16, which moves scores by up to 5e-4."""


def read(container: Container) -> Conformer:
    found = match(container.program)
    model, tensors = heads.read(container, found.config)
    model.hear_padding(found.padded_to)
    _check_paths(found, model)
    constants, by_path = Constants(found.function), slots(model)
    for path, pieces in track(found.weights.items(), "Reading the weights"):
        tensors[path] = constants.read(by_path[path], pieces)
    adopt(model, tensors, Recipe(frozen=model.head_modules()))
    return model


def read_for_runtime(container: Container) -> Conformer:
    found = match(container.program)
    model, head = heads.read(container, found.config)
    model.hear_padding(found.padded_to)
    _check_paths(found, model)
    model.drop_encoder()
    adopt(model, head, Recipe(frozen=model.head_modules()))
    return model


def check_options(options: ExportOptions) -> None:
    if options.lengths is not None:
        raise InputError("--lengths means nothing for a conformer model; its size is --window")
    if options.contract not in (None, *WINDOWS):
        raise InputError(f"--contract is {options.contract!r}; a Conformer has {' and '.join(WINDOWS)}")


def _new_program(model: Conformer, options: ExportOptions) -> tuple[int, bool]:
    """Its window, and whether it masks. By default it does, unless the model itself hears its padding."""
    heard = model.window or model.padded_to
    contract = options.contract or ("unmasked" if heard else "fluidaudio")
    masked = contract != "unmasked"
    usual = WINDOWS[contract] if masked else heard or WINDOWS[contract]
    return usual if options.window is None else options.window, masked


def padded_to(model: Conformer, options: ExportOptions) -> int | None:
    """The window of the program that these options ask for, if it hears its padding."""
    if options.like is None:
        window, masked = _new_program(model, options)
        return None if masked else window
    with at(options.like):
        return match(Container(options.like).program).padded_to


def write(model: Conformer, like: Container | None, out: Path, options: ExportOptions) -> Written:
    if like is not None:
        heads.check_place(model, like)
        return _fill(like, model, out)
    window, masked = _new_program(model, options)
    with graph.built(model, window, masked=masked) as container:
        return _fill(container, model, out)


def _fill(container: Container, model: Conformer, out: Path) -> Written:
    with at(container.path):
        found = match(container.program)
        _check_config(found.config, model.config)
        _check_paths(found, model)
    if model.window not in (None, found.padded_to):
        raise InputError(
            f"the model was trained to hear its padding (its window is {model.window}), and this program "
            f"{'masks that' if found.masked else f'pads to {found.window} frames'}; "
            "export without --contract, --window and --like"
        )
    constants, by_path = Constants(found.function), slots(model)
    for path, pieces in track(found.weights.items(), "Writing the weights"):
        constants.write(by_path[path], pieces)
    notes = container.save(out) + heads.write(model, out, found.window)
    if not found.masked and found.window != (model.window or model.padded_to):
        notes += (
            f"The program hears the zeros that pad a clip to {found.window} frames, and the model has not. "
            "`verify` shows the distance, and `samebits train` takes --like and --contract too.",
        )
    return Written(notes=notes)


def _check_config(theirs: ConformerConfig, ours: ConformerConfig) -> None:
    names = [
        field.name
        for field in dataclasses.fields(ours)
        if field.name not in (*HEAD_FIELDS, "window", "padded_to")
    ]
    values = {name: (getattr(theirs, name), graph.canonical(getattr(ours, name))) for name in names}
    if differing := [
        f"{name} is {a} there and {b} in the model" for name, (a, b) in values.items() if a != b
    ]:
        raise InputError(f"is for another encoder: {some(differing, separator='; ')}. Export without --like")


def _check_paths(found: Match, model: Conformer) -> None:
    ours = slots(model).keys() - set(model.head_paths())
    if odd := sorted(ours ^ found.weights.keys()):
        raise InputError(
            f"is not laid out as a FastConformer: it {'lacks' if odd[0] in ours else 'has'} {odd[0]}"
        )


def check(container: Container, model: Conformer, batches: Sequence[Batch]) -> list[Check]:
    """Runs the program on the start of each batch's first clip, and compares it with the model.

    The first clip is cut to half of the window at most, so that padding is tested.

    A program without a mask is judged by the model on the same padding, and its distance from the model on
    that first clip alone is reported.
    """
    found, model, cases = match(container.program), dequantized(model), []
    model.eval()
    model.hear_padding(None)
    limits = [model.window or found.window // 2, *[found.window] * len(batches)]
    clips = [b["features"][0, : min(b["lengths"][0], n)] for b, n in zip(batches, limits, strict=False)]
    for features in track(clips, "Running the model"):
        inputs = found.inputs(features)
        if found.masked:  # The model never sees the padding, and the program has to ignore what is in it.
            states = np.asarray(model.encode(jnp.asarray(features[None])))[0]
            inputs[found.features.name][..., len(features) :] = 1
            cases.append(Case(found.function.name, inputs, states, functools.partial(_real, len(states))))
        else:
            states = np.asarray(model.encode(jnp.asarray(inputs[found.features.name])))
            cases.append(Case(found.function.name, inputs, states))
    checks = check_cases(container, cases, functools.partial(compare_outputs, limit=_LIMIT))
    if found.masked:
        return [*checks, _check_lengths(container, found, cases)]
    if model.window:  # Its features come padded, and it has never run on any others.
        return checks
    alone = np.asarray(model.encode(jnp.asarray(clips[0][None])))
    heard = Runner(container).run(found.function.name, cases[0].inputs)[:, : alone.shape[1]]
    distance = compare_outputs("padding", heard, alone, None)
    detail = f"{distance.detail} from the unpadded model, on {len(clips[0])} of {found.window} frames"
    return [*checks, dataclasses.replace(distance, detail=f"{detail}: the program has no mask")]


def _real(frames: int, output: np.ndarray) -> np.ndarray:
    return output[0].T[:frames]


def _check_lengths(container: Container, found: Match, cases: Sequence[Case]) -> Check:
    evaluator, name = Evaluator(container.program), found.function.outputs[1]
    given = [evaluator.run(case.function, case.inputs, outputs=[name])[name].item() for case in cases]
    wanted = [len(case.expected) for case in cases]
    return Check(name, given == wanted, f"{some(given)} frames, and the model has {some(wanted)}")


class ProgramRuntime(SpeechRuntime):
    def __init__(self, container: Container, signature: Signature) -> None:
        self._runner, self._found = Runner(container), signature
        self.name, self.window = self._runner.name, self._found.window

    def encode(self, features: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        if features.shape[1] > self._found.window:
            raise InputError(f"features has {features.shape[1]} frames, and the program takes {self.window}")
        rows = (self._found.inputs(row[:length]) for row, length in zip(features, lengths, strict=True))
        states = np.concatenate([self._runner.run(self._found.function.name, inputs) for inputs in rows])
        states = states.mT if self._found.masked else states
        return states[:, : self._found.config.subsampled(features.shape[1])]


def runtime(container: Container, model: Conformer) -> SpeechRuntime:
    return ProgramRuntime(container, match(container.program))
