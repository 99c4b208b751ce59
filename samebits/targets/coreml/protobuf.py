"""`model.mlmodel`, the protobuf inside an `.mlpackage`."""

import logging
import math
from types import ModuleType
from typing import Any

import numpy as np

from samebits.errors import InputError, require
from samebits.quant.format import Shape
from samebits.quant.packing import packed_size
from samebits.targets.coreml import blobs
from samebits.targets.coreml.program import Constant, Function, MILProgram, Op, Var

_FIELDS = {
    "bool": "bools",
    "string": "strings",
    "fp32": "floats",
    "fp64": "doubles",
    "int16": "ints",
    "uint16": "ints",
    "int32": "ints",
    "int64": "longInts",
    "uint64": "longInts",
}
"""Where a literal's values go. All other dtypes are packed into `bytes`."""


def coremltools() -> ModuleType:
    """The package, without its warnings on import about frameworks and macOS libraries that we do not use."""
    logger = logging.getLogger("coremltools")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        return require("coremltools", "coreml")
    finally:
        logger.setLevel(level)


class ProgramProto:
    """Parses a model. `render` gives the same bytes if nothing was edited, and is deterministic otherwise."""

    def __init__(self, data: bytes) -> None:
        proto = coremltools().proto
        self._data, self._mil = data, proto.MIL_pb2
        self._codes = {d: self._mil.DataType.Value(d.replace("fp", "float").upper()) for d in blobs.DTYPES}
        self._dtypes = {code: dtype for dtype, code in self._codes.items()}
        try:
            self._model = proto.Model_pb2.Model.FromString(data)
        except require("google.protobuf.message", "coreml").DecodeError:
            raise InputError("is not a Core ML model, or is truncated; copy the file again") from None
        functions = self._model.mlProgram.functions
        if not functions:
            raise InputError(f"holds a {self._model.WhichOneof('Type')} model, not an ML Program")
        self.metadata = dict(self._model.description.metadata.userDefined)
        self.program = MILProgram({name: self._read_function(name) for name in sorted(functions)})

    def render(self) -> bytes:
        model = type(self._model)()
        model.CopyFrom(self._model)
        for name, function in self.program.functions.items():
            operations = _block(model, name).operations
            del operations[:]
            for op in function.ops:
                self._write_op(operations.add(), op)
        data = model.SerializeToString(deterministic=True)
        return self._data if data == self._model.SerializeToString(deterministic=True) else data

    def _read_function(self, name: str) -> Function:
        block = _block(self._model, name)
        inputs = [self._read_var(var) for var in self._model.mlProgram.functions[name].inputs]
        return Function(name, inputs, [self._read_op(op) for op in block.operations], list(block.outputs))

    def _read_op(self, message: Any) -> Op:
        if message.blocks or not (message.outputs or message.type == "write_state"):
            raise InputError(f"has a {message.type} op; no supported model has control flow")
        inputs = {
            key: tuple(a.name or self._read_value(a.value) for a in message.inputs[key].arguments)
            for key in sorted(message.inputs)
        }
        attributes = {key: self._read_value(message.attributes[key]) for key in sorted(message.attributes)}
        outputs = tuple(map(self._read_var, message.outputs))
        name = outputs[0].name if outputs else message.type
        if not all(inputs.values()) or (message.type == "const" and "val" not in attributes):
            raise InputError(f"{name} lacks an argument; the file is damaged")
        name = str(attributes.pop("name").array()) if "name" in attributes else name
        return Op(message.type, name, outputs, inputs, attributes, message)

    def _read_var(self, message: Any) -> Var:
        if message.type.HasField("stateType"):
            return Var(message.name, *self._read_type(message.type.stateType.wrappedType), is_state=True)
        return Var(message.name, *self._read_type(message.type))

    def _read_type(self, message: Any) -> tuple[str, Shape]:
        tensor = message.tensorType
        if tensor.dataType not in self._dtypes or not all(d.HasField("constant") for d in tensor.dimensions):
            raise InputError("has flexible shapes or a data type that no supported model has")
        return self._dtypes[tensor.dataType], tuple(d.constant.size for d in tensor.dimensions)

    def _read_value(self, message: Any) -> Constant:
        dtype, shape = self._read_type(message.type)
        if message.HasField("blobFileValue"):
            blobs.check_path(message.blobFileValue.fileName)
            return Constant(dtype, shape, offset=message.blobFileValue.offset)
        tensor, count = message.immediateValue.tensor, math.prod(shape)
        field = tensor.WhichOneof("value") or "bytes"
        values = getattr(tensor, field).values
        if len(values) != (packed_size(count, blobs.bits_of(dtype)) if field == "bytes" else count):
            raise InputError(f"a {dtype} {list(shape)} literal has {len(values)} values; the file is damaged")
        if field == "bytes":
            return Constant(dtype, shape, blobs.from_bytes(np.frombuffer(values, np.uint8), dtype, shape))
        return Constant(dtype, shape, np.array(list(values), blobs.numpy_dtype(dtype)).reshape(shape))

    def _write_op(self, message: Any, op: Op) -> None:
        if op.source is None:
            self._write_value(message.attributes["name"], Constant("string", (), np.array(op.name)))
        else:
            message.CopyFrom(op.source)
        message.type = op.kind
        for key in set(message.attributes) - {"name", *op.attributes}:
            del message.attributes[key]
        message.ClearField("outputs")
        for var in op.outputs:
            self._write_type(message.outputs.add(name=var.name).type, var.dtype, var.shape)
        message.ClearField("inputs")
        for key, arguments in op.inputs.items():
            for argument in arguments:
                binding = message.inputs[key].arguments.add()
                if isinstance(argument, str):
                    binding.name = argument
                else:
                    self._write_value(binding.value, argument)
        for key, constant in op.attributes.items():
            self._write_value(message.attributes[key], constant)

    def _write_type(self, message: Any, dtype: str, shape: Shape) -> None:
        tensor = message.tensorType
        tensor.dataType, tensor.rank = self._codes[dtype], len(shape)
        for size in shape:
            tensor.dimensions.add().constant.size = size

    def _write_value(self, message: Any, constant: Constant) -> None:
        message.Clear()
        self._write_type(message.type, constant.dtype, constant.shape)
        if constant.offset is not None:
            message.blobFileValue.fileName, message.blobFileValue.offset = blobs.PATH, constant.offset
            return
        field = getattr(message.immediateValue.tensor, _FIELDS.get(constant.dtype, "bytes"))
        field.SetInParent()
        if constant.dtype in _FIELDS:
            field.values.extend(constant.array().ravel().tolist())
        else:
            field.values = blobs.to_bytes(constant.array(), constant.dtype).tobytes()


def _block(model: Any, name: str) -> Any:
    function = model.mlProgram.functions[name]
    return function.block_specializations[function.opset]
