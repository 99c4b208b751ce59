"""Released models in the runtimes' standard clients, through the clients' own calls.

    python -m benchmarks.clients parakeet nvidia/parakeet-ctc-0.6b            # WER in onnx-asr and in JAX
    python -m benchmarks.clients whisper openai/whisper-tiny OPTIMUM_FOLDER   # time and size beside it

OPTIMUM_FOLDER is `optimum-cli`'s int4 export of that model, as docs/whisper-openvino.md makes it.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import samebits
from benchmarks.judges import SpeechJudge
from benchmarks.quality import DEV
from samebits.data import read_audio
from samebits.data.speech import word_error_rate
from samebits.layers.dequantized import dequantized
from samebits.tasks.speech.arrays import encode

_ROUNDS = 9


def megabytes(folder: Path, pattern: str) -> float:
    return round(sum(path.stat().st_size for path in folder.glob(pattern)) / 1e6, 2)


def parakeet(checkpoint: str, out: Path) -> dict[str, Any]:
    """Plain rounding, on 16 recordings. onnx-asr computes the features itself."""
    import onnx_asr

    judge = SpeechJudge(checkpoint, DEV, 16)
    samebits.quantize(model := judge.teacher, "onnx-int4")
    samebits.export(model, out)
    client = onnx_asr.load_model(f"nemo-conformer-{model.config.head}", out)
    heard = {"onnx-asr": [client.recognize(clip.audio()) for clip in judge.clips], "jax": []}
    del client
    plain = dequantized(model)
    for start in range(0, len(judge.clips), 6):
        encoded = encode(plain, judge.task.inputs(judge.clips[start : start + 6]))
        heard["jax"] += map(plain.detokenize, plain.greedy(*encoded))
    return {
        "megabytes": megabytes(out, "*.onnx*"),
        "wer": {name: word_error_rate([c.text for c in judge.clips], texts) for name, texts in heard.items()},
        "same_transcripts": sum(a == b for a, b in zip(*heard.values(), strict=True)),
    }


def whisper(checkpoint: str, optimum: Path, out: Path) -> dict[str, Any]:
    """The two pipelines take turns, with OpenVINO's default settings."""
    import openvino_genai

    samebits.quantize(model := samebits.load(checkpoint), "openvino-int4-full")
    folders = {"samebits": samebits.export(model, out), "optimum": optimum}
    pipelines = {name: openvino_genai.WhisperPipeline(folder, "CPU") for name, folder in folders.items()}
    clips = [read_audio(path).tolist() for path in sorted(DEV.rglob("*.flac"))[:4]]
    seconds: dict[str, list[float]] = {name: [] for name in folders}
    texts = {}
    for _ in range(1 + _ROUNDS):
        for name, pipeline in pipelines.items():
            start = time.perf_counter()
            texts[name] = [pipeline.generate(clip, language="<|en|>").texts[0] for clip in clips]
            seconds[name].append(time.perf_counter() - start)
    ratios = np.divide(*seconds.values())[1:]
    return {
        "megabytes": {name: megabytes(folder, "openvino_*coder_model.*") for name, folder in folders.items()},
        "seconds": {name: np.median(times[1:]) for name, times in seconds.items()},
        "time_ratio": np.percentile(ratios, [50, 0, 100]).round(3).tolist(),
        "same_transcripts": texts["samebits"] == texts["optimum"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=("parakeet", "whisper"))
    parser.add_argument("checkpoint")
    parser.add_argument("optimum", nargs="?", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.suite == "parakeet":
            print(json.dumps(parakeet(arguments.checkpoint, Path(folder, "out"))))
        else:
            print(json.dumps(whisper(arguments.checkpoint, arguments.optimum, Path(folder, "out"))))


if __name__ == "__main__":
    main()
