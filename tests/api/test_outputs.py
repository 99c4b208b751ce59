"""What exports and saved models record, what they never replace, and how damage to them is named."""

import contextlib
import json
import re
import shutil

import jax
import pytest

import samebits
from samebits import InputError, Recipe, files, schema
from samebits.storage import manifest
from samebits.storage.saved_model import fingerprint
from tests.targets.dmx.tiny import gpt2
from tests.whispers import INT4, tiny_whisper

resource = pytest.importorskip("resource")

MODELS = {
    "saved": lambda: tiny_whisper(INT4),
    "safetensors": tiny_whisper,
    "openvino": lambda: tiny_whisper(INT4),
    "onnx": lambda: gpt2("onnx-int4", n_embd=64),
    "dmx": lambda: gpt2("dmx-bfp4"),
}
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def write(kind, model, out):
    samebits.save(model, out) if kind == "saved" else samebits.export(model, out, to=kind)
    return out


@pytest.fixture(scope="module", params=MODELS)
def output(request, tmp_path_factory):
    model = MODELS[request.param]()
    return request.param, model, write(request.param, model, tmp_path_factory.mktemp("output") / "out")


@contextlib.contextmanager
def room_for(size):
    """Writing any file past this size fails as on a full disk, in the vendors' native code too."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_full_disk_leaves_earlier_output_whole(output, tmp_path):
    kind, model, original = output
    out = shutil.copytree(original, tmp_path / "out")
    before = contents(tmp_path)
    for size in (100, max(path.stat().st_size for path in out.iterdir()) - 1):
        with pytest.raises(OSError, match="out: was not written"), room_for(size):
            write(kind, model, out)
        assert contents(tmp_path) == before


def test_a_full_disk_leaves_a_single_file_whole(tmp_path):
    Recipe().write(tmp_path / "recipe.yaml")
    before = contents(tmp_path)
    with pytest.raises(OSError), room_for(100):
        INT4.write(tmp_path / "recipe.yaml")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: POINTER, "is a Git LFS pointer"),
        (lambda data: data[: len(data) // 2], "truncated"),
    ],
    ids=["empty", "pointer", "half"],
)
def test_damage_to_any_file_is_named(output, tmp_path, damage, message, caplog):
    out = shutil.copytree(output[2], tmp_path / "out")
    # A cut YAML or JSON file has no certain sign of it.
    paths = [
        p for p in files.files_under(out) if message != "truncated" or p.suffix not in (".yaml", ".json")
    ]
    for path in {path.name if path.suffix != ".pth" else "": path for path in paths}.values():
        whole = path.read_bytes()
        path.write_bytes(damage(whole))
        if re.match("openvino_(de)?tokenizer", path.name):  # Only OpenVINO's pipelines read these.
            samebits.load(out)
            assert f"edited or missing since the export: {path.name}" in caplog.text
        else:
            with pytest.raises(InputError, match=f"{re.escape(path.name)}.*{message}"):
                samebits.load(out)
        path.write_bytes(whole)


def test_a_config_that_is_cut_between_two_modules_gets_a_warning(tmp_path, caplog):
    config = write("dmx", MODELS["dmx"](), tmp_path / "out") / "config.yaml"
    config.write_text(config.read_text().rpartition("_gm.")[0])
    samebits.load(config.parent)
    assert "truncated, edited or missing since the export: config.yaml" in caplog.text


def test_a_windows_checkout_is_the_same_model(output, tmp_path, caplog):
    out = shutil.copytree(output[2], tmp_path / "out")
    for path in out.iterdir():
        if path.suffix in (".xml", ".json", ".yaml"):
            path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert fingerprint(samebits.load(out)) == fingerprint(samebits.load(output[2]))
    assert "since the export" not in caplog.text


@pytest.mark.parametrize("kind", ["saved", "openvino"])
def test_output_records_how_it_was_made(kind, whisper_checkpoint, tmp_path):
    samebits.quantize(model := samebits.load(whisper_checkpoint), INT4)
    out = write(kind, model, tmp_path / "out")
    record = json.loads((out / manifest.NAME).read_text())
    assert record["format_version"] == 1
    assert schema.build(Recipe, record["recipe"]) == INT4
    assert (record["origin"]["source"] == str(whisper_checkpoint)) == (kind == "saved")
    assert samebits.load(out).origin.source == str(whisper_checkpoint)
    assert record["origin"]["sha256"] == files.sha256(whisper_checkpoint / "model.safetensors")
    assert record["files"] == {p.name: files.sha256(p) for p in out.iterdir() if p.name != manifest.NAME}
    assert record["versions"]["jax"] == jax.__version__
    assert record["versions"].keys() >= {"samebits", "flax", "numpy", "openvino"}


@pytest.mark.parametrize("kind", ["saved", "safetensors"])
def test_a_folder_that_is_not_ours_is_left_alone(kind, whisper_checkpoint, tmp_path, monkeypatch):
    model = samebits.load(whisper_checkpoint)
    theirs = shutil.copytree(whisper_checkpoint, tmp_path / "theirs")
    (theirs / manifest.NAME).unlink()
    (tmp_path / "link").symlink_to(theirs)
    ours = write(kind, model, tmp_path / "ours")
    (ours / "data").symlink_to(theirs)
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    before = contents(tmp_path)
    for out in (theirs, tmp_path / "link", theirs / "config.json"):
        with pytest.raises(InputError, match="is not an earlier samebits"):
            write(kind, model, out)
    for out, message in ((ours, "holds data, which samebits did not write"), (".", "the current folder")):
        with pytest.raises(InputError, match=message):
            write(kind, model, out)
    assert contents(tmp_path) == before
    (ours / "data").rename(tmp_path / "data")
    (ours / ".DS_Store").touch()
    assert not (write(kind, model, ours) / ".DS_Store").exists()


def test_edited_output_is_not_replaced(output, tmp_path):
    kind, model, original = output
    out = shutil.copytree(original, tmp_path / "out")
    edited = max(
        (path for path in out.iterdir() if path.name != manifest.NAME), key=lambda p: p.stat().st_size
    )
    edited.write_bytes(edited.read_bytes() + b" ")
    before = contents(tmp_path)
    with pytest.raises(InputError, match=f"the edits to {edited.name}"):
        write(kind, model, out)
    assert contents(tmp_path) == before
    edited.unlink()
    assert contents(write(kind, model, out)).keys() == contents(original).keys()


def test_a_saved_model_goes_back_with_the_edits_that_it_was_loaded_with(tmp_path):
    tokenizer = write("saved", tiny_whisper(), tmp_path / "out") / "tokenizer.json"
    tokenizer.write_bytes(edit := tokenizer.read_bytes() + b"\n")
    write("saved", samebits.load(tokenizer.parent), tokenizer.parent)
    assert tokenizer.read_bytes() == edit


def test_an_export_never_replaces_the_export_that_it_was_loaded_from(tmp_path):
    out = write("openvino", MODELS["openvino"](), tmp_path / "out")
    (tmp_path / "link").symlink_to(out)
    for place in (out, tmp_path / "link"):
        with pytest.raises(InputError, match="would overwrite"):
            samebits.export(samebits.load(out), place, to="openvino")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"d_model": 34}, r"has shape \[24, 32\], where the model needs \[24, 34\]"),
        ({"d_model": 10**7}, r"config.json: the weights need [\d,.]+ GB.*encoder.conv2.weight"),
        ({"vocab_size": 10**12}, "config.json: vocab_size is 1,000,000,000,000; it must be from 0 to"),
        ({"encoder_layers": 10**6}, "config.json: encoder_layers is 1,000,000; it must be from 0 to 1,024"),
        ({"model_type": None}, "config.json: has no model_type"),
    ],
)
def test_a_config_that_does_not_fit_the_weights_or_the_memory(whisper_checkpoint, tmp_path, change, message):
    config = shutil.copytree(whisper_checkpoint, tmp_path / "in") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=message):
        samebits.load(config.parent)


def test_a_new_or_saved_model_beyond_the_memory_is_refused(tmp_path):
    with pytest.raises(InputError, match="architecture: the weights need"):
        samebits.create("gpt2", {"n_embd": 12 * 10**5})
    record = write("saved", tiny_whisper(), tmp_path / "out") / manifest.NAME
    record.write_text(record.read_text().replace('"d_model": 32', '"d_model": 10000000'))
    with pytest.raises(InputError, match=r"samebits\.json: the weights need"):
        samebits.load(record.parent)


@pytest.mark.parametrize(
    ("name", "message"),
    [("model.safetensors", "is a web page"), ("pytorch_model.bin", "is a pickle, which is not read")],
)
def test_what_stands_in_for_the_weights_is_named(whisper_checkpoint, tmp_path, name, message):
    shutil.copy(whisper_checkpoint / "config.json", tmp_path)
    (tmp_path / name).write_text("<!DOCTYPE html><html>Sign in</html>")
    with pytest.raises(InputError, match=f"{name}: {message}"):
        samebits.load(tmp_path)
