"""The encoder and decoder graphs of a Whisper export, and moving a model's weights in and out of them."""

from pathlib import Path

import numpy as np

from samebits.errors import InputError, at, some
from samebits.layers.apply import check_finite
from samebits.layers.slots import slots
from samebits.models.whisper import Whisper
from samebits.quant.format import Encoded
from samebits.targets.openvino import bindings, fake_quantize
from samebits.targets.openvino.bindings import Part
from samebits.targets.openvino.ir import Blob, Ir, Layer, dtype_of
from samebits.targets.openvino.structure import structural_blobs
from samebits.targets.static_import import Roundings

ENCODER, DECODER = "openvino_encoder_model.xml", "openvino_decoder_model.xml"
MODEL = "openvino_model.xml"


def graph_files(path: Path) -> tuple[Path, Path | None]:
    """The XML of the model or its encoder and, in a folder that has one, the decoder's."""
    if path.is_file():
        return path.with_suffix(".xml") if path.suffix == ".bin" else path, None
    if (path / MODEL).exists() and not (path / ENCODER).exists():
        return path / MODEL, None
    return path / ENCODER, path / DECODER if (path / DECODER).exists() else None


class WhisperIR:
    def __init__(self, xml: Path, part: Part) -> None:
        self.ir, self.part = Ir(xml), part
        with at(xml):
            self.bindings = bindings.bind(self.ir, part, fake_quantize.smoothing_factors(self.ir))
            self.sizes = bindings.sizes(self.ir, part, self.bindings)
            self.formats = {path: binding.format for path, binding in self.bindings.items()}

    def tensors(self) -> dict[str, Encoded]:
        return {path: binding.read(self.ir) for path, binding in self.bindings.items()}

    def roundings(self, tensors: dict[str, Encoded]) -> Roundings:
        paths = {binding.values: path for path, binding in self.bindings.items()}
        products = (x for x in self.ir.layers if x.type in fake_quantize.PRODUCTS)
        weights = {x.name: w.values for x in products if (w := bindings.weight_behind(x.inputs.get(1)))}
        return fake_quantize.roundings(
            self.ir, {k: paths[x] for k, x in weights.items() if x in paths}, tensors
        )

    def check_fits(self, model: Whisper) -> None:
        with at(self.ir.xml):
            for name, size in self.sizes.items():
                if getattr(model.config, name) != size:
                    raise InputError(
                        f"has {name} = {size}, and the model has {getattr(model.config, name)}; "
                        "give a graph of this model, or leave out --like"
                    )
            ours = {
                path: slot.shape for path, slot in slots(model).items() if path.startswith(f"{self.part}.")
            }
            theirs = {path: binding.shape for path, binding in self.bindings.items()}
            if odd := sorted(
                path for path in ours.keys() | theirs.keys() if ours.get(path) != theirs.get(path)
            ):
                raise InputError(
                    f"does not fit the model at {some(odd)}; export the graph again, or leave out --like"
                )

    def write(self, model: Whisper, xml: Path) -> None:
        """Writes this graph with the model's weights."""
        self.check_fits(model)
        if any(layer.type == fake_quantize.KIND for layer in self.ir.layers):
            raise InputError(f"{self.ir.xml}: has activations' ranges for its own weights; leave out --like")
        by_path = slots(model)
        blobs: dict[Layer, Blob] = {}
        for path, binding in self.bindings.items():
            encoded = by_path[path].encoded()
            check_finite(by_path[path], encoded.decode())
            with at(f"{self.ir.xml}: {path}"):
                blobs |= binding.write(encoded)
        if not self.ir.has_weights:
            with at(self.ir.xml):
                blobs |= structural_blobs(self.ir, blobs)
        self.ir.write(xml, blobs)

    def came_from(self, model: Whisper) -> bool:
        """Whether the graph's uncompressed weights are the model's, rounded to their type."""
        by_path = slots(model)
        for path, binding in self.bindings.items():
            if binding.scale is None:
                ours = by_path[path].value() * np.float32(binding.factor)
                if not np.array_equal(
                    ours.astype(dtype_of(binding.values.element_type)),
                    self.ir.array(binding.values).reshape(ours.shape),
                ):
                    return False
        return True
