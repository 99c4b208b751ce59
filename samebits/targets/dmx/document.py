"""The YAML of a d-Matrix config. Its tags stay data, and every key remembers its line."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import yaml

from samebits import yamls

_TAGS = ("!Format", "!Sparseness", "!ApproximationFunction", "!DmxModule")
_TELLTALE = re.compile(
    r"""^[^#\n]*(!Format\b|(_gm\.[\w.]{1,200}|\bweight_format|\b(in|out)put_formats)["']? *:)""", re.MULTILINE
)


@dataclasses.dataclass(frozen=True)
class Tagged:
    tag: str
    text: str
    line: int = dataclasses.field(default=0, compare=False)


class Table(dict[Any, Any]):
    lines: dict[Any, int]


class _Loader(yamls.YamlLoader):
    def table(self, node: yaml.MappingNode) -> Table:
        table = Table(self.construct_mapping(node, deep=True))
        table.lines = {self.construct_object(key): key.start_mark.line + 1 for key, _ in node.value}
        return table

    def tagged(self, node: yaml.ScalarNode) -> Tagged:
        return Tagged(node.tag, self.construct_scalar(node), node.start_mark.line + 1)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.table)
for _tag in _TAGS:
    _Loader.add_constructor(_tag, _Loader.tagged)
_Dumper.add_representer(yamls.Key, lambda dumper, key: dumper.represent_str(str(key)))
_Dumper.add_representer(Table, _Dumper.represent_dict)
_Dumper.add_representer(Tagged, lambda dumper, value: dumper.represent_scalar(value.tag, value.text))


def is_config(path: Path) -> bool:
    """Whether a YAML file is meant as a d-Matrix config, well formed or not."""
    with path.open("rb") as file:
        start = file.read(1 << 16)
    return bool(_TELLTALE.search(start.decode(json.detect_encoding(start), errors="replace")))


def read(path: Path) -> Any:
    return yamls.read_yaml(path, _Loader)


def write(path: Path, document: dict[str, Any]) -> None:
    path.write_bytes(yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=1 << 20, encoding="utf-8"))
