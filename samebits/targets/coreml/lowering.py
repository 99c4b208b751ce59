"""A graph of fixed shapes to a function of an ML Program, which computes in float16."""

import functools
import hashlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from samebits.errors import InputError
from samebits.graph.nodes import Builder, Graph, Node, Value, rewrite
from samebits.graph.weights import Weights
from samebits.quant.format import Encoded
from samebits.quant.half import Float16
from samebits.targets import record
from samebits.targets.coreml import compressed
from samebits.targets.coreml.building import Body, shared_const
from samebits.targets.coreml.program import Var
from samebits.targets.coreml.protobuf import coremltools

KERNELS = ("embed", "gelu", "layer_norm", "linear", "log_softmax", "softmax")

_BINARY = {
    "add": "add", "and": "logical_and", "eq": "equal", "ge": "greater_equal", "gt": "greater",
    "le": "less_equal", "lt": "less", "matmul": "matmul", "max": "maximum", "min": "minimum", "mul": "mul",
    "ne": "not_equal", "or": "logical_or", "pow": "pow", "sub": "sub", "xor": "logical_xor",
}  # fmt: skip
_UNARY = {
    **{
        op: op for op in ("abs", "ceil", "cos", "erf", "exp", "floor", "log", "round", "rsqrt", "sign", "sin")
    },
    **{op: op for op in ("softmax", "softplus", "sqrt", "tanh")},
    "logistic": "sigmoid",
    "not": "logical_not",
}
_LARGEST = float(np.finfo(np.float16).max)


class Package:
    """What the functions of one package share: the weights, and the record of where they are."""

    def __init__(self, weights: Weights) -> None:
        self.weights, self.tensors = weights, dict[str, record.Tensor]()
        self.sites: dict[str, record.Tensor] = {}
        self.encoded = functools.cache(weights.__getitem__)

    def function(self, graph: Graph, states: Mapping[str, str]) -> tuple[list[Var], Body]:
        graph = rewrite(graph, _reciprocal_root)
        inputs = [
            Var(name, "fp16" if name in states else _dtype(x, "fp32"), x.shape or (1,), name in states)
            for name, x in graph.inputs.items()
        ]
        return inputs, lambda mb, **given: _Function(mb, self, given).lower(graph, states)


def _reciprocal_root(b: Builder, node: Node, inputs: list[Value]) -> Mapping[Value, Value] | None:
    if node.op == "div" and inputs[1].node.op == "sqrt" and np.array_equal(inputs[0].array, 1):  # type: ignore[arg-type]
        return {node.outputs[0]: b.op("rsqrt", *inputs[1].node.inputs)}
    return None


def _dtype(x: Value, floats: str = "fp16") -> str:
    return {"f": floats, "b": "bool"}.get(x.dtype.kind, "int32")


class _Function:
    def __init__(self, mb: Any, package: Package, inputs: Mapping[str, Any]) -> None:
        self.mb, self.package, self.inputs = mb, package, inputs
        self._values: dict[Value, Any] = {}
        self._constants: dict[str, Any] = {}
        self._terms: dict[str, list[Any]] = {}

    def lower(self, graph: Graph, states: Mapping[str, str]) -> tuple[Any, ...]:
        for node in graph.nodes:
            if node.op not in ("weight", "constant"):  # Sizes among them never become ops.
                self[node.outputs[0]]
        for past, present in states.items():
            self.mb.coreml_update_state(state=self.inputs[past], value=self[graph.outputs[present]])
        return tuple(
            self.mb.cast(x=self[x], dtype="fp32" if x.dtype.kind == "f" else "int32", name=name)
            for name, x in graph.outputs.items()
            if name not in states.values()
        )

    def __getitem__(self, x: Value) -> Any:
        if x not in self._values:
            node = x.node
            if node.op in _UNARY:
                self._values[x] = getattr(self.mb, _UNARY[node.op])(x=self[node.inputs[0]])
            elif node.op in _BINARY:
                self._values[x] = self._binary(_BINARY[node.op], *node.inputs)
            else:
                self._values[x] = getattr(self, f"_{node.op}")(x, *node.inputs, **node.attributes)
        return self._values[x]

    def _alike(self, *operands: Value) -> list[Any]:
        """What follows a log-softmax stays in float32."""
        found, fp32 = [self[x] for x in operands], coremltools().converters.mil.mil.types.fp32
        wide = any(x.dtype == fp32 for x in found)
        return [self.mb.cast(x=x, dtype="fp32") if wide and x.dtype != fp32 else x for x in found]

    def _binary(self, op: str, *operands: Value) -> Any:
        return getattr(self.mb, op)(**dict(zip("xy", self._alike(*operands), strict=True)))

    def _const(self, name: str, values: np.ndarray) -> Any:
        if name not in self._constants:
            self._constants[name] = shared_const(self.mb, name, values)
        return self._constants[name]

    def _constant(self, _: Value, *, array: np.ndarray) -> Any:
        """One that float16 cannot hold stays in float32, so that the program says what the model means."""
        if array.dtype.kind == "f":
            array = np.asarray(np.clip(array, -_LARGEST, _LARGEST), np.float32)
            array = half if np.array_equal(half := array.astype(np.float16), array, equal_nan=True) else array
        elif array.dtype.kind != "b":
            array = array.astype(np.int32)
        digest = hashlib.sha256(f"{array.dtype}{array.shape}".encode() + array.tobytes()).hexdigest()
        found = self._const(f"constant_{digest[:16]}", array)
        return self.mb.cast(x=found, dtype="fp16") if array.dtype == np.float32 else found

    def _weight_terms(self, x: Value) -> list[Any]:
        """The tensors whose sum is the weight."""
        if x.path is None:
            return [self[x]]
        if x.path not in self._terms:
            self._terms[x.path] = self._store(x.path, self.package.encoded(x.path), x.shape)
        return [self._shaped(term, x.shape) for term in self._terms[x.path]]

    def _store(self, path: str, encoded: Encoded, wanted: tuple[int, ...]) -> list[Any]:
        name, types = path.replace(".", "_"), coremltools().converters.mil.mil.types
        shape = tuple((self.package.weights.slots.get(path) or self.package.weights.plain[path]).shape)
        parts, found = dict[str, str](), list[Any]()
        for op, arguments in compressed.terms_of(encoded, wanted if wanted == shape[:2] else shape).items():
            parts |= {key: f"{name}_{key}" for key in arguments}
            dtypes = {
                key: types.nptype_from_builtin(types.string_to_builtin(x.dtype))
                for key, x in arguments.items()
            }
            constants = {
                key: self._const(parts[key], x.values.astype(dtypes[key])) for key, x in arguments.items()
            }
            found.append(getattr(self.mb, op)(**constants, name=f"{name}_term{len(found)}"))
        if not found:
            values, parts = encoded.decode().reshape(wanted), {"codes": name}
            if isinstance(encoded.format, Float16) and np.array_equal(values.astype(np.float16), values):
                found = [self._const(name, values.astype(np.float16))]
            elif path in self.package.weights.plain:  # No recipe reaches it.
                found = [self.mb.cast(x=self._const(name, values), dtype="fp16")]
            else:
                raise InputError(
                    f"{path}: Core ML cannot hold it as {encoded.format or 'float32'}, and export rounds "
                    "nothing; use a `coreml-*` recipe"
                )
        self.package.tensors[path] = record.Tensor(path, shape, encoded.format, parts)
        return found

    def _summed(self, weight: Value, apply: Callable[[Any], Any]) -> Any:
        return functools.reduce(lambda a, b: self.mb.add(x=a, y=b), map(apply, self._weight_terms(weight)))

    def _shaped(self, x: Any, shape: tuple[int, ...]) -> Any:
        if x.shape == shape:
            return x
        if not x.shape:
            return self.mb.expand_dims(x=x, axes=list(range(len(shape))))
        return self.mb.reshape(x=x, shape=list(shape)) if shape else self.mb.squeeze(x=x)

    def _weight(self, x: Value, *, path: str) -> Any:
        return self._summed(x, lambda term: term)

    def _input(self, x: Value, *, name: str) -> Any:
        given = self.inputs[name]
        if coremltools().converters.mil.mil.types.is_state(given.sym_type):
            return self.mb.read_state(input=given)
        return self._shaped(self.mb.cast(x=given, dtype="fp16") if x.dtype.kind == "f" else given, x.shape)

    def _linear(self, _: Value, x: Value, matrix: Value) -> Any:
        # The Builder would store a bias of its own for each use.
        zeros = self._const(f"zeros_{matrix.shape[0]}", np.zeros(matrix.shape[0], np.float16))
        if matrix.path is None or not 1 < len(x.shape) < 4:
            return self._summed(matrix, lambda w: self.mb.matmul(x=self[x], y=w, transpose_y=True))
        return self._summed(matrix, lambda w: self.mb.linear(x=self[x], weight=w, bias=zeros))

    def _site(self, path: str, part: str) -> Any:
        """One of a static site's constants."""
        format, state = self.package.weights.site(path)
        self.package.sites[path] = described = record.site(
            path, format, state, path.replace(".", "_") + "_{part}"
        )
        dtype = format.code_dtype if part == "zero_point" else np.float16
        return self._const(described.parts[part], np.asarray(state[part]).astype(dtype)[()])

    def _smoothed(self, _: Value, x: Value, *, path: str) -> Any:
        return self.mb.mul(x=self[x], y=self._site(path, "factors"))

    def _rounded(self, _: Value, x: Value, *, path: str) -> Any:
        grid = {part: self._site(path, part) for part in ("scale", "zero_point")}
        dtype = self.package.weights.site(path)[0].code_dtype.name
        return self.mb.dequantize(input=self.mb.quantize(input=self[x], output_dtype=dtype, **grid), **grid)

    def _embed(self, _: Value, table: Value, ids: Value) -> Any:
        return self._summed(table, lambda w: self.mb.gather(x=w, indices=self[ids], axis=0))

    def _conv(
        self, _: Value, x: Value, weight: Value, *, padding: Any, strides: Any, dilations: Any, groups: int
    ) -> Any:
        settings = {
            "pad_type": "custom",
            "pad": np.ravel(padding),
            "strides": list(strides),
            "dilations": list(dilations),
        }
        return self._summed(weight, lambda w: self.mb.conv(x=self[x], weight=w, groups=groups, **settings))

    def _pool(self, _: Value, x: Value, *, kind: str, window: Any, strides: Any, padding: Any) -> Any:
        pool = self.mb.max_pool if kind == "max" else self.mb.avg_pool
        return pool(
            x=self[x],
            kernel_sizes=list(window),
            strides=list(strides),
            pad_type="custom",
            pad=np.ravel(padding),
        )

    def _layer_norm(self, _: Value, x: Value, weight: Value, bias: Value, *, eps: float) -> Any:
        return self.mb.layer_norm(
            x=self[x], axes=[-1], gamma=self[weight], beta=self[bias], epsilon=np.float16(eps)
        )

    def _gelu(self, _: Value, x: Value, *, approximate: bool = True) -> Any:
        return self.mb.gelu(x=self[x], mode="TANH_APPROXIMATION" if approximate else "EXACT")

    def _log_softmax(self, _: Value, x: Value) -> Any:
        """The sum over a large vocabulary can pass float16's range."""
        mb, wide = self.mb, self.mb.cast(x=self[x], dtype="fp32")
        shifted = mb.sub(x=wide, y=mb.reduce_max(x=wide, axes=[-1], keep_dims=True))
        return mb.sub(x=shifted, y=mb.log(x=mb.reduce_sum(x=mb.exp(x=shifted), axes=[-1], keep_dims=True)))

    def _neg(self, _: Value, x: Value) -> Any:
        found = self[x]
        return self.mb.mul(
            x=found, y=coremltools().converters.mil.mil.types.nptype_from_builtin(found.dtype)(-1)
        )

    def _div(self, result: Value, a: Value, b: Value) -> Any:
        if result.dtype.kind == "f":
            return self._binary("real_div", a, b)
        mb, signs = self.mb, self.mb.mul(x=self.mb.sign(x=self[a]), y=self.mb.sign(x=self[b]))
        return mb.mul(x=signs, y=mb.floor_div(x=mb.abs(x=self[a]), y=mb.abs(x=self[b])))

    def _rem(self, _: Value, a: Value, b: Value) -> Any:
        mb = self.mb
        return mb.mul(x=mb.sign(x=self[a]), y=mb.mod(x=mb.abs(x=self[a]), y=mb.abs(x=self[b])))

    def _select(self, result: Value, where: Value, *cases: Value) -> Any:
        """The Builder takes the result's shape from the two cases alone."""
        yes, no = self._alike(*cases)
        if np.broadcast_shapes(yes.shape, no.shape) != result.shape:
            thin = (1,) * (len(result.shape) - len(no.shape)) + no.shape
            no = self.mb.tile(
                x=self._shaped(no, thin), reps=np.floor_divide(result.shape, thin).astype(np.int32)
            )
        return self.mb.select(cond=self[where], a=yes, b=no)

    def _cast(self, result: Value, x: Value) -> Any:
        return self[x] if _dtype(x) == _dtype(result) else self.mb.cast(x=self[x], dtype=_dtype(result))

    def _reshape(self, result: Value, x: Value, _: Value) -> Any:
        return self._shaped(self[x], result.shape)

    def _broadcast(self, result: Value, x: Value, _: Value) -> Any:
        return self.mb.tile(
            x=self[x], reps=[new // old for new, old in zip(result.shape, x.shape, strict=True)]
        )

    def _transpose(self, _: Value, x: Value, *, order: Any) -> Any:
        return self.mb.transpose(x=self[x], perm=list(order))

    def _concat(self, _: Value, *parts: Value, axis: int) -> Any:
        return self.mb.concat(values=self._alike(*parts), axis=axis)

    def _pad(self, _: Value, x: Value, before: Any, after: Any, value: Value) -> Any:
        """`pad` takes only floats, and is not sure to reach the first axes."""
        found, shape = self[x], list(x.shape)
        for axis, sizes in enumerate(zip(before.array.tolist(), after.array.tolist(), strict=True)):
            ends = [
                [
                    self.mb.tile(
                        x=self._shaped(self[value], (1,) * len(shape)),
                        reps=[*shape[:axis], n, *shape[axis + 1 :]],
                    )
                ]
                if n
                else []
                for n in sizes
            ]
            if any(sizes):
                found = self.mb.concat(values=[*ends[0], found, *ends[1]], axis=axis)
                shape = list(found.shape)
        return found

    def _slice(self, _: Value, x: Value, starts: Any, stops: Any, *, axes: Any, steps: Any) -> Any:
        spans = np.array([[0] * len(x.shape), x.shape, [1] * len(x.shape)], np.int32)
        spans[:, list(axes)] = starts.array, stops.array, steps
        return self.mb.slice_by_index(x=self[x], begin=spans[0], end=spans[1], stride=spans[2])

    def _take(self, _: Value, x: Value, indices: Value, *, axis: int) -> Any:
        return self.mb.gather(x=self[x], indices=self[indices], axis=axis)

    def _gather_nd(self, _: Value, x: Value, indices: Value) -> Any:
        return self.mb.gather_nd(x=self[x], indices=self[indices])

    def _scatter(self, _: Value, x: Value, indices: Value, updates: Value, *, kind: str) -> Any:
        data, new = self._alike(x, updates)
        mode = "update" if kind == "set" else kind
        return self.mb.scatter_nd(data=data, indices=self[indices], updates=new, mode=mode)

    def _top_k(self, _: Value, x: Value, *, count: int) -> Any:
        return self.mb.topk(x=self[x], k=count, axis=-1)[1]

    def _reduce(self, _: Value, x: Value, *, kind: str, axes: Any) -> Any:
        return getattr(self.mb, f"reduce_{kind}")(x=self[x], axes=list(axes))

    def _argmax(self, _: Value, x: Value, *, axis: int) -> Any:
        return self.mb.reduce_argmax(x=self[x], axis=axis)

    def _cumsum(self, _: Value, x: Value, *, axis: int, reverse: bool) -> Any:
        return self.mb.cumsum(x=self[x], axis=axis, reverse=reverse)
