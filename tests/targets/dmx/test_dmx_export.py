"""Writing and reading d-Matrix folders, and their state files."""

import functools
import hashlib
import http.server
import importlib.metadata
import json
import shutil
import threading

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import samebits
from samebits import InputError, Recipe, Rule
from samebits.layers.apply import recipe_of
from samebits.layers.slots import slots
from samebits.quant import Float16
from samebits.quant.block import BlockFloat
from samebits.quant.cast import recast
from samebits.targets.dmx import checking, document, fetch_states
from samebits.targets.dmx.states import download_url
from tests.targets.dmx.tiny import CURRENT, LEGACY, MIXED, gpt2, saved, values

pytestmark = pytest.mark.slow

FC, FC_WEIGHT = "_gm.transformer.h.0.mlp.c_fc", "transformer.h.0.mlp.c_fc.weight"
ONES = {"weight": torch.ones(128, 32), "bias": torch.ones(128)}


@pytest.fixture(autouse=True)
def no_vendor(monkeypatch):
    monkeypatch.delenv(checking.INTERPRETER, raising=False)


def export(model, out, like=None):
    return samebits.export(model, out, to="dmx", like=like)


def test_the_folder_holds_decoded_values_and_the_uncast_table(tmp_path):
    model, floats = gpt2("dmx-bfp4"), values(gpt2())
    out = export(model, tmp_path / "a folder")
    tensors, config = load_file(out / "model.safetensors"), document.read(out / "config.yaml")
    np.testing.assert_array_equal(tensors[FC_WEIGHT], recast(BlockFloat(bits=4), floats[FC_WEIGHT]).T)
    np.testing.assert_array_equal(tensors["transformer.wte.weight"], floats["transformer.wte.weight"])
    assert "lm_head.weight" not in tensors

    file = out / "checkpoints" / config[FC]["state_dict_url"].rpartition("/")[2]
    assert config[FC]["state_dict_url"] == file.resolve().as_uri()
    assert file.stem == hashlib.md5(file.read_bytes()).hexdigest()
    np.testing.assert_array_equal(torch.load(file, weights_only=True)["weight"], tensors[FC_WEIGHT].T)
    product = config["_gm.transformer.h.0.attn.actmatmul_1"]
    assert [format.text for format in product["input_formats"]] == ["BFP[8|8]{128}(SN)"] * 2


@pytest.mark.parametrize("recipe", ["dmx-bfp4", "mixed", "untied", "none"])
def test_a_moved_folder_loads_and_exports_the_same_bytes(tmp_path, recipe):
    if recipe == "untied":
        model = gpt2("dmx-bfp4", tie_word_embeddings=False)
    else:
        model = gpt2(saved(tmp_path, MIXED) if recipe == "mixed" else recipe)
    moved = shutil.move(export(model, tmp_path / "out"), tmp_path / "moved")
    loaded = samebits.load(moved)
    assert recipe_of(loaded) == recipe_of(model)
    np.testing.assert_equal(
        {p: x + 0 for p, x in values(loaded).items()}, {p: x + 0 for p, x in values(model).items()}
    )
    again = export(loaded, tmp_path / "out")
    for file in (file for file in moved.rglob("*") if file.is_file()):
        assert (again / file.relative_to(moved)).read_bytes() == file.read_bytes(), file.name
    verification = samebits.verify(moved, model)
    assert verification
    assert any("at another place" in check.detail for check in verification.checks)


@pytest.mark.parametrize(
    "text", [LEGACY, CURRENT.replace("- FP", "- !Format FP").replace("null", "!Format SAME")]
)
def test_like_keeps_the_grammar_and_the_modules(tmp_path, caplog, text):
    like = saved(tmp_path, text)
    out = export(gpt2(like), tmp_path / "out", like)
    written, given = document.read(out / "config.yaml"), document.read(like)
    assert written[FC].pop("state_dict_url").startswith(out.resolve().as_uri())
    given[FC].pop("state_dict_url", None)
    assert written == given
    assert "in model.safetensors only" in caplog.text
    assert samebits.verify(export(samebits.load(out), tmp_path / "second", out), gpt2(like))


def test_the_reference_config_changes_only_in_its_urls(tmp_path, shared):
    like = shared / "reference" / "distilgpt2-bfp.yaml"
    out = export(gpt2("dmx-bfp4", n_layer=6), tmp_path / "out", like)
    ours, theirs = (
        [line for line in path.read_text().splitlines() if "state_dict_url" not in line]
        for path in (out / "config.yaml", like)
    )
    assert ours == theirs


def test_like_gets_the_formats_of_the_model(tmp_path, caplog):
    model = gpt2(Recipe({"*.c_fc": BlockFloat(bits=6, axis=0)}, {"*.c_fc.input": BlockFloat()}))
    out = export(model, tmp_path / "out", saved(tmp_path, LEGACY))
    entry = document.read(out / "config.yaml")[FC]
    assert entry["weight_format"].text == "BFP[6|8]{128,0}(SN)"
    assert entry["input_format"].text == "BFP[8|8]{128,-1}(SN)"
    assert "the model's formats, not those of" in caplog.text
    assert samebits.verify(out, model)


@pytest.mark.parametrize(
    ("recipe", "like", "message"),
    [
        (Recipe({"*.c_fc": Float16()}), None, "c_fc.weight: d-Matrix has no format"),
        (Recipe({"*.c_fc": BlockFloat(axis=0)}), None, "along axis 0"),
        ("dmx-bfp4", LEGACY, "lacks lm_head"),
        ("none", LEGACY, "the model is float"),
    ],
)
def test_what_the_config_cannot_say_is_refused(tmp_path, recipe, like, message):
    with pytest.raises(InputError, match=message):
        export(gpt2(recipe), tmp_path / "out", like and saved(tmp_path, like))
    assert not (tmp_path / "out").exists()


def test_values_that_the_vendor_would_cast_differently_are_refused(tmp_path):
    model = gpt2(Recipe([Rule("lm_head.weight", BlockFloat(bits=4), state="fixed")]))
    table = slots(model)["lm_head.weight"]
    table.set_latent(4 * table.weight.unquantized())
    with pytest.raises(InputError, match=r"lm_head\.weight: .*state: refit"):
        export(model, tmp_path / "out")


def test_held_exponents_export_when_the_values_survive(tmp_path):
    model = gpt2(Recipe([Rule(FC_WEIGHT, BlockFloat(bits=4, axis=1), state="fixed")]))
    slot = slots(model)[FC_WEIGHT]
    slot.set_latent(slot.weight.unquantized() / 2)
    assert samebits.verify(export(model, tmp_path / "out"), model)


def test_a_saturating_cast_does_not_hide_a_weight_that_is_not_finite(tmp_path):
    model = gpt2(saved(tmp_path, FC + ": {weight_format: 'FP[1|5|10,15](FN)'}"))
    slots(model)[FC_WEIGHT].set_latent(np.full((128, 32), np.nan))
    with pytest.raises(InputError, match="not finite"):
        export(model, tmp_path / "out")


def test_verify_without_the_vendor_says_so_and_still_finds_faults(tmp_path, monkeypatch):
    installed = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda n: installed(n.replace("dmx-", "no-such-")))
    model = gpt2("dmx-bfp4")
    out = export(model, tmp_path / "out")
    checks = {check.name: check for check in samebits.verify(out, model).checks}
    assert checks["outputs"].passed is None and "state files" not in checks
    assert "stored values only" in checks["outputs"].detail

    def failed(against):
        return [check.name for check in samebits.verify(out, against).checks if check.passed is False]

    assert failed(model) == []
    assert failed(gpt2("dmx-bfp4", seed=1)) == ["tensors", "checkpoint"]
    model.transformer.ln_f.output.set_format(None)
    assert failed(model) == ["config"]
    tensors = load_file(out / "model.safetensors")
    save_file(tensors | {FC_WEIGHT: -tensors[FC_WEIGHT]}, out / "model.safetensors")
    assert failed(None) == ["files", "checkpoint"]


def test_a_wrong_interpreter_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv(checking.INTERPRETER, str(tmp_path / "python"))
    with pytest.raises(InputError, match=checking.INTERPRETER):
        samebits.verify(export(gpt2(), tmp_path / "out"))


@pytest.fixture
def folder(tmp_path):
    """A folder as a user puts it together, whose config names the state file `0123.pth`."""
    samebits.export(gpt2(), tmp_path / "theirs", to="safetensors")
    (tmp_path / "theirs" / "samebits.json").unlink()
    return saved(tmp_path / "theirs", LEGACY, "config.yaml").parent


def test_state_files_beside_the_config_win_and_a_missing_one_is_refused(folder):
    with pytest.raises(InputError, match=r"c_fc are in a state_dict_url whose file is not in checkpoints/"):
        samebits.load(folder)
    buffers = {"smoothquant.enabled": torch.zeros(1), "input_casts.input_cast.scale": torch.ones(1)}
    torch.save(ONES | buffers, folder / "0123.pth")
    assert (values(samebits.load(folder))[FC_WEIGHT] == 1).all()


def test_an_unrelated_config_yaml_leaves_a_checkpoint_a_checkpoint(folder):
    saved(folder, "trainer: {output_format: json}\n", "config.yaml")
    assert recipe_of(samebits.load(folder)) == Recipe()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ONES | {"smoothquant.enabled": torch.ones(1)}, "SmoothQuant"),
        (ONES | {"weight_cast.scale": torch.full((1,), 0.5)}, "calibrated scale"),
        (ONES | {"lora": torch.ones(1)}, "no place for its tensor 'lora'"),
        ({"weight": torch.ones(32, 128)}, r"shape \[32, 128\]"),
        ([1, 2], "not a module's state dict"),
        (torch.nn.Linear(1, 1), "more than tensors"),
        (b"PK\x03\x04", "damaged"),
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
    ],
)
def test_state_files_that_cannot_be_used_are_named(folder, content, message):
    (folder / "0123.pth").write_bytes(content) if isinstance(content, bytes) else torch.save(
        content, folder / "0123.pth"
    )
    with pytest.raises(InputError, match=rf"line 12: {FC}: 0123\.pth: .*{message}"):
        samebits.load(folder)


def test_two_different_tables_for_one_tied_tensor_are_refused(folder):
    for name, fill in (("a", torch.ones), ("b", torch.zeros)):
        torch.save({"weight": fill(50, 32)}, folder / f"{name}.pth")
    text = "_gm.lm_head: {state_dict_url: a.pth}\n_gm.transformer.wte: {state_dict_url: b.pth}\n"
    with pytest.raises(InputError, match="tied"):
        samebits.load(saved(folder, text, "config.yaml").parent)


@pytest.fixture
def server(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def naming(tmp_path, url):
    return saved(tmp_path, LEGACY.replace("file:///nowhere/0123.pth", url))


def test_states_are_fetched_only_when_asked(tmp_path, server):
    torch.save(ONES, tmp_path / "state.pth")
    for url in (f"{server}/state.pth", (tmp_path / "state.pth").as_uri()):
        model = gpt2(config := naming(tmp_path, url))
        assert (values(model)[FC_WEIGHT] != 1).all()
        fetch_states(model, config)
        assert (values(model)[FC_WEIGHT] == 1).all()
        assert slots(model)[FC_WEIGHT].format == BlockFloat(bits=4, block_size=16)


@pytest.mark.parametrize(
    ("name", "message"), [("absent.pth", "404"), ("0" * 32 + ".pth", "MD5"), ("large.pth", "larger than")]
)
def test_a_failed_fetch_says_why(tmp_path, server, name, message):
    torch.save(ONES, tmp_path / f"{'0' * 32}.pth")
    (tmp_path / "large.pth").write_bytes(bytes(2 << 20))
    with pytest.raises(InputError, match=message):
        fetch_states(gpt2(), naming(tmp_path, f"{server}/{name}"))


def test_download_urls():
    assert (
        download_url("https://huggingface.co/a/b/blob/c/d.pth")
        == "https://huggingface.co/a/b/resolve/c/d.pth"
    )
    assert download_url("file:///blob/d.pth") == "file:///blob/d.pth"
    with pytest.raises(InputError, match="not an https, http or file URL"):
        download_url("d.pth")


def test_a_run_under_a_config_exports_what_it_trained(tmp_path, cli):
    samebits.export(gpt2(), tmp_path / "float", to="safetensors")
    np.save(tmp_path / "ids.npy", np.random.default_rng(0).integers(0, 50, 800))
    config, run, out = saved(tmp_path, MIXED), tmp_path / "run", tmp_path / "out"
    data = ("--data", tmp_path / "ids.npy")
    for command in (
        ("train", tmp_path / "float", "--recipe", config, *data, "--steps", "2", "--out", run),
        ("export", run, "--to", "dmx", "--like", config, "--out", out),
        ("verify", out, "--against", run),
    ):
        status, _, errors = cli(*command)
        assert status == 0, errors
    assert (values(samebits.load(out))[FC_WEIGHT] != values(gpt2(config))[FC_WEIGHT]).any()
    metrics = json.loads(cli("eval", out, *data, "--json")[1])
    assert metrics["kl"] > 0
    assert metrics["token_by_token_perplexity"] != metrics["token_by_token_window_perplexity"]
