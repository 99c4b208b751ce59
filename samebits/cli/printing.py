"""Results, on standard output."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from samebits.output import text_table

if TYPE_CHECKING:
    from samebits.calibration.planning.choice import Plan
    from samebits.cli.quantize import Outcome
    from samebits.targets.verification import Verification

_PERCENTAGES = ("wer", "top1_agreement", "punctuation_kept", "segments_kept")


def _table(rows: Sequence[Sequence[str]]) -> None:
    print(text_table(rows))


def plan(result: "Plan") -> None:
    _table([("weights", "format"), *((rule.match, str(rule.format)) for rule in result.recipe.rules)])
    print(f"\n{result.bytes / 1e6:.2f} MB; estimated distance from the float model: {result.distance:.3g}")


def verification(result: "Verification") -> None:
    marks = {True: "ok", False: "FAILED", None: "note"}
    _table([(marks[check.passed], check.name, check.detail) for check in result.checks])
    print("verified" if result.passed else "verification failed")


def outcome(result: "Outcome") -> None:
    verification(result.verification)
    score = "KL" if result.score == "kl" else "Error"
    rows = [
        ("Size", f"{result.bytes_before / 1e6:.1f} MB before, {result.bytes_after / 1e6:.1f} MB after"),
        (score, f"{result.calibrated:.3g}, where plain rounding has {result.plain:.3g}"),
        ("", f"on {result.scored_on}, held out from calibration"),
    ]
    if result.runaways:
        own, in_float, total = result.runaways
        rows.append(("Loops", f"{own} in {total}, where the float model has {in_float}"))
    if result.verification.passed:
        rows.append(("Run it", result.client))
    print()
    _table(rows)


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
