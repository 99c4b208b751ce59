"""One pass of fine-tuning as a user times it: the whole command, with loading, compiling and saving.

    python -m benchmarks.job_speed chats|speech

`chats` trains SmolLM2-135M through 4-bit weights beside TRL with torchao's QAT, and needs `pip install trl
torchao`. `speech` trains whisper-tiny in float beside transformers' `Seq2SeqTrainer`. Both sides run at once,
each on a core of its own, so that they meet the same noise. It needs Linux.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.chats import CHATS
from benchmarks.quality import SPEECH
from benchmarks.smollm import MODEL

_MATHS, _WHISPER = CHATS / "maths.train.jsonl", "openai/whisper-tiny"
_QAT = "--recipe", "gguf-q4_0", "--quantize-from", 0, "--no-calibrate"
JOBS = {
    "chats": (MODEL, _MATHS, _QAT, "trl_sft.py", ("--qat",)),
    "speech": (_WHISPER, SPEECH, (), "seq2seq_trainer.py", ()),
}
"""The model, the data, our flags, and the peer's script and flags."""


def timed(core: int, arguments: list[Any]) -> tuple[float, float]:
    """The seconds and the peak GB of Python with those arguments."""
    start, command = time.perf_counter(), ["taskset", "-c", core, sys.executable, *arguments]
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false", "OMP_NUM_THREADS": "1"}
    _, status, usage = os.wait4(subprocess.Popen(list(map(str, command)), env=environment).pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", choices=list(JOBS))
    model, data, flags, script, peer_flags = JOBS[parser.parse_args().job]
    with tempfile.TemporaryDirectory() as work, ThreadPoolExecutor(2) as pool:
        one_pass = "--data", data, "--epochs", 1, "--eval-every", 10_000, "--out", Path(work, "ours")
        sides = {
            "samebits": ["-m", "samebits", "train", model, *one_pass, *flags],
            script: [Path(__file__).with_name(script), model, data, Path(work, "peer"), *peer_flags],
        }
        results = list(pool.map(timed, sorted(os.sched_getaffinity(0)), sides.values()))
    for name, (seconds, peak) in zip(sides, results, strict=True):
        print(f"{name}: {seconds:.0f} s, {peak:.1f} GB")
    print(f"samebits is {results[1][0] / results[0][0]:.2f} times as fast")


if __name__ == "__main__":
    main()
