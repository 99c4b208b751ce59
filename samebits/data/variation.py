"""Speech as another take of it might sound: faster or slower, louder or softer, and over some noise."""

import numpy as np

_SPEEDS = (88, 112)
"""In per cent. The pitch changes along with the speed, so the voice sounds like another speaker's."""
_GAINS, _SIGNAL_TO_NOISE = (-15, 5), (10, 45)
"""In decibels."""


def varied(audio: np.ndarray, seed: int, most_samples: int) -> np.ndarray:
    """Changes a recording's speed, level and noise at random.

    The same seed gives the same change. Speech is slowed only as far as it still fits `most_samples`.
    """
    import scipy.signal  # Importing it would slow every other command.

    generator = np.random.default_rng(seed)
    slowest = max(_SPEEDS[0], -(-100 * len(audio) // most_samples))
    audio = scipy.signal.resample_poly(audio, 100, generator.integers(slowest, _SPEEDS[1], endpoint=True))
    # From a hiss to a rumble.
    noise = scipy.signal.lfilter([1], [1, -generator.uniform(0, 0.98)], generator.normal(size=len(audio)))
    noise *= np.sqrt(np.square(audio).mean() / np.square(noise).mean())
    noise_gain, gain = (10 ** (generator.uniform(*range) / 20) for range in (_SIGNAL_TO_NOISE, _GAINS))
    return ((audio + noise / noise_gain) * gain).astype(np.float32)
