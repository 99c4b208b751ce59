"""Configs and recipes as people type and save them, and the limits on what is parsed."""

import json

import pytest

from samebits import InputError, Recipe, files, yamls
from samebits.quant import NNCFInt
from samebits.train.arguments import read_config

CONFIG = "# Café\ndata: données\nlearning_rate: 1e-4\nsteps: 010\nlanguage: no\naugment: yes\n"
RECIPE = "rules:\n  - match: '*.fc1'\n    format: {type: NNCFInt, group-size: '16'}\n"


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_any_encoding_and_line_end_gives_the_same_settings(tmp_path, encoding, end):
    for name, text in (("c.yaml", CONFIG), ("r.yaml", RECIPE)):
        (tmp_path / name).write_bytes(text.replace("\n", end).encode(encoding))
    config = read_config(tmp_path / "c.yaml")
    assert (config.data, config.learning_rate, config.steps) == (tmp_path / "données", 1e-4, 10)
    assert (config.language, config.augment) == ("no", True)
    assert Recipe.read(tmp_path / "r.yaml") == Recipe({"*.fc1": NNCFInt(group_size=16)})


def test_json_may_be_indented_with_tabs(tmp_path):
    (tmp_path / "c.json").write_text(json.dumps({"steps": 2e3, "learning_rate": 1e-5}, indent="\t"))
    config = read_config(tmp_path / "c.json")
    assert (config.steps, config.learning_rate) == (2000, 1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"steps: 1\nlearning_rat: 1", r"'learning_rat'; did you mean 'learning_rate'\? \(line 2\)"),
        (b"\nlearning_rate: 0,001", r"learning_rate: expected a number, found '0,001' \(line 2\)"),
        (b"state: FIXED", r"did you mean 'fixed'\? \(line 1\)"),
        (b"steps: 1\nsteps: 2", "line 2: .*'steps' is given twice"),
        (b"batch-size: 1\nbatch_size: 2", r"'batch_size' is given twice.*\(line 2\)"),
        (b"steps: 1\ndata: caf\xe9", "line 2: is not UTF-8"),
        (b"architecture:\n\td_model: 8", "line 2: .*use spaces in place of tabs"),
        (b"data:\xc2\xa0a\nsteps: 1", "line 1 has a no-break space"),
        (b'// Run 2\n{"steps": 1}', "comment on line 1 with #"),
        (b"data: *.wav", "line 1: .*begins with \\* in quotes"),
        (b"steps: !!int many", "line 1: .*not a valid int"),
        (b"steps: " + b"9" * 30, "steps: the number is too large"),
        (b"data: !!python/name:os.getcwd", "line 1: .*could not determine a constructor"),
        (b"data: &a [*a]", "contains itself"),
        (b"data: " + b"[" * 70 + b"]" * 70, "nested more than 64 deep"),
        (b"- " * 5000, "nested too deeply"),
    ],
    ids=lambda value: None if isinstance(value, str) else "",
)
def test_a_mistake_is_named_with_its_place(tmp_path, text, message):
    (tmp_path / "c.yaml").write_bytes(text)
    with pytest.raises(InputError, match=f"c.yaml.*{message}"):
        read_config(tmp_path / "c.yaml")


@pytest.mark.parametrize(("read", "megabytes"), [(yamls.read_yaml, 16), (files.read_json, 256)])
def test_a_file_past_its_limit_is_refused_unread(tmp_path, read, megabytes):
    with (tmp_path / "large").open("wb") as file:
        file.truncate((megabytes << 20) + 1)
    with pytest.raises(InputError, match=f"large: is larger than the {megabytes} MB"):
        read(tmp_path / "large")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a": [1,', "line 2: .*may be truncated"),
        ("[" * 100_000, "nested too deeply"),
        ("[]", "not a list"),
    ],
    ids=["cut", "deep", "list"],
)
def test_bad_json_is_named(text, message):
    with pytest.raises(InputError, match=f"a.json.*{message}"):
        files.parse_json(text, "a.json")


def test_a_link_back_to_a_folder_does_not_repeat_its_files(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "b.txt").touch()
    (tmp_path / "a" / "._b.txt").touch()
    (tmp_path / "a" / "up").symlink_to(tmp_path)
    assert files.files_under(tmp_path) == [tmp_path / "a" / "b.txt"]
