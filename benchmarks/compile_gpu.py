"""The training step in bfloat16, compiled for an H100 without one. Nothing is allocated, run or timed.

    make compile-gpu
    python -m benchmarks.compile_gpu [delta_rule deltanet whisper conformer] [--cards 8] [--layers 4] [--json]

It prints how many kernels a step launches, the memory on each card, and the CPU time that compiling takes.
Attention is XLA's, since cuDNN's kernels can only be built beside a card.
"""

import argparse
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
from samebits.train import devices
from samebits.train.memory import logits_at_once
from samebits.train.step import Step
from samebits.train.stepper import make_stepper

NAMES = ("delta_rule", "deltanet", "whisper", "conformer")
RECIPES = {"deltanet": "onnx-int4", "whisper": "openvino-int4", "conformer": "coreml-palette4"}
CARD = Device("gpu", h100.MEMORY)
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


def lower_model(name: str, cards: int = 1, layers: int | None = None) -> Any:
    """A step of fine-tuning. Each card has the batch that one card has alone."""
    sizes = dict(full_size.ARCHITECTURES[name], **{"decoder_layers": 0} if name == "whisper" else {})
    if layers is not None:
        sizes["encoder_layers" if name == "whisper" else "num_hidden_layers"] = layers
    family = models.family(name)
    model = family(family.config_type(**sizes))
    apply_recipe(model, resolve(RECIPES[name], model), state="abstract")
    size = (cards * full_size.BATCHES[name][0], *full_size.BATCHES[name][1:])
    if name == "deltanet":
        batch = {"ids": _shape(size, "i4"), "segments": _shape(size, "i4"), "scored": _shape(size, bool)}
        loss = LanguageTask.training_loss(Objective(distill=0, logits_at_once=logits_at_once(CARD, cards)))
    else:
        batch, loss = {"features": _shape(size, "f4"), "lengths": _shape(size[:1], "i4")}, _size_of_states
    config, mesh = samebits.TrainConfig(dtype="bfloat16"), devices.mesh_of(h100.cards(cards), size[0])
    return lower_step(make_stepper(model, None, loss, config, mesh, device=CARD).step, batch)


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


def measure(name: str, cards: int, layers: int | None) -> dict[str, Any]:
    start = time.process_time()
    compiled = (lower_delta_rule() if name == "delta_rule" else lower_model(name, cards, layers)).compile()
    seconds, memory = time.process_time() - start, compiled.memory_analysis()
    new = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {
        "name": name,
        "launches": h100.launches(compiled.as_text()),
        "peak_gb": (memory.argument_size_in_bytes + new) / 1e9,
        "state_gb": memory.argument_size_in_bytes / 1e9,
        "compile_seconds": seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", default=NAMES)
    parser.add_argument("--cards", type=int, default=1, help="for the three models")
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
            print(line.format(**rows[-1]), flush=True)
    if arguments.json:
        print(json.dumps(rows, indent=2))


if __name__ == "__main__":
    main()
