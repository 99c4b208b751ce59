"""PyTorch's side of `train_step.py`: transformers' models, fake quantization and fused AdamW.

transformers uses flash-linear-attention's kernels by itself where they are installed.
"""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn import functional
from torch.nn.utils import parametrize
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


class _Int4(torch.nn.Module):
    def __init__(self, scale: torch.Tensor) -> None:
        super().__init__()
        self.scale, self.stored = scale[..., None], scale[..., None].half().float()

    def forward(self, w: torch.Tensor) -> torch.Tensor:
        codes = (w.detach().view(len(w), -1, 128) / self.scale).round_().clamp_(-8, 7)
        return _StraightThrough.apply(w, codes.mul_(self.stored).view(w.shape))


class _Palette(torch.nn.Module):
    def __init__(self, table: torch.Tensor) -> None:
        super().__init__()
        self.table = table[0].half().float().sort().values
        self.bounds = (self.table[1:] + self.table[:-1]) / 2

    def forward(self, w: torch.Tensor) -> torch.Tensor:
        indices = torch.bucketize(w.detach(), self.bounds, out_int32=True)
        return _StraightThrough.apply(w, self.table.index_select(0, indices.view(-1)).view(w.shape))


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
            self.rule = (
                torch.compile(torch_chunk_gated_delta_rule)
                if mode == "compiled"
                else torch_chunk_gated_delta_rule
            )
            return
        self.batch = {key.partition("/")[2]: x for key, x in arrays.items() if key.startswith("batch/")}
        self.model = self._model(arrays, architecture or {})
        self.parameters = [x for x in self.model.parameters() if x.requires_grad]
        self.optimizer = torch.optim.AdamW(self.parameters, 1e-6, weight_decay=0.01, fused=True)
        if mode == "compiled":  # Layer by layer, as PyTorch advises: equal layers share one compilation.
            for layer in getattr(self.model, "model", self.model).layers:
                layer.compile()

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
                quantizer = (_Int4 if kind == "scale" else _Palette)(arrays[key])
                tied = [model.lm_head] if path == "embed_tokens.weight" else []
                for module in (body.get_submodule(path.removesuffix(".weight")), *tied):
                    parametrize.register_parametrization(module, "weight", quantizer, unsafe=True)
        return model.eval()  # No dropout, and batch norm's running statistics, as on our side.

    def _loss(self) -> torch.Tensor:
        if self.name == "delta_rule":
            return functional.mse_loss(self.rule(*self.inputs[:5])[0].float(), self.inputs[5].float())
        if self.name == "deltanet":
            return self.model(self.batch["ids"].long(), labels=self.batch["ids"].long()).loss
        features = self.batch["features"].mT if self.name == "whisper" else self.batch["features"]
        return functional.mse_loss(self.model(features).last_hidden_state.float(), self.batch["target"])

    def step(self) -> float:
        with torch.autocast(self.place, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            loss = self._loss()
        loss.backward()
        if self.name != "delta_rule":
            torch.nn.utils.clip_grad_norm_(self.parameters, 1.0, foreach=True)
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
