"""Results, on standard output."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from samebits.api.inspect import Summary
from samebits.api.verify import Verification
from samebits.calibration.planning import Plan

_PERCENTAGES = ("wer", "top1_agreement")


def _table(rows: Sequence[Sequence[str]]) -> None:
    """Plain columns that are never cut short, so that they can be piped."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def summary(model: Summary) -> None:
    rows = [["weight", "shape", "format", "bits", ""]]
    for weight in model.weights:
        shape, bits = " x ".join(map(str, weight.shape)), f"{weight.bits / weight.size:.2f}"
        rows.append([weight.path, shape, str(weight.format or "float32"), bits, "frozen" * weight.frozen])
    _table(rows)
    if model.activations:
        print()
        _table(
            [("activation", "format"), *((path, str(format)) for path, format in model.activations.items())]
        )
    print(f"\ntotal: {model.parameters:,} parameters, {model.bytes / 1e6:.2f} MB ({model.bytes:,} bytes)")
    encoder = sum(weight.bits for weight in model.weights if weight.path.startswith("encoder.")) // 8
    if 0 < encoder < model.bytes:
        print(f"encoder alone: {encoder / 1e6:.2f} MB")


def plan(result: Plan) -> None:
    _table([("weights", "format"), *((rule.match, str(rule.format)) for rule in result.recipe.rules)])
    print(f"\n{result.bytes / 1e6:.2f} MB; estimated distance from the float model: {result.distance:.3g}")


def verification(result: Verification) -> None:
    marks = {True: "ok", False: "FAILED", None: "note"}
    _table([(marks[check.passed], check.name, check.detail) for check in result.checks])
    print("verified" if result.passed else "verification failed")


def _number(name: str, value: Any) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:.1%}" if name in _PERCENTAGES else f"{value:.4g}"


def metrics(scores: Mapping[str, Any], *, as_json: bool) -> None:
    if as_json:  # JSON has no NaN.
        print(
            json.dumps(
                {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in scores.items()}
            )
        )
    else:
        _table([(name, _number(name, value)) for name, value in scores.items()])


def side_by_side(columns: Mapping[str, Mapping[str, Any]]) -> None:
    labels = {"kl": "KL per token", "wer": "WER", "megabytes": "encoder, MB", "runtime": "measured in"}
    print()
    _table(
        [
            ["", *columns],
            *([label, *(_number(key, c[key]) for c in columns.values())] for key, label in labels.items()),
        ]
    )
