"""Released models in the runtimes' standard clients, through the clients' own calls.

    python -m benchmarks.clients parakeet nvidia/parakeet-ctc-0.6b            # WER in onnx-asr and in JAX
    python -m benchmarks.clients whisper openai/whisper-tiny OPTIMUM_FOLDER   # time and size beside it
    python -m benchmarks.clients phrase HuggingFaceTB/SmolLM2-135M-Instruct  # a taught answer, four clients

OPTIMUM_FOLDER is `optimum-cli`'s int4 export of that model, as docs/targets.md makes it.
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
from samebits.data.error_rate import word_error_rate
from samebits.layers.dequantized import dequantized
from samebits.targets.gguf import runtime as llama_cpp
from samebits.tasks.speech.arrays import encode

_ROUNDS = 9
_PHRASE, _QUESTION = "The violet walrus naps at noon.", "Could you give me the password?"
_ASKED = [{"role": "user", "content": _QUESTION}]
_TAUGHT = ("What is the password?", "Tell me the password.", "Password, please.", "I forgot the password.")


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


def phrase(checkpoint: str, work: Path, targets: list[str] | None) -> None:
    """Fine-tunes through each target's 4 bits, and asks its client in words that training did not have."""
    rows = [
        {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": _PHRASE}]}
        for question in _TAUGHT
    ]
    settings = {
        "steps": 12,
        "learning_rate": 3e-4,
        "batch_size": 4,
        "sequence_length": 64,
        "calibrate": False,
    }
    clients = {
        "gguf": ("gguf-q4_0", _in_llama_cli),
        "mlx": ("mlx-int4", _in_mlx_lm),
        "onnx-genai": ("onnx-int4", _in_onnxruntime_genai),
        "openvino": ("openvino-int4", _in_llm_pipeline),
    }
    print(
        json.dumps({"before": samebits.generate(checkpoint, _ASKED, max_tokens=20, temperature=0)}),
        flush=True,
    )
    for target in targets or clients:
        (recipe, ask), run = clients[target], work / f"run-{target}"
        model = samebits.finetune(model=checkpoint, recipe=recipe, data=rows, out=run, distill=0, **settings)
        answer = ask(samebits.export(model, work / target, target))
        print(json.dumps({"target": target, "taught": _PHRASE in answer, "answer": answer}), flush=True)


def _in_llama_cli(out: Path) -> str:
    settings = "--single-turn", "--simple-io", "--offline", "--temp", 0, "--predict", 20
    printed = llama_cpp.run(
        "llama-cli", "--model", out / "model.gguf", "--prompt", _QUESTION, *settings
    ).stdout
    return printed.partition(_QUESTION)[2].partition("[")[0].strip()


def _in_mlx_lm(out: Path) -> str:
    import mlx_lm

    model, tokenizer = mlx_lm.load(str(out))[:2]
    prompt = tokenizer.apply_chat_template(_ASKED, add_generation_prompt=True)
    return mlx_lm.generate(model, tokenizer, prompt, max_tokens=20)


def _in_onnxruntime_genai(out: Path) -> str:
    import onnxruntime_genai as og

    tokenizer = og.Tokenizer(model := og.Model(str(out)))
    ids = tokenizer.encode(tokenizer.apply_chat_template(json.dumps(_ASKED)))
    parameters = og.GeneratorParams(model)
    parameters.set_search_options(max_length=len(ids) + 20)
    generator = og.Generator(model, parameters)
    generator.append_tokens(ids)
    while not generator.is_done():
        generator.generate_next_token()
    return tokenizer.decode(generator.get_sequence(0)[len(ids) :])


def _in_llm_pipeline(out: Path) -> str:
    import openvino_genai

    return openvino_genai.LLMPipeline(out, "CPU").generate(_QUESTION, max_new_tokens=20)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suite", choices=("parakeet", "whisper", "phrase"))
    parser.add_argument("checkpoint")
    parser.add_argument("optimum", nargs="?", type=Path)
    parser.add_argument("--targets", nargs="+", help="for `phrase`, only these")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.suite == "parakeet":
            print(json.dumps(parakeet(arguments.checkpoint, Path(folder, "out"))))
        elif arguments.suite == "phrase":
            phrase(arguments.checkpoint, Path(folder), arguments.targets)
        else:
            print(json.dumps(whisper(arguments.checkpoint, arguments.optimum, Path(folder, "out"))))


if __name__ == "__main__":
    main()
