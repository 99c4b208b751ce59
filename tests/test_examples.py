import re
import subprocess
import sys

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.slow


def printed(script, *arguments):
    result = subprocess.run(
        [sys.executable, ROOT / "examples" / script, *arguments], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_a_model_and_a_format_of_ones_own_learn_and_load_again(tmp_path):
    text = printed("own_model.py", tmp_path / "run")
    before, after = map(float, re.search(r"loss (\S+) -> (\S+)", text).groups())
    assert after < before / 4
    assert "the loaded model gives the same bits: True" in text


def test_two_recipes_are_compared_on_distilgpt2(tmp_path):
    assert len((ROOT / "examples" / "compare_recipes.py").read_text().splitlines()) < 60
    text = printed(
        "compare_recipes.py", "--out", tmp_path, "--steps", "3", "--windows", "4", "--batch-size", "2"
    )
    (large, *wide), (small, *narrow) = (
        map(float, row) for row in re.findall(r": (\S+) MB, perplexity (\S+) when rounded and (\S+)", text)
    )
    assert small < 0.6 * large
    assert wide[1] < wide[0]
    assert narrow[1] < narrow[0]


def test_a_vision_transformer_trains_for_an_npu_and_runs_in_onnx_runtime(tmp_path):
    text = printed("vision_transformer.py", tmp_path)
    accuracies = re.findall(r"(\S+)% after the steps", text)
    assert len(accuracies) == 2 and min(map(float, accuracies)) > 88
    assert int(re.search(r"same prediction for (\d+) of 597", text)[1]) >= 595  # A code may flip at a tie.
