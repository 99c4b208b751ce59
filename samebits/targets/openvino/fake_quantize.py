"""`FakeQuantize` layers as static sites, in samebits' graphs and in those that NNCF has quantized."""

import math
import re
from collections.abc import Mapping

import numpy as np

from samebits.errors import InputError
from samebits.quant.format import Encoded, State
from samebits.quant.static import StaticInt
from samebits.targets.openvino.bindings import constant_behind, is_weight
from samebits.targets.openvino.ir import Ir, Layer
from samebits.targets.static_import import Roundings

KIND = "FakeQuantize"
PRODUCTS = ("MatMul", "Convolution", "GroupConvolution")
_MOVES = ("Reshape", "Transpose", "Unsqueeze", "Squeeze")
_BITS = {"256": 8, "65536": 16}


def site_arrays(format: StaticInt, state: State) -> dict[str, np.ndarray]:
    """The ends of the range, and any factors."""
    low, high = ((np.float32(code) - state["zero_point"]) * state["scale"] for code in format.code_range)
    factors = {"factors": state["factors"]} if format.smooth else {}
    return {"low": np.asarray(low), "high": np.asarray(high), **factors}


def site_of(ir: Ir, layer: Layer, format: StaticInt | None = None) -> Encoded | None:
    """None unless it has one range, of 8 or 16 bits. Without a `format`, the nearest scale is taken."""
    ends = [constant_behind(layer.inputs.get(port)) for port in range(1, 5)]
    if layer.data.get("levels") not in _BITS or any(x is None or x.size != 1 for x in ends):
        return None
    low, high, *outputs = (float(ir.array(x).item()) for x in ends if x is not None)
    if outputs != [low, high] or not low <= 0 <= high or not 0 < high - low < math.inf:
        return None
    bits = _BITS[layer.data["levels"]]
    scale = (high - low) / (2**bits - 1)
    zero_point = round(-low / scale)
    symmetric = zero_point == 2 ** (bits - 1) if format is None else format.symmetric
    found = StaticInt(bits=bits, symmetric=symmetric, runtime="openvino")  # type: ignore[arg-type]
    state = {"scale": np.float32(scale), "zero_point": np.float32(zero_point + found.code_range[0])}
    state = {part: np.asarray(x) for part, x in found.stored(state).items()}
    if format is not None and [low, high] != list(site_arrays(found, state).values()):
        return None
    return Encoded(found, None, state)


def smoothed(site: Encoded, factors: np.ndarray) -> Encoded:
    format = StaticInt(**vars(site.format) | {"smooth": True})
    return Encoded(format, None, site.state | {"factors": factors.astype(np.float32).ravel()})


def smoothing_factors(ir: Ir) -> list[Layer]:
    """The constants that NNCF's SmoothQuant multiplies activations by."""
    return [x for layer in ir.layers if _is_smoothing(layer) and (x := constant_behind(layer.inputs.get(1)))]


def _is_smoothing(layer: Layer) -> bool:
    return layer.type == "Multiply" and "nncf_smooth_quant" in layer.name


def roundings(ir: Ir, paths: Mapping[str, str]) -> Roundings:
    """Those that NNCF has added. `paths` has each weight's path, by the name of the layer that uses it."""
    inputs, after, taken = dict[str, Encoded](), dict[str, tuple[Layer, float]](), set[Layer]()
    for product in (layer for layer in ir.layers if layer.type in PRODUCTS and layer.name in paths):
        path, before = paths[product.name], _skip_moves(product.inputs[0])
        if before.type == KIND and (site := site_of(ir, before)):
            inputs[path] = site
            taken.add(before)
            before = _skip_moves(before.inputs[0])
        if _is_smoothing(before):
            if path not in inputs or (factors := constant_behind(before.inputs.get(1))) is None:
                raise InputError(
                    f"{ir.xml}: smooths the input of {path} without rounding it; quantize it too"
                )
            inputs[path] = smoothed(inputs[path], ir.array(factors))
        after |= {path: found} if (found := _rounding_after(ir, product)) else {}
    outputs = {}
    for path, (layer, factor) in after.items():
        if layer not in taken and (site := site_of(ir, layer)):
            outputs[path] = Encoded(site.format, None, site.state | {"scale": site.state["scale"] / factor})
            taken.add(layer)
    return Roundings(inputs, outputs, others=sum(x.type == KIND and x not in taken for x in ir.layers))


def _skip_moves(layer: Layer) -> Layer:
    return _skip_moves(layer.inputs[0]) if layer.type in _MOVES else layer


def _rounding_after(ir: Ir, layer: Layer) -> tuple[Layer, float] | None:
    """Past the bias, and past attention's scale if that is a power of two, which is also returned."""
    factor = 1.0
    while len(readers := [x for x, _ in layer.consumers if x.type != "ShapeOf"]) == 1:
        layer, other = readers[0], readers[0].inputs.get(1)
        if layer.type == KIND:
            return layer, factor
        constant = constant_behind(other)
        if layer.type == "Multiply" and constant is not None and constant.size == 1:
            factor *= float(ir.array(constant).item())
        elif layer.type not in _MOVES and not (layer.type == "Add" and _is_bias(other)):
            break
        if math.frexp(factor)[0] != 0.5:
            break
    return None


def _is_bias(layer: Layer | None) -> bool:
    return layer is not None and is_weight(layer) and layer.size == max(layer.shape, default=1)


def module_of(layer: Layer) -> str | None:
    """The module whose weight the layer uses, as samebits and optimum-intel name it."""
    return named[1] if (named := re.match(r"__module\.([\w.]+)/", layer.name)) else None


def count_products(ir: Ir) -> tuple[int, int]:
    """Of the products of a rounded input and a weight: those with 8 bits on both sides, and the others."""
    fusable = []
    for layer in (x for x in ir.layers if x.type in PRODUCTS and is_weight(x.inputs[1])):
        if (before := _skip_moves(layer.inputs[0])).type == KIND:
            codes = layer.inputs[1]
            while codes.inputs:
                codes = codes.inputs[0]
            is_dense = layer.type != "GroupConvolution"
            fusable.append(is_dense and before.data.get("levels") == "256" and codes.element_type == "i8")
    return sum(fusable), len(fusable) - sum(fusable)
