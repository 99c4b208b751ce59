"""An ML Program in memory, whether it came from `model.mil` or from a package's protobuf."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from samebits.errors import InputError
from samebits.quant.format import Shape
from samebits.targets.coreml.blobs import BlobFile, numpy_dtype

Data = np.ndarray | Callable[[], np.ndarray]


class Var(NamedTuple):
    name: str
    dtype: str
    """As the program spells it: `fp16`, `int32`, `uint4`, `bool`, `string`."""
    shape: Shape
    is_state: bool = False
    """An input that the function reads with `read_state`, and changes with `write_state`."""


@dataclasses.dataclass(eq=False)
class Constant:
    """A literal, or a reference to the blob at `offset` in the weight file.

    Sub-byte values are handled unpacked, one to a `uint8` or `int8`.
    """

    dtype: str
    shape: Shape
    data: Data | None = None
    """The values, unless they are still those of the blob."""
    offset: int | None = None
    file: BlobFile | None = None
    was_resized: bool = False
    """Whether it may have another size than it was read with, and so belong in another place."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def has_values(self) -> bool:
        """False for a blob of a program that came without its weight file, until it is `set`."""
        return self.data is not None or self.file is not None

    def array(self) -> np.ndarray:
        """The values in their stored dtype. They may be a read-only view of the file."""
        if self.data is None:
            if self.file is None or self.offset is None:
                raise InputError(
                    "the program has no weights/weight.bin; without one it only serves as --like"
                )
            return self.file.read(self.offset, self.dtype, self.shape)
        values = np.asarray(self.data() if callable(self.data) else self.data)
        if self.dtype != "string" and values.dtype != numpy_dtype(self.dtype):
            raise AssertionError(f"a {self.dtype} constant was given {values.dtype} values")
        return values

    def set(self, data: Data, dtype: str | None = None) -> None:
        """Gives new values, of any shape, to this reference alone.

        A function is called when the values are needed, so that a large model is never held whole; the
        shape then follows on saving.
        """
        self.was_resized |= callable(data) or data.size != self.size
        self.data, self.dtype = data, dtype or self.dtype
        if not callable(data):
            self.shape = data.shape


Argument = str | Constant
"""The name of a variable, or a constant that stands in the statement itself."""


@dataclasses.dataclass(eq=False)
class Op:
    kind: str
    name: str
    outputs: tuple[Var, ...]
    inputs: dict[str, tuple[Argument, ...]]
    """Only parameters such as `concat`'s `values` have more than one argument."""
    attributes: dict[str, Constant] = dataclasses.field(default_factory=dict)
    """A `const` holds its value here, as `val`."""
    source: Any = None
    """The line or message that it was read from, which is written again if the op has not changed."""

    @property
    def output(self) -> Var:
        return self.outputs[0]

    def variables(self) -> list[str]:
        """The names that it reads."""
        return [a for arguments in self.inputs.values() for a in arguments if isinstance(a, str)]

    def constants(self) -> list[Constant]:
        """The constants that stand in the statement."""
        inline = [a for arguments in self.inputs.values() for a in arguments if isinstance(a, Constant)]
        return [*inline, *self.attributes.values()]


class Use(NamedTuple):
    """An argument of an op, usually one that is a weight."""

    op: Op
    parameter: str

    @property
    def argument(self) -> Argument:
        return self.op.inputs[self.parameter][0]


def const_op(name: str, constant: Constant) -> Op:
    return Op("const", name, (Var(name, constant.dtype, constant.shape),), {}, {"val": constant})


class Function:
    """Ops in the order in which they run. Change the graph through `insert` and `rewire`."""

    def __init__(self, name: str, inputs: list[Var], ops: list[Op], outputs: list[str]) -> None:
        self.name, self.inputs, self.ops, self.outputs = name, inputs, ops, outputs
        self.vars = {var.name: var for var in inputs}
        self._producers: dict[str, Op] = {}
        self._consumers: dict[str, list[Op]] = {}
        for op in ops:
            self._index(op)
        if unknown := [name for name in outputs if name not in self.vars]:
            raise InputError(f"the function {self.name} returns {unknown[0]}, which it never defines")

    def _index(self, op: Op) -> None:
        for name in dict.fromkeys(op.variables()):
            if name not in self.vars:
                raise InputError(f"{op.name} in the function {self.name} reads {name}, which is not defined")
            self._consumers.setdefault(name, []).append(op)
        for var in op.outputs:
            self.vars[var.name], self._producers[var.name] = var, op

    def producer(self, argument: Argument) -> Op | None:
        """The op that defines a variable; None for an input or a literal."""
        return self._producers.get(argument) if isinstance(argument, str) else None

    def source(self, use: Use) -> Op | None:
        """The op whose result is that argument."""
        return self.producer(use.argument)

    def consumers(self, name: str) -> list[Op]:
        return list(self._consumers.get(name, ()))

    def constant(self, op: Op, parameter: str) -> Constant | None:
        """The op's argument, if that is a literal or the result of a `const`."""
        if parameter not in op.inputs:
            return op.attributes.get(parameter)
        argument = op.inputs[parameter][0]
        if isinstance(argument, Constant):
            return argument
        source = self.producer(argument)
        return source.attributes.get("val") if source is not None and source.kind == "const" else None

    def free_name(self, stem: str) -> str:
        names = (f"{stem}_{number}" if number else stem for number in range(len(self.vars) + 1))
        return next(name for name in names if name not in self.vars)

    def insert(self, op: Op, before: Op) -> None:
        self._index(op)
        self.ops.insert(self.ops.index(before), op)

    def rewire(self, op: Op, parameter: str, name: str) -> None:
        """Makes the op read another variable."""
        for old in set(op.variables()):
            self._consumers[old].remove(op)
        op.inputs[parameter] = (name,)
        self._index(op)

    def unshare(self, op: Op, parameter: str) -> Op:
        """The `const` or `constexpr` behind an argument, copied first if anything else reads it too."""
        source = self.producer(op.inputs[parameter][0])
        assert source is not None
        name = source.output.name
        if sum(reader.variables().count(name) for reader in self.consumers(name)) == 1:
            return source
        name = self.free_name(name)
        inputs = {
            key: tuple(a if isinstance(a, str) else dataclasses.replace(a) for a in arguments)
            for key, arguments in source.inputs.items()
        }
        attributes = {key: dataclasses.replace(value) for key, value in source.attributes.items()}
        copy = Op(source.kind, name, (source.output._replace(name=name),), inputs, attributes)
        self.insert(copy, before=op)
        self.rewire(op, parameter, name)
        return copy


@dataclasses.dataclass
class MILProgram:
    functions: dict[str, Function]

    def constants(self) -> Iterator[tuple[Op, Constant]]:
        for function in self.functions.values():
            for op in function.ops:
                for constant in op.constants():
                    yield op, constant
