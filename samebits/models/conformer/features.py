"""NeMo's front end: a log-mel spectrogram, normalized over each clip."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from samebits import schema
from samebits.data.mel import power_spectrum, slaney_filters
from samebits.errors import InputError

LOG_GUARD = 2.0**-24
"""Added before the logarithm. transformers has no setting for it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class FrontEnd:
    """The fields are those of transformers' `ParakeetFeatureExtractor`."""

    feature_size: int
    sampling_rate: Literal[16_000] = 16_000
    hop_length: Literal[160] = 160
    n_fft: int = 512
    win_length: int = 400
    preemphasis: float | None = 0.97

    def __post_init__(self) -> None:
        if not 0 < self.win_length <= self.n_fft:
            raise InputError(f"win_length is {self.win_length}; it must be from 1 to n_fft, {self.n_fft}")

    @classmethod
    def of(cls, mels: int, settings: Mapping[str, Any]) -> "FrontEnd":
        """For a model with `mels` inputs and these settings in its `preprocessor_config.json`."""
        known = {
            field.name: settings[field.name] for field in dataclasses.fields(cls) if field.name in settings
        }
        return schema.build(cls, {**known, "feature_size": mels})

    def __call__(self, audio: np.ndarray) -> np.ndarray:
        """Float32 `[samples // 160, mels]`, each mel with zero mean and unit sample variance."""
        frames = len(audio) // self.hop_length
        if frames < 2:
            raise InputError(
                f"the recording has {len(audio)} samples; it needs {2 * self.hop_length} at least"
            )
        audio = np.asarray(audio, np.float64)
        emphasized = np.concatenate([audio[:1], audio[1:] - (self.preemphasis or 0) * audio[:-1]])
        spare = self.n_fft - self.win_length
        window = np.pad(np.hanning(self.win_length), (spare // 2, spare - spare // 2))
        power = power_spectrum(np.pad(emphasized, self.n_fft // 2), window, self.hop_length)[:frames]
        log = np.log(power @ slaney_filters(self.feature_size, self.n_fft) + LOG_GUARD)
        return ((log - log.mean(0)) / (log.std(0, ddof=1) + 1e-5)).astype(np.float32)
