import json
import shutil
import subprocess
import sys

import pytest
from safetensors.numpy import load_file, save_file

import samebits
from samebits.targets.recipes import is_preset
from samebits.train.arguments import read_config
from tests.conftest import ROOT
from tests.whispers import INT4, tiny_whisper


def test_inspect_lists_shapes_formats_and_the_total(cli, tmp_path):
    samebits.save(tiny_whisper(INT4), tmp_path / "model")
    status, printed, _ = cli("inspect", tmp_path / "model")
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in printed.splitlines() if line}
    assert status == 0
    assert rows["encoder.layers.0.fc1.weight"] == "64 x 32 int4_sym, groups of 16 5.00"
    assert rows["decoder.layer_norm.bias"] == "32 float32 32.00 frozen"
    assert "parameters" in rows["total:"]


def test_flags_override_a_config_whose_paths_are_relative_to_it(cli, tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(samebits, "finetune", seen.append)
    (tmp_path / "d").touch()
    INT4.write(tmp_path / "r.yaml")
    (tmp_path / "c.yaml").write_text(
        "model: a/b\nrecipe: r.yaml\ndata: d\nlearning_rate: 1e-4\nsteps: 7\n"
        "augment: true\narchitecture: {x: 1}"
    )
    assert cli("train", "--config", tmp_path / "c.yaml", "--steps", 9, "--no-augment", "--out", "run")[0] == 0
    assert cli("train", "c/d", "--config", tmp_path / "c.yaml", "--no-calibrate")[0] == 0
    assert cli("train", "--config", tmp_path / "c.yaml", "--epochs", 2)[0] == 0
    first, second, third = seen
    assert (third.steps, third.epochs) == (None, 2)
    assert (first.model, first.recipe, first.data) == ("a/b", str(tmp_path / "r.yaml"), tmp_path / "d")
    assert (first.learning_rate, first.steps, first.augment, first.architecture) == (1e-4, 9, False, {"x": 1})
    assert (second.model, second.steps, second.calibrate) == ("c/d", 7, False)


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.yaml")), ids=lambda path: path.name)
def test_every_example_is_a_recipe_or_a_config_whose_recipe_exists(path):
    if ".recipe" in path.suffixes:
        assert samebits.Recipe.read(path).rules
    elif (recipe := read_config(path).recipe) is not None:
        assert is_preset(recipe) or samebits.Recipe.read(recipe).rules


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: f.unlink(), "model.safetensors: no such file"),
        (lambda f: f.write_bytes(f.read_bytes()[:-100]), "model.safetensors: is truncated"),
        (
            lambda f: save_file({**load_file(f), "extra": load_file(f)["model.encoder.conv1.bias"]}, f),
            "unknown tensor extra",
        ),
        (
            lambda f: f.with_name("config.json").write_text('{"model_type": "bert"}'),
            "'bert' is not supported",
        ),
        (lambda f: f.with_name("config.json").write_text("{"), "config.json, line 1: is not valid JSON"),
    ],
)
def test_bad_input_gets_one_line_status_2_and_no_output(cli, whisper_checkpoint, tmp_path, damage, message):
    damage(shutil.copytree(whisper_checkpoint, tmp_path / "in") / "model.safetensors")
    status, printed, error = cli("export", tmp_path / "in", "--to", "openvino", "--out", tmp_path / "out")
    assert (status, printed, len(error.splitlines())) == (2, "", 1)
    assert message in error
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_only_our_own_earlier_output_is_replaced(cli, whisper_checkpoint, speech, tmp_path, monkeypatch):
    def export(out, source=whisper_checkpoint):
        return cli("export", source, "--to", "openvino", "--out", out)

    out = tmp_path / "out"
    assert export(out)[0] == export(out)[0] == 0
    assert "would overwrite" in export(out, source=out)[2]
    assert "would overwrite" in export(whisper_checkpoint)[2]
    assert "is not an earlier samebits export" in export(tmp_path)[2]
    assert "is not a run" in cli("train", whisper_checkpoint, "--data", speech, "--out", out)[2]

    def full_disk(model, program, record, xml):
        xml.write_text("half")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("samebits.targets.openvino.lowering.write", full_disk)
        assert export(out)[0] == 1
    assert cli("verify", out)[0] == 0
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    (out / "notes.txt").write_text("mine")
    assert "holds notes.txt" in export(out)[2]


def test_a_changed_or_newer_saved_model_is_refused(cli, tmp_path):
    samebits.save(tiny_whisper(INT4), saved := tmp_path / "model")
    codes = saved / "codes.safetensors"
    codes.write_bytes(codes.read_bytes()[:-1] + b"\x55")
    assert "codes.safetensors: has changed" in cli("inspect", saved)[2]
    manifest = json.loads((saved / "samebits.json").read_text())
    (saved / "samebits.json").write_text(json.dumps({**manifest, "format_version": 99}))
    assert "upgrade samebits" in cli("inspect", saved)[2]


def test_usage_errors_have_status_2(cli):
    assert [
        cli(*words.split())[0]
        for words in ("", "trian", "export x", "eval x --data y --batch-size 0", "--help")
    ] == [2, 2, 2, 2, 0]


def test_generate_continues_ids(cli, tmp_path):
    model = samebits.create(
        "gpt2", {"vocab_size": 50, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    )
    samebits.save(model, tmp_path / "model")
    expected = samebits.generate(model, [3, 4], max_tokens=5)
    assert cli("generate", tmp_path / "model", "--ids", 3, 4, "--max-tokens", 5)[1].split() == list(
        map(str, expected)
    )
    assert cli("generate", tmp_path / "model")[0] == 2


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train a/b --data dat --out run", "dat: no such file"),
        ("train a/b --data data --eval-data dev --out run", "dev: no such file"),
        ("train a/b --data data --recipe gguf-q4_o --out run", "did you mean 'gguf-q4_"),
        ("train a/b --data data --to ggfu --out run", "did you mean 'gguf'"),
        ("train a/b --data data --teacher ./teacher --out run", "./teacher: no such file"),
        ("train a/b --data data --steps 1 --epochs 1 --out run", "leave one out"),
        ("export a/b --recipe r.yaml --out out", "r.yaml: no such file"),
        ("eval a/b --data dat", "dat: no such file"),
    ],
)
def test_a_wrong_name_is_found_before_any_download(words, message, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("samebits.storage.hub._download", lambda *_, **__: pytest.fail("a download began"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    status, _, error = cli(*words.split())
    assert (status, message in error) == (2, True), error


def test_the_help_needs_no_jax_and_has_the_common_flags_first():
    command = [sys.executable, "-X", "importtime", "-m", "samebits", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    assert not {"jax", "numpy"} & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    places = [done.stdout.index(words) for words in ("--data", "--epochs", "optimizer options", "--warmup")]
    assert places == sorted(places)
