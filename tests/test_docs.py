"""The manual's examples run, and its links and flags exist."""

import contextlib
import doctest
import io
import re
import shlex

import pytest

from samebits import Recipe, TrainConfig, schema, yamls
from samebits.cli import entry
from samebits.quant import recipe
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


def test_docstring_examples_run():
    result = doctest.testmod(recipe)
    assert (result.failed, result.attempted > 0) == (0, True)
