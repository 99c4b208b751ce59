"""The manual's examples run, and its links and flags exist."""

import contextlib
import doctest
import importlib
import inspect
import io
import re
import shlex
import shutil

import pytest

import samebits
from benchmarks import plot
from samebits import Recipe, TrainConfig, schema, yamls
from samebits.cli import entry
from samebits.cli.commands import COMMANDS
from scripts import write_reference
from tests.conftest import ROOT
from tests.test_interface import PAGES, flags_of

FIELDS = [field for command in COMMANDS.values() for field in flags_of(command)]
FLAGS = {field.name for field in FIELDS}
SWITCHES = {field.name for field in FIELDS if "bool" in str(field.type)}
OTHERS_FLAGS = ("help",)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_commands_and_yaml_are_valid(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    text = page.read_text()
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", re.sub("`[^`]*`", "", text)):
        assert (linked := page.parent / (name or page.name)).exists(), name
        assert not anchor or anchor in anchors(linked), (name, anchor)
    for flags in re.findall(r"`(?:samebits \w+ [^`]*?)?(--[^`]*)`", re.sub(r"(?s)```.*?```", "", text)):
        for flag, value in re.findall(r"--([a-z-]+)(?: (\w+))?", flags):
            name = flag.removeprefix("no-").replace("-", "_")
            assert name in FLAGS or flag in OTHERS_FLAGS, flag
            assert not (value and name in SWITCHES), f"--{flag} takes no value"
    for block in blocks(page, "sh") + re.findall(r"(?m)^\$ (?:\w+=\S+ )?(.*)", text):
        for line in block.replace("\\\n", " ").splitlines():
            if line.startswith("samebits "):
                with contextlib.redirect_stderr(io.StringIO()):
                    assert entry._parse(shlex.split(line.partition(" > ")[0], comments=True)[1:]), line
    for block in blocks(page, "yaml"):
        if not re.search(r"!\w", block):  # Tags mark a d-Matrix config.
            data = yamls.parse_yaml(block, page)
            assert schema.build(Recipe if {"rules", "activations"} & data.keys() else TrainConfig, data)


def test_the_reference_is_that_of_the_source():
    for path, text in write_reference.pages().items():
        assert path.read_text(encoding="utf-8") == text, f"{path.name} is out of date; run `make reference`"


def test_the_plot_and_the_readme_have_the_figures_of_the_quality_page():
    quality = set(re.findall(r"\d+\.\d+", (ROOT / "docs" / "quality.md").read_text()))
    table = (ROOT / "README.md").read_text().partition("## Results")[2].partition("## Limits")[0]
    plotted = {row[key] for row in plot.read() for key in ("megabytes", "kl") if row[key]}
    assert {*re.findall(r"\d+\.\d+", table), *plotted} - quality == set()


def test_a_new_result_changes_its_row_and_the_plot(tmp_path, monkeypatch):
    before = plot.read()
    monkeypatch.setattr(plot, "RESULTS", shutil.copy(plot.RESULTS, tmp_path / "results.csv"))
    monkeypatch.setattr(plot, "PLOT", tmp_path / "plot.svg")
    plot.record("whisper-base", "samebits-q4_k", 46.47, 0.012345)
    changed = [(x["row"], x["megabytes"], x["kl"]) for x in plot.read() if x not in before]
    assert (changed, len(plot.read())) == ([("samebits-q4_k", "46.5", "0.0123")], len(before))
    assert "whisper-quantize" in plot.PLOT.read_text()


def test_every_flag_has_a_meaning():
    assert (
        re.findall(r"(?m)^\| (\S+) \|.*\|  \|$", (write_reference.FOLDER / "commands.md").read_text()) == []
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), names)
    assert len(names) > 2


WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts)
    for path in sorted((ROOT / "samebits").rglob("*.py"))
    if ">>> " in path.read_text()
]


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_docstring_examples_run(module):
    result = doctest.testmod(importlib.import_module(module))
    assert (result.failed, result.attempted > 0) == (0, True)


@pytest.mark.parametrize(
    "function",
    [
        x
        for m in (samebits, samebits.quant, samebits.data)
        for n in m.__all__
        if inspect.isfunction(x := getattr(m, n))
    ],
)
def test_a_public_function_documents_each_argument_and_its_result(function):
    signature = inspect.signature(function)
    assert [p for p in signature.parameters if not re.search(rf"\n +\**{p}: ", function.__doc__)] == []
    assert ("Returns:" in function.__doc__) == (signature.return_annotation is not None)
