"""Reading YAML as people type it, within limits."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import yaml

from samebits import schema
from samebits.errors import InputError
from samebits.files import read_text

MAX_YAML_BYTES = 16 << 20
MAX_YAML_NODES = 1_000_000


class Key(str):
    """A key of a YAML mapping, which remembers where it stood."""

    line: int


class YamlLoader(yaml.SafeLoader):
    """The safe loader with the scalars of YAML 1.2, and in which a repeated key is an error.

    So `1e-4` is a number, `010` is ten, and `no`, the code of Norwegian, is text.
    """

    def resolve(self, kind: type[yaml.Node], value: str, implicit: tuple[bool, bool]) -> str:
        if kind is yaml.ScalarNode and implicit[0]:
            if re.fullmatch(r"(?i)yes|no|on|off|[-+]?\d[\d_.]*:[\d_:.]+|\d{4}-\d\d?-\d\d?.*", value):
                return "tag:yaml.org,2002:str"
            if re.fullmatch(schema.THOUSANDS, value):  # A number is still read from it, where it is no count.
                return "tag:yaml.org,2002:str"
            if re.fullmatch(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)[eE][-+]?[0-9]+", value):
                return "tag:yaml.org,2002:float"
            if re.fullmatch(r"[-+]?[0-9]+", value):
                return "tag:yaml.org,2002:int"
        return super().resolve(kind, value, implicit)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            if node.tag == "tag:yaml.org,2002:int" and re.fullmatch(r"[-+]?0[0-9_]+", str(node.value)):
                return int(node.value)
            return super().construct_object(node, deep)
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
            # PyYAML lets these out when a value does not fit its tag.
            _refuse(f"the value is not a valid {node.tag.rpartition(':')[2]}", node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        lines: dict[str, int] = {}
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if isinstance(key, yaml.ScalarNode):
                if key.value in lines:
                    _refuse(f"{key.value!r} is given twice", key)
                lines[key.value] = key.start_mark.line + 1
        mapping = {}
        for name, value in super().construct_mapping(node, deep).items():
            if isinstance(name, str) and name in lines:
                name = Key(name)
                name.line = lines[name]
            mapping[name] = value
        return mapping


def _refuse(problem: str, node: yaml.Node) -> NoReturn:
    raise yaml.MarkedYAMLError(None, None, problem, node.start_mark) from None


def parse_yaml(text: str, place: object, loader: type[YamlLoader] = YamlLoader) -> Any:
    """One YAML or JSON document. Aliases may not expand it past `MAX_YAML_NODES`."""
    if len(text) > MAX_YAML_BYTES:
        raise InputError(f"{place}: is larger than the {MAX_YAML_BYTES >> 20} MB allowed for YAML")
    if "\t" in text:
        with suppress(ValueError, RecursionError):
            json.loads(text)
            text = text.replace("\t", " ")  # JSON may be indented with tabs, which PyYAML refuses.
    try:
        parser = loader(text)
        root = parser.get_single_node()
        if root is None:
            return None
        if _expanded_size(root, {}) > MAX_YAML_NODES:
            raise InputError(f"{place}: its aliases expand to more than {MAX_YAML_NODES:,} values")
        return parser.construct_document(root)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        remedy = _yaml_remedy(text.split("\n")[:line])
        raise InputError(f"{place}, line {line}: is not valid YAML ({error.problem}){remedy}") from None
    except RecursionError:
        raise InputError(f"{place}: the YAML is nested too deeply, or contains itself") from None
    except InputError:
        raise
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise InputError(f"{place}: is not valid YAML ({str(error).splitlines()[0]})") from None


def _yaml_remedy(lines: list[str]) -> str:
    """For faults that are hard to see, given the lines up to the one at which the parser stopped."""
    if "\t" in lines[-1]:
        return "; use spaces in place of tabs"
    if re.search(r"(:|^ *-|^) +\*[^\w\s]|[\[,] *\*\.", lines[-1]):
        return "; put a pattern that begins with * in quotes"
    for number, line in enumerate(lines, start=1):
        if "\N{NO-BREAK SPACE}" in line.partition("#")[0]:
            return f"; line {number} has a no-break space, so type a plain one there"
        if line.lstrip().startswith("//"):
            return f"; begin the comment on line {number} with #, not //"
    return ""


def _expanded_size(node: yaml.Node, sizes: dict[int, int]) -> int:
    if isinstance(node, yaml.ScalarNode):
        return 1
    if id(node) not in sizes:
        children = [n for pair in node.value for n in pair] if node.id == "mapping" else node.value  # type: ignore[attr-defined]
        sizes[id(node)] = 1 + sum(_expanded_size(child, sizes) for child in children)
    return sizes[id(node)]


def read_yaml(path: Path, loader: type[YamlLoader] = YamlLoader) -> Any:
    return parse_yaml(read_text(path, MAX_YAML_BYTES), path, loader)
