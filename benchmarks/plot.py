"""Draws the manual's plot of KL against size, from `results.csv`.

    python -m benchmarks.plot

`smollm` and `long_recordings` put each result that the file has a row for into it, and draw the plot again.
A peer whose row has no size wrote no file of that format, and is drawn at the size of ours.
"""

import csv
from pathlib import Path

from matplotlib import rc_context, ticker
from matplotlib.figure import Figure

RESULTS = Path(__file__).with_name("results.csv")
PLOT = Path(__file__).resolve().parents[1] / "docs" / "kl-against-size.svg"
_OURS = "samebits"
_LOOKS = {
    _OURS: ("o", "#0072b2"),
    "llama.cpp": ("s", "#d55e00"),
    "whisper-quantize": ("s", "#d55e00"),
    "AutoRound": ("^", "#009e73"),
    "mlx_lm.dwq": ("D", "#cc79a7"),
}


def read() -> list[dict[str, str]]:
    return list(csv.DictReader(RESULTS.read_text(encoding="utf-8").splitlines()))


def record(model: str, name: str, megabytes: float, kl: float) -> None:
    rows = read()
    for row in (row for row in rows if (row["model"], row["row"]) == (model, name)):
        row |= {"megabytes": row["megabytes"] and f"{megabytes:.1f}", "kl": f"{kl:.3g}"}
        with RESULTS.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([row.keys(), *(x.values() for x in rows)])
        draw()


def draw() -> None:
    rows, figure = read(), Figure(figsize=(9.5, 4), layout="constrained")
    models = list(dict.fromkeys(row["model"] for row in rows))
    sizes = {(row["model"], row["format"]): row["megabytes"] for row in rows if row["quantizer"] == _OURS}
    for model, axes in zip(models, figure.subplots(1, len(models)), strict=True):
        for quantizer, (marker, colour) in _LOOKS.items():
            own = [row for row in rows if (row["model"], row["quantizer"]) == (model, quantizer)]
            points = [(float(x["megabytes"] or sizes[model, x["format"]]), float(x["kl"])) for x in own]
            if points:
                axes.plot(*zip(*points, strict=True), marker, color=colour, label=quantizer)
            for row, point in zip(own, points, strict=True):
                # The third quantizer at one size has its label on the other side.
                offset, side = (-7, "right") if quantizer == "AutoRound" else (7, "left")
                place = {"xytext": (offset, -3), "textcoords": "offset points", "ha": side}
                axes.annotate(row["format"], point, color=colour, size=8, **place)
        axes.set(title=model, xlabel="File size, MB", ylabel="KL per token (lower is better)", yscale="log")
        axes.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
        axes.margins(x=0.25, y=0.08)
        axes.grid(alpha=0.3)
        axes.legend()
    with rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        figure.savefig(PLOT, metadata={"Date": None})


if __name__ == "__main__":
    draw()
