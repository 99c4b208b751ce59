import pytest

from tests import fuzzing


@pytest.mark.parametrize("name", fuzzing.CASES)
def test_valid_input_comes_back_and_damaged_input_is_read_or_refused(name, tmp_path):
    count = 60 if name == "recipe" else 200
    assert fuzzing.findings(name, range(count), tmp_path) == (count, [])
