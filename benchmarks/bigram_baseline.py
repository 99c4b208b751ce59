"""The perplexity of an interpolated Kneser-Ney bigram model, under a trained model's tokenizer.

It scores the very tokens that `samebits eval` scores at the same sequence length.
"""

from pathlib import Path

import numpy as np
import tyro

import samebits
from samebits.tasks.language.task import LanguageTask


def kneser_ney(ids: np.ndarray, vocab_size: int) -> np.ndarray:
    """`[previous, next]` probabilities, with the usual discount from the counts of counts."""
    counts = np.zeros((vocab_size, vocab_size))
    np.add.at(counts, (ids[:-1], ids[1:]), 1)
    once, twice = np.count_nonzero(counts == 1), np.count_nonzero(counts == 2)
    kept = np.maximum(counts - once / (once + 2 * twice), 0) / np.maximum(counts.sum(1, keepdims=True), 1)
    contexts = np.count_nonzero(counts, axis=0) + 1  # The one leaves room for tokens that never occurred.
    return kept + (1 - kept.sum(1, keepdims=True)) * contexts / contexts.sum()


def main(model: Path, /, train: Path, valid: Path, sequence_length: int = 96) -> None:
    loaded = samebits.load(model)
    task = LanguageTask(loaded, None, samebits.DataOptions(sequence_length=sequence_length))
    stream = np.concatenate([window["ids"][window["segments"] != 0] for window in task.read(train).examples])
    table = kneser_ney(stream, loaded.vocab_size)
    windows = task.read(valid).examples
    chances = np.concatenate([table[w["ids"][:-1], w["ids"][1:]][w["scored"][1:]] for w in windows])
    print(f"perplexity {np.exp(-np.log(chances).mean()):.2f} over {chances.size} tokens")


if __name__ == "__main__":
    tyro.cli(main)
