"""`FakeQuantize` layers as static sites, in samebits' graphs and in those that NNCF has quantized."""

import dataclasses
import math
import re
from collections.abc import Mapping

import numpy as np

from samebits.quant.format import Encoded, State
from samebits.quant.static import StaticInt
from samebits.targets.openvino.bindings import constant_behind, is_weight
from samebits.targets.openvino.ir import Ir, Layer
from samebits.targets.static_import import Roundings, beside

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
    """Reads a `FakeQuantize` layer as a site, or gives None unless it has one range of 8 or 16 bits.

    Without a `format`, the nearest scale is taken.
    """
    ends = [constant_behind(layer.inputs.get(port)) for port in range(1, 5)]
    if layer.data.get("levels") not in _BITS or any(x is None or x.size != 1 for x in ends):
        return None
    low, high, *outputs = (float(ir.array(x).item()) for x in ends if x is not None)
    if outputs != [low, high] or not low <= 0 <= high or not 0 < high - low < math.inf:
        return None
    bits = _BITS[layer.data["levels"]]
    scale = (high - low) / (2**bits - 1)
    zero_point = round(-low / scale)
    usual = StaticInt(symmetric=zero_point == 2 ** (bits - 1), runtime="openvino", fine_scale=True)
    found = dataclasses.replace(format or usual, bits=bits, smooth=False)  # type: ignore[arg-type]
    state: State = {"scale": np.float32(scale), "zero_point": np.float32(zero_point + found.code_range[0])}
    state = {part: np.asarray(x) for part, x in found.stored(state).items()}
    if format and (bits != format.bits or [low, high] != list(site_arrays(found, state).values())):
        return None
    return Encoded(found, None, state)


def smoothed(site: Encoded, factors: np.ndarray) -> Encoded:
    format = dataclasses.replace(site.format, smooth=True)  # type: ignore[type-var]
    return Encoded(format, None, site.state | {"factors": factors.astype(np.float32).ravel()})


def smoothing_factors(ir: Ir) -> list[Layer]:
    """The constants that NNCF's SmoothQuant multiplies activations by."""
    return [x for layer in ir.layers if _is_smoothing(layer) and (x := constant_behind(layer.inputs.get(1)))]


def _is_smoothing(layer: Layer) -> bool:
    return layer.type == "Multiply" and "nncf_smooth_quant" in layer.name


def roundings(ir: Ir, paths: Mapping[str, str], tensors: dict[str, Encoded]) -> Roundings:
    """Finds the roundings that NNCF has added to a graph.

    `paths` has each weight's path, by the name of the layer that uses it.

    Where it has smoothed an input and not rounded it, the factors go back into the weight in `tensors`.
    """
    found, others, taken = dict[str, Encoded](), dict[str, tuple[Layer, float]](), set[Layer]()
    for product in (layer for layer in ir.layers if layer.type in PRODUCTS and layer.name in paths):
        path, before, site = paths[product.name], _skip_moves(product.inputs[0]), None
        if before.type == KIND:
            taken |= {before} if (site := site_of(ir, before)) else set()
            before = _skip_moves(before.inputs[0])
        if _is_smoothing(before) and (constant := constant_behind(before.inputs.get(1))):
            factors, w = ir.array(constant).astype(np.float32), tensors[path].decode()
            if site is None:
                tensors[path] = Encoded(None, w * factors.reshape(-1, *[1] * (w.ndim - 2)))
            site = site and smoothed(site, factors)
        found |= {beside(path, "input"): site} if site else {}
        others |= {beside(path, "output"): after} if (after := _rounding_after(ir, product)) else {}
        if before.type == "Multiply":
            before = _skip_moves(before.inputs[0])
        if before.type == "ScaledDotProductAttention":
            others |= _of_attention(ir, before, path.rpartition(".")[0])
    for path, (layer, factor) in others.items():
        if layer not in taken and factor > 0 and (site := site_of(ir, layer)):
            found[path] = Encoded(site.format, None, site.state | {"scale": site.state["scale"] / factor})
            taken.add(layer)
    return Roundings(found, others=sum(x.type == KIND and x not in taken for x in ir.layers))


def _of_attention(ir: Ir, attention: Layer, projection: str) -> dict[str, tuple[Layer, float]]:
    """The roundings of its queries and keys, each with the factor that the graph applies first."""
    found = {}
    for port, name in enumerate(("query", "key")):
        layer = attention.inputs[port]
        while layer.type in (*_MOVES, "Broadcast"):
            layer = layer.inputs[0]
        if layer.type == KIND:
            scale = constant_behind(x.inputs[1]) if (x := layer.inputs[0]).type == "Multiply" else None
            factor = float(ir.array(scale).item()) if scale is not None and scale.size == 1 else 1.0
            found[beside(projection, name)] = layer, factor
    return found


def _skip_moves(layer: Layer) -> Layer:
    return _skip_moves(layer.inputs[0]) if layer.type in _MOVES else layer


def _rounding_after(ir: Ir, layer: Layer) -> tuple[Layer, float] | None:
    """Past the bias, and past attention's scale, which is also returned."""
    factor = 1.0
    while len(readers := [x for x, _ in layer.consumers if x.type not in ("ShapeOf", "ConvertLike")]) == 1:
        layer, other = readers[0], readers[0].inputs.get(1)
        if layer.type == KIND:
            return layer, factor
        constant = constant_behind(other)
        if layer.type == "Multiply" and constant is not None and constant.size == 1:
            factor *= float(ir.array(constant).item())
        elif layer.type not in _MOVES and not (layer.type == "Add" and _is_bias(other)):
            break
    return None


def _is_bias(layer: Layer | None) -> bool:
    return layer is not None and is_weight(layer) and layer.size == max(layer.shape, default=1)


def module_of(layer: Layer) -> str | None:
    """The module whose weight the layer uses, as samebits and optimum-intel name it."""
    return named[1] if (named := re.match(r"__module\.([\w.]+)/", layer.name)) else None


def count_products(ir: Ir) -> tuple[int, int]:
    """Counts the products of a rounded input and a weight: those with 8 bits on both sides, and others."""
    fusable = []
    for layer in (x for x in ir.layers if x.type in PRODUCTS and is_weight(x.inputs[1])):
        if (before := _skip_moves(layer.inputs[0])).type == KIND:
            codes = layer.inputs[1]
            while codes.inputs:
                codes = codes.inputs[0]
            is_dense = layer.type != "GroupConvolution"
            fusable.append(is_dense and before.data.get("levels") == "256" and codes.element_type == "i8")
    return sum(fusable), len(fusable) - sum(fusable)
