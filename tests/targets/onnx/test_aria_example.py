import mido
import pytest

import samebits
from samebits.data.midi import VOCAB_SIZE, tokenize_midi
from tests.conftest import ROOT


def test_the_example_trains_ships_and_plays(shared, tmp_path):
    pieces = shared / "data/midi/borodin"
    run = tmp_path / "run"
    samebits.finetune(ROOT / "examples/aria-onnx.yaml", data=pieces, steps=10, sequence_length=64, out=run)
    out = samebits.export(samebits.load(run), tmp_path / "out", to="onnx")
    options = samebits.DataOptions(sequence_length=64, max_examples=4)
    assert samebits.verify(out, run, pieces, options=options).passed

    in_runtime, in_jax = (samebits.evaluate(model, pieces, options=options) for model in (out, run))
    assert in_runtime["runtime"].startswith("ONNX Runtime")
    assert in_runtime["perplexity"] == pytest.approx(in_jax["perplexity"], rel=1e-4)
    assert in_runtime["perplexity"] < VOCAB_SIZE  # Better than guessing, after only ten steps.

    prompt = pieces / "bor_ps5.mid"
    continued = samebits.generate(out, prompt, out=tmp_path / "continued.mid", max_tokens=30, temperature=1.0)
    assert mido.MidiFile(continued).length > 0
    assert len(tokenize_midi(continued)) > len(tokenize_midi(prompt))
