"""An OpenVINO IR as a graph of layers, and its weight file. This needs no OpenVINO."""

import collections
import dataclasses
import math
import re
from collections.abc import Mapping
from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

import jax.numpy as jnp
import numpy as np
from defusedxml import DefusedXmlException, ElementTree

from samebits import files
from samebits.errors import InputError
from samebits.quant import packing

_MAX_XML_BYTES = 256 << 20
_NIBBLES = ("i4", "u4")
_DTYPES: dict[str, np.dtype] = {
    name: np.dtype(dtype)
    for name, dtype in {
        "f32": "<f4", "f16": "<f2", "bf16": jnp.bfloat16, "i64": "<i8", "i32": "<i4",
        "i8": "i1", "u8": "u1", "i4": "i1", "u4": "u1",
    }.items()
}  # fmt: skip


@dataclasses.dataclass(eq=False)
class Layer:
    id: str
    name: str
    type: str
    data: Mapping[str, str]
    shape: tuple[int, ...]
    """Of its first output; -1 where it is dynamic."""
    inputs: dict[int, "Layer"] = dataclasses.field(default_factory=dict, repr=False)
    consumers: list[tuple["Layer", int]] = dataclasses.field(default_factory=list, repr=False)
    span: tuple[int, int] = (0, 0)
    """For a Const, its offset and size in the weight file."""

    @property
    def element_type(self) -> str:
        return self.data.get("element_type", "")

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Blob:
    """New bytes for a Const."""

    data: bytes
    element_type: str

    @classmethod
    def of(cls, values: np.ndarray, element_type: str) -> "Blob":
        if element_type in _NIBBLES:
            return cls(packing.pack(values, 4).tobytes(), element_type)
        return cls(np.asarray(values).astype(dtype_of(element_type)).tobytes(), element_type)


def dtype_of(element_type: str) -> np.dtype:
    """The NumPy type that holds one element."""
    if element_type not in _DTYPES:
        raise InputError(
            f"constants of type {element_type} are not supported; "
            "export with int4, int8, fp16 or fp32 weights"
        )
    return _DTYPES[element_type]


class Ir:
    def __init__(self, xml: Path) -> None:
        self.xml, self.bin = xml, xml.with_suffix(".bin")
        self._text = files.read_text(xml, _MAX_XML_BYTES)
        try:
            root = ElementTree.fromstring(self._text.lstrip(), forbid_dtd=True)
            self.layers = _parse(root)
            nested = [_layer(element) for element in root.iterfind("layers/layer/body//layer[@type='Const']")]
        except DefusedXmlException:
            raise InputError(f"{xml}: declares XML entities or a DTD, which no IR has") from None
        except ParseError as error:
            raise InputError(f"{xml}: is truncated or is not XML ({error})") from None
        except (KeyError, ValueError) as error:
            raise InputError(f"{xml}: is not an OpenVINO IR (at {error})") from None
        self.constants = [layer for layer in self.layers if layer.type == "Const"]
        self.metadata = {entry.tag: entry.get("value", "") for entry in root.iterfind("rt_info/*")}
        self.size = max((sum(constant.span) for constant in self.constants + nested), default=0)
        self._weights: np.ndarray | None = None
        if self.bin.exists():
            self._weights = np.memmap(files.check_file(self.bin), np.uint8, "r")
            if len(self._weights) != self.size:
                fault = "is truncated" if len(self._weights) < self.size else "belongs to another graph"
                raise InputError(
                    f"{self.bin}: {fault}: it has {len(self._weights):,} bytes, "
                    f"and {xml.name} has places for {self.size:,}"
                )
        elif self.size > sum(constant.span[1] for constant in self.constants) + 64 * len(self.constants):
            raise InputError(f"{xml}: places constants far beyond their total size, so it is damaged")

    @property
    def has_weights(self) -> bool:
        return self._weights is not None

    def _bytes(self, constant: Layer) -> np.ndarray:
        if self._weights is None:
            raise InputError(
                f"{self.bin}: no such file; a graph without its weights can only serve as --like"
            )
        return self._weights[constant.span[0] : sum(constant.span)]

    def array(self, constant: Layer) -> np.ndarray:
        data, kind = np.array(self._bytes(constant)), constant.element_type
        if kind in _NIBBLES:
            return packing.unpack(data, 4, constant.size, signed=kind == "i4").reshape(constant.shape)
        return data.view(dtype_of(kind)).reshape(constant.shape)

    def write(self, xml: Path, blobs: Mapping[Layer, Blob]) -> None:
        """Writes the graph with these constants replaced, and the others as they are.

        Equal constants share their bytes. Those that are no longer equal, or have grown, move to the end of
        the weight file, and only their lines of the XML change.
        """
        sharing = collections.defaultdict(list)
        for constant in self.constants:
            sharing[constant.span].append(constant)
        moved, end = {}, self.size
        with xml.with_suffix(".bin").open("wb") as file:
            file.truncate(self.size)
            for (offset, size), constants in sorted(sharing.items()):
                places: dict[bytes, int] = {}
                for constant in constants:
                    blob = blobs.get(constant) or Blob(self._bytes(constant).tobytes(), constant.element_type)
                    if blob.data not in places:
                        fits = len(blob.data) == size and offset not in places.values()
                        places[blob.data] = file.seek(offset if fits else end)
                        end = max(end, places[blob.data] + file.write(blob.data))
                    if places[blob.data] != offset:
                        moved[constant.id] = places[blob.data], blob
        xml.write_bytes(self._edited(moved).encode())

    def _edited(self, moved: Mapping[str, tuple[int, Blob]]) -> str:
        def edit(match: re.Match[str]) -> str:
            text = match[0]
            found = re.search(r"""\sid=["'](\w+)""", text)
            if found is None or found[1] not in moved:
                return text
            offset, blob = moved[found[1]]
            changes = {"offset": offset, "size": len(blob.data), "element_type": blob.element_type}
            if blob.element_type == "f32":
                changes["precision"] = "FP32"
            for key, value in changes.items():
                text = re.sub(rf"""\s{key}=["'][^"']*["']""", f' {key}="{value}"', text)
            return text

        return re.sub(r"<layer\s.*?</layer>", edit, self._text, flags=re.DOTALL) if moved else self._text


def _parse(root: Element) -> list[Layer]:
    if root.tag != "net" or root.find("layers") is None:
        raise ValueError(f"<{root.tag}>")
    layers = {element.attrib["id"]: _layer(element) for element in root.iterfind("layers/layer")}
    for edge in root.iterfind("edges/edge"):
        source, sink = layers[edge.attrib["from-layer"]], layers[edge.attrib["to-layer"]]
        port = int(edge.attrib["to-port"])
        sink.inputs[port] = source
        source.consumers.append((sink, port))
    return list(layers.values())


def _layer(element: Element) -> Layer:
    data, port = element.find("data"), element.find("output/port")
    shape = () if port is None else tuple(int(dim.text or "") for dim in port.iterfind("dim"))
    layer = Layer(
        element.attrib["id"],
        element.attrib["name"],
        element.attrib["type"],
        {} if data is None else data.attrib,
        shape,
    )
    if layer.type == "Const":
        layer.span = int(layer.data["offset"]), int(layer.data["size"])
        bits = (
            4
            if layer.element_type in _NIBBLES
            else 8 * _DTYPES.get(layer.element_type, np.dtype("V0")).itemsize
        )
        size = packing.packed_size(layer.size, bits)  # An empty constant may still take a byte.
        if min(*layer.span, *shape) < 0 or size not in (0, layer.span[1]):
            raise ValueError(f"{layer.name}, whose size does not fit its shape")
    return layer
