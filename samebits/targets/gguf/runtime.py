"""Running a GGUF file with llama.cpp's own programs."""

import dataclasses
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from samebits.errors import InputError, RunError
from samebits.models.runtime import LanguageRuntime
from samebits.targets.gguf import vocabulary
from samebits.targets.gguf.container import File

EXACT = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--device", "none")
"""Arguments with which attention is float32, on the CPU."""


def find(program: str) -> str:
    if (found := shutil.which(program)) is None:
        raise InputError(
            f"this needs llama.cpp, and its {program} is not on the PATH; install build 9222 or a later one, "
            "as with `conda install -c conda-forge llama.cpp` or `brew install llama.cpp`"
        )
    return found


def run(program: str, *arguments: object) -> subprocess.CompletedProcess[str]:
    done = subprocess.run(
        [find(program), *map(str, arguments)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        raise RunError(f"{program} failed: {cause(done.stderr)}")
    return done


def cause(log: str) -> str:
    """The lines of a program's log that say why it failed."""
    lines = log.strip().splitlines()
    causes = [line for line in lines if "error" in line.lower() or "assert" in line.lower()]
    return " ".join(causes[:2] or lines[-2:])


class LlamaCpp(LanguageRuntime):
    """The file's tensors in llama.cpp's own kernels, which round their inputs to 8 bits.

    It works on a temporary copy whose vocabulary is `vocabulary.numbered`.
    """

    name = "llama.cpp"

    def __init__(self, file: File) -> None:
        run("llama-results", "--version")  # Before the copy is made.
        self._scratch = tempfile.TemporaryDirectory()
        self._model = Path(self._scratch.name) / "numbered.gguf"
        kept = {key: value for key, value in file.metadata.items() if not key.startswith("tokenizer.")}
        size = len(file.tensors["token_embd.weight"].data)
        dataclasses.replace(file, metadata=kept | vocabulary.numbered(size)).write(self._model)

    def dequantize(self) -> None:
        """From now on, it runs the float32 weights that llama.cpp decodes, and so rounds no inputs."""
        decoded = self._model.with_name("decoded.gguf")
        run("llama-quantize", "--allow-requantize", self._model, decoded, "F32")
        decoded.replace(self._model)

    def logits(self, ids: np.ndarray, arguments: Sequence[object] = ()) -> np.ndarray:
        return np.stack([self._row(row, arguments) for row in ids])

    def _row(self, ids: np.ndarray, arguments: Sequence[object]) -> np.ndarray:
        prompt, out = self._model.with_name("prompt.txt"), self._model.with_name("logits.gguf")
        prompt.write_bytes(vocabulary.as_text(ids).encode())
        sizes = "--ctx-size", max(len(ids), 256), "--batch-size", max(len(ids), 256)
        run("llama-results", "--model", self._model, "--file", prompt, "--output", out, *sizes, *arguments)
        results = File.read(out).tensors
        if not np.array_equal(results["tokens"].data, ids):
            raise RunError(f"{self.name} did not read the prompt as the ids that it was given")
        return np.array(results["logits"].data).reshape(len(ids), -1)
