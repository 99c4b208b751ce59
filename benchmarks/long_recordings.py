"""Whisper on recordings of two minutes: quantized for whisper.cpp, and fine-tuned with the default settings.

    python -m benchmarks.long_recordings tiny|base|finetuned [--rows PATTERN] [--work runs/long]

Everything learns from `librispeech/train`, and is scored on the utterances of `dev`, joined in their order.
`whisper-quantize` has to be on the PATH. What is finished stays in the work folder.
"""

import functools
import pickle
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import samebits
from benchmarks import plot
from benchmarks.judges import summary
from benchmarks.quality import DEV, SPEECH, WHISPER
from benchmarks.released_models import STAGES, Row
from benchmarks.rows import chosen, parser_for
from samebits import output
from samebits.data.bad_rows import BadRows
from samebits.data.entries import Directions
from samebits.data.error_rate import word_errors
from samebits.data.sound import Sound
from samebits.data.speech import read_recordings
from samebits.data.subtitles import Segment, text_of
from samebits.data.transcript_style import count_marks
from samebits.layers.compiled import compiled
from samebits.layers.dequantized import dequantized
from samebits.targets.whisper_cpp.container import FILE
from samebits.targets.whisper_cpp.runtime import WhisperCpp
from samebits.tasks.losses import kl_divergence
from samebits.tasks.scores import Scores
from samebits.tasks.speech import long_form
from samebits.tasks.speech.arrays import pad_tokens
from samebits.tasks.speech.running import Runner

_RECORDINGS = 7
_TYPES = {"tiny": ("q4_0",), "base": ("q4_k", "q3_k", "q2_k")}
_ENGLISH = Directions("en")

Transcribe = Callable[[np.ndarray], Sequence[Segment]]

_logits = compiled(lambda model, *arrays: model.logits(*arrays))
_kl = jax.jit(kl_divergence)


@functools.cache
def recordings() -> list[tuple[np.ndarray, str]]:
    clips = read_recordings(DEV, BadRows())
    ends = np.cumsum([clip.seconds for clip in clips])
    numbers = np.ceil(ends / ends[-1] * _RECORDINGS)
    groups = ([c for c, n in zip(clips, numbers, strict=True) if n == own] for own in np.unique(numbers))
    return [(np.concatenate([c.audio() for c in group]), " ".join(c.text for c in group)) for group in groups]


def transcribed(transcribe: Transcribe) -> dict[str, Any]:
    heard = [transcribe(samples) for samples, _ in recordings()]
    errors = [word_errors(text, text_of(x)) for (_, text), x in zip(recordings(), heard, strict=True)]
    segments = [segment for found in heard for segment in found if segment.text.strip()]
    return summary(Scores({"wer": np.array(errors, float)}), "wer") | {
        "segments": len(segments),
        "without_an_end": sum(segment.end <= segment.start for segment in segments),
        "marks": count_marks(text_of(segments)),
    }


def distance(name: str, file: Path, kept: Path) -> dict[str, Any]:
    """The KL of the file's decoded weights, over the float model's own windows and timed transcripts."""
    teacher, runner = samebits.load(name), Runner(dequantized(samebits.load(file)))
    if not kept.exists():
        sounds = (Sound.of_array(samples) for samples, _ in recordings())
        found = [x for sound in sounds for x in long_form.windows(Runner(teacher), sound, _ENGLISH)]
        output.write_whole(
            kept, pickle.dumps(jax.device_get([(x.batch, x.encoded, x.tokens) for x in found]))
        )
    sums = []
    for batch, wanted, tokens in pickle.loads(kept.read_bytes()):
        row = pad_tokens([tokens], teacher.max_tokens, 160)
        (theirs, mask), (ours, _) = (
            _logits(teacher, *wanted, *row),
            _logits(runner.model, *runner.encode(batch), *row),
        )
        sums.append((np.asarray(_kl(theirs, ours))[np.asarray(mask)].sum(), mask.sum()))
    return summary(Scores({"kl": np.array(sums, float)}), "kl") | {"windows": len(sums)}


def quantized(size: str, work: Path) -> dict[str, Callable[[Row], None]]:
    name = f"openai/whisper-{size}"

    def in_float16() -> Path:
        if not (file := work / "f16.bin").exists():
            samebits.quantize(model := samebits.load(name), "whisper-cpp-f16")
            samebits.export(model, file)
        return file

    def score(row: Row, file: Path) -> None:
        megabytes = row.once("megabytes", lambda: file.stat().st_size / 1e6)
        if row.folder.name != "float":
            found = row.once("distance", lambda: distance(name, file, work / "windows.pickle"))
            plot.record(f"whisper-{size}", row.folder.name, megabytes, found["kl"][0])
        runtime = WhisperCpp(file, _ENGLISH, exact=False)
        row.once("whisper.cpp", lambda: transcribed(lambda samples: runtime.transcribe(samples, _ENGLISH)))

    def vendors(type: str, row: Row) -> None:
        row.folder.mkdir(exist_ok=True)
        subprocess.run(
            ["whisper-quantize", in_float16(), row.folder / FILE, type], check=True, capture_output=True
        )
        score(row, row.folder / FILE)

    def ours(type: str, flags: Sequence[Any], row: Row) -> None:
        recipe, out = f"whisper-cpp-{type}", row.folder / "out"
        row.command("quantize", name, "--recipe", recipe, "--data", SPEECH, *flags, "--out", out)
        score(row, out / FILE)

    rows: dict[str, Callable[[Row], None]] = {"float": lambda row: score(row, in_float16())}
    for type in _TYPES[size]:
        rows[f"whisper-quantize-{type}"] = functools.partial(vendors, type)
        for stage, flags in (STAGES if type < "q4" else {"": ()}).items():
            rows[f"samebits-{type}{stage}"] = functools.partial(ours, type, flags)
    return rows


def in_transformers(folder: Path) -> Transcribe:
    import transformers

    processor = transformers.WhisperProcessor.from_pretrained(folder)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)

    def transcribe(samples: np.ndarray) -> list[Segment]:
        whole = {"truncation": False, "padding": "longest", "return_attention_mask": True}
        inputs = processor(samples, sampling_rate=16_000, return_tensors="pt", **whole)
        (found,) = model.generate(**inputs, language="en", return_timestamps=True, return_segments=True)[
            "segments"
        ]
        texts = processor.batch_decode([x["tokens"] for x in found], skip_special_tokens=True)
        return [
            Segment(float(x["start"]), float(x["end"]), text) for x, text in zip(found, texts, strict=True)
        ]

    return transcribe


def in_whisper_pipeline(folder: Path) -> Transcribe:
    import openvino_genai

    pipeline = openvino_genai.WhisperPipeline(folder, "CPU")

    def transcribe(samples: np.ndarray) -> list[Segment]:
        found = pipeline.generate(samples.tolist(), language="<|en|>", return_timestamps=True)
        return [Segment(chunk.start_ts, chunk.end_ts, chunk.text) for chunk in found.chunks]

    return transcribe


def finetuned() -> dict[str, Callable[[Row], None]]:
    def score(row: Row, model: Any) -> None:
        for client, target in ((in_transformers, "safetensors"), (in_whisper_pipeline, "openvino")):
            run = lambda: transcribed(client(samebits.export(model, row.folder / target, target)))  # noqa: B023, E731
            row.once(client.__name__, run)

    def after(row: Row) -> None:
        row.command("train", WHISPER, "--data", SPEECH, "--out", row.folder / "run")
        score(row, row.folder / "run")

    return {"before": lambda row: score(row, WHISPER), "after": after}


def main() -> None:
    parser = parser_for(__doc__, "long")
    parser.add_argument("suite", choices=[*_TYPES, "finetuned"])
    arguments = parser.parse_args()
    (work := arguments.work / arguments.suite).mkdir(parents=True, exist_ok=True)
    rows = quantized(arguments.suite, work) if arguments.suite in _TYPES else finetuned()
    for name, make in chosen(rows, arguments.rows):
        make(Row(work / name))


if __name__ == "__main__":
    main()
