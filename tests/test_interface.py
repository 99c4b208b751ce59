"""The public names, arguments and flags are those of `interface.txt`. Lines are added there, never removed.

After adding to the interface, run `python -m tests.test_interface > tests/interface.txt`.
"""

import dataclasses
import inspect
from pathlib import Path

import samebits
from samebits.cli.commands import COMMANDS
from samebits.targets import all_targets, dmx

RESULTS = (
    samebits.layers.summary.Summary,
    samebits.layers.summary.WeightSummary,
    samebits.calibration.planning.Plan,
    samebits.targets.verification.Verification,
    samebits.targets.base.Check,
)


def arguments(name, function):
    yield name
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = f" at {index}" if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else ""
        required = parameter.default is parameter.empty and parameter.kind != parameter.VAR_KEYWORD
        yield f"{name}: {parameter.name}{place}{', required' * required}"


def interface():
    for module in (samebits, samebits.quant, samebits.data):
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
        yield from (f"samebits {name}: {field.name}" for field in dataclasses.fields(command))
    yield from (f"preset {name}" for target in all_targets() for name in target.presets)


def test_the_interface_is_the_listed_one():
    listed, present = (
        set(Path(__file__).with_name("interface.txt").read_text().splitlines()),
        set(interface()),
    )
    assert sorted(listed - present) == [], "users' programs rely on these"
    assert sorted(present - listed) == [], "these would have to keep working; list them, or make them private"


if __name__ == "__main__":
    print(*sorted(interface()), sep="\n")
