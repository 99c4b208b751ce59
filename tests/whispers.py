"""A two-layer Whisper with a 2 s window, and a small set of speech that fits it."""

import json
import wave

import numpy as np

import samebits
from samebits.cli.demo import SPEECH
from samebits.data import read_audio
from samebits.layers.slots import slots
from samebits.quant import NNCFInt

SIZES = {
    "d_model": 32,
    "max_source_positions": 100,
    "encoder_layers": 2,
    "encoder_attention_heads": 2,
    "encoder_ffn_dim": 64,
    "decoder_layers": 1,
    "decoder_attention_heads": 2,
    "decoder_ffn_dim": 48,
    "max_target_positions": 24,
    "vocab_size": 40,
}
TEXTS = ["a ferry", "to bake", "a narrow path", "please turn", "the museum", "heavy rain"]
INT4 = samebits.Recipe(
    [("encoder.conv*", NNCFInt(bits=8, symmetric=False)), ("encoder", NNCFInt(group_size=16))],
    frozen=["decoder"],
)


def tiny_whisper(recipe=None, seed=0, **sizes):
    """Every weight is random, biases and norms too, so that no two tensors can be mixed up unnoticed."""
    model = samebits.create("whisper", SIZES | sizes, seed=seed)
    generator = np.random.default_rng(seed)
    for slot in slots(model).values():
        if not slot.is_head:
            slot.set_latent(slot.value() + generator.normal(0, 0.08, slot.shape))
    model.assets = model.assets.updated({"tokenizer.json": model.new_tokenizer(TEXTS)})
    model.mark_head_untrained()
    if recipe is not None:
        samebits.quantize(model, recipe)
    return model


def write_wav(path, samples, rate=16_000):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((np.asarray(samples) * 32767).astype("<i2").tobytes())
    return path


def write_speech(folder):
    """Returns the manifest."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for index, text in enumerate(TEXTS):
        write_wav(folder / f"{index}.wav", read_audio(SPEECH / f"train-{index:02}.opus", 0, 24_000))
        rows.append(json.dumps({"audio": f"{index}.wav", "text": text}) + "\n")
    (folder / "manifest.jsonl").write_text("".join(rows))
    return folder / "manifest.jsonl"


def features(model, batch=2):
    shape = batch, model.window, model.config.num_mel_bins
    return np.random.default_rng(1).normal(0, 0.5, shape).astype(np.float32)
