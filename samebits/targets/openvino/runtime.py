"""A Whisper export running in OpenVINO, on the CPU."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from samebits.errors import InputError, require
from samebits.models.runtime import SpeechRuntime
from samebits.models.whisper import Whisper

# By default the plugin may compute in bfloat16, and quantize activations and the key-value cache.
EXACT_SETTINGS = {
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
    "KV_CACHE_PRECISION": "f32",
}


class OpenVinoRuntime(SpeechRuntime):
    """`model` supplies the decoder's prompt, and nothing that is computed."""

    def __init__(self, encoder: Path, decoder: Path | None, model: Whisper, *, exact: bool = True) -> None:
        self._ov = require("openvino", "openvino")
        self.name = f"OpenVINO {self._ov.__version__.partition('-')[0]}"
        self._settings = EXACT_SETTINGS if exact else {}
        self._encoder, self._decoder_xml, self._model = self._compile(encoder), decoder, model

    def _compile(self, xml: Path) -> Any:
        try:
            return self._ov.Core().compile_model(str(xml), "CPU", self._settings)
        except RuntimeError as error:
            raise InputError(
                f"{xml}: OpenVINO cannot load it: {str(error).strip().splitlines()[-1]}"
            ) from None

    @functools.cached_property
    def _decoder(self) -> Any:
        assert self._decoder_xml is not None
        return self._compile(self._decoder_xml)

    def encode(self, features: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return self._encoder(np.ascontiguousarray(features.transpose(0, 2, 1)))[0]

    def _step(self, request: Any, states: np.ndarray, ids: np.ndarray, position: int) -> np.ndarray:
        available = {
            "input_ids": ids.astype(np.int64),
            "encoder_hidden_states": np.array(states),
            "beam_idx": np.arange(len(ids), dtype=np.int32),
            "cache_position": position + np.arange(ids.shape[1], dtype=np.int64),
        }
        names = {name for port in self._decoder.inputs for name in port.get_names()}
        return request.infer({name: value for name, value in available.items() if name in names})["logits"]

    def decoder_logits(self, states: np.ndarray, tokens: np.ndarray) -> np.ndarray | None:
        if self._decoder_xml is None:
            return None
        return self._step(self._decoder.create_infer_request(), states, tokens, 0)

    def greedy(self, states: np.ndarray) -> list[list[int]] | None:
        if self._decoder_xml is None:
            return None
        prompt, request = self._model.prompt, self._decoder.create_infer_request()
        banned = {first: prompt.banned(self._model.config.vocab_size, first=first) for first in (True, False)}
        stateful = bool(request.query_state())
        tokens, seen = np.tile(prompt.prefix, (len(states), 1)), 0
        ended = np.zeros(len(states), bool)
        while tokens.shape[1] < self._model.max_tokens and not ended.all():
            logits = self._step(request, states, tokens[:, seen:], seen)[:, -1]
            best = np.where(banned[tokens.shape[1] == len(prompt.prefix)], -np.inf, logits).argmax(-1)
            ended |= best == prompt.end
            seen = tokens.shape[1] if stateful else 0
            tokens = np.column_stack([tokens, np.where(ended, prompt.end, best)])
        return [prompt.cut(row) for row in tokens.tolist()]
