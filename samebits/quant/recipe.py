"""Which format each weight and activation gets."""

import dataclasses
import fnmatch
import re
import typing
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import yaml

from samebits import files, output, schema, yamls
from samebits.errors import InputError, at, suggest
from samebits.quant.format import Format, StateMode

Kind = Literal["linear", "conv", "embedding", "vector"]
"""What a weight is for. Biases, norms and all other small tensors are vectors."""

TiedHead = Literal["float", "shared"]

ALL_KINDS: tuple[Kind, ...] = typing.get_args(Kind)
MATRICES: tuple[Kind, ...] = ("linear", "conv", "embedding")


@dataclasses.dataclass(frozen=True)
class Rule:
    """Gives `format` (None for float) to the weights that `match` names.

    `match` is a path, or a shell pattern in which `*` also crosses dots. A module's path names everything
    inside it. A rule takes only weights of the given `kinds`, unless `match` is a weight's exact path. The
    kinds are `linear`, `conv`, `embedding` and `vector`, which means biases and norms.

    `state` says what training does to scales and tables. `fixed` keeps them as fitted, `learned` and `tuned`
    train them, and `refit` fits them again at each call.
    """

    match: str
    format: Format | None
    state: StateMode | None = None
    kinds: tuple[Kind, ...] = MATRICES

    def __post_init__(self) -> None:
        object.__setattr__(self, "kinds", tuple(self.kinds))
        if not isinstance(self.format, Format | None):
            raise InputError(f"the rule for {self.match!r} needs a Format or None, not {self.format!r}")
        if self.state not in (None, *typing.get_args(StateMode)):
            raise InputError(
                f"state is {self.state!r}; {suggest(str(self.state), typing.get_args(StateMode))}"
            )

    def takes(self, path: str, kind: Kind | None) -> bool:
        return path == self.match or ((kind is None or kind in self.kinds) and matches(self.match, path))

    def to_data(self) -> dict[str, Any]:
        data = schema.plain_fields(self)
        if self.state is None:
            del data["state"]
        if self.kinds == MATRICES:
            del data["kinds"]
        return data

    @classmethod
    def from_data(cls, data: Any) -> "Rule":
        if isinstance(data, Mapping) and data.get("format") in ("none", "float"):
            data = {**data, "format": None}
        return schema.build(cls, data)


RuleLike = Rule | tuple[str, Format | None]


def matches(pattern: str, path: str) -> bool:
    """Whether the pattern fits the path, or any module that contains it."""
    return fnmatch.fnmatchcase(path, pattern) or fnmatch.fnmatchcase(path, f"{pattern}.*")


@dataclasses.dataclass(frozen=True, init=False)
class Recipe:
    """Ordered rules for weights and for activation sites. The first rule that matches wins.

    `frozen` has patterns of weights that do not train, and `folds` names the model's folds to apply. With an
    `adapter_rank`, matrices train as `Q(W + BA)`, through adapters of that rank.

    A rule that gives None to a tied head keeps the head in float32, apart from its quantized table. With
    `tied_head="shared"`, the head uses the table's codes instead, as it does if no rule takes it.
    `target` is where the model is exported to by default. A preset has its own.

    >>> from samebits.quant import NNCFInt
    >>> recipe = Recipe([("*.fc2", None), ("encoder.layers.*", NNCFInt(group_size=64))], frozen=["decoder"])
    >>> len(recipe.rules)
    2
    """

    rules: tuple[Rule, ...] = ()
    activations: tuple[Rule, ...] = ()
    frozen: tuple[str, ...] = ()
    folds: tuple[str, ...] = ()
    adapter_rank: int = 0
    tied_head: TiedHead | None = dataclasses.field(default=None, compare=False)
    target: str | None = dataclasses.field(default=None, compare=False)

    def __init__(
        self,
        rules: Iterable[RuleLike] | Mapping[str, Format | None] = (),
        activations: Iterable[RuleLike] | Mapping[str, Format | None] = (),
        frozen: Iterable[str] = (),
        folds: Iterable[str] = (),
        adapter_rank: int = 0,
        *,
        tied_head: TiedHead | None = None,
        target: str | None = None,
    ) -> None:
        if tied_head not in (None, *typing.get_args(TiedHead)):
            raise InputError(
                f"tied_head is {tied_head!r}; {suggest(str(tied_head), typing.get_args(TiedHead))}"
            )
        object.__setattr__(self, "tied_head", tied_head)
        object.__setattr__(self, "target", target)
        if adapter_rank < 0:
            raise InputError(f"adapter_rank is {adapter_rank}; it must be zero or more")
        object.__setattr__(self, "adapter_rank", adapter_rank)
        for name, given in (("rules", rules), ("activations", activations)):
            items = given.items() if isinstance(given, Mapping) else given
            object.__setattr__(self, name, tuple(r if isinstance(r, Rule) else Rule(*r) for r in items))
        for name, words in (("frozen", frozen), ("folds", folds)):
            object.__setattr__(self, name, (words,) if isinstance(words, str) else tuple(words))

    @classmethod
    def read(cls, path: files.PathLike) -> "Recipe":
        """Reads a YAML or JSON recipe file."""
        data = yamls.read_yaml(Path(path))
        with at(path):
            return schema.build(cls, data)

    def write(self, path: files.PathLike) -> None:
        output.write_whole(
            files.as_path(path, "path"), yaml.safe_dump(self.to_file(), sort_keys=False).encode()
        )

    def to_data(self) -> dict[str, Any]:
        """The fields that recipes are compared by, which a run records."""
        return {f.name: schema.plain(getattr(self, f.name)) for f in dataclasses.fields(self) if f.compare}

    def to_file(self) -> dict[str, Any]:
        """What a recipe file or a manifest holds: also the other fields that are set."""
        return self.to_data() | {key: x for key, x in schema.plain_fields(self).items() if x is not None}


def rule_for(rules: Sequence[Rule], path: str, kind: Kind | None) -> Rule | None:
    """The rule that wins a path: the first that takes it."""
    return next((rule for rule in rules if rule.takes(path, kind)), None)


def assign(rules: Sequence[Rule], kinds: Mapping[str, Kind | None]) -> dict[str, Rule]:
    """The winning rule for each path that has one. A rule that wins nothing is an error."""
    winners = {path: rule for path, kind in kinds.items() if (rule := rule_for(rules, path, kind))}
    used = set(map(id, winners.values()))
    for rule in rules:
        if id(rule) in used:
            continue
        if any(rule.takes(path, kind) for path, kind in kinds.items()):
            remedy = "earlier rules take all that it names, so move it up or remove it"
        elif found := sorted({str(kind) for path, kind in kinds.items() if matches(rule.match, path)}):
            remedy = f"what it names is of kind {', '.join(found)}, so add that to its `kinds`"
        else:
            remedy = f"{suggest(rule.match, kinds)} (`samebits inspect` lists the paths)"
        raise InputError(f"the rule {rule.match!r} matches nothing; {remedy}")
    return winners


def select(patterns: Iterable[str], paths: Iterable[str]) -> set[str]:
    """The paths that any pattern names. A pattern that names none is an error."""
    paths, chosen = list(paths), set()
    for pattern in patterns:
        named = {path for path in paths if matches(pattern, path)}
        if not named:
            raise InputError(f"the pattern {pattern!r} matches no weight; {suggest(pattern, paths)}")
        chosen |= named
    return chosen


def rules_for(formats: Mapping[str, Format | None], state: StateMode | None = None) -> list[Rule]:
    """Few rules that give each path its format. `formats` has to list all of the model's paths."""
    alike: dict[str, list[str]] = {}
    for path in formats:
        alike.setdefault(re.sub(r"(?<=\.)\d+(?=\.)", "*", path), []).append(path)
    rules = []
    for pattern, paths in alike.items():
        if all(formats[path] is None for path in paths):
            continue
        uniform = len({formats[path] for path in paths}) == 1
        if len(paths) > 1 and uniform and sum(matches(pattern, path) for path in formats) == len(paths):
            rules.append(Rule(pattern, formats[paths[0]], state, ALL_KINDS))
        else:
            rules += [Rule(path, formats[path], state) for path in paths if formats[path] is not None]
    return rules
