"""A graph running in ONNX Runtime, fed by the names and shapes of its inputs."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ValueInfoProto, helper

from samebits.errors import InputError, RunError, require
from samebits.models.runtime import LanguageRuntime
from samebits.targets.clients import Decoding
from samebits.targets.onnx.graph import OnnxFile, attribute, nodes_at_any_depth
from samebits.targets.onnx.names import LAST_INDEX, TOTAL_LENGTH
from samebits.targets.onnx.qdq import QUANTIZE, remove_pairs
from samebits.targets.onnx.survey import token_input

_ERRORS_ONLY = 3


@dataclasses.dataclass(frozen=True)
class Cache:
    """The graph's state inputs by name, after `length` tokens."""

    states: Mapping[str, np.ndarray]
    length: int = 0


class Loaded:
    """A graph on the CPU. With `float_inputs`, it rounds no activation.

    The graph that the runtime makes of it is saved to `optimized`, if that is given.
    """

    def __init__(self, graph: OnnxFile, *, float_inputs: bool = False, optimized: Path | None = None) -> None:
        onnxruntime = require("onnxruntime", "onnx")
        for tensor in graph.external:
            graph.check_data(tensor)
        self.name, self.path = f"ONNX Runtime {onnxruntime.__version__}", graph.path
        self.inputs = {value.name: value for value in graph.inputs}
        self.outputs = [value.name for value in graph.proto.graph.output]
        options = onnxruntime.SessionOptions()
        options.log_severity_level = _ERRORS_ONLY
        # Idle threads would spin, and take the cores from JAX between two calls.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # By default it would round a float input of integer weights to 8 bits, which the graph does not say.
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        if optimized is not None:
            options.optimized_model_filepath = str(optimized)
            options.add_session_config_entry(
                "session.optimized_model_external_initializers_file_name", "data"
            )
        source: str | bytes = str(graph.path)
        if float_inputs and any(
            attribute(x, "accuracy_level") or x.op_type == QUANTIZE for x in graph.all_nodes
        ):
            source = _without_rounding(graph.proto)
            folder_key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(folder_key, str(graph.path.parent.absolute()))
        try:
            self.session = onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])
        except Exception as error:  # Its errors have no common base.
            raise InputError(f"{graph.path}: {self.name} cannot load it ({error})") from None

    def __call__(self, arrays: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Runs it on those of the arrays that it has inputs for."""
        if unknown := self.inputs.keys() - arrays.keys():
            raise InputError(f"{self.path}: samebits has no value for its input {min(unknown)!r}")
        feeds = {name: np.asarray(arrays[name], _dtype(value)) for name, value in self.inputs.items()}
        try:
            return dict(zip(self.outputs, self.session.run(None, feeds), strict=True))
        except Exception as error:
            shapes = (f"{name} {list(x.shape)}" for name, x in feeds.items())
            raise RunError(f"{self.path}: {self.name} failed on {next(shapes)} ({error})") from None


class Session(Loaded, LanguageRuntime):
    """A language model's graph, with the cache that it has, if any."""

    def __init__(self, graph: OnnxFile, max_length: int, *, float_inputs: bool = False) -> None:
        super().__init__(graph, float_inputs=float_inputs)
        self.tokens = token_input(graph)
        self.fixed_length = _dims(self.inputs[self.tokens])[-1]
        self.max_length = self.fixed_length or max_length
        self.output = "logits" if "logits" in self.outputs else self.outputs[0]
        self.successors = self._pair_states([name for name in self.outputs if name != self.output])

    def _pair_states(self, outputs: list[str]) -> dict[str, str]:
        """For each state input, the output that is its next value: by name, or else in order."""
        states = [
            name for name, value in self.inputs.items() if _dtype(value).kind == "f" and "mask" not in name
        ]
        named = {name: name.replace("past_key_values", "past").replace("past", "present") for name in states}
        if set(named.values()) <= set(outputs):
            return named
        if len(states) != len(outputs):
            raise InputError(f"{self.path}: its cache inputs have no outputs to match; export it with both")
        return dict(zip(states, outputs, strict=True))

    @property
    def has_cache(self) -> bool:
        return bool(self.successors) and not self.fixed_length

    def new_cache(self) -> Cache:
        states = {}
        for name in self.successors:
            batch, *rest = _dims(self.inputs[name])
            states[name] = np.zeros([batch or 1, *rest], _dtype(self.inputs[name]))
        return Cache(states)

    def extend(self, ids: np.ndarray, cache: Cache) -> tuple[np.ndarray, Cache]:
        """Float32 logits `[time, vocab]` of `ids: [time]` after the cached tokens, and the new cache."""
        padded = np.pad(ids, (0, max(self.fixed_length - len(ids), 0)))
        total = cache.length + len(padded)
        known = {
            self.tokens: padded[None],
            LAST_INDEX: [total - 1],
            TOTAL_LENGTH: total,
            "position_ids": np.arange(cache.length, total)[None],
            "attention_mask": np.ones((1, total)),
            **cache.states,
        }
        found = self(known)
        after = Cache({past: found[present] for past, present in self.successors.items()}, total)
        return found[self.output][0, : len(ids)].astype(np.float32, copy=False), after

    def decoding(self) -> Decoding:
        """For one sequence."""
        cache = self.new_cache()

        def extend(ids: np.ndarray) -> np.ndarray:
            nonlocal cache
            logits, cache = self.extend(ids[0], cache)
            return logits[None]

        return extend

    def logits(self, ids: np.ndarray) -> np.ndarray:
        return np.stack([self.extend(row, self.new_cache())[0] for row in np.asarray(ids)])


def _dims(value: ValueInfoProto) -> list[int]:
    """An axis of any size is 0."""
    return [dim.dim_value for dim in value.type.tensor_type.shape.dim] or [0]


def _dtype(value: ValueInfoProto) -> np.dtype:
    return helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)


def _without_rounding(proto: onnx.ModelProto) -> bytes:
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    remove_pairs(copy)
    for node in nodes_at_any_depth(copy):
        for entry in node.attribute:
            if entry.name == "accuracy_level":
                entry.i = 0
    return copy.SerializeToString()
