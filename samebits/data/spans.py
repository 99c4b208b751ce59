"""The part of a recording that a row names, by an offset and a duration or by a start and an end.

A row names a part with the columns `offset` or `start`, and `duration`, `end` or `stop`. Times are seconds or
`1:02:03.5`, unless the name has a unit, as `start_ms` does. A part of a WAV, AIFF or FLAC file is read by
seeking. Other formats are decoded from their start, so convert long recordings.
"""

import math
import re
from collections.abc import Mapping
from typing import Any

from samebits.errors import InputError

Span = tuple[float, float | None]
"""An offset and a duration in seconds. Without a duration, it goes on to the end."""

_COLUMN = re.compile(
    r"(?:segment|seg|audio|time)?(?P<role>offset|start|begin|end|stop|duration)(?:time|ts)?(?:in)?"
    r"(?P<unit>|s|secs?|seconds?|ms|msecs?|millis(?:econds?)?|samples?|frames?)"
)
_ROLES = {"offset": "start", "begin": "start", "stop": "end"}
_CLOCK = re.compile(r"\s*(?:(\d+):)?(\d+):(\d\d(?:[.,]\d+)?)\s*")
_LONGEST_SECONDS = 1e9
_ROUNDING = 0.05


def is_time(key: str) -> bool:
    """Whether a column of this `column_key` holds a time."""
    return bool(_COLUMN.fullmatch(key))


def read_span(row: Mapping[str, Any]) -> Span | None:
    """Reads the span that a row names. The row's keys are `column_key`s.

    A duration alone only describes the file.
    """
    named = {
        key: found for key, value in row.items() if (found := _COLUMN.fullmatch(key)) and str(value).strip()
    }
    roles = {key: _ROLES.get(found["role"], found["role"]) for key, found in named.items()}
    if set(roles.values()) <= {"duration"}:
        return None
    times: dict[str, float] = {}
    for key, role in roles.items():
        time = seconds(key, row[key]) / _per_second(key, named[key]["unit"], row)
        if abs(times.setdefault(role, time) - time) > _ROUNDING:
            raise InputError(
                f"{key} is {row[key]!r}, and another column gives the {role} as {times[role]:g} s"
            )
    start, duration = times.get("start", 0.0), times.get("duration")
    if "end" not in times:
        return start, duration
    if (length := times["end"] - start) <= 0 or abs((duration or length) - length) > _ROUNDING:
        also = "" if duration is None else f", and its duration is {duration:g}"
        raise InputError(
            f"its start is {start:g}, its end {times['end']:g}{also}; give times that agree, in seconds"
        )
    return start, length


def _per_second(key: str, unit: str, row: Mapping[str, Any]) -> float:
    if not unit.startswith(("sample", "frame")):
        return 1000 if unit.startswith("m") else 1
    rate = row.get("samplingrate", row.get("samplerate"))
    if unit.startswith("frame") or not rate or not (rate := seconds("sampling_rate", rate)):
        raise InputError(f"{key} is not in seconds; give seconds, or samples beside a `sampling_rate`")
    return rate


def seconds(name: str, value: Any) -> float:
    """Parses a time: a number, its text, or a clock's `1:02:03.5`."""
    number = value
    if isinstance(value, str):
        if clock := _CLOCK.fullmatch(value):
            return 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
        if not re.fullmatch(r"\s*[1-9]\d{0,2},\d{3}\s*", value):
            number = value.replace(",", ".")  # A decimal comma, unless it could set off thousands.
    try:
        found = float(number)
    except (TypeError, ValueError, OverflowError):
        found = math.nan
    if isinstance(value, bool) or not 0 <= found < _LONGEST_SECONDS:
        raise InputError(f"{name} is {value!r:.60}, not a number of seconds such as 1.5")
    return found
