"""The commands of each job's page, with tiny models in folders that have the hub's names.

`test_install.py` runs them at full size.
"""

import os
import shutil
import sys
from pathlib import Path

import pytest

import samebits
from samebits.cli.demo import SPEECH
from tests import chat_models, jobs
from tests.conftest import ROOT
from tests.data.text_samples import prose
from tests.families import SHAPES
from tests.targets.test_whisper_cpp import whisper
from tests.whispers import TEXTS

SMOLLM, WHISPER = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"
CONCLUSIONS = ("verified", "Run it", "Next:", "Size")


def chat_model(out):
    chat_models.qwen(out, chat_models.CHATML, hybrid=False)
    chat_models.edit_json(out / "config.json", lambda data: data.update(max_position_embeddings=2048))
    return out


def parakeet(out):
    model = samebits.create("conformer", SHAPES["conformer"] | {"vocab_size": 40, "subsampling_factor": 8})
    model.assets = model.assets.updated({"tokenizer.json": model.new_tokenizer(TEXTS)})
    return samebits.export(model, out, "safetensors")


STAND_INS = {
    "quantizing": {SMOLLM: chat_model},
    "chats": {SMOLLM: chat_model},
    "subtitles": {WHISPER: lambda out: samebits.export(whisper(), out, "safetensors")},
    "parakeet": {"nvidia/parakeet-ctc-0.6b": parakeet},
    "npu": {WHISPER: lambda out: samebits.export(whisper(), out, "safetensors")},
    "own-loop": {},
    "accelerators": {"distilbert/distilgpt2": chat_model},
}


@pytest.fixture
def only_letters(llama_cpp, tmp_path_factory, monkeypatch):
    """A random model writes bytes that are not UTF-8, on which `llama-cli` aborts. So it gets a grammar."""
    script = tmp_path_factory.mktemp("programs") / "llama-cli"
    script.write_text(f"#!/bin/sh\nexec '{shutil.which('llama-cli')}' --grammar 'root ::= [a-z ]+' \"$@\"\n")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(script.parent), prepend=os.pathsep)


@pytest.mark.parametrize("name", jobs.NAMES)
def test_a_pages_commands_run_as_written(name, speech, only_letters, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    models = {hub_id: make(tmp_path / "model") for hub_id, make in STAND_INS[name].items()}
    (corpus := tmp_path / "corpus.txt").write_text(prose(400))
    inputs = {"speech": speech.parent, "talk.flac": SPEECH / "test-00.opus", "corpus.txt": corpus}
    jobs.lay_out(tmp_path / "work", inputs | models)
    results = jobs.follow(name, tmp_path / "work", Path(sys.executable).parent)
    ends = [x._replace(shown=[line for line in x.shown if line.startswith(CONCLUSIONS)]) for x in results]
    assert any(x.shown for x in ends)
    assert [line for x in ends if x.shown for line in x.missing()] == []


def test_the_readme_shows_what_the_jobs_pages_do():
    on_pages = {
        command: shown for name in jobs.NAMES[:2] for command, shown in jobs.commands(jobs.page(name))
    }
    for command, shown in jobs.commands((ROOT / "README.md").read_text()):
        assert set(shown) - {"..."} <= set(on_pages[command]), command


def test_a_page_that_shows_another_line_is_noticed():
    printed = "ok  tensors  all 272 equal the model's\nSize  91.7 MB"
    result = jobs.Result("samebits verify", ["ok tensors all 9 ...", "Size 1.5 MB", "verified"], printed)
    assert result.missing() == ["verified"]
