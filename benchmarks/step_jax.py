"""Our side of `train_step.py`: the very step that `samebits train` takes."""

import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend import core

import samebits
from benchmarks.peak_memory import peak_resident_bytes
from samebits.layers.compiled import lean_options
from samebits.layers.delta_rule import chunked_delta_rule
from samebits.layers.slots import slots
from samebits.machine import current_device
from samebits.quant import NNCFInt, Palette, Recipe, Rule
from samebits.tasks.base import Objective
from samebits.tasks.language.task import LanguageTask
from samebits.train.memory import logits_at_once
from samebits.train.stepper import make_stepper

_INT4 = NNCFInt(bits=4, symmetric=True, group_size=128)
_SHAPES = {
    "delta_rule": (1, 2048, 4),
    "deltanet": (4, 256),
    "whisper": (2, 3000, 80),
    "conformer": (8, 400, 128),
}
_MODELS = {
    "deltanet": ({}, [Rule("lm_head.weight", None), Rule("*", _INT4, "fixed", ("linear", "embedding"))]),
    "whisper": ({"decoder_layers": 0}, [Rule("*", _INT4, "fixed", ("linear",))]),
    "conformer": (
        {"num_hidden_layers": 4},
        [Rule("*.depthwise_conv", None), Rule("encoder.layers.*", Palette(8), "fixed")],
    ),
}


class Side:
    """It writes to `start` what the other side begins from."""

    def __init__(
        self,
        name: str,
        dtype: str,
        start: Path | None,
        quantized: bool = True,
        shape: Any = None,
        architecture: dict[str, int] | None = None,
        **settings: Any,
    ) -> None:
        self.dtype, self.count = dtype, 0
        if name == "delta_rule":
            arrays = self._delta_rule(shape or _SHAPES[name])
        else:
            arrays = self._model(name, architecture or {}, quantized, shape or _SHAPES[name], settings)
        if start is not None:
            np.savez(start, **arrays)

    def _delta_rule(self, shape: tuple[int, int, int]) -> dict[str, np.ndarray]:
        generator = np.random.default_rng(0)
        q, k, v, target = generator.standard_normal((4, *shape, 128), np.float32)
        g, beta = generator.random((2, *shape), np.float32)
        q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
        arrays = {"q": q, "k": k, "v": v, "g": -0.1 * g, "beta": beta, "target": target / 100}
        inputs = [jnp.asarray(x, "f4" if name == "g" else self.dtype) for name, x in arrays.items()]

        def loss(q: Any, k: Any, v: Any, g: Any, beta: Any, target: Any) -> Any:
            return jnp.square(chunked_delta_rule(q * 128**-0.5, k, v, g, beta)[0] - target).mean(dtype="f4")

        both = jax.jit(jax.value_and_grad(loss, range(5)), compiler_options=lean_options())
        self._step: Callable[[], Any] = lambda: jax.block_until_ready(both(*inputs))[0]
        self._forward = lambda: jax.make_jaxpr(loss)(*inputs)
        self._compile = lambda: both.lower(*inputs).compile()
        return arrays

    def _model(
        self, name: str, sizes: dict[str, int], quantized: bool, shape: Any, settings: Any
    ) -> dict[str, np.ndarray]:
        architecture, rules = _MODELS[name]
        model, generator = samebits.create(name, architecture | sizes), np.random.default_rng(0)
        if name == "deltanet":
            ids = generator.integers(model.vocab_size, size=shape, dtype=np.int32)
            batch = {"ids": ids, "segments": np.ones_like(ids), "scored": ids >= 0}
            loss = LanguageTask.training_loss(
                Objective(distill=0, logits_at_once=logits_at_once(current_device(), 1))
            )
        else:
            batch = {
                "features": generator.standard_normal(shape, "f4"),
                "lengths": np.int32([shape[1]] * shape[0]),
            }
            states = nnx.eval_shape(lambda model: model.encode(**batch), model)
            batch["target"], loss = generator.standard_normal(states.shape, "f4"), _squared_error
        arrays = {f"batch/{key}": x for key, x in batch.items()}
        arrays |= {f"weight/{p}": s.checkpoint_value() for p, s in slots(model).items() if not s.is_head}
        if quantized:
            samebits.quantize(model, Recipe(rules, tied_head="shared"))
        for path, slot in slots(model).items():
            if slot.quantizer is not None:
                state = slot.quantizer.state(slot.weight.unquantized())
                arrays |= {f"{key}/{path}": np.asarray(x) for key, x in state.items()}
        config = samebits.TrainConfig(steps=1000, weight_decay=0.01, dtype=self.dtype, **settings)
        stepper = make_stepper(model, None, loss, config)
        placed = jax.device_put(batch)  # As the other side has it.
        self._step = lambda: jax.block_until_ready(stepper(self.count, [placed] * config.accumulate)).loss
        whole = jax.jit(stepper.step, donate_argnums=0, compiler_options=lean_options())
        self._compile = lambda: whole.lower(stepper.step.state, {}, batch, 0).compile()
        plain = samebits.models.family(name)(model.config)
        graph, variables = nnx.split(plain)

        def forward(variables: Any) -> Any:
            model = nnx.merge(graph, variables)
            return model(batch["ids"]) if name == "deltanet" else loss(model, None, batch)

        self._forward = lambda: jax.make_jaxpr(forward)(variables)
        return arrays

    def step(self) -> float:
        self.count += 1
        return float(self._step())

    def device(self) -> tuple[str, str]:
        return jax.default_backend(), jax.devices()[0].device_kind

    def peak(self) -> int:
        return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use") or peak_resident_bytes()

    def scratch(self) -> int:
        return self._compile().memory_analysis().temp_size_in_bytes

    def flops(self) -> float:
        """Three times the forward pass's products. What is computed twice to save memory counts once."""
        return 3 * _product_flops(self._forward().jaxpr)

    def matmul_rate(self) -> float:
        size = 2048 if jax.default_backend() == "cpu" else 8192
        x, times = jnp.ones((size, size), self.dtype), []
        for _ in range(6):
            start = time.perf_counter()
            (x @ x).block_until_ready()
            times.append(time.perf_counter() - start)
        return 2 * size**3 / min(times)


def _squared_error(model: Any, teacher: None, batch: Any) -> tuple[Any, Any]:
    states = model.encode(batch["features"], batch["lengths"])
    return jnp.square(states - batch["target"]).mean(dtype="f4"), jnp.ones(())


def _product_flops(jaxpr: Any) -> float:
    total = 0.0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            summed = (
                equation.invars[0].aval.shape[axis] for axis in equation.params["dimension_numbers"][0][0]
            )
            total += 2 * equation.outvars[0].aval.size * math.prod(summed)
        called = list(core.jaxprs_in_params(equation.params))
        if platforms := equation.params.get("branches_platforms"):  # Only one of these branches is compiled.
            name = {"gpu": "cuda"}.get(backend := jax.default_backend(), backend)
            called = [next(x for x, own in zip(called, platforms, strict=True) if own is None or name in own)]
        inner = sum(map(_product_flops, called))
        total += inner * equation.params.get("length", 1)
    return total
