"""Running a written program and judging its outputs: in Core ML on macOS, and in the evaluator anywhere."""

import dataclasses
import importlib.util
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

_CORE_ML_LIMIT = 5e-2
"""The relative L2 error allowed to Core ML, which computes in fp16 in an order of its own."""


class Runner:
    """Core ML itself where it can open the model, and else the evaluator in float32."""

    def __init__(self, container: Container, *, use_core_ml: bool = True) -> None:
        container.require_weights()
        self.container, self.evaluator = container, Evaluator(container.program)
        self._loaded: dict[str, Any] = {}
        self.obstacle = _obstacle(container)
        self.is_core_ml = use_core_ml and self.obstacle is None
        self.name = "Core ML" if self.is_core_ml else "samebits' op-by-op evaluator in float32, not Core ML"

    def run(self, function: str, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        """The function's first output, as float32."""
        output = self.container.program.functions[function].outputs[0]
        if not self.is_core_ml:
            return self.evaluator.run(function, inputs)[output]
        try:
            return np.asarray(self._model(function).predict(dict(inputs))[output], np.float32)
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
    """From the function's first output to what `expected` is."""


Judge = Callable[[str, np.ndarray, np.ndarray], Check]
"""`judge(name, found, expected)`, for all of a function's float32 results joined along the first axis."""


def check_cases(container: Container, cases: Sequence[Case], judge: Judge, remedy: str = "") -> list[Check]:
    """Judges each function in float32, reports the error under fp16 rounding, and names ops out of range.

    `remedy` ends the message about such ops. On macOS, Core ML runs every case as well.
    """
    runner, watch = Runner(container), RangeWatch()
    ran = "Core ML, and samebits' evaluator for float32 and ranges"
    if not runner.is_core_ml:
        ran = f"samebits' op-by-op evaluator; Core ML did not run ({runner.obstacle})"
    checks = [Check("runtime", None, ran)]
    for name in dict.fromkeys(case.function for case in cases):
        own = [case for case in cases if case.function == name]
        output = container.program.functions[name].outputs[0]
        expected = np.concatenate([case.expected for case in own])
        exact, rounded = (
            np.concatenate(
                [
                    case.view(runner.evaluator.run(name, case.inputs, fp16=fp16, observe=watch)[output])
                    for case in track(own, f"Running {name} in {'fp16' if fp16 else 'float32'}")
                ]
            )
            for fp16 in (False, True)
        )
        checks.append(judge(f"{name}, float32", exact, expected))
        checks.append(compare_outputs(f"{name}, fp16 rounding", rounded, expected, None))
        if runner.is_core_ml:
            found = np.concatenate([case.view(runner.run(name, case.inputs)) for case in own])
            checks.append(compare_outputs(f"{name}, Core ML", found, expected, _CORE_ML_LIMIT))
    return [*checks, watch.check(remedy)]
