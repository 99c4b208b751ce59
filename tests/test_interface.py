"""`interface.txt` has the names, arguments and flags that the manual shows. Those have to keep working.

After adding to the interface and to the manual, run `python -m tests.test_interface > tests/interface.txt`.
"""

import dataclasses
import inspect
import re
from pathlib import Path

import samebits
from samebits.calibration.planning.choice import Plan
from samebits.cli.commands import COMMANDS
from samebits.layers.summary import Summary, WeightSummary
from samebits.targets import all_targets, dmx
from samebits.targets.base import Check
from samebits.targets.verification import Verification
from tests.conftest import ROOT

MODULES = (samebits, samebits.quant, samebits.data)
RESULTS = (Summary, WeightSummary, Plan, Verification, Check)
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def flags_of(command):
    for field in dataclasses.fields(command):
        yield from flags_of(field.default) if dataclasses.is_dataclass(field.default) else [field]


def arguments(name, function):
    yield name
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = f" at {index}" if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else ""
        required = parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD
        yield f"{name}: {parameter.name}{place}{', required' * required}"


def interface():
    for module in MODULES:
        for name in module.__all__:
            value, full = getattr(module, name), f"{module.__name__}.{name}"
            takes_arguments = inspect.isfunction(value) or dataclasses.is_dataclass(value)
            yield from arguments(full, value) if takes_arguments else [full]
    yield from arguments("samebits.targets.dmx.fetch_states", dmx.fetch_states)
    for name, method in vars(samebits.quant.Format).items():
        if inspect.isfunction(method):
            yield from arguments(f"Format.{name}", method)
    for result in RESULTS:
        yield from (f"{result.__name__}.{field.name}" for field in dataclasses.fields(result))
    for name, command in COMMANDS.items():
        yield from (f"samebits {name}: {field.name}" for field in flags_of(command))
    yield from (f"preset {name}" for target in all_targets() for name in target.presets)


def shown():
    """The lines whose names are all in the manual's code, in its examples or in a public function's help."""
    texts = [path.read_text() for path in (ROOT / "examples").iterdir() if path.is_file()]
    texts += [code for page in PAGES for code in re.findall(r"(?s)```.*?```|`[^`]*`", page.read_text())]
    # The manual sends its reader to `help()` for the functions' arguments.
    texts += [getattr(m, n).__doc__ for m in MODULES for n in m.__all__ if inspect.isfunction(getattr(m, n))]
    words = set(re.findall(r"\w+", text := "\n".join(texts))) | set(
        re.findall(r"\w+", text.replace("--", " ").replace("-", "_"))
    )
    for line in interface():
        owner, _, part = line.partition(": ")
        names = {re.split("[. ]", owner)[-1].replace("-", "_"), *re.findall(r"^\w+", part)} - {"self"}
        if names <= words or line.startswith("preset "):  # The reference lists every preset.
            yield line


def test_the_list_has_the_names_that_the_manual_shows_and_no_others():
    listed = set(Path(__file__).with_name("interface.txt").read_text().splitlines())
    assert sorted(listed - set(interface())) == [], "users' programs rely on these"
    assert sorted(listed - set(shown())) == [], "the manual no longer shows these"
    assert sorted(set(shown()) - listed) == [], "these have to keep working from now on; list them"


if __name__ == "__main__":
    print(*sorted(shown()), sep="\n")
