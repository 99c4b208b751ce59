"""Compiles small cases for an H100, and prints what came out as JSON. It needs a process of its own."""

import json
import re

from benchmarks import compile_gpu, h100  # isort: skip

import jax
import jax.numpy as jnp

from samebits import TrainConfig
from samebits.quant import Palette
from samebits.train import devices
from samebits.train.stepper import make_stepper
from tests import families
from tests.quant.test_contract import FORMATS

W = jax.ShapeDtypeStruct((16, 64), jnp.float32)


def divisions(function, *arguments):
    """The floating-point divisions, reciprocals and approximations in the PTX."""
    ptx = h100.ptx(function, *arguments)
    assert ".entry" in ptx
    return sorted(set(re.findall(r"\b(?:(?:div|rcp)\.\S*f\d\d|\w+\.approx\S*)", ptx)))


def of_format(format):
    def everything(w, state):
        codes = format.encode(w, state)
        try:
            fitted = format.fit(w)
        except jax.errors.TracerArrayConversionError:  # Palettes are fitted on the host.
            fitted = None
        column = format.round_column(w[:, 3], 3, state, w.shape)
        return fitted, codes, format.decode(codes, state), format.apply(w, state), column

    return divisions(everything, W, format.abstract_state(W.shape))


def of_step(family, cards):
    model, teacher = families.student_and_teacher(family, repeats=2)
    mesh, config = devices.mesh_of(h100.cards(cards), 4), TrainConfig(dtype="bfloat16")
    step = make_stepper(model, teacher, families.loss_of(family), config, mesh, device=compile_gpu.CARD).step
    compiled = compile_gpu.lower_step(step, families.batch_of(family)).compile()
    text = compiled.as_text()
    return {
        "operations": sorted(set(re.findall(r"[\]})] ([a-z-]+)\(", text))),
        "calls": sorted(set(re.findall(r'custom_call_target="([^"]+)"', text))),
        "state": compiled.memory_analysis().argument_size_in_bytes,
    }


def of_search():
    format = Palette(8)
    arguments = h100.on_a_card(
        (jax.ShapeDtypeStruct((1024, 1024), "f4"), format.abstract_state((1024, 1024)))
    )
    text = jax.jit(format.encode).lower(*arguments).compile().as_text()
    entry = text[text.index("\nENTRY") :]
    return len(re.findall(r"\[1024,1024\]\S* (?:fusion|while)\(|\[1048576\]\S* fusion\(| while\(", entry))


if __name__ == "__main__":
    found = {
        "plain division": divisions(jnp.divide, W, W),
        "formats": {str(format): of_format(format) for format in FORMATS},
        "search": of_search(),
        "delta_rule": compile_gpu.measure("delta_rule", 1, None),
        "steps": {family: of_step(family, 1) for family in ("deltanet", "whisper")},
        "eight cards": of_step("whisper", 8),
    }
    print(json.dumps(found))
