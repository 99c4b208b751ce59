"""What the H100's real compiler makes of our code. `make test-slow` installs it."""

import json
import subprocess
import sys

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def compiled():
    command = [sys.executable, "-m", "tests.h100_cases"]
    return json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


def test_no_format_divides_approximately(compiled):
    assert compiled["plain division"] == ["div.full.f32"]
    assert {name for found in compiled["formats"].values() for name in found} <= {"div.rn.f64", "rcp.rn.f64"}
    assert sum("div.rn.f64" in found for found in compiled["formats"].values()) >= 5


def test_a_palette_is_searched_in_one_kernel_or_at_eight_bits_two(compiled):
    assert compiled["search"] == [{"kernels": 1, "loops": 0}, {"kernels": 2, "loops": 0}]


def test_the_delta_rule_launches_few_kernels(compiled):
    assert 64 < compiled["delta_rule"]["launches"] <= 300  # Each direction has a loop of 16 turns.


def test_the_gradient_of_a_split_product_compiles(compiled):
    assert compiled["gated product"] == 2


def test_a_step_leaves_nothing_to_the_host(compiled):
    for step in (*compiled["steps"].values(), compiled["eight cards"]):
        assert "fusion" in step["operations"]
        assert not {"conditional", "send", "recv", "infeed", "outfeed", "copy-start"} & set(
            step["operations"]
        )
        assert all(call.startswith("__cu") for call in step["calls"]), step["calls"]


def test_each_of_eight_cards_holds_its_share(compiled):
    assert compiled["eight cards"]["state"] < compiled["steps"]["whisper"]["state"] / 7
