"""PyTorch's side of `train_step.py`: transformers' models, fake quantization and fused AdamW.

transformers uses flash-linear-attention's kernels by itself where they are installed.
"""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.func import functional_call
from torch.nn import functional
from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from benchmarks.peak_memory import peak_resident_bytes

_HYBRID = {
    "vocab_size": 16_000,
    "hidden_size": 640,
    "intermediate_size": 2560,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "tie_word_embeddings": True,
    "use_cache": False,
}
_CONFORMER = {
    "num_hidden_layers": 4,
    "num_mel_bins": 128,
    "attention_bias": False,
    "convolution_bias": False,
    "scale_input": False,
}


class _StraightThrough(torch.autograd.Function):
    """The cheapest estimator: it stores nothing, and passes the gradient on as it is."""

    @staticmethod
    def forward(context: Any, w: torch.Tensor, rounded: torch.Tensor) -> torch.Tensor:
        return rounded

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


class _Int4:
    def __init__(self, scale: torch.Tensor) -> None:
        self.scale, self.stored = scale[..., None], scale[..., None].half().float()

    def __call__(self, w: torch.Tensor) -> torch.Tensor:
        codes = (w.detach().view(len(w), -1, 128) / self.scale).round_().clamp_(-8, 7)
        return _StraightThrough.apply(w, codes.mul_(self.stored).view(w.shape))


class _Palette:
    """Finds the nearest entry with one comparison, on an even grid whose cells hold at most one bound."""

    def __init__(self, table: torch.Tensor) -> None:
        self.table = table[0].half().float().unique()
        bounds = (self.table[1:] + self.table[:-1]) / 2
        self.low, self.rate = bounds[0], 2 / bounds.diff().min()
        self.last = ((bounds[-1] - self.low) * self.rate).ceil()
        cells = torch.arange(int(self.last) + 1, dtype=torch.int32, device=table.device)
        self.first = torch.bucketize(cells, self._cell(bounds), out_int32=True)
        self.bounds = functional.pad(bounds, (0, 1), value=torch.inf)

    def _cell(self, x: torch.Tensor) -> torch.Tensor:
        return ((x - self.low) * self.rate).clamp_(min=0).clamp_(max=self.last).int()

    def __call__(self, w: torch.Tensor) -> torch.Tensor:
        flat = w.detach().view(-1)
        index = self.first.index_select(0, self._cell(flat))
        index += flat > self.bounds.index_select(0, index)
        return _StraightThrough.apply(w, self.table.index_select(0, index).view(w.shape))


class Side:
    def __init__(
        self,
        name: str,
        dtype: str,
        start: Path,
        mode: str,
        platform: str,
        architecture: dict[str, int] | None = None,
    ) -> None:
        self.name, self.dtype = name, getattr(torch, dtype)
        self.place = "cpu" if platform == "cpu" else "cuda"
        torch.set_float32_matmul_precision("highest" if platform == "cpu" else "high")  # As in JAX.
        with np.load(start) as stored:
            arrays = {key: torch.from_numpy(x).to(self.place) for key, x in stored.items()}
        if name == "delta_rule":
            self.inputs = [x.to(x.dtype if key == "g" else self.dtype) for key, x in arrays.items()]
            self.parameters = [x.requires_grad_() for x in self.inputs[:5]]
        else:
            self._start(arrays, architecture or {})
        if mode == "compiled":  # The quantizers, the model and the loss are one graph.
            self._loss = torch.compile(self._loss)

    def _start(self, arrays: dict[str, torch.Tensor], sizes: dict[str, int]) -> None:
        self.batch = {key.partition("/")[2]: x for key, x in arrays.items() if key.startswith("batch/")}
        self.quantizers: dict[str, Any] = {}
        self.model = self._model(arrays, sizes)
        self.parameters = [x for x in self.model.parameters() if x.requires_grad]
        self.optimizer = torch.optim.AdamW(self.parameters, 1e-6, weight_decay=0.01, fused=True)

    def _model(self, arrays: dict[str, torch.Tensor], sizes: dict[str, int]) -> Any:
        with torch.device(self.place):
            model = {
                "deltanet": lambda: transformers.Qwen3_5ForCausalLM(
                    transformers.Qwen3_5TextConfig(**_HYBRID | sizes)
                ),
                "whisper": lambda: WhisperEncoder(
                    transformers.WhisperConfig(attn_implementation="sdpa", **sizes)
                ),
                "conformer": lambda: transformers.ParakeetEncoder(
                    transformers.ParakeetEncoderConfig(**_CONFORMER | sizes)
                ),
            }[self.name]()
        body = getattr(model, "model", model)
        tensors = body.state_dict()
        for key in list(arrays):
            kind, _, path = key.replace("/encoder.", "/").partition("/")
            if kind == "weight":
                tensors[path].copy_(arrays.pop(key))
            elif kind != "batch":
                name = path if body is model else f"model.{path}"
                self.quantizers[name] = (_Int4 if kind == "scale" else _Palette)(arrays[key])
        self.weights = dict(model.named_parameters())
        return model.eval()  # No dropout, and batch norm's running statistics, as on our side.

    def _loss(self) -> torch.Tensor:
        if self.name == "delta_rule":
            outputs = torch_chunk_gated_delta_rule(*self.inputs[:5])[0]
            return functional.mse_loss(outputs.float(), self.inputs[5].float())
        rounded = {name: quantizer(self.weights[name]) for name, quantizer in self.quantizers.items()}
        if self.name == "deltanet":
            ids = self.batch["ids"].long()
            rounded["lm_head.weight"] = rounded["model.embed_tokens.weight"]
            return functional_call(self.model, rounded, ids, {"labels": ids}, tie_weights=False).loss
        features = self.batch["features"].mT if self.name == "whisper" else self.batch["features"]
        states = functional_call(self.model, rounded, features, tie_weights=False).last_hidden_state
        return functional.mse_loss(states.float(), self.batch["target"])

    def step(self) -> float:
        with torch.autocast(self.place, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            loss = self._loss()
        loss.backward()
        if self.name != "delta_rule":
            # The fused optimizer divides by `grad_scale`, so clipping needs no pass of its own.
            norm = torch.nn.utils.get_total_norm([x.grad for x in self.parameters], foreach=True)
            self.optimizer.grad_scale = norm.clamp(min=1)
            self.optimizer.step()
        for parameter in self.parameters:
            parameter.grad = None
        return loss.item()

    def peak(self) -> int:
        return peak_resident_bytes() if self.place == "cpu" else torch.cuda.max_memory_allocated()

    def matmul_rate(self) -> float:
        size = 2048 if self.place == "cpu" else 8192
        x, times = torch.ones((size, size), dtype=self.dtype, device=self.place), []
        for _ in range(6):
            start = time.perf_counter()
            (x @ x)[0, 0].item()
            times.append(time.perf_counter() - start)
        return 2 * size**3 / min(times)
