"""The training step in bfloat16, compiled for an H100 without one. Nothing is allocated, run or timed.

    make compile-gpu
    python -m benchmarks.compile_gpu [NAME ...] [--cards 8] [--layers 4] [--json]

It prints how many kernels a step launches, the memory on each card beside `train`'s estimate, and the CPU
time that tracing and compiling take. Attention is XLA's, since cuDNN's kernels are built only beside a card.
"""

import argparse
import dataclasses
import json
import sys
import time
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks import full_size, h100  # isort: skip

import jax
import jax.numpy as jnp

import samebits
from samebits import models
from samebits.layers.apply import apply_recipe
from samebits.layers.compiled import lean_options
from samebits.layers.delta_rule import chunked_delta_rule
from samebits.machine import Device
from samebits.targets.recipes import resolve
from samebits.tasks.base import Objective
from samebits.tasks.language.task import LanguageTask
from samebits.train import devices, memory
from samebits.train.step import Step
from samebits.train.stepper import make_stepper


@dataclasses.dataclass(frozen=True)
class Case:
    family: str
    sizes: dict[str, Any]
    batch: tuple[int, ...]
    """On each card."""
    recipe: str = "onnx-int4"
    cards: int = 1
    distils: bool = False
    adapter_rank: int = 0


_SIZES, _BATCHES = full_size.ARCHITECTURES, full_size.BATCHES
_LARGE = Case("deltanet", full_size.QWEN_9B, (1, 4096), cards=8, distils=True)
CASES = {
    "deltanet": Case("deltanet", _SIZES["deltanet"], _BATCHES["deltanet"]),
    "whisper": Case(
        "whisper", _SIZES["whisper"] | {"decoder_layers": 0}, _BATCHES["whisper"], "openvino-int4"
    ),
    "conformer": Case("conformer", _SIZES["conformer"], _BATCHES["conformer"], "coreml-palette4"),
    "long_row": Case("deltanet", _SIZES["deltanet"], (1, 32_768)),
    "9b": _LARGE,
    "9b_adapters": dataclasses.replace(_LARGE, adapter_rank=16),
}
NAMES = ("delta_rule", *CASES)
CARD = Device("gpu", 0.75 * h100.MEMORY)
"""JAX takes that share of a card by default."""
OPTIONS = lean_options(CARD.platform)
_shape = jax.ShapeDtypeStruct


def lower_delta_rule() -> Any:
    """Forward and backward."""
    size = full_size.BATCHES["delta_rule"]
    wide, g, beta = _shape((*size, 128), jnp.bfloat16), _shape(size, "f4"), _shape(size, jnp.bfloat16)

    def loss(*inputs: Any) -> Any:
        return jnp.square(chunked_delta_rule(*inputs)[0]).mean(dtype="f4")

    return jax.jit(jax.value_and_grad(loss, range(5)), compiler_options=OPTIONS).lower(
        *h100.on_a_card((wide, wide, wide, g, beta))
    )


def _size_of_states(model: Any, teacher: None, batch: Any) -> tuple[Any, Any]:
    return jnp.square(model.encode(**batch)).mean(dtype="f4"), jnp.ones(())


def step_of(case: Case) -> tuple[Step, Any]:
    """The step that `train` would take, which rematerializes if it has to, and the shapes of its batch."""
    family = models.family(case.family)
    model = family(config := family.config_type(**case.sizes))
    recipe = dataclasses.replace(resolve(case.recipe, model), adapter_rank=case.adapter_rank)
    apply_recipe(model, recipe, state="abstract")
    size = (case.cards * case.batch[0], *case.batch[1:])
    if case.family == "deltanet":
        batch = {"ids": _shape(size, "i4"), "segments": _shape(size, "i4"), "scored": _shape(size, bool)}
        logits = memory.logits_at_once(CARD, case.cards)
        loss = LanguageTask.training_loss(Objective(distill=float(case.distils), logits_at_once=logits))
    else:
        batch, loss = {"features": _shape(size, "f4"), "lengths": _shape(size[:1], "i4")}, _size_of_states
    settings, mesh = samebits.TrainConfig(dtype="bfloat16"), devices.mesh_of(h100.cards(case.cards), size[0])
    step = make_stepper(
        model, family(config) if case.distils else None, loss, settings, mesh, device=CARD
    ).step
    memory.fit_step(step, [batch])
    return step, batch


def lower_step(step: Step, batch: Any) -> Any:
    """As `Stepper` calls it: all but the buffers are written over."""
    mesh, state = step.mesh, step.state
    rows, everywhere = (None, None) if mesh is None else (devices.by_example(mesh), devices.replicated(mesh))
    batch = jax.tree.map(lambda x: _shape(x.shape, x.dtype, sharding=rows), batch)
    arguments = (
        state._replace(buffers={}),
        state.buffers,
        step.teacher,
        batch,
        _shape((), "i4", sharding=everywhere),
    )
    whole = jax.jit(
        lambda held, buffers, *rest: step(held._replace(buffers=buffers), *rest),
        donate_argnums=0,
        compiler_options=OPTIONS,
    )
    return whole.lower(*h100.on_a_card(arguments))


def measure(name: str, cards: int | None = None, layers: int | None = None) -> dict[str, Any]:
    found: dict[str, Any] = {"name": name}
    if case := CASES.get(name):
        depth = "encoder_layers" if case.family == "whisper" else "num_hidden_layers"
        sizes = case.sizes | {depth: layers or case.sizes[depth]}
        step, batch = step_of(dataclasses.replace(case, sizes=sizes, cards=cards or case.cards))
        found |= {"remat": step.recompute, "estimate_gb": memory.needs(step, batch).total / 1e9}
    jax.clear_caches()
    start = time.process_time()
    compiled = (lower_step(step, batch) if case else lower_delta_rule()).compile()
    seconds, used = time.process_time() - start, compiled.memory_analysis()
    new = used.temp_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
    return found | {
        "launches": h100.launches(compiled.as_text()),
        "peak_gb": (used.argument_size_in_bytes + new) / 1e9,
        "state_gb": used.argument_size_in_bytes / 1e9,
        "compile_seconds": seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", default=NAMES, help=", ".join(NAMES))
    parser.add_argument("--cards", type=int, help="each of which gets the batch that one has alone")
    parser.add_argument("--layers", type=int, help="in place of the released model's number")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"there is no {min(unknown)}; choose from {', '.join(NAMES)}")
    jax.config.update("jax_enable_compilation_cache", False)
    line = "{name}: {launches:,} launches, {peak_gb:.1f} GB ({state_gb:.1f} of state), "
    line += "{compile_seconds:.0f} CPU seconds to compile"
    rows = []
    for name in arguments.names:
        rows.append(measure(name, arguments.cards, arguments.layers))
        if not arguments.json:
            estimate = "; train estimates {estimate_gb:.1f} GB" if name in CASES else ""
            remat = ", with remat" if rows[-1].get("remat") else ""
            print((line + estimate + remat).format(**rows[-1]), flush=True)
    if arguments.json:
        print(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
