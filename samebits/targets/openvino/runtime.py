"""An export running in OpenVINO, on the CPU."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from samebits.errors import InputError, RunError, require
from samebits.models.runtime import LanguageRuntime
from samebits.models.whisper import Whisper
from samebits.targets.base import Batch
from samebits.targets.clients import Decoding, WhisperRuntime

# By default the plugin may compute in bfloat16, and quantize activations and the key-value cache.
EXACT_SETTINGS = {
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
    "KV_CACHE_PRECISION": "f32",
}
_PRODUCTS = ("FullyConnected", "Convolution")


class Compiled:
    """One graph. Calling it runs it once, on those of the arrays that it has inputs for.

    With `float_inputs`, its `FakeQuantize` layers are taken out.
    """

    def __init__(self, xml: Path, *, exact: bool = True, float_inputs: bool = False) -> None:
        ov, self.xml = require("openvino", "openvino"), xml
        self.name = f"OpenVINO {ov.__version__.partition('-')[0]}"
        self.label = f"{self.name}, {'exact' if exact else 'default'} settings"
        try:
            graph = (core := ov.Core()).read_model(str(xml))
            for node in graph.get_ops() if float_inputs else ():
                if node.get_type_name() == "FakeQuantize":
                    for reader in node.output(0).get_target_inputs():
                        reader.replace_source_output(node.input_value(0))
                    node.input_value(0).get_tensor().add_names(node.output(0).get_names())
            self.model = core.compile_model(graph, "CPU", EXACT_SETTINGS if exact else {})
        except RuntimeError as error:
            raise InputError(f"{xml}: OpenVINO cannot load it: {_last_line(error)}") from None

    def __call__(self, arrays: Batch, request: Any = None) -> Batch:
        names = {name for port in self.model.inputs for name in port.get_names()}
        inputs = {name: np.array(x, order="C") for name, x in arrays.items() if name in names}
        try:
            found = (request or self.model.create_infer_request()).infer(inputs)
        except RuntimeError as error:
            raise RunError(f"{self.xml}: {self.name} failed: {_last_line(error)}") from None
        return {name: x for port, x in found.items() for name in port.get_names()}

    def integer_products(self) -> int:
        """How many layers with weights the plugin runs on 8-bit integers."""
        layers = (
            {key: x.astype(str) for key, x in node.get_rt_info().items()}
            for node in self.model.get_runtime_model().get_ops()
        )
        return sum(x["layerType"] in _PRODUCTS and x["runtimePrecision"] in ("u8", "i8") for x in layers)

    def decoding(self, states: np.ndarray | None = None) -> Decoding:
        """Whisper's decoder takes its encoder's `states`. A graph without a cache gets all the ids."""
        constant = {} if states is None else {"encoder_hidden_states": states}
        request, seen = self.model.create_infer_request(), []
        stateful = bool(request.query_state())

        def extend(ids: np.ndarray) -> np.ndarray:
            seen.append(ids)
            every = np.hstack(seen).astype(np.int64)
            start = every.shape[1] - ids.shape[1] if stateful else 0
            positions = np.arange(start, every.shape[1], dtype=np.int64)
            inputs = {
                "input_ids": every[:, start:],
                "attention_mask": np.ones_like(every),
                "position_ids": np.tile(positions, (len(ids), 1)),
                "cache_position": positions,
                "beam_idx": np.arange(len(ids), dtype=np.int32),
            }
            return self(inputs | constant, request)["logits"][:, -ids.shape[1] :]

        return extend


def save(graph: Any, xml: Path) -> None:
    try:
        require("openvino", "openvino").serialize(graph, str(xml), str(xml.with_suffix(".bin")))
    except RuntimeError as error:
        raise OSError(f"{xml.name} could not be written; is the disk full? ({_last_line(error)})") from None


def _last_line(error: Exception) -> str:
    return str(error).strip().splitlines()[-1]


class OpenVinoRuntime(WhisperRuntime):
    def __init__(self, encoder: Path, decoder: Path | None, model: Whisper, **settings: bool) -> None:
        self.encoder = Compiled(encoder, **settings)
        self._decoder = functools.cache(lambda: Compiled(Path(str(decoder)), **settings))
        super().__init__(self.encoder.name, self.encoder, model, has_decoder=decoder is not None)

    def decoding(self, states: np.ndarray) -> Decoding:
        return self._decoder().decoding(states)


class LanguageRequests(LanguageRuntime):
    def __init__(self, graph: Compiled, max_length: int) -> None:
        self.name, self.graph, self.max_length = graph.name, graph, max_length

    def logits(self, ids: np.ndarray) -> np.ndarray:
        return self.graph.decoding()(np.asarray(ids))
