"""Peak resident memory of reading a data set and making one epoch of batches, at its size and at ten times.

    python benchmarks/data_memory.py ../shared/data

Each figure comes from a new process on Linux, with a tiny random model that is never run.
"""

import concurrent.futures
import multiprocessing
import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

LANGUAGE = {"vocab_size": 17_727, "n_embd": 16, "n_layer": 1, "n_head": 2}
SPEECH = {"d_model": 24, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 300}
FOLDERS = ("librispeech", "wikitext2", "midi")


def megabytes(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024 / 1e6


def epoch(original: Path, data: Path) -> tuple[int, float, float]:
    """The number of examples, the memory before reading, and the peak from then on."""
    import samebits
    from samebits.tasks.base import Objective
    from samebits.tasks.setup import task_for

    is_speech = original.name == "librispeech"
    model = samebits.create("whisper", SPEECH) if is_speech else samebits.create("gpt2", LANGUAGE)
    task = task_for(model, None, samebits.DataOptions())
    task.prepare_new_model(original)
    Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
    before = megabytes("VmRSS")
    examples = task.read(data, need_labels=True).examples
    generator = np.random.default_rng(0)
    order = generator.permutation(len(examples))
    for start in range(0, len(order), task.batch_size):
        chosen = [examples[index] for index in order[start : start + task.batch_size]]
        task.batch(chosen, Objective(distill=0), generator if is_speech else None)
    return len(examples), before, megabytes("VmHWM")


def main(root: Path) -> None:
    context = multiprocessing.get_context("spawn")
    print("data          copies  examples  before (MB)  peak (MB)")
    for name in FOLDERS:
        for copies in (1, 10):
            with (
                tempfile.TemporaryDirectory() as folder,
                concurrent.futures.ProcessPoolExecutor(1, context) as pool,
            ):
                for number in range(copies):
                    shutil.copytree(root / name, Path(folder, str(number)))
                count, before, peak = pool.submit(epoch, root / name, Path(folder)).result()
            print(f"{name:<13} {copies:>6} {count:>9,} {before:>12.0f} {peak:>10.0f}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
