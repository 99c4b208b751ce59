"""From findings to HTML: what goes into each table and chart, and how numbers are written."""

import collections
import dataclasses
import math
import re
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from samebits import schema
from samebits.layers.summary import Summary
from samebits.reports import charts
from samebits.reports.findings import Findings
from samebits.reports.run import Run
from samebits.storage import manifest
from samebits.tasks import scores

_FAMILIES = {"gpt2": "GPT-2", "deltanet": "DeltaNet"}
_RANKED_KINDS = 6


@dataclasses.dataclass(frozen=True)
class _Metric:
    key: str
    label: str
    unit: str
    percent: bool = False

    def show(self, value: float) -> str:
        return _percent(value) if self.percent else _number(value, 3 if self.key == "kl" else 4)


_KL, _STATE_ERROR = (
    _Metric("kl", "KL", "nats per token"),
    _Metric("state_error", "State error", "relative L2", True),
)
_LABELLED = (
    _Metric("wer", "WER", "errors per word", True),
    _Metric("perplexity", "Perplexity", "per token"),
    _Metric("loss", "Loss", "nats per token"),
    _Metric("own_loss", "Your loss", "the mean over the rows"),
)


def render(findings: Findings) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(percent=_percent, bytes=_bytes, count="{:,}".format, flags=_flags)
    run, metrics = findings.run, _metrics(findings)
    return environment.get_template("page.html").render(
        f=findings,
        name=run.folder.resolve().name,
        family=_FAMILIES.get(findings.family, findings.family[0].upper() + findings.family[1:]),
        version=manifest.versions()["samebits"],
        examples=_examples(findings),
        metrics=metrics,
        estimates={metric.key: _estimates(findings, metric) for metric in metrics},
        headlines=_headlines(findings, metrics),
        quality_charts=_quality_charts(findings, metrics),
        curves=_curves(run, findings.is_speech),
        layers=[w for w in findings.summary.weights if w.path in findings.compared],
        layer_charts=_layer_charts(findings),
        sizes=_sizes(findings.summary),
        encoder_bytes=sum(w.bits for w in findings.summary.weights if w.path.startswith("encoder.")) // 8,
        settings=_settings(run),
        resamples=scores.RESAMPLES,
    )


def _number(value: float, digits: int = 3) -> str:
    """With `digits` significant digits, and trailing zeros, so that a column reads evenly."""
    if not math.isfinite(value):
        return "not finite"
    if value == 0:
        return "0"
    if not 1e-4 <= abs(value) < 1e7:
        return f"{value:.2e}"
    return f"{value:,.{max(digits - 1 - math.floor(math.log10(abs(value))), 0)}f}"


def _percent(value: float) -> str:
    if not math.isfinite(value):
        return "not finite"
    return f"{_number(100 * value, 2)}%" if value < 0.01 else f"{value:.1%}"


def _bytes(count: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{_number(count / size)} {unit}"
    return f"{count} B"


def _flags(sentence: str) -> list[str]:
    """The sentence in pieces, of which every second one is a flag."""
    return re.split(r"(?<= )(--[a-z-]+)", sentence)


def _examples(findings: Findings) -> str:
    if findings.data is None:
        return ""
    examples = findings.data.dataset.examples
    if findings.modality is None:
        return f"{len(examples):,} row{'s' * (len(examples) != 1)}"
    if findings.is_speech:
        count = sum(not clip.continues for clip in examples)
        return f"{count:,} recording{'s' * (count != 1)}"
    lengths = sorted({len(examples[bucket.indices[0]]["ids"]) for bucket in findings.data.dataset.buckets})
    sizes = " or ".join(f"{length:,}" for length in lengths)
    return f"{len(examples):,} window{'s' * (len(examples) != 1)} of {sizes} tokens"


def _metrics(findings: Findings) -> list[_Metric]:
    """Those that every model has. The states' error stands in for KL where there is no head."""
    shared = [set(each.sums) for each in findings.scores.values()]
    keys = set.intersection(*shared) if shared else set()
    if "loss" in keys and not findings.is_speech:
        keys.add("perplexity")
    return [metric for metric in (_KL if "kl" in keys else _STATE_ERROR, *_LABELLED) if metric.key in keys]


def _estimates(findings: Findings, metric: _Metric) -> list[charts.Estimate]:
    rows = []
    for stage, each in findings.scores.items():
        interval = each.interval(metric.key)
        varies = interval is not None and interval[0] != interval[1]
        rows.append(
            charts.Estimate(stage.label, stage.kind, each.mean(metric.key), interval if varies else None)
        )
    return rows


def _headlines(findings: Findings, metrics: list[_Metric]) -> list[tuple[str, str, str]]:
    """The run's last model in a few figures, each as a label, a value and a comparison."""
    by_kind = {stage.kind: each for stage, each in findings.scores.items()}
    last, found = findings.stages[-1], []
    for metric in (metric for metric in metrics if metric.key != "loss"):
        ours, remark = findings.scores[last], metric.unit
        value = ours.mean(metric.key)
        if metric in _LABELLED and "float" in by_kind:
            remark = f"float has {metric.show(by_kind['float'].mean(metric.key))}"
        elif last.kind != "rounded" and "rounded" in by_kind and by_kind["rounded"].mean(metric.key) > 0:
            rounded = by_kind["rounded"]
            remark = f"{_number(value / rounded.mean(metric.key), 2)} times plain rounding's"
            with np.errstate(all="ignore"):
                paired = scores.interval(ours.resampled(metric.key) / rounded.resampled(metric.key))
            if paired and ours.interval(metric.key):
                remark += (
                    " (" + "\N{NO-BREAK SPACE}to\N{NO-BREAK SPACE}".join(_number(x, 2) for x in paired) + ")"
                )
        found.append((f"{metric.label}, {last.label.lower()}", metric.show(value), remark))
    size, full = findings.summary.bytes, 4 * findings.summary.parameters
    remark = "in float32" if size == full else f"{size / full:.0%} of float32's {_bytes(full)}"
    return [*found, ("Size of the weights", _bytes(size), remark)]


def _quality_charts(findings: Findings, metrics: list[_Metric]) -> list[charts.Chart]:
    found = []
    for metric in metrics[:2]:
        rows = [row for row in _estimates(findings, metric) if math.isfinite(row.value)]
        if len(rows) > 1:
            found.append(charts.intervals(metric.label, metric.unit, rows, percent=metric.percent))
    return found


def _curves(run: Run, is_speech: bool) -> list[charts.Chart]:
    steps, evaluations = run.curve, run.evaluations
    distance = _KL if any("kl" in entry.values for entry in evaluations) else _STATE_ERROR
    wanted = [
        (steps, _Metric("loss", "Training loss", "the objective, on the training batches")),
        *(
            (
                evaluations,
                dataclasses.replace(
                    metric, label=f"{metric.label} during training", unit="on the run's evaluation data"
                ),
            )
            for metric in (distance, _LABELLED[0 if is_speech else 1])
        ),
        (steps, _Metric("changed_codes", "Changed codes", "since the first step, in a sample", True)),
        (steps, _Metric("gradient_norm", "Gradient norm", "before clipping")),
        (steps, _Metric("learning_rate", "Learning rate", "of the weights")),
    ]
    found = []
    for entries, metric in wanted:
        points = [(entry.step, entry.values[metric.key]) for entry in entries if metric.key in entry.values]
        if points and run.step:
            x, y = zip(*points, strict=True)
            noisy = metric.key in ("loss", "gradient_norm")
            found.append(charts.curve(metric.label, metric.unit, x, y, percent=metric.percent, noisy=noisy))
    return found


def _layer_charts(findings: Findings) -> list[charts.Chart]:
    errors: dict[str, dict[str, float]] = {
        stage.kind: each for stage, each in findings.errors.items() if each
    }
    if not errors:
        return []
    lines = {kind: [each.get(path, math.nan) for path in findings.compared] for kind, each in errors.items()}
    alike: dict[str, dict[str, list[float]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for kind, each in errors.items():
        for path, error in each.items():
            if math.isfinite(error):
                alike[re.sub(r"(?<=\.)\d+(?=\.)", "*", path).removesuffix(".weight")][kind].append(error)
    means = {name: {kind: float(np.mean(x)) for kind, x in kinds.items()} for name, kinds in alike.items()}
    worst = sorted(means, key=lambda name: -list(means[name].values())[-1])[:_RANKED_KINDS]
    return [
        charts.profile("Each matrix", "in the order of the table below", lines),
        charts.ranking(
            "The largest errors", "by kind of matrix, as a mean over the layers", {n: means[n] for n in worst}
        ),
    ]


def _sizes(summary: Summary) -> list[dict[str, Any]]:
    """One row for each format, the largest first."""
    by_format = collections.defaultdict(list)
    for weight in summary.weights:
        by_format[str(weight.format or "float32")].append(weight)
    rows: list[dict[str, Any]] = [
        {
            "format": format,
            "values": sum(weight.size for weight in weights),
            "bytes": sum(-(-weight.bits // 8) for weight in weights),
        }
        for format, weights in by_format.items()
    ]
    return sorted(rows, key=lambda row: -row["bytes"])


def _settings(run: Run) -> dict[str, str]:
    def show(value: Any) -> str:
        if isinstance(value, dict):
            return ", ".join(f"{key}: {show(item)}" for key, item in value.items())
        if isinstance(value, list):
            return ", ".join(map(show, value))
        return str(value).lower() if isinstance(value, bool) else str(value)

    settings = schema.plain(run.config).items()
    return {name: show(value) for name, value in settings if value not in (None, [], {})}
