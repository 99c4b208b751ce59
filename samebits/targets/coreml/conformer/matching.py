"""Finds a FastConformer in a program, by following the data back from the output.

Names are no guide: the biases have none, and coremltools gives equal constants the name of the first. Ops
that only move or mask values are passed over, so `verify` is what shows that they move them rightly.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from samebits.errors import InputError
from samebits.models.conformer import ConformerConfig
from samebits.models.conformer.convolutions import EPSILON
from samebits.models.conformer.encoder import relative_positions
from samebits.quant.format import Shape
from samebits.targets.coreml.program import Argument, Constant, Function, MILProgram, Op, Use, Var

ACTIVATIONS = ("silu", "relu")
HEADROOM = 16
"""With `scale_input`, the first layer's residual stream is this many times smaller in a program than in the
model, where it reaches 166,000 in Parakeet CTC. Only norms read it, so nothing else changes."""
_MOVES = {"select": "a"} | dict.fromkeys(
    ("cast", "expand_dims", "identity", "pad", "reshape", "slice_by_index", "squeeze", "transpose"), "x"
)
"""By kind, the argument whose values the op passes on."""


Piece = tuple[Use, ...]
"""Some output channels of a weight: one tensor, or a dense and a sparse one whose results are added."""
Weights = dict[str, list[Piece]]


@dataclasses.dataclass(frozen=True)
class Signature:
    """What a Conformer's function takes and returns."""

    function: Function
    config: ConformerConfig
    features: Var
    second: Var
    """The relative positions or, in a masked program, the number of real frames."""

    @property
    def masked(self) -> bool:
        """Whether it has FluidAudio's contract, whose features and states have their frames last."""
        return len(self.function.outputs) == 2

    @property
    def window(self) -> int:
        return self.features.shape[2 if self.masked else 1]

    @property
    def padded_to(self) -> int | None:
        """The window, if the program hears its padding."""
        return None if self.masked else self.window

    def inputs(self, features: np.ndarray) -> dict[str, np.ndarray]:
        """For the start of `features: [frames, mels]`, padded with zeros if it is shorter than the window."""
        start = features[: self.window]
        padded = np.pad(start, ((0, self.window - len(start)), (0, 0)))[None]
        if self.masked:
            return {self.features.name: padded.mT, self.second.name: np.array([len(start)], np.int32)}
        positions = relative_positions(self.config.subsampled(self.window), self.config.hidden_size)
        return {self.features.name: padded, self.second.name: positions[None]}


@dataclasses.dataclass(frozen=True)
class Match(Signature):
    weights: Weights
    """By the model's paths. Attention has a piece for each head."""


def match(program: MILProgram) -> Match:
    if len(program.functions) != 1:
        raise InputError(f"has {len(program.functions)} functions; a FastConformer program has one")
    return _Matcher(*program.functions.values()).match()


def shape_of(function: Function, use: Use) -> Shape:
    argument = use.argument
    return argument.shape if isinstance(argument, Constant) else function.vars[argument].shape


class _Matcher:
    """Each method takes the variable that a module produces, and returns the one that the module reads."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.order = {op: index for index, op in enumerate(function.ops)}
        self.found: Weights = {}
        self.settings: dict[str, Any] = {}
        self.shrink = 1

    def match(self) -> Match:
        function = self.function
        if len(function.inputs) != 2 or len(function.outputs) not in (1, 2):
            raise InputError(
                "a FastConformer program takes features and positions or a length, and returns states"
            )
        x = self.origin(function.outputs[0])
        layers: list[Weights] = []
        while not layers or self.kind(x) == "layer_norm":
            self.found = {}
            x = self.block(x)
            layers.append(self.found)
        self.found = {}
        features = function.vars[self.subsampling(x)]
        positions = function.vars[self.settings.pop("positions")]
        weights = {f"encoder.subsampling.{name}": pieces for name, pieces in self.found.items()}
        for index, layer in enumerate(reversed(layers)):
            weights |= {f"encoder.layers.{index}.{name}": pieces for name, pieces in layer.items()}
        masked = len(function.outputs) == 2
        second = next(var for var in function.inputs if var != features)
        if len(features.shape) != 3 or features.shape[0] != 1:
            raise InputError(f"takes {features.name} of shape {list(features.shape)}, not one clip's mels")
        if (second.dtype, second.shape) != ("int32", (1,)) if masked else second != positions:
            raise InputError(f"takes {second.name}, which is not {'a length' if masked else 'the positions'}")
        mels = features.shape[1 if masked else 2]
        config = ConformerConfig(num_hidden_layers=len(layers), num_mel_bins=mels, **self.settings)
        return Match(function, config, features, second, weights)

    def block(self, x: str) -> str:
        norm = self.expect(x, "layer_norm")
        self.require(self.shrink == 1, norm, "the scale of the layer after it")
        self.shrink = HEADROOM if self.literal(norm, "epsilon", EPSILON) < EPSILON / HEADROOM else 1
        x = self.layer_norm("norm_out", x)
        x = self.residual("norm_feed_forward2", x, lambda y: self.feed_forward("feed_forward2", y))
        x = self.residual("norm_conv", x, self.convolution)
        x = self.residual("norm_self_att", x, self.attention)
        return self.residual("norm_feed_forward1", x, lambda y: self.feed_forward("feed_forward1", y))

    def residual(self, norm: str, x: str, module: Callable[[str], str]) -> str:
        add = self.expect(x, "add")
        skip, branch = sorted((self.read(add, "x"), self.read(add, "y")), key=self.rank)
        branch = branch if self.shrink == 1 else self.scaled(branch, 1 / self.shrink)
        self.require(self.layer_norm(norm, module(branch)) == skip, add, "a residual connection")
        return skip

    def layer_norm(self, name: str, x: str) -> str:
        op = self.normalization(x, "layer_norm", name, weight="gamma", bias="beta")
        self.agree("hidden_size", shape_of(self.function, Use(op, "gamma"))[-1], op)
        return self.read(op, "x")

    def normalization(self, x: str, kind: str, name: str, **parameters: str) -> Op:
        op = self.expect(x, kind)
        wanted = EPSILON if kind != "layer_norm" or self.shrink == 1 else np.float16(EPSILON / self.shrink**2)
        self.require(
            math.isclose(self.literal(op, "epsilon", EPSILON), wanted, rel_tol=0.01), op, "epsilon 1e-5"
        )
        for tensor, parameter in parameters.items():
            self.keep(f"{name}.{tensor}", Use(op, parameter))
        return op

    def feed_forward(self, name: str, x: str) -> str:
        x, conv = self.conv(f"{name}.linear2", self.scaled(x, 0.5), "attention_bias")
        self.agree("intermediate_size", self.weight_shape(conv)[1], conv)
        return self.conv(f"{name}.linear1", self.activation(x, "hidden_act"), "attention_bias")[0]

    def convolution(self, x: str) -> str:
        x = self.activation(self.conv("conv.pointwise_conv2", x, "convolution_bias")[0], "hidden_act")
        statistics = {"running_mean": "mean", "running_var": "variance"}
        norm = self.normalization(x, "batch_norm", "conv.norm", weight="gamma", bias="beta", **statistics)
        x, conv = self.conv("conv.depthwise_conv", self.read(norm, "x"), "convolution_bias")
        self.agree("conv_kernel_size", math.prod(self.weight_shape(conv)[2:]), conv)
        gate = self.expect(x, "mul")
        half, sigmoid = sorted((self.read(gate, "x"), self.read(gate, "y")), key=self.rank)
        split = self.expect(half, "split")
        halves = [half, self.read(self.expect(sigmoid, "sigmoid"), "x")]
        self.require(
            halves == [var.name for var in split.outputs], gate, "the first half gated by the second"
        )
        return self.conv("conv.pointwise_conv1", self.read(split, "x"), "convolution_bias")[0]

    def attention(self, x: str) -> str:
        x, conv = self.conv("self_attn.o_proj", x, "attention_bias")
        heads = self.expect(x, "concat").inputs.get("values", ()) if self.kind(x) == "concat" else (x,)
        self.agree("num_attention_heads", len(heads), conv)
        sources = {source for head in heads for source in self.head(self.origin(head), len(heads))}
        self.require(len(sources) == 1, conv, "self-attention")
        return sources.pop()

    def head(self, x: str, heads: int) -> list[str]:
        mix = self.expect(x, "matmul")
        total = self.expect(self.read(self.expect(self.read(mix, "x"), "softmax"), "x"), "add")
        scale = (self.settings["hidden_size"] / heads) ** -0.5
        products = (self.expect(self.scaled(self.read(total, side), scale), "matmul") for side in "xy")
        # There are 2 * frames - 1 distances.
        content, position = sorted(products, key=lambda op: op.output.shape[-1])
        queries = set()
        for name, product in (("bias_u", content), ("bias_v", position)):
            query, bias = self.split_constant(self.expect(self.read(product, "x"), "add"))
            self.keep(f"self_attn.{name}", bias)
            queries.add(query)
        self.require(len(queries) == 1, total, "one query for both scores")
        positions, conv = self.conv("self_attn.relative_k_proj", self.read(position, "y"))
        self.agree("positions", positions, conv)
        projected = {"q": queries.pop(), "k": self.read(content, "y"), "v": self.read(mix, "y")}
        return [self.conv(f"self_attn.{name}_proj", y, "attention_bias")[0] for name, y in projected.items()]

    def subsampling(self, x: str) -> str:
        self.settings["scale_input"] = self.kind(x) == "mul" or self.shrink != 1
        if self.settings["scale_input"]:
            x = self.scaled(x, math.sqrt(self.settings["hidden_size"]) / self.shrink)
        x = self.conv("linear", x)[0]
        outer = self.found
        stages: list[Weights] = []
        while not stages or self.function.producer(x) is not None:
            self.found = {}
            x, conv = self.conv("last", self.activation(x, "subsampler_hidden_act"))
            if self.function.producer(x) is not None:
                x, conv = self.conv("depthwise", x)
            channels, _, *kernel = self.weight_shape(conv)
            self.agree("subsampling_conv_channels", channels, conv)
            self.agree("subsampling_conv_kernel_size", kernel[0], conv)
            self.agree("subsampling_conv_stride", int(np.max(self.literal(conv, "strides", 1))), conv)
            stages.append(self.found)
        for stage, found in enumerate(reversed(stages)):
            for name, pieces in found.items():
                module, tensor = name.split(".")
                outer[f"layers.{3 * stage - (module == 'depthwise')}.{tensor}"] = pieces
        self.found, self.settings["subsampling_factor"] = outer, 2 ** len(stages)
        return x

    def conv(self, name: str, x: str, bias_setting: str | None = None) -> tuple[str, Op]:
        """One `conv` or the sum of two, and any bias. It also returns the first `conv`."""
        op, biases = self.expect(x, "conv", "add"), []
        if op.kind == "add" and any(self.is_constant(Use(op, side)) for side in "xy"):
            x, bias = self.split_constant(op)
            op, biases = self.expect(x, "conv", "add"), [bias]
        convs = [op] if op.kind == "conv" else [self.expect(self.read(op, side), "conv") for side in "xy"]
        biases += [Use(conv, "bias") for conv in convs if "bias" in conv.inputs]
        sources = {self.read(conv, "x") for conv in convs}
        self.require(len(sources) == 1 and len(biases) < 2, op, "one input and at most one bias")
        for conv in convs:
            self.check_centred(conv)
        self.keep(f"{name}.weight", *(Use(conv, "weight") for conv in convs))
        if biases:
            self.keep(f"{name}.bias", *biases)
        if bias_setting:
            self.agree(bias_setting, bool(biases), op)
        return sources.pop(), convs[0]

    def check_centred(self, conv: Op) -> None:
        """Streaming models pad one side only, which no shape shows."""
        before = self.function.producer(conv.inputs["x"][0])
        for op in (conv, before) if before is not None and before.kind == "pad" else (conv,):
            pads = np.ravel(self.literal(op, "pad", (0, 0)))
            self.require(np.array_equal(pads[::2], pads[1::2]), op, "equal padding on both sides")

    def activation(self, x: str, setting: str) -> str:
        op = self.expect(x, *ACTIVATIONS)
        self.agree(setting, op.kind, op)
        return self.read(op, "x")

    def scaled(self, x: str, factor: float) -> str:
        op = self.expect(x, "mul")
        x, constant = self.split_constant(op)
        found = np.ravel(self.literal(op, constant.parameter, math.nan))
        self.require(np.allclose(found, factor, rtol=1e-3, atol=0), op, f"the factor {factor:.4g}")
        return x

    def split_constant(self, op: Op) -> tuple[str, Use]:
        variable, constant = "yx" if self.is_constant(Use(op, "x")) else "xy"
        return self.read(op, variable), Use(op, constant)

    def keep(self, name: str, *uses: Use) -> None:
        for use in uses:
            self.require(self.is_constant(use), use.op, f"a constant as its {use.parameter}")
        self.found.setdefault(name, []).append(uses)

    def agree(self, setting: str, value: object, op: Op) -> None:
        known = self.settings.setdefault(setting, value)
        self.require(known == value, op, f"the {setting} of the other layers ({known}, not {value})")

    def weight_shape(self, conv: Op) -> Shape:
        shape = shape_of(self.function, Use(conv, "weight"))
        self.require(len(shape) > 2, conv, "a kernel")
        return shape

    def literal(self, op: Op, parameter: str, default: Any) -> Any:
        constant = self.function.constant(op, parameter)
        return default if constant is None else constant.array()

    def is_constant(self, use: Use) -> bool:
        arguments = use.op.inputs.get(use.parameter, ())
        return any(isinstance(a, Constant) or self.kind(a).startswith("const") for a in arguments)

    def read(self, op: Op, parameter: str) -> str:
        self.require(parameter in op.inputs, op, f"an argument {parameter}")
        return self.origin(op.inputs[parameter][0])

    def origin(self, argument: Argument) -> str:
        """The variable whose values these are, before any op that only moved them."""
        while (op := self.function.producer(argument)) is not None and _MOVES.get(op.kind) in op.inputs:
            argument = op.inputs[_MOVES[op.kind]][0]
        if isinstance(argument, Constant):
            raise InputError("is not laid out as a FastConformer: a literal stands where data should flow")
        return argument

    def kind(self, x: str) -> str:
        op = self.function.producer(x)
        return "input" if op is None else op.kind

    def rank(self, x: str) -> int:
        op = self.function.producer(x)
        return -1 if op is None else self.order[op]

    def expect(self, x: str, *kinds: str) -> Op:
        op = self.function.producer(x)
        if op is None or op.kind not in kinds:
            raise InputError(
                f"is not laid out as a FastConformer: {x} comes from {self.kind(x)}, not {' or '.join(kinds)}"
            )
        return op

    def require(self, holds: bool, op: Op, what: str) -> None:
        if not holds:
            raise InputError(f"is not laid out as a FastConformer: {op.kind} {op.name} lacks {what}")
