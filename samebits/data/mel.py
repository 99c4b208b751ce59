"""Power spectra and mel filters, and Whisper's front end."""

import functools

import numpy as np

SAMPLE_RATE = 16_000
HOP = 160
WHISPER_REACH = 200
"""The samples to either side of a frame's centre."""

# Slaney's mel scale is linear up to 1 kHz, which is 15 mels, and logarithmic above.
_KNEE_HZ, _KNEE_MEL, _LOG_STEP = 1000.0, 15.0, np.log(6.4) / 27


@functools.cache
def slaney_filters(mels: int, fft_size: int) -> np.ndarray:
    """Triangles of unit area from 0 to 8 kHz, as float64 `[fft_size / 2 + 1, mels]`."""
    points = np.linspace(0, _KNEE_MEL + np.log(SAMPLE_RATE / 2 / _KNEE_HZ) / _LOG_STEP, mels + 2)
    above = _KNEE_HZ * np.exp(_LOG_STEP * (points - _KNEE_MEL))
    edges = np.where(points < _KNEE_MEL, points * _KNEE_HZ / _KNEE_MEL, above)
    low, centre, high = edges[:-2], edges[1:-1], edges[2:]
    hz = np.fft.rfftfreq(fft_size, 1 / SAMPLE_RATE)[:, None]
    triangles = np.maximum(0, np.minimum((hz - low) / (centre - low), (high - hz) / (high - centre)))
    return triangles * 2 / (high - low)


def power_spectrum(padded: np.ndarray, window: np.ndarray, hop: int) -> np.ndarray:
    """`[frames, len(window) / 2 + 1]`, of frames that start at every `hop` samples."""
    frames = np.lib.stride_tricks.sliding_window_view(padded, len(window))[::hop]
    spectrum = np.fft.rfft(frames * window)
    return spectrum.real**2 + spectrum.imag**2


def whisper_features(audio: np.ndarray, mels: int, frames: int) -> np.ndarray:
    """Whisper's log-mel spectrogram `[frames, mels]` of audio padded with silence to `frames`."""
    padded = np.pad(np.pad(audio, (0, frames * HOP - len(audio))), WHISPER_REACH, mode="reflect")
    log = whisper_log_mel(padded, mels)[:frames]
    return whisper_scaled(log, log.max())


def whisper_log_mel(samples: np.ndarray, mels: int) -> np.ndarray:
    """`[frames, mels]`. The first frame is centred on the sample `WHISPER_REACH`."""
    power = power_spectrum(samples, np.hanning(2 * WHISPER_REACH + 1)[:-1], HOP)
    return np.log10(np.maximum(power @ slaney_filters(mels, 2 * WHISPER_REACH), 1e-10))


def whisper_scaled(log_mel: np.ndarray, peak: float) -> np.ndarray:
    """What is over 80 dB below the recording's `peak` counts as silence."""
    return ((np.maximum(log_mel, peak - 8) + 4) / 4).astype(np.float32)


def spec_augment(features: np.ndarray, length: int, generator: np.random.Generator) -> np.ndarray:
    """SpecAugment (Park et al., 2019) on the first `length` frames of `features: [frames, mels]`.

    Two bands of up to a sixth of the mels and two spans of up to a twentieth of the time get the mean.
    """
    masked = features.copy()
    speech = masked[:length]
    mean = speech.mean()
    for view, widest in ((speech.T, features.shape[1] // 6), (speech, length // 20)):
        for width in generator.integers(0, widest, size=2, endpoint=True):
            start = generator.integers(0, len(view) - width, endpoint=True)
            view[start : start + width] = mean
    return masked
