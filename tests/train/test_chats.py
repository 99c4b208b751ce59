"""Fine-tuning on conversations, with the settings left to the run."""

import datetime
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import samebits
from samebits import InputError, RunError
from samebits.calibration.engine import curvature
from samebits.calibration.methods import gptq
from samebits.layers.slots import slots
from samebits.storage import run_folder
from samebits.storage.saved_model import fingerprint
from samebits.train import arguments, evaluation, preparation
from tests.conftest import ROOT
from tests.data.text_samples import prose, turns

STORED = Path(__file__).with_name("stored_chat_runs")
MODEL = STORED / "float"
"""A GPT-2 with 512 positions and ChatML."""
USUAL = {"model": MODEL, "recipe": STORED / "recipe.yaml", "calibration_batches": 2, "learning_rate": 0.01}


def chats(count, answer="the cat"):
    return [{"messages": turns(prose(6, n), answer)} for n in range(count)]


def record(run):
    return json.loads((run / "run.json").read_text())


def prepared(tmp_path, **settings):
    return preparation.prepare(*arguments.parse(None, USUAL | {"out": tmp_path} | settings, None, None))


def test_the_command_learns_the_answers_and_gives_an_account(cli, tmp_path):
    (data := tmp_path / "chats.jsonl").write_text(
        "".join(json.dumps(x | {"mood": 1}) + "\n" for x in chats(200))
    )
    flags = "--recipe", USUAL["recipe"], "--calibration-batches", 2, "--learning-rate", 0.03
    status, _, told = cli(
        "train", MODEL, *flags, "--data", data, "--eval-data", data, "--out", run := tmp_path / "run"
    )
    assert status == 0
    before, after = (samebits.evaluate(model, data, teacher="none")["loss"] for model in (MODEL, run))
    assert after < before / 2
    assert [stage["kind"] for stage in record(run)["stages"]] == ["steps", "calibrate"]
    for words in (
        "Data: 200 rows in",
        "Stage 1: learn the answers in float",
        "Stage 2: calibrate",
        "before, ",
        " MB",
    ):
        assert words in told
    assert record(run)["finished"]
    assert told.count("are not used: mood") == 1
    assert told.splitlines()[-1] == f"Next: samebits export {run} --out DIR"
    assert sorted(path.name for path in run.iterdir()) == [".lock", "best", "checkpoints", "logs", "run.json"]


@pytest.mark.parametrize(
    "long", [("system", "user", "assistant"), ("user", "assistant")], ids=["prompt", "answer"]
)
def test_a_chat_that_fits_the_model_is_scored_whole_beside_short_ones(long):
    texts = (prose(350), "a mat", "sat") if "system" in long else ("a mat", prose(350))
    rows = [*chats(30), {"messages": [{"role": r, "content": x} for r, x in zip(long, texts, strict=True)]}]
    model, tokenizer = (
        transformers.GPT2LMHeadModel.from_pretrained(MODEL),
        transformers.AutoTokenizer.from_pretrained(MODEL),
    )
    losses = []
    for messages in (row["messages"] for row in rows):
        ids = torch.tensor(tokenizer.apply_chat_template(messages)["input_ids"])
        start = len(tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True)["input_ids"])
        logits = model(ids[None]).logits[0, start - 1 : -1]
        losses += torch.nn.functional.cross_entropy(logits, ids[start:], reduction="none").tolist()
    assert 384 < len(ids) <= 512
    scores = samebits.evaluate(MODEL, rows)
    assert (scores["tokens"], scores["loss"]) == (len(losses), pytest.approx(np.mean(losses), rel=1e-6))


def test_a_chat_that_does_not_fit_is_a_bad_row_unless_it_is_to_be_cut(tmp_path, caplog):
    rows = [*chats(2), {"messages": turns("a mat", prose(600))}]
    with pytest.raises(
        InputError, match=r"data\[2\]: has \d+ tokens, and the model takes 512.*--sequence-length"
    ):
        prepared(tmp_path, data=rows)
    assert prepared(tmp_path, data=rows, skip_bad_rows=True).data.skipped == 1
    assert prepared(tmp_path, data=rows, sequence_length=512).data.rows == 3
    assert "were split" in caplog.text


def test_a_pass_sees_every_row_that_is_not_held_out_and_long_ones_have_their_own_batches(tmp_path):
    rows = [{"input_ids": [n // 300, n % 300, *[7] * (400 if n % 500 == 0 else 30)]} for n in range(1100)]
    job = prepared(tmp_path, data=[row | {"labels": [-100, *row["input_ids"][1:]]} for row in rows])

    def numbers(ids, segments):
        starts = np.flatnonzero((np.diff(segments, prepend=0) != 0) & (segments != 0))
        return set((300 * ids[starts] + ids[starts + 1]).tolist())

    batches = [job.batches[number] for number in range(job.config.steps)]
    first = batches[: int(job.steps_per_pass)]
    seen = set().union(*(numbers(*row) for b in first for row in zip(b["ids"], b["segments"], strict=True)))
    held_out = set().union(*(numbers(w["ids"], w["segments"]) for w in job.eval_data.examples))
    assert (len(job.eval_data.examples), seen & held_out, seen | held_out) == (4, set(), set(range(1100)))
    assert sorted(b["ids"].shape for b in first) == [(2, 448)] * 2 + [(4, 256)] * (len(first) - 2)


def test_the_templates_date_is_stored_and_told_again_on_resuming(tmp_path, monkeypatch):
    template = shutil.copytree(MODEL, tmp_path / "model") / "chat_template.jinja"
    template.write_text("{{ strftime_now('%d %b %Y') }}" + template.read_text())
    settings = {
        "model": template.parent,
        "data": chats(4),
        "steps": 0,
        "recipe": "none",
        "out": tmp_path / "run",
    }

    class Earlier(datetime.date):
        @classmethod
        def today(cls):
            return cls(2020, 2, 3)

    with monkeypatch.context() as patch:
        patch.setattr(datetime, "date", Earlier)
        samebits.finetune(**USUAL | settings)
    job = prepared(tmp_path, **settings)
    assert record(tmp_path / "run")["date"] == "2020-02-03"
    assert job.task.model.assets.tokenizer.decode(job.data.examples[0]["ids"]).startswith("03 Feb 2020")


@pytest.mark.slow
def test_the_best_float_step_is_calibrated_as_a_run_that_ended_there_would_be(tmp_path):
    settings = USUAL | {
        "data": chats(40),
        "schedule": "constant",
        "warmup": 0,
        "learning_rate": 0.03,
        "eval_every": 2,
    }
    others = chats(8, "1984 naïve")  # Their loss falls with that of the turn's end, and then rises.
    samebits.finetune(**settings, eval_data=others, steps=24, out=tmp_path / "run")
    best = record(tmp_path / "run")["best_step"]
    assert 0 < best < 24
    wanted, kept = (
        samebits.finetune(**settings, steps=best, out=tmp_path / "short"),
        samebits.load(tmp_path / "run/best"),
    )
    assert fingerprint(kept) == fingerprint(wanted)


@pytest.mark.slow
def test_fine_tuning_into_four_bits_is_float_steps_and_then_guided_rounding(tmp_path):
    settings = USUAL | {"data": [prose(300, n) for n in range(6)]}
    ours = samebits.finetune(**settings, distill=0, steps=3, out=tmp_path / "run")
    in_float = samebits.finetune(**settings | {"recipe": "none"}, steps=3, out=tmp_path / "float")
    wanted = samebits.finetune(**settings | {"model": in_float}, steps=0, out=tmp_path / "later")
    for model in (ours, samebits.load(tmp_path / "run")):
        for path, slot in slots(model).items():
            np.testing.assert_array_equal(slot.value(), slots(wanted)[path].value(), path)


STAGED = USUAL | {
    "data": STORED / "chats.jsonl",
    "eval_data": STORED / "chats.jsonl",
    "steps": 6,
    "quantize_from": 3,
}
STAGED |= {"ema_decay": 0.5, "save_every": 2, "eval_every": 2}
"""It has a stage of each kind."""


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    samebits.finetune(**STAGED, out=(run := tmp_path_factory.mktemp("unbroken")))
    return run


def assert_same_result(run, wanted):
    for name in (".", "best"):
        assert fingerprint(samebits.load(run / name)) == fingerprint(samebits.load(wanted / name))
    assert record(run)["evaluations"] == record(wanted)["evaluations"]


@pytest.mark.slow
@pytest.mark.usefixtures("takes_signals")
def test_a_signal_stops_any_work_and_no_step_or_rounding_is_done_again(unbroken, tmp_path, monkeypatch):
    places = {"scores_of": evaluation, "solve": gptq, "finished": curvature._OfProduct}
    calls, due = dict.fromkeys(places, 0), {"scores_of": (2, 4, 10), "finished": (2,), "solve": (2,)}

    def signalling(name, function):
        def call(*arguments):
            calls[name] += 1
            if calls[name] in due[name]:
                signal.raise_signal(signal.SIGTERM)
            return function(*arguments)

        return call

    for name, owner in places.items():
        monkeypatch.setattr(owner, name, signalling(name, getattr(owner, name)))
    for step in (2, 3, 3, 3, 6):
        with pytest.raises(RunError, match=f"stopped and saved at step {step}; run the same command"):
            samebits.finetune(**STAGED, out=tmp_path / "run")
        assert not record(tmp_path / "run")["finished"]
        with pytest.raises(InputError, match=r"is unfinished.*Resume it.*--unfinished"):
            samebits.export(tmp_path / "run", tmp_path / "out")
    samebits.finetune(**STAGED, out=tmp_path / "run")
    assert_same_result(tmp_path / "run", unbroken)
    assert calls["solve"] == 2 + 1


KILLED = """
import os, signal, sys
import samebits
from samebits.calibration.methods import gptq

def kill(*_):
    os.kill(os.getpid(), signal.SIGKILL)

if sys.argv[2] == "calibration":
    gptq.solve = kill
samebits.finetune(sys.argv[1], on_step=lambda step, _: str(step) == sys.argv[2] and kill())
"""


@pytest.mark.slow
def test_a_run_that_is_killed_in_each_kind_of_stage_ends_with_the_same_bytes(unbroken, tmp_path):
    (config := tmp_path / "c.json").write_text(json.dumps(STAGED | {"out": "run"}, default=str))
    cached = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache")}
    for place in ("2", "calibration", "5"):
        assert (
            subprocess.run([sys.executable, "-c", KILLED, config, place], cwd=ROOT, env=cached).returncode
            == -9
        )
        if place == "calibration":
            assert run_folder.last_checkpoint(tmp_path / "run").step == 3, "no step is lost"
    samebits.finetune(config)
    assert_same_result(tmp_path / "run", unbroken)
    ours, wanted = (
        samebits.export(run, tmp_path / name) for name, run in (("a", tmp_path / "run"), ("b", unbroken))
    )
    assert (ours / "model.onnx.data").read_bytes() == (wanted / "model.onnx.data").read_bytes()


def test_an_unfinished_run_is_exported_only_on_request_and_keeps_its_stages(cli, tmp_path, caplog):
    folder = shutil.copytree(STORED, tmp_path / "stored")
    for name, why in {"distilling-v2": "stands at step 2 of 4", "pending-v3": "has yet to round"}.items():
        status, _, told = cli("export", folder / name, "--out", tmp_path / "out")
        assert (status, why in told, "Resume it" in told) == (2, True, True)
    assert (
        cli(
            "export", folder / "pending-v3", "--unfinished", "--to", "safetensors", "--out", tmp_path / "out"
        )[0]
        == 0
    )
    with pytest.raises(InputError, match="in float until step 4"):
        samebits.finetune(folder / "config.json", steps=3, out=folder / "pending-v3")
    with caplog.at_level(logging.WARNING, "samebits"):
        prepared(tmp_path / "next", model=folder / "pending-v3", data=chats(2))
    assert "starts from its last checkpoint" in caplog.text


@pytest.mark.slow
def test_a_full_disk_gives_one_line_and_the_run_goes_on_once_there_is_room(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=250k", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("mounting is not allowed here")
    try:
        settings = USUAL | {"data": STORED / "chats.jsonl", "recipe": "none", "steps": 2, "out": disk / "run"}
        (config := tmp_path / "c.json").write_text(json.dumps(settings, default=str))
        done = subprocess.run(
            [sys.executable, "-m", "samebits", "train", "--config", config], capture_output=True, text=True
        )
        ours = ("Data", "Stage", "Training", "Evaluating", "samebits train")
        others = [line for line in done.stderr.splitlines() if not line.startswith(ours)]
        assert done.returncode == 1
        assert others == [
            f"samebits: {disk / 'run'}: cannot be written (No space left on device); make room on that disk, "
            "and run the same command to go on from step 0"
        ]
        subprocess.run(["mount", "-o", "remount,size=9m", disk], check=True)
        samebits.finetune(config)
        assert record(disk / "run")["finished"]
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_limit_on_the_examples_counts_whole_windows(tmp_path):
    rows = [{"messages": turns("a", prose(120, n))} for n in range(50)]
    assert [len(window["ids"]) for window in prepared(tmp_path, data=rows, max_examples=3).data.examples] == [
        512
    ] * 3
