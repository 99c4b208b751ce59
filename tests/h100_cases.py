"""Compiles small cases for an H100, and prints what came out as JSON. It needs a process of its own."""

import json
import re

from benchmarks import compile_gpu, h100  # isort: skip

import jax
import jax.numpy as jnp

from samebits import TrainConfig
from samebits.layers.basic import matmul
from samebits.quant import Palette
from samebits.train import devices
from samebits.train.stepper import make_stepper
from tests import families
from tests.quant.test_contract import FORMATS

W = jax.ShapeDtypeStruct((16, 256), jnp.float32)


def divisions(function, *arguments):
    """The floating-point divisions, reciprocals and approximations in the PTX."""
    ptx = h100.ptx(function, *arguments)
    assert ".entry" in ptx
    return sorted(set(re.findall(r"\b(?:(?:div|rcp)\.\S*f\d\d|\w+\.approx\S*)", ptx)))


def of_format(format):
    # Palettes are fitted on the host.
    fits_on_device = format.exact_fit and "callback" not in str(jax.make_jaxpr(format.fit)(W))

    def everything(w, state):
        codes, fitted = format.encode(w, state), format.fit(w) if fits_on_device else None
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


def of_search(bits):
    """The kernels that touch as many entries as the matrix has, and the loops."""
    format, shape = Palette(bits), (1024, 1024)
    arguments = h100.on_a_card((jax.ShapeDtypeStruct(shape, "f4"), format.abstract_state(shape)))
    text = jax.jit(format.encode).lower(*arguments).compile().as_text()
    results = re.findall(r"= (.*?) (?:fusion|fusion-start|copy)\(", text[text.index("\nENTRY") :])
    large = [result for result in results if re.search("1024,1024|1048576", result)]
    return {"kernels": len(large), "loops": h100.operations(text)["while"]}


def of_gated_product():
    """The Conformer's, at a row count for which XLA's own products find no tiling."""
    gradient = jax.grad(lambda w, x: jax.nn.glu(matmul(x, w)).sum(dtype="f4"))
    shapes = jax.ShapeDtypeStruct((2048, 1024), "f4"), jax.ShapeDtypeStruct((32, 188, 1024), jnp.bfloat16)
    return jax.jit(gradient).lower(*h100.on_a_card(shapes)).compile(compile_gpu.OPTIONS).as_text()


if __name__ == "__main__":
    found = {
        "plain division": divisions(jnp.divide, W, W),
        "formats": {str(format): of_format(format) for format in FORMATS},
        "search": [of_search(bits) for bits in (4, 8)],
        "gated product": of_gated_product().count('custom_call_target="__cublas'),
        "delta_rule": compile_gpu.measure("delta_rule"),
        "steps": {family: of_step(family, 1) for family in ("deltanet", "whisper")},
        "eight cards": of_step("whisper", 8),
    }
    print(json.dumps(found))
