"""Running a written program and judging its outputs: in Core ML on macOS, and in the evaluator anywhere."""

import dataclasses
import importlib.util
import platform
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from samebits.errors import RunError
from samebits.progress import track
from samebits.targets.base import Check, compare_outputs
from samebits.targets.coreml.container import Container
from samebits.targets.coreml.evaluator import Evaluator
from samebits.targets.coreml.protobuf import coremltools
from samebits.targets.coreml.ranges import RangeWatch

CORE_ML_LIMIT = 5e-2
"""The relative L2 error allowed to Core ML, which computes in fp16 in an order of its own."""


class Runner:
    """Core ML itself where it can open the model, and else the evaluator in float32."""

    def __init__(self, container: Container, *, use_core_ml: bool = True, float_inputs: bool = False) -> None:
        container.require_weights()
        self.container, self.evaluator = container, Evaluator(container.program, float_inputs=float_inputs)
        self._loaded: dict[str, Any] = {}
        self.obstacle = _obstacle(container)
        self.is_core_ml = use_core_ml and self.obstacle is None
        self.name = "Core ML" if self.is_core_ml else "samebits' op-by-op evaluator in float32, not Core ML"

    def new_state(self, function: str) -> Any:
        """All zeros. Functions that declare the same state can share it."""
        return self._model(function).make_state() if self.is_core_ml else {}

    def run(
        self, function: str, inputs: Mapping[str, np.ndarray], state: Any = None, output: str | None = None
    ) -> np.ndarray:
        """That output, or else the function's first, as float32."""
        output = output or self.container.program.functions[function].outputs[0]
        if not self.is_core_ml:
            return self.evaluator.run(function, inputs, state=state)[output]
        try:
            found = self._model(function).predict(dict(inputs), **{} if state is None else {"state": state})
            return np.asarray(found[output], np.float32)
        except Exception as error:  # coremltools raises nothing narrower.
            raise RunError(f"{self.container.path}: Core ML cannot run {function} ({error})") from None

    def _model(self, function: str) -> Any:
        if function not in self._loaded:
            models = coremltools().models
            kind = models.MLModel if self.container.is_package else models.CompiledMLModel
            name = None if list(self.container.program.functions) == ["main"] else function
            self._loaded[function] = kind(str(self.container.path), function_name=name)
        return self._loaded[function]


def _on_macos() -> bool:
    return sys.platform == "darwin"


def _obstacle(container: Container) -> str | None:
    if not _on_macos():
        return "it needs macOS"
    if 0 < int(platform.mac_ver()[0].partition(".")[0] or 0) < 15:
        return "it needs macOS 15, since the program is for iOS 18"
    if importlib.util.find_spec("coremltools") is None:
        return "it needs coremltools: pip install 'samebits[coreml]'"
    if container.path.suffix != container.suffix:
        return f"it needs a folder whose name ends in {container.suffix}"
    if not container.is_package and not (container.path / "coremldata.bin").exists():
        return "it needs the compiled model's coremldata.bin"
    return None


@dataclasses.dataclass(frozen=True)
class Case:
    """One call of a function, and the model's result for it."""

    function: str
    inputs: Mapping[str, np.ndarray]
    expected: np.ndarray
    view: Callable[[np.ndarray], np.ndarray] = np.asarray
    """From the function's output to what `expected` is."""
    output: str | None = None
    """The default is the function's first."""
    sequence: object = None
    """Cases with the same sequence run in their order, on one state."""


Judge = Callable[[str, np.ndarray, np.ndarray], Check]
"""`judge(name, found, expected)`, for all of a function's float32 results joined along the first axis."""


def check_cases(container: Container, cases: Sequence[Case], judge: Judge, remedy: str = "") -> list[Check]:
    """Judges each function in float32, reports the error under fp16 rounding, and names ops out of range.

    `remedy` ends the message about such ops. On macOS, Core ML runs every case as well. The evaluator leaves
    out any static rounding, and Core ML cannot, so its error is then only reported.
    """
    runner, watch = Runner(container, float_inputs=True), RangeWatch()
    rounds = any(op.kind == "quantize" for x in container.program.functions.values() for op in x.ops)
    ran = "Core ML, and samebits' evaluator for float32 and ranges"
    if not runner.is_core_ml:
        ran = f"samebits' op-by-op evaluator; Core ML did not run ({runner.obstacle})"
    checks = [Check("runtime", None, ran)]
    states: dict[tuple[object, bool | None], Any] = {}

    def result(case: Case, fp16: bool | None) -> np.ndarray:
        """In the evaluator, or with None in Core ML."""
        if case.sequence is not None and (case.sequence, fp16) not in states:
            states[case.sequence, fp16] = runner.new_state(case.function) if fp16 is None else {}
        state = states.get((case.sequence, fp16))
        if fp16 is None:
            return case.view(runner.run(case.function, case.inputs, state, case.output))
        found = runner.evaluator.run(case.function, case.inputs, fp16=fp16, observe=watch, state=state)
        return case.view(found[case.output] if case.output else next(iter(found.values())))

    for name in dict.fromkeys(case.function for case in cases):
        own = [case for case in cases if case.function == name]
        expected = np.concatenate([case.expected for case in own])
        exact, rounded = (
            np.concatenate([result(case, fp16) for case in track(own, f"Running {name} in {label}")])
            for fp16, label in ((False, "float32"), (True, "fp16"))
        )
        checks.append(judge(f"{name}, float32", exact, expected))
        checks.append(compare_outputs(f"{name}, fp16 rounding", rounded, expected, None))
        if runner.is_core_ml:
            found = np.concatenate([result(case, None) for case in own])
            checks.append(
                compare_outputs(f"{name}, Core ML", found, expected, None if rounds else CORE_ML_LIMIT)
            )
    return [*checks, watch.check(remedy)]
