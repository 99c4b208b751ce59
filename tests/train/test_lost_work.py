"""Whatever goes wrong around a run, what it has done stays."""

import errno
import json
import shutil

import pytest
from tensorboardX import record_writer

import samebits
from samebits import InputError
from samebits.storage import run_folder, saved_model
from samebits.train.arguments import read_config
from tests.whispers import INT4, tiny_whisper, write_speech


@pytest.fixture(scope="module")
def settings(whisper_checkpoint):
    return {
        "model": whisper_checkpoint,
        "recipe": INT4,
        "distill": 0,
        "calibrate": False,
        "steps": 4,
        "workers": 0,
    }


@pytest.fixture(scope="module")
def finished(settings, tmp_path_factory):
    """A folder of data, with its run inside it."""
    corpus = write_speech(tmp_path_factory.mktemp("corpus")).parent
    samebits.finetune(**settings, data=corpus, eval_data=corpus, out=corpus / "run")
    return corpus


@pytest.fixture
def corpus(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "corpus")


def go_on(settings, corpus, **changes):
    return samebits.finetune(**settings | changes, data=corpus, eval_data=corpus, out=corpus / "run")


def test_a_run_inside_its_text_data_resumes(tmp_path):
    (tmp_path / "a.txt").write_text("the ferry leaves at noon " * 20)
    sizes = {"vocab_size": 300, "n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 16}
    for _ in range(2):
        samebits.finetune(model="new:gpt2", architecture=sizes, data=tmp_path, out=tmp_path / "run", steps=0)
    assert json.loads((tmp_path / "run" / "run.json").read_text())["finished"]


def test_a_cut_sample_of_codes_and_a_full_disk_under_the_log_cost_no_step(
    settings, corpus, caplog, monkeypatch
):
    def full(self, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(record_writer.RecordWriter, "write", full)
    (sample := corpus / "run" / run_folder.CODE_SAMPLE).write_bytes(sample.read_bytes()[:100])
    go_on(settings, corpus, steps=20)
    assert run_folder.checkpoint_steps(corpus / "run") == [20]
    assert "first-codes.npz: is damaged" in caplog.text
    assert caplog.text.count("No space left on device") == 1


def test_a_clip_that_vanishes_ends_the_run_with_a_save(settings, finished, tmp_path):
    corpus = write_speech(tmp_path / "corpus").parent

    def lose_a_clip(step, metrics):
        if step == 1:
            for number in range(6):
                (corpus / f"{number}.wav").unlink()

    with pytest.raises(InputError, match=r"wav: no such file.* keeps step 1"):
        go_on(settings, corpus, on_step=lose_a_clip)
    write_speech(corpus)
    assert saved_model.fingerprint(go_on(settings, corpus)) == saved_model.fingerprint(
        samebits.load(finished / "run")
    )


def test_a_run_that_diverges_fails_and_keeps_its_good_checkpoint(settings, speech, tmp_path):
    with pytest.raises(samebits.RunError, match=r"has diverged.* keeps step 0.*--learning-rate"):
        samebits.finetune(**settings | {"recipe": "none"}, data=speech, out=tmp_path, learning_rate=3e2)
    assert run_folder.checkpoint_steps(tmp_path) == [0]


def test_a_run_without_its_checkpoints_keeps_its_best_model(settings, corpus):
    shutil.rmtree(corpus / "run" / "checkpoints")
    with pytest.raises(InputError, match=r"has lost its checkpoints, and a new run would replace .*best"):
        go_on(settings, corpus)
    assert samebits.load(corpus / "run" / "best")


def test_resuming_refuses_a_changed_config(settings, corpus, tmp_path):
    config = shutil.copytree(settings["model"], tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"encoder_attention_heads": 4}))
    with pytest.raises(InputError, match="encoder_attention_heads was 2, and is now 4"):
        go_on(settings, corpus, model=config.parent, steps=6)


def test_an_export_does_not_replace_the_deployed_model_that_its_run_began_as(speech, tmp_path):
    deployed = samebits.export(tiny_whisper(INT4), tmp_path / "deployed", "openvino")
    returned = samebits.finetune(model=samebits.load(deployed), data=speech, out=tmp_path / "a", steps=0)
    samebits.finetune(model=deployed, data=speech, out=tmp_path / "b", steps=0)
    # An earlier release recorded it only in run.json.
    earlier = samebits.load(tmp_path / "b")
    earlier.origin = type(earlier.origin)()
    for model in (returned, tmp_path / "a", earlier):
        with pytest.raises(InputError, match=r"would overwrite .*deployed, which the export is made from"):
            samebits.export(model, deployed)


def test_a_count_with_a_dot_for_thousands_is_refused(tmp_path):
    (tmp_path / "a.yaml").write_text("clip_norm: 2.000\nsteps: 1e3")
    assert (read_config(tmp_path / "a.yaml").clip_norm, read_config(tmp_path / "a.yaml").steps) == (2, 1000)
    (tmp_path / "a.yaml").write_text("steps: 1.000")
    with pytest.raises(InputError, match=r"steps: 1\.000 could be 1 or 1000"):
        read_config(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    "arguments",
    [
        "train MODEL --data DATA --out gs://bucket/run",
        "train MODEL --data s3://bucket/data --out run",
        "train MODEL --data DATA --config cloud.yaml",
        "export MODEL --out gs://bucket/out",
        "plan MODEL --data DATA --to onnx --size 1MB --out gs://bucket/recipe.yaml",
        "inspect hf://someone/model",
        "demo --out gs://bucket/demo",
    ],
)
def test_a_url_is_refused_before_any_library_sees_it(
    arguments, cli, whisper_checkpoint, speech, tmp_path, monkeypatch
):
    monkeypatch.setattr(record_writer, "open_file", lambda path: pytest.fail(f"{path} was opened"))
    monkeypatch.setattr("samebits.train.checkpoints.Writer", lambda *_: pytest.fail("Orbax was started"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cloud.yaml").write_text("out: gs://bucket/run")
    status, _, error = cli(
        *({"MODEL": whisper_checkpoint, "DATA": speech}.get(x, x) for x in arguments.split())
    )
    assert (status, "is a URL" in error) == (2, True), error
    assert [path.name for path in tmp_path.iterdir()] == ["cloud.yaml"]
