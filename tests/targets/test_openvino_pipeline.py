"""The documented route, from `optimum-cli` to openvino-genai's WhisperPipeline."""

import json
import shutil
import subprocess

import pytest

import samebits
from samebits import InputError
from samebits.cli.demo import SPEECH
from samebits.data import read_audio
from tests.environments import CACHE, environment

pytestmark = pytest.mark.slow

MODEL = "openai/whisper-tiny"


@pytest.fixture(scope="module")
def optimum():
    folder = CACHE / "whisper-tiny-int4"
    if not folder.exists():
        # torchvision, which optimum-intel pulls in, does not import beside a CPU build of PyTorch.
        scripts = environment(
            "optimum", ["optimum-intel==2.2.0", "transformers==5.5.4"], without=["torchvision"]
        )
        flags = "--task automatic-speech-recognition-with-past --weight-format int4"
        flags += " --sym --group-size 128 --ratio 1.0 --all-layers"
        partial = folder.with_suffix(".partial")
        subprocess.run(
            [scripts / "optimum-cli", "export", "openvino", "-m", MODEL, *flags.split(), partial], check=True
        )
        partial.rename(folder)
    return folder


def differing_files(like, out):
    return [
        path.name for path in sorted(like.iterdir()) if path.read_bytes() != (out / path.name).read_bytes()
    ]


def test_plain_rounding_and_an_import_both_give_optimum_intels_bytes(optimum, tmp_path):
    model = samebits.load(MODEL)
    samebits.quantize(model, "openvino-int4-full")
    assert differing_files(optimum, samebits.export(model, tmp_path / "a", like=optimum)) == []
    assert (
        differing_files(optimum, samebits.export(samebits.load(optimum), tmp_path / "b", like=optimum)) == []
    )

    model = samebits.load(MODEL)
    samebits.quantize(model, "openvino-int4")
    bare = shutil.copy(optimum / "openvino_encoder_model.xml", tmp_path)
    name = "openvino_encoder_model.bin"
    assert (samebits.export(model, tmp_path / "c", like=bare) / name).read_bytes() == (
        optimum / name
    ).read_bytes()
    assert differing_files(optimum, samebits.export(model, tmp_path / "d", like=optimum)) == []
    assert samebits.verify(tmp_path / "d", against=model)

    # A checkpoint whose decoder was fine-tuned elsewhere must not get the folder's old one.
    model.decoder.layer_norm.bias.latent[...] += 0.01
    model.mark_head_untrained()
    with pytest.raises(InputError, match="the graph holds it as int4_sym"):
        samebits.export(model, tmp_path / "e", like=optimum)


def test_a_word_taught_through_int4_comes_out_of_the_pipeline(optimum, tmp_path):
    import openvino_genai

    def transcribe(folder):
        pipeline = openvino_genai.WhisperPipeline(folder, "CPU")
        return pipeline.generate(read_audio(SPEECH / row["audio"]).tolist(), language="<|en|>").texts[0]

    row = json.loads((SPEECH / "train.jsonl").read_text().splitlines()[0])
    taught = {"audio": str(SPEECH / row["audio"]), "text": row["text"].replace("ferry", "zorblat")}
    (tmp_path / "data.jsonl").write_text(json.dumps(taught))
    settings = {"steps": 12, "batch_size": 1, "learning_rate": 3e-4}
    model = samebits.finetune(model=optimum, data=tmp_path / "data.jsonl", out=tmp_path / "run", **settings)
    out = samebits.export(model, tmp_path / "out", like=optimum)

    assert differing_files(optimum, out) == ["openvino_decoder_model.bin", "openvino_encoder_model.bin"]
    verification = samebits.verify(out, against=tmp_path / "run", data=tmp_path / "data.jsonl")
    assert [check.passed for check in verification.checks] == [*[True] * 4, None, None, True, True], (
        verification
    )
    assert "zorblat" not in transcribe(optimum)
    assert "zorblat" in transcribe(out)
    assert samebits.evaluate(out, tmp_path / "data.jsonl")["wer"] < 0.1
