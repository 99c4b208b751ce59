"""Charts as SVG to put inside a page. Labels stay text, and colours are the page's CSS variables."""

import dataclasses
import io
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from markupsafe import Markup
from matplotlib import style, ticker
from matplotlib.figure import Figure

_WIDTH, _MOST_POINTS = 4.6, 300
_VARIABLES = (
    *("ink", "muted", "rule", "teacher", "float", "rounded"),
    *("loaded", "calibrated", "best", "untrained", "trained"),
)
_STAND_INS = {name: f"#0102{index:02x}" for index, name in enumerate(_VARIABLES)}
"""Matplotlib draws with these, and the SVG gets the variables in their place."""
_STYLE = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 11,
    "text.color": _STAND_INS["ink"],
    "axes.edgecolor": _STAND_INS["rule"],
    "axes.labelcolor": _STAND_INS["muted"],
    "axes.axisbelow": True,
    "grid.color": _STAND_INS["rule"],
    **{f"axes.spines.{side}": False for side in ("left", "right", "top")},
    **{f"{axis}tick.color": _STAND_INS["muted"] for axis in "xy"},
    **{f"{axis}tick.{kind}.size": 0 for axis in "xy" for kind in ("major", "minor")},
    **{f"{axis}tick.major.pad": 6 for axis in "xy"},
}


@dataclasses.dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    svg: Markup


@dataclasses.dataclass(frozen=True)
class Estimate:
    label: str
    colour: str
    value: float
    interval: tuple[float, float] | None


def intervals(title: str, caption: str, rows: Sequence[Estimate], *, percent: bool) -> Chart:
    """A dot and a bar for each model."""
    with _axes(title, 0.5 + 0.36 * len(rows), left=0.22, bottom=0.35) as (axes, finish):
        for place, row in enumerate(rows):
            colour = _STAND_INS[row.colour]
            if row.interval:
                axes.plot(row.interval, [place] * 2, color=colour, lw=6, alpha=0.35, solid_capstyle="butt")
            axes.plot(row.value, place, "o", color=colour, ms=7, clip_on=False)
        axes.set_yticks(range(len(rows)), [row.label for row in rows], color=_STAND_INS["ink"])
        axes.tick_params(axis="y", pad=10)
        axes.set_ylim(len(rows) - 0.4, -0.6)
        axes.set_xlim(left=max(axes.get_xlim()[0], 0))
        _numbers(axes.xaxis, percent)
        return Chart(title, caption, finish())


def curve(
    title: str, caption: str, steps: Sequence[int], values: Sequence[float], *, percent: bool, noisy: bool
) -> Chart:
    """A value over the steps. A long, `noisy` series is a faint line under its running mean."""
    x, y = np.array(steps, float), np.array(values, float)
    if len(x) > _MOST_POINTS:
        x, y = (np.array([part.mean() for part in np.array_split(a, _MOST_POINTS)]) for a in (x, y))
    with _axes(title, 2.3, left=0.17, bottom=0.55) as (axes, finish):
        colour = _STAND_INS["trained"]
        if noisy and len(x) > 40:
            axes.plot(x, y, color=colour, lw=1, alpha=0.25)
            # The window narrows towards the ends, so that a trend does not bend there.
            reach = (min(len(y) // 30, i, len(y) - 1 - i) for i in range(len(y)))
            axes.plot(x, [y[i - r : i + r + 1].mean() for i, r in enumerate(reach)], color=colour, lw=1.8)
        else:
            axes.plot(x, y, "o-", color=colour, lw=1.8, ms=4 if len(x) <= 40 else 0, clip_on=False)
        _numbers(axes.yaxis, percent)
        if noisy and y.max() > 100 * y.min() > 0:
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter(_formatter(percent))
            axes.yaxis.set_minor_locator(ticker.NullLocator())
        else:
            axes.set_ylim(bottom=max(axes.get_ylim()[0], min(y.min(), 0)))
        _counts(axes, "step")
        return Chart(title, caption, finish())


def profile(title: str, caption: str, lines: Mapping[str, Sequence[float]]) -> Chart:
    """Shares by the number of the weight, for each colour."""
    with _axes(title, 2.9, left=0.17, bottom=0.55) as (axes, finish):
        for colour, values in lines.items():
            numbers, size = range(1, len(values) + 1), 3.5 if len(values) <= 60 else 0
            axes.plot(numbers, values, "o-", color=_STAND_INS[colour], lw=1.3, ms=size)
        _numbers(axes.yaxis, True)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
        _counts(axes, "row of the table")
        return Chart(title, caption, finish())


def ranking(title: str, caption: str, rows: Mapping[str, Mapping[str, float]]) -> Chart:
    """A line of dots for each name, by colour. Names stand above their lines, where they have room."""
    with _axes(title, 0.45 + 0.41 * len(rows), left=0.04, bottom=0.35) as (axes, finish):
        for place, (name, values) in enumerate(rows.items()):
            short = name if len(name) <= 48 else f"\N{HORIZONTAL ELLIPSIS}{name[-47:]}"
            axes.text(0, place - 0.27, short, size=10, transform=axes.get_yaxis_transform())
            axes.plot([0, max(values.values())], [place] * 2, color=_STAND_INS["rule"], lw=2)
            for colour, value in values.items():
                axes.plot(value, place, "o", color=_STAND_INS[colour], ms=6, clip_on=False)
        axes.set(yticks=[], ylim=(len(rows) - 0.6, -0.7), xlim=(0, None))
        _numbers(axes.xaxis, True)
        axes.grid(False)
        return Chart(title, caption, finish())


@contextmanager
def _axes(
    name: str, height: float, *, left: float, bottom: float
) -> Iterator[tuple[Any, Callable[[], Markup]]]:
    """`left` is a share of the width, and `bottom` is in inches. `name` keeps a page's ids apart."""
    with style.context(["default", {**_STYLE, "svg.hashsalt": name}]):
        figure = Figure((_WIDTH, height))
        figure.subplots_adjust(left=left, right=0.95, bottom=bottom / height, top=1 - 0.1 / height)
        yield figure.subplots(), lambda: _svg(figure)


def _formatter(percent: bool) -> Any:
    def label(value: float, _: int) -> str:
        if percent:
            return f"{100 * value:.6g}%"
        if value and not 1e-3 <= abs(value) < 1e5:
            power = math.floor(math.log10(abs(value)))
            return f"{value / 10.0**power:.3g}e{power}"
        return f"{value:,.6g}"

    return ticker.FuncFormatter(label)


def _numbers(axis: Any, percent: bool) -> None:
    axis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 5, 10], min_n_ticks=3))
    axis.set_major_formatter(_formatter(percent))
    axis.grid(True)


def _counts(axes: Any, label: str) -> None:
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.xaxis.set_major_formatter(_formatter(False))
    axes.set_xlabel(label)


def _svg(figure: Any) -> Markup:
    text = io.StringIO()
    figure.savefig(
        text, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    svg = text.getvalue()

    def restyled(match: re.Match[str]) -> str:
        tag = re.sub(r'^<g id="[^"]*"', "<g", match[0])  # Every chart would have the same ones.
        for name, stand_in in _STAND_INS.items():
            tag = tag.replace(f": {stand_in}", f": var(--{name})")
        return tag

    # Matplotlib escapes the labels, so whatever is between angle brackets is a tag of its own.
    return Markup(re.sub(r"<[^>]*>", restyled, svg[svg.index("<svg") :]))
