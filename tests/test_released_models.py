"""The released checkpoints against transformers, on two clips of different lengths."""

import numpy as np
import pytest

import samebits
from samebits.data import read_audio
from samebits.targets.base import relative_l2
from samebits.tasks.speech.arrays import encode, pad_features

pytestmark = pytest.mark.slow

CTC, TDT, TURBO = "nvidia/parakeet-ctc-0.6b", "nvidia/parakeet-tdt-0.6b-v3", "openai/whisper-large-v3-turbo"


@pytest.fixture(scope="module")
def clips(shared):
    folder = shared / "data/librispeech/dev/1688/142285"
    return [read_audio(folder / f"1688-142285-000{number}.flac") for number in (2, 3)]


@pytest.mark.parametrize(("name", "kind"), [(CTC, "ParakeetForCTC"), (TDT, "ParakeetForTDT")])
def test_parakeet_gives_transformers_states_text_and_tokens(name, kind, clips):
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(name)
    theirs = getattr(transformers, kind).from_pretrained(name, dtype=torch.float32)
    inputs = processor(clips, sampling_rate=16_000, return_tensors="pt")
    with torch.no_grad():
        wanted = theirs.encoder(**inputs).last_hidden_state.numpy()
        generated = theirs.generate(**inputs)
    texts = processor.batch_decode(getattr(generated, "sequences", generated), skip_special_tokens=True)
    del theirs

    model = samebits.load(name)
    states, lengths = encode(model, pad_features(list(map(model.features, clips)), None))
    for ours, expected, length in zip(states, wanted, lengths.tolist(), strict=True):
        assert relative_l2(ours[:length], expected[:length]) < 1e-4
    assert list(map(model.detokenize, model.greedy(states, lengths))) == [text.strip() for text in texts]
    (first, *_, last), seconds = model.token_times(states, lengths)[0], len(clips[0]) / 16_000
    assert 0 <= first[1] < 1 and seconds - 1 < last[2] < seconds + 0.4
    for text in map(str.strip, texts):
        assert model.tokenize(text) == processor.tokenizer(text, add_special_tokens=False).input_ids
    if name == TDT:  # transformers loses the spaces around digits when it encodes, but not when it decodes.
        tokens = model.tokenize(text := "In 1990, the 4th cost $3.50.")
        assert processor.tokenizer.decode(tokens, group_tokens=False) == model.detokenize(tokens) == text


def test_whisper_large_v3_turbo_gives_transformers_states_and_text(clips):
    import torch
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(TURBO)
    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(TURBO, dtype=torch.float32)
    features = processor(clips, sampling_rate=16_000, return_tensors="pt").input_features
    with torch.no_grad():
        wanted = theirs.model.encoder(features)
        generated = theirs.generate(encoder_outputs=wanted, language="en", task="transcribe")
    texts = processor.batch_decode(generated, skip_special_tokens=True)
    del theirs

    model = samebits.load(TURBO)
    np.testing.assert_allclose(list(map(model.features, clips)), features.mT, atol=1e-3)
    states, lengths = encode(model, pad_features(features.mT.numpy(), model.window))
    assert relative_l2(states, wanted.last_hidden_state) < 1e-4
    assert list(map(model.detokenize, model.greedy(states, lengths))) == [text.strip() for text in texts]
