"""Running a folder in mlx-lm."""

from pathlib import Path

import numpy as np

from samebits.errors import RunError, require
from samebits.models.runtime import LanguageRuntime
from samebits.targets.clients import Decoding


class MlxLm(LanguageRuntime):
    """A folder, loaded in mlx-lm.

    With `exact`, activations are float32, and not of the file's 16-bit type. The codes stay packed.
    """

    def __init__(self, folder: Path, *, exact: bool = True) -> None:
        self._mx, mlx_lm = require("mlx.core", "mlx"), require("mlx_lm", "mlx")
        self.name = f"mlx-lm {mlx_lm.__version__}"
        self.has_gpu = self._mx.default_device() == self._mx.gpu
        try:
            self._model = mlx_lm.utils.load_model(folder)[0]
        except (ValueError, TypeError) as error:
            raise RunError(f"{folder}: {self.name} does not load it ({str(error)[:300]})") from None
        if exact:
            self._model.set_dtype(self._mx.float32)

    def decoding(self) -> Decoding:
        cache = require("mlx_lm.models.cache", "mlx").make_prompt_cache(self._model)
        return lambda ids: np.array(self._model(self._mx.array(ids), cache=cache).astype(self._mx.float32))

    def logits(self, ids: np.ndarray) -> np.ndarray:
        return self.decoding()(ids)
