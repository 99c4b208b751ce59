"""Reading the graphs that say which constant holds which weight. This needs no OpenVINO."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from samebits.errors import InputError, at
from samebits.quant.format import Encoded
from samebits.quant.static import StaticInt
from samebits.targets import record
from samebits.targets.openvino import fake_quantize
from samebits.targets.openvino.bindings import Binding, constant_behind, weight_behind
from samebits.targets.openvino.ir import Ir, Layer


def record_of(ir: Ir) -> record.Record | None:
    with at(ir.xml):
        return record.Record.parse(ir.metadata[record.KEY]) if record.KEY in ir.metadata else None


def contents(files: Sequence[Path]) -> record.Contents | None:
    graphs = [Ir(xml) for xml in files]
    records = [found for ir in graphs if (found := record_of(ir))]
    if len(records) < len(graphs):
        return None
    tensors, static, roundings = dict[str, Encoded](), dict[str, Encoded](), []
    for ir, described in zip(graphs, records, strict=True):
        layers = {layer.name: layer for layer in ir.layers}
        users = {} if described.is_static else _users(ir, described)
        quantized = {
            path: weight_behind(layers[name].inputs[layers[name].type != "Gather"])
            for name, path in users.items()
        }
        tensors |= {x.path: _read(ir, layers, x, quantized.get(x.path)) for x in described.tensors}
        static |= {site.path: _read_site(ir, layers, site) for site in described.sites}
        roundings += [fake_quantize.roundings(ir, users, tensors)] if users else []
    return record.Contents(records[-1], tensors, sites=static, roundings=roundings)


def _users(ir: Ir, described: record.Record) -> dict[str, str]:
    """If NNCF has quantized the graph since, each weight's path by the name of the layer that uses it."""
    if not any(layer.type == fake_quantize.KIND for layer in ir.layers):
        return {}
    paths = {tensor.path for tensor in described.tensors}
    named = (x for x in ir.layers if x.type in (*fake_quantize.PRODUCTS, "Gather"))
    return {x.name: path for x in named if (path := f"{fake_quantize.module_of(x)}.weight") in paths}


def _read(ir: Ir, layers: Mapping[str, Layer], tensor: record.Tensor, quantized: Binding | None) -> Encoded:
    if quantized is not None and quantized.values.size == math.prod(tensor.shape):
        with at(ir.xml):
            return dataclasses.replace(quantized, shape=tensor.shape).read(ir)
    parts = {part: constant_behind(layers.get(name)) for part, name in tensor.parts.items()}
    values = parts.get("codes")
    if values is not None and None not in parts.values() and values.size == math.prod(tensor.shape):
        binding = Binding(values, tensor.shape, parts.get("scale"), parts.get("zero_point"))
        if (found := binding.read(ir, tensor.format)).format == tensor.format:
            return found
    raise _changed(ir, tensor)


def _read_site(ir: Ir, layers: Mapping[str, Layer], site: record.Tensor) -> Encoded:
    parts = {part: constant_behind(layers.get(name)) for part, name in site.parts.items()}
    assert isinstance(site.format, StaticInt)
    readers = low.consumers if (low := parts.get("low")) else []
    found = [fake_quantize.site_of(ir, x, site.format) for x, _ in readers if x.type == fake_quantize.KIND]
    if not found or None in found or None in parts.values() or (first := found[0]) is None:
        raise _changed(ir, site)
    return fake_quantize.smoothed(first, ir.array(x)) if (x := parts.get("factors")) else first


def _changed(ir: Ir, tensor: record.Tensor) -> InputError:
    return InputError(
        f"{ir.xml}: does not hold {tensor.path} as it says; give the graph as samebits wrote it"
    )
