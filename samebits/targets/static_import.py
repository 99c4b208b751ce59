"""What a vendor's quantizer did to a graph, as a model's sites and formats."""

import dataclasses
import logging
from collections.abc import Mapping

import numpy as np
from flax import nnx

from samebits.errors import InputError
from samebits.layers.slots import sites
from samebits.layers.variables import dotted
from samebits.models.base import Model
from samebits.quant.format import Encoded, Shape, same_bits
from samebits.quant.static import ChannelInt

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Roundings:
    """A graph's static roundings."""

    found: Mapping[str, Encoded]
    """By the path that a site would have, such as a layer's `input`."""
    others: int
    """How many more the graph has."""

    def by_site(self, model: nnx.Module) -> dict[str, Encoded]:
        """Layers that read one norm through the same rounding share its site, as they do in the presets."""
        by_path, found = sites(model), dict(self.found)
        paths = {id(module): dotted(parts) for parts, module in nnx.iter_modules(model)}
        for chain in model.chains() if isinstance(model, Model) else []:
            own = [f"{paths[id(layer)]}.input" for layer in chain.layers]
            if chain.table is not None:  # A tied head goes by its own name, or by its table's.
                names = (
                    beside(chain.table.weight.tied_as, "input"),
                    beside(paths[id(chain.table.output)], "input"),
                )
                own = [name for name in names if name in found]
            first = found.get(own[0]) if own else None
            if first and "factors" not in first.state and all(_alike(first, found.get(x)) for x in own):
                found = {path: x for path, x in found.items() if path not in own} | {
                    paths[id(chain.site)]: first
                }
        for path in found.keys() - by_path.keys():
            if "factors" in found[path].state:
                raise InputError(f"{path}: is smoothed, and the model has no such site; leave that layer out")
        if left := self.others + len(found.keys() - by_path.keys()):
            _log.warning(
                "The graph also rounds %d tensors for which the model has no site. "
                "The model leaves those in float, and so will its exports.",
                left,
            )
        return {path: x for path, x in found.items() if path in by_path}


def beside(path: str, name: str) -> str:
    """The path of another part of the same module."""
    return f"{path.rpartition('.')[0]}.{name}".lstrip(".")


def _alike(a: Encoded, b: Encoded | None) -> bool:
    return b is not None and a.format == b.format and same_bits(a.state, b.state)


def channel_weight(
    codes: np.ndarray, scale: np.ndarray, shape: Shape, format: ChannelInt | None = None, bits: int = 8
) -> Encoded:
    """Reads a vendor's integer weight as a `ChannelInt` tensor.

    `codes` has the output channels first, and `scale` one value for each of them, or for all.

    Without a `format`, codes that keep to the reduced range go on doing so.
    """
    if codes.size != np.prod(shape) or scale.size not in (1, shape[0]):
        raise InputError(f"does not have shape {list(shape)}, with one scale for each output or for all")
    codes = np.array(codes.astype(np.int8), order="C").reshape(shape)
    if format is None:
        is_reduced = bits == 8 and codes.min() >= -64 and codes.max() <= 64
        format = ChannelInt(bits=bits, reduce_range=bool(is_reduced))  # type: ignore[arg-type]
    column = np.array(np.broadcast_to(scale.reshape(-1, 1), (shape[0], 1)), np.float32)
    return Encoded(format, codes, {"scale": column})
