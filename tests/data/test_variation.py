"""Other takes of a recording, and text that loops."""

import numpy as np
import pytest

from samebits.data.repetition import loops
from samebits.data.variation import varied

TONE = np.sin(2 * np.pi * 400 * np.arange(16_000) / 16_000).astype(np.float32) / 10


def test_speed_level_and_noise_vary_and_the_pitch_follows_the_speed():
    takes = [varied(TONE, seed, 17_000) for seed in range(30)]
    lengths, levels = np.array([(len(take), take.std() / TONE.std()) for take in takes]).T
    assert 14_200 < lengths.min() < 15_000 and 16_300 < lengths.max() <= 17_000
    assert levels.min() < 0.3 and levels.max() > 1.3
    spectra = [np.square(np.abs(np.fft.rfft(take))) for take in takes]
    assert {int(spectrum.argmax()) for spectrum in spectra} == {400}  # As many cycles, in another time.
    shares = [1 - spectrum[395:406].sum() / spectrum.sum() for spectrum in spectra]
    assert min(shares) < 0.002 and 0.03 < max(shares) < 0.12
    np.testing.assert_array_equal(varied(TONE, 7, 17_000), takes[7])


def test_a_full_window_still_fits_and_silence_stays_silent():
    assert max(len(varied(TONE, seed, len(TONE))) for seed in range(30)) == len(TONE)
    assert not varied(np.zeros(800, np.float32), 0, 800).any()


@pytest.mark.parametrize(
    ("text", "runs_away"),
    [
        ("He went home, and " + "he said that " * 6, True),
        ("I'm sorry. " * 3 + "i'm sorry.\n" * 3, True),
        ("".join(f"{n}. Eat more fruit.\n" for n in range(8, 13)), True),
        ("谢谢大家" * 20, True),
        ("a" * 80, True),
        ("No, no, no, no, no, said the king, and went on with his breakfast.", False),
        ("Row, row, row your boat gently down the stream. " * 3, False),
        ("Results\n" + "-" * 79 + "\n" + " " * 80 + "end", False),
        (", ".join(map(str, range(1, 50))), False),
        ("It is " + "2, " * 30, True),
        ("", False),
    ],
)
def test_a_loop_is_told_from_ordinary_repetition(text, runs_away):
    assert loops(text) == runs_away
