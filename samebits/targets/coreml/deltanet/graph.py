"""Finds the hybrid's parts in a function by following its data flow, since names differ between exports."""

import dataclasses
import math
import re
from collections.abc import Iterable
from typing import Any, TypeVar

import numpy as np

from samebits.errors import InputError
from samebits.targets.coreml.compressed import LINEAR, PALETTE
from samebits.targets.coreml.kernels import KERNELS, MOVES
from samebits.targets.coreml.program import Constant, Function, MILProgram, Op, Use

T = TypeVar("T")

_OPS = {
    *MOVES, "abs", "add", "cast", "const", "conv", "equal", "exp", "floor_div", "greater_equal", "less",
    "linear", "log", "matmul", "mul", "pow", "reduce_max", "reduce_mean", "reduce_sum", "relu", "rsqrt",
    "sigmoid", "silu", "softmax", "sub",
} - {"read_state"}  # fmt: skip
"""Any other op would make it a different model, which the evaluator could run all the same."""
_KEY_EPS = 1e-6
"""Of the norm of a delta layer's queries and keys, whatever the config says."""


@dataclasses.dataclass(eq=False)
class Norm:
    """`x * rsqrt(mean(x * x) + eps) * weight`, where `x` is the true value times a scale.

    That scale is `fixed` times the constant in `multiplier`, and `eps` is the true one times its square.
    """

    source: str
    """The variable that it normalizes, before its own multiplier."""
    multiplier: Use | None
    square: Op
    total: Op
    """The mean of the squares or, in the norm of a key, their sum."""
    eps: Use
    product: Op
    weight: Use | None
    fixed: float = 1.0
    true_eps: float | None = None
    """None if it is the config's."""
    carriers: list[Op] = dataclasses.field(default_factory=list)
    """The ops between a distant multiplier and the norm, whose results are in proportion to it."""

    @property
    def output(self) -> str:
        return (self.product if self.weight is None else self.weight.op).output.name


class HybridFunction:
    """One function: `nL(ids, last)` gives a next-token distribution, and `tL(ids)` scores the tokens."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.tensors: dict[str, list[Use]] = {}
        """The learned tensors, by their names in the layout."""
        self.norms: dict[str, Norm] = {}
        self.rotary: dict[str, list[Use]] = {"cos": [], "sin": []}
        self.score_scales: list[Use] = []
        self.biases: list[Use] = []
        """Those that the model lacks, and which have to be zeros."""
        self.sizes: dict[str, Any] = {}
        """The fields of the config that the function shows."""
        self._read_signature()
        if unknown := [op for op in function.ops if op.kind not in _OPS]:
            raise self._foreign(f"has a {unknown[0].kind} op, {unknown[0].name}")
        self._unclaimed = [self._norm_at(op) for op in function.ops if op.kind == "rsqrt"]
        self._read_model()

    def constant(self, use: Use) -> Constant:
        """For a quantized matrix, its values, under the offset of its codes."""
        if (constant := self.function.constant(*use)) is not None:
            return constant
        if (source := self._quantized(use)) is None:
            raise self._foreign(f"computes the {use.parameter} of {use.op.name}")
        parts = {key: self.constant(Use(source, key)) for key in source.inputs}

        def values() -> np.ndarray:
            return KERNELS[source.kind](**{key: x.array() for key, x in parts.items()}).astype(np.float16)

        return Constant(*source.output[1:3], values, (parts.get("data") or parts["indices"]).offset)

    def _quantized(self, use: Use) -> Op | None:
        source = self.function.source(use)
        return source if source is not None and source.kind in (LINEAR, PALETTE) else None

    def inputs(self, ids: np.ndarray, last: int | None = None) -> dict[str, np.ndarray]:
        """For `ids: [rows, time]`. Rows are repeated and get zeros on the right, which changes nothing."""
        time = ids.shape[1]
        inputs = {self.ids: np.pad(np.resize(ids, (self.batch, time)), ((0, 0), (0, self.length - time)))}
        if self.last is not None:
            inputs[self.last] = np.full(self.batch, time - 1 if last is None else last)
        return {name: values.astype(np.int32) for name, values in inputs.items()}

    def number(self, use: Use | None) -> float:
        """A scalar's value. A multiplier that is absent is 1."""
        return 1.0 if use is None else float(self.constant(use).array())

    def _foreign(self, finding: str) -> InputError:
        return InputError(
            f"is a program of another architecture than the DeltaNet hybrid: {self.function.name} {finding}"
        )

    def _one(self, items: Iterable[T | None], what: str) -> T:
        found = [item for item in items if item is not None]
        if len(found) != 1:
            raise self._foreign(f"has {len(found)} candidates for {what}")
        return found[0]

    def _size(self, **sizes: Any) -> None:
        for field, size in sizes.items():
            if self.sizes.setdefault(field, size) != size:
                raise self._foreign(f"has layers that differ in {field}")

    def _shape(self, name: str, rank: int) -> tuple[int, ...]:
        if len(shape := self.function.vars[name].shape) != rank or 0 in shape:
            raise self._foreign(f"gives {name} the shape {list(shape)}")
        return shape

    def _before(self, op: Op | None, kinds: Iterable[str]) -> Op | None:
        """The producer of the op's first variable that is not a constant, if it is of one of these kinds."""
        sources = [] if op is None else [self.function.producer(name) for name in op.variables()]
        source = next((s for s in sources if s is None or not s.kind.startswith("const")), None)
        return source if source is not None and source.kind in kinds else None

    def _with_constant(self, op: Op | None, kind: str, rank: int) -> Use | None:
        """The operand of this rank in an `add` or a `mul` of a variable and a constant."""
        if op is None or op.kind != kind:
            return None
        uses = [Use(op, key) for key in ("x", "y") if self.function.constant(op, key) is not None]
        return uses[0] if len(uses) == 1 and len(self.constant(uses[0]).shape) == rank else None

    def _readers(self, name: str, kind: str) -> list[Op]:
        return [op for op in self.function.consumers(name) if op.kind == kind]

    def _claim(self, name: str, use: Use) -> None:
        if (dtype := self.constant(use).dtype) != "fp16":
            raise self._foreign(f"holds {name} in {dtype}, not fp16")
        self.tensors.setdefault(name, []).append(use)

    def _claim_norm(self, name: str, norm: Norm) -> None:
        self._unclaimed.remove(norm)
        self.norms[name] = norm
        if norm.weight is not None:
            self._claim(f"{name}_w1", norm.weight)

    def _claim_linear(self, name: str, op: Op) -> None:
        self._claim(f"{name}_weight", Use(op, "weight"))
        if "bias" not in op.inputs:
            return
        if re.fullmatch(rf"{name}_bias(_to_fp16)?", str(op.inputs["bias"][0])):
            self._claim(f"{name}_bias", Use(op, "bias"))
        else:
            self.biases.append(Use(op, "bias"))

    def _read_signature(self) -> None:
        inputs, outputs = self.function.inputs, self.function.outputs
        self.ids = self._one((v.name for v in inputs if v.dtype == "int32" and len(v.shape) == 2), "the ids")
        self.batch, self.length = self._shape(self.ids, 2)
        others = [var for var in inputs if var.name != self.ids]
        self.last = others[0].name if others else None
        result = self._shape(self._one(outputs, "its output"), 2)
        scores = not others and result == (self.batch, self.length - 1)
        if not scores and [(var.dtype, var.shape) for var in others] != [("int32", (self.batch,))]:
            raise self._foreign("neither predicts the token after a position nor scores its ids")

    def _norm_at(self, rsqrt: Op) -> Norm:
        add = self._before(rsqrt, ["add"])
        total = self._before(add, ["reduce_mean", "mul"])
        mean = self._before(total, ["reduce_mean"]) or total
        square, eps = self._before(mean, ["pow", "mul"]), self._with_constant(add, "add", 0)
        if total is None or square is None or eps is None:
            raise self._foreign(f"has an rsqrt, {rsqrt.name}, that is not part of an RMS norm")
        source = str(square.inputs["x"][0])
        multiplier = self._with_constant(self.function.producer(source), "mul", 0)
        if multiplier is not None:
            source = str(multiplier.op.inputs["y" if multiplier.parameter == "x" else "x"][0])
        product = self._one(self._readers(rsqrt.output.name, "mul"), f"the product with {rsqrt.name}")
        weights = (self._with_constant(op, "mul", 1) for op in self.function.consumers(product.output.name))
        weight = next((use for use in weights if use is not None), None)
        return Norm(source, multiplier, square, total, eps, product, weight)

    def _read_model(self) -> None:
        function = self.function
        lookups = [
            op
            for op in function.ops
            if op.kind == "gather" and (function.constant(op, "x") or self._quantized(Use(op, "x")))
        ]
        embedding = self._one(lookups[:1], "the embedding")
        self._claim("emb", Use(embedding, "x"))
        stream = embedding.output.name
        types: list[str] = []
        while self._readers(stream, "add"):
            prefix = f"layers_{len(types)}_"
            first, body, last, stream = self._branch(f"{prefix}n1", stream)
            attends = any(op.kind == "softmax" for op in body)
            (self._read_attention if attends else self._read_delta)(prefix, first, body, last)
            types.append("full_attention" if attends else "linear_attention")
            first, body, last, stream = self._branch(f"{prefix}n2", stream)
            self._one((op for op in body if op.kind == "silu"), f"the silu of {prefix}mlp")
            self._claim_linear(f"{prefix}gate_up", first)
            self._claim_linear(f"{prefix}down", last)
            self._size(intermediate_size=self._shape(str(last.inputs["x"][0]), 3)[-1])
        self._claim_norm("norm", self._one(self._unclaimed, "the final norm"))
        self.head = Use(
            self._one([op for op in function.ops if op.kind == "linear"][-1:], "the head"), "weight"
        )
        table, head = self.constant(Use(embedding, "x")), self.constant(self.head)
        tied = table is head or (table.offset is not None and table.offset == head.offset)
        for use in (self.head, *(Use(op, "x") for op in lookups[1:])):
            self._claim("emb" if tied else "head_weight", use)
        if "bias" in self.head.op.inputs:
            self.biases.append(Use(self.head.op, "bias"))
        self._size(num_hidden_layers=len(types), layer_types=tuple(types), tie_word_embeddings=tied)
        self._size(vocab_size=table.shape[0], hidden_size=table.shape[-1])

    def _branch(self, name: str, stream: str) -> tuple[Op, list[Op], Op, str]:
        """`stream + last(body(first(norm(stream))))`: its two matrices, the ops between, and the sum."""
        norm = self._one((norm for norm in self._unclaimed if norm.source == stream), f"the norm {name}")
        self._claim_norm(name, norm)
        first = self._one(self._readers(norm.output, "linear"), f"the matrix after {name}")
        add = self._one(self._readers(stream, "add"), f"the residual sum after {name}")
        sources = [self.function.producer(var) for var in add.variables() if var != stream]
        last = self._one((op for op in sources if op and op.kind == "linear"), f"the output after {name}")
        return first, self._between(first, last), last, add.output.name

    def _between(self, first: Op, last: Op) -> list[Op]:
        ops = self.function.ops
        span = ops[ops.index(first) + 1 : ops.index(last)]
        reached, needed, found = {first.output.name}, set(last.variables()), []
        for op in span:
            if not reached.isdisjoint(op.variables()):
                reached.update(var.name for var in op.outputs)
        for op in reversed(span):
            if any(var.name in needed and var.name in reached for var in op.outputs):
                needed.update(op.variables())
                found.append(op)
        return found[::-1]

    def _begin(self, op: Op, axis: int) -> int:
        return int(self.constant(Use(op, "begin")).array()[axis])

    def _column(self, norm: Norm) -> int:
        """Where the norm's input starts in the projection that it was cut from."""
        op, column = self.function.producer(norm.source), 0
        while op is not None and op.kind in MOVES:
            column = self._begin(op, -1) if op.kind == "slice_by_index" else column
            op = self._before(op, KERNELS)
        return column

    def _pair(self, norms: list[Norm], what: str) -> list[Norm]:
        if len(norms) != 2:
            raise self._foreign(f"has {len(norms)} norms for the queries and keys of {what}")
        return sorted(norms, key=self._column)

    def _read_attention(self, prefix: str, first: Op, body: list[Op], last: Op) -> None:
        self._claim_linear(f"{prefix}qkv", first)
        self._claim_linear(f"{prefix}o", last)
        self._one((op for op in body if op.kind == "sigmoid"), f"the output gate of {prefix}attention")
        q, k = self._pair([norm for norm in self._unclaimed if norm.product in body], f"{prefix}attention")
        self._claim_norm(f"{prefix}qn", q)
        self._claim_norm(f"{prefix}kn", k)
        tables = [use for op in body if (use := self._with_constant(op, "mul", 2))]
        if len(tables) != 4:
            raise self._foreign(f"has no rotary positions in {prefix}attention")
        for use in tables:
            self.rotary["sin" if self._before(use.op, ["concat"]) else "cos"].append(use)
            self._size(rotary_dim=self.constant(use).shape[1])
        scalars = (self._with_constant(op, "mul", 0) for op in body if self._before(op, ["matmul"]))
        self.score_scales += [use for use in scalars if use is not None]
        *_, heads, size = self._shape(q.source, 4)
        self._size(num_attention_heads=heads, num_key_value_heads=self._shape(k.source, 4)[2], head_dim=size)
        self._size(attention_bias=f"{prefix}qkv_bias" in self.tensors)

    def _read_delta(self, prefix: str, first: Op, body: list[Op], last: Op) -> None:
        self._claim_linear(f"{prefix}qkvzba", first)
        self._claim_linear(f"{prefix}out", last)
        norms = [norm for norm in self._unclaimed if norm.product in body]
        q, k = self._pair([norm for norm in norms if norm.total.kind == "mul"], f"{prefix}delta")
        gated = self._one((norm for norm in norms if norm.total.kind != "mul"), f"the norm of {prefix}delta")
        q.true_eps = k.true_eps = _KEY_EPS
        for name, norm in (("q_unit", q), ("k_unit", k), ("gated", gated)):
            self._claim_norm(prefix + name, norm)

        vectors = [use for op in body if (use := self._with_constant(op, "mul", 1))]
        taps = [(cut, use) for use in vectors if (cut := self._before(use.op, ["slice_by_index"]))]
        for cut, use in taps:
            self._claim(f"{prefix}conv_{self._begin(cut, 1)}", use)
        rates = (use for use in vectors if self._before(use.op, ["add"]))
        self._claim(f"{prefix}negA", self._one(rates, f"{prefix}negA"))
        steps = (self._with_constant(op, "add", 1) for op in body)
        self._claim(f"{prefix}dt_bias", self._one(steps, f"{prefix}dt_bias"))

        *_, key_heads, key_size = self._shape(k.source, 4)
        *_, value_heads, value_size = self._shape(gated.source, 4)
        self._size(linear_num_key_heads=key_heads, linear_key_head_dim=key_size)
        self._size(linear_num_value_heads=value_heads, linear_value_head_dim=value_size)
        self._size(linear_conv_kernel_dim=len(taps))
        self._trace_gated_scale(gated, q, body)

    def _trace_gated_scale(self, gated: Norm, q: Norm, body: list[Op]) -> None:
        """The gated norm undoes a gain on the queries, and a multiplier on the values by way of beta."""
        gains = [self._with_constant(op, "mul", 0) for op in self.function.consumers(q.output)]
        gated.fixed = math.prod(map(self.number, gains)) * math.sqrt(self.sizes["linear_key_head_dim"])
        for use in (use for op in body if (use := self._with_constant(op, "mul", 0))):
            op = use.op
            while (moved := self._before(op, MOVES)) is not None:
                op = moved
            if self._before(op, ["sigmoid"]):
                gated.fixed *= self.number(gated.multiplier)
                gated.multiplier, gated.carriers = use, [use.op, *self._between(use.op, gated.square)]


def graphs_of(program: MILProgram) -> list[HybridFunction]:
    """Matches every function of the program, and refuses functions that are of different models."""
    try:
        first, *others = graphs = [HybridFunction(function) for function in program.functions.values()]
    except (KeyError, IndexError) as error:
        raise InputError(f"is damaged: an op lacks an argument or an axis ({error})") from None
    for graph in others:
        if graph.sizes != first.sizes or graph.tensors.keys() != first.tensors.keys():
            raise InputError(
                f"its functions {first.function.name} and {graph.function.name} are different models"
            )
    return graphs
