"""The manual's examples run, and its links and flags exist."""

import contextlib
import doctest
import importlib
import inspect
import io
import re
import shlex

import pytest

import samebits
from samebits import Recipe, TrainConfig, schema, yamls
from samebits.cli import entry
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_commands_and_yaml_are_valid(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for link in re.findall(r"\]\((?!https?:)([^)#]+)", re.sub("`[^`]*`", "", page.read_text())):
        assert (page.parent / link).exists(), link
    for block in blocks(page, "sh"):
        for line in block.replace("\\\n", " ").splitlines():
            if line.startswith("samebits "):
                with contextlib.redirect_stderr(io.StringIO()):
                    assert entry._parse(shlex.split(line, comments=True)[1:]), line
    for block in blocks(page, "yaml"):
        if not re.search(r"!\w", block):  # Tags mark a d-Matrix config.
            data = yamls.parse_yaml(block, page)
            assert schema.build(Recipe if {"rules", "activations"} & data.keys() else TrainConfig, data)


def test_every_setting_is_in_the_reference():
    page = (ROOT / "docs" / "training.md").read_text()
    assert [name for name in vars(TrainConfig()) if f"`{name}`" not in page] == []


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
