"""`model.mil`, the text of a compiled program: one statement to a line."""

import functools
import json
import math
import re
from typing import Any

import numpy as np

from samebits.errors import InputError
from samebits.quant.format import Shape
from samebits.targets.coreml import blobs
from samebits.targets.coreml.program import Argument, Constant, Function, MILProgram, Op, Var

_TYPE = r"(?:tensor<(\w+), *\[([\d, ]*)\]>|(\w+))"
_STRING = r'"(?:[^"\\]|\\.)*"'
_HEADER = re.compile(r"\ufeff?\s*program\((\d+\.\d+)\)")
_FUNCTION = re.compile(r"\s*func (\w+)<\w+>\(([^()]*)\).*\{\s*")
_RETURN = re.compile(r"\s*\} -> \(([\w, ]*)\);\s*")
_VAR = re.compile(rf"\s*{_TYPE} (\w+),?")
_CALL = re.compile(r" = (\w+)\(")
_KEY = re.compile(r"(?:, *)?(\w+) = ")
_NAME = re.compile(r"\w+")
_BLOB = r'BLOBFILE\(path = [^()]+\("([^"]*)"\), offset = [^()]+\((\d+)\)\)'
_VALUE = re.compile(rf'{_TYPE}\((?:{_BLOB}|((?:{_STRING}|[^()"])*))\)')
_ITEM = re.compile(rf'{_STRING}|[^\s,\[\]"]+')


class ProgramText:
    """Parses a program. `render` gives the same text again, except for statements that were edited."""

    def __init__(self, text: str) -> None:
        header = _HEADER.match(text)
        if header is None:
            raise InputError("is not the text of an ML Program, which starts with `program(1.3)`")
        self._plain_scalars = header[1] != "1.0"
        self._parts: list[str | Function] = []
        self.program = MILProgram({})
        opening: tuple[str, list[Var]] | None = None
        ops: list[Op] = []
        blank = ""
        for number, line in enumerate(re.findall(r"[^\r\n]*(?:\r*\n|\r)|[^\r\n]+", text), start=1):
            try:
                if opening is None:
                    opening, ops = _parse_opening(line), []
                    self._parts.append(line)
                elif closing := _RETURN.fullmatch(line):
                    function = Function(*opening, ops, _NAME.findall(closing[1]))
                    self.program.functions[function.name], opening = function, None
                    self._parts += [function, blank + line]
                elif line.strip():
                    ops.append(_parse_statement(blank + line))
                blank = blank + line if opening and not line.strip() else ""
            except InputError as error:
                raise InputError(f"line {number}: {error}") from None
            except (ValueError, OverflowError, KeyError):
                raise InputError(
                    f"line {number}: cannot read `{line.strip()[:80]}`; the file is damaged, or the program "
                    "has flexible shapes, state or control flow, which no supported model has"
                ) from None
        if opening is not None or not self.program.functions or not text.rstrip().endswith("}"):
            raise InputError("is truncated: the program does not end; copy the file again")

    def render(self) -> str:
        lines: list[str] = []
        for part in self._parts:
            if isinstance(part, str):
                lines.append(part)
                continue
            model = next((op.source for op in part.ops if op.source), "\n")
            indent = re.split(r"[\r\n]", model[: -len(model.lstrip())])[-1]
            end = model[len(model.rstrip()) :]
            lines += [self._line(op, indent, end) for op in part.ops]
        return "".join(lines)

    def _line(self, op: Op, indent: str, end: str) -> str:
        statement = self._statement(op)
        # The second comparison keeps a statement that only spells the same thing in another way.
        if op.source and (
            statement == op.source.strip() or statement == self._statement(_parse_statement(op.source))
        ):
            return op.source
        return indent + statement + end

    def _statement(self, op: Op) -> str:
        outputs = ", ".join(f"{self._type(var.dtype, var.shape)} {var.name}" for var in op.outputs)
        inputs = ", ".join(f"{key} = {self._arguments(arguments)}" for key, arguments in op.inputs.items())
        attributes = {key: self._value(value) for key, value in op.attributes.items()}
        attributes["name"] = f"{self._type('string', ())}({json.dumps(op.name)})"
        listed = ", ".join(f"{key} = {value}" for key, value in sorted(attributes.items()))
        return f"{outputs} = {op.kind}({inputs})[{listed}];"

    def _arguments(self, arguments: tuple[Argument, ...]) -> str:
        listed = ", ".join(a if isinstance(a, str) else self._value(a) for a in arguments)
        return listed if len(arguments) == 1 else f"({listed})"

    def _type(self, dtype: str, shape: Shape) -> str:
        return dtype if self._plain_scalars and not shape else f"tensor<{dtype}, {list(shape)}>"

    def _value(self, constant: Constant) -> str:
        if constant.offset is None:
            body = _format(constant.array().tolist())
        else:
            path, offset = self._type("string", ()), self._type("uint64", ())
            body = f'BLOBFILE(path = {path}("{blobs.PATH}"), offset = {offset}({constant.offset}))'
        return f"{self._type(constant.dtype, constant.shape)}({body})"


def _format(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_format, value))}]"
    if isinstance(value, float):
        return re.sub(r"\.?0*p", "p", value.hex())
    return json.dumps(value)


def _match(pattern: re.Pattern[str], line: str, start: int) -> re.Match[str]:
    if (match := pattern.match(line, start)) is None:
        raise ValueError(line)
    return match


def _parse_opening(line: str) -> tuple[str, list[Var]] | None:
    if not line.lstrip().startswith("func "):
        return None
    opening = _match(_FUNCTION, line, 0)
    inputs, end = _parse_vars(opening[2])
    if end != len(opening[2]):
        raise ValueError(line)
    return opening[1], inputs


def _parse_vars(text: str) -> tuple[list[Var], int]:
    found, end = [], 0
    while match := _VAR.match(text, end):
        found.append(Var(match[4], *_parse_type(match[1] or match[3], match[2])))
        end = match.end()
    return found, end


def _parse_statement(line: str) -> Op:
    outputs, end = _parse_vars(line)
    call = _match(_CALL, line, end)
    inputs, end = _parse_pairs(line, call.end(), ")")
    listed, end = _parse_pairs(line, end + 1, "]") if line.startswith("[", end) else ({}, end)
    attributes = {key: values[0] for key, values in listed.items() if isinstance(values[0], Constant)}
    if not outputs or len(attributes) != len(listed) or line[end:].strip() != ";":
        raise ValueError(line)
    if call[1] == "const" and "val" not in attributes:
        raise ValueError(line)
    name = str(attributes.pop("name").array()) if "name" in attributes else outputs[0].name
    return Op(call[1], name, tuple(outputs), inputs, attributes, line)


def _parse_pairs(line: str, end: int, closer: str) -> tuple[dict[str, tuple[Argument, ...]], int]:
    pairs = {}
    while not line.startswith(closer, end):
        key = _match(_KEY, line, end)
        is_list = line.startswith("(", key.end())
        argument, end = _parse_argument(line, key.end() + is_list)
        arguments = [argument]
        while is_list and line.startswith(", ", end):
            argument, end = _parse_argument(line, end + 2)
            arguments.append(argument)
        if is_list and not line.startswith(")", end):
            raise ValueError(line)
        pairs[key[1]], end = tuple(arguments), end + is_list
    return pairs, end + 1


def _parse_argument(line: str, start: int) -> tuple[Argument, int]:
    value = _VALUE.match(line, start)
    if value is None:
        name = _match(_NAME, line, start)
        return name[0], name.end()
    dtype, shape = _parse_type(value[1] or value[3], value[2])
    if value[4] is None:
        return Constant(dtype, shape, _parse_literal(dtype, shape, value[6])), value.end()
    blobs.check_path(value[4])
    return Constant(dtype, shape, offset=int(value[5])), value.end()


@functools.lru_cache(maxsize=1024)
def _parse_type(dtype: str, dimensions: str | None) -> tuple[str, Shape]:
    if dtype not in blobs.DTYPES:
        raise ValueError(dtype)
    return dtype, tuple(map(int, dimensions.split(","))) if dimensions else ()


@functools.lru_cache(maxsize=1024)
def _parse_literal(dtype: str, shape: Shape, body: str) -> np.ndarray:
    items = [_parse_item(dtype, item) for item in _ITEM.findall(body)]
    if len(items) != math.prod(shape):
        raise ValueError(body)
    with np.errstate(over="ignore"):
        values = np.array(items, blobs.numpy_dtype(dtype)).reshape(shape)
    values.flags.writeable = False  # The cache hands the same array to many constants.
    return values


def _parse_item(dtype: str, item: str) -> Any:
    if dtype.startswith("fp"):
        return float.fromhex(item) if "x" in item else float(item)
    if dtype == "bool":
        return {"true": True, "false": False}[item]
    return json.loads(item) if dtype == "string" else int(item)
