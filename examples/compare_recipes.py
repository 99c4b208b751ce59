"""Fine-tunes DistilGPT2 through two recipes, with Lion, and compares each with plain rounding.

The text is Python's language reference, which comes with Python. It needs `pip install datasets`.
"""

import argparse
from pydoc_data.topics import topics

import datasets
import optax

import samebits

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="runs/compare-recipes", help="running it again resumes the runs here")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--windows", type=int, default=64, help="of 128 tokens, to score on")
parser.add_argument("--batch-size", type=int, default=4)
flags = parser.parse_args()

# Topics repeat each other's paragraphs, which must not end up on both sides of the split.
paragraphs = sorted({part for topic in topics.values() for part in topic.split("\n\n") if len(part) > 200})
data = datasets.Dataset.from_dict({"text": paragraphs}).train_test_split(test_size=0.15, seed=0)
options = samebits.DataOptions(sequence_length=128, max_examples=flags.windows)


def perplexity(model: object) -> float:
    return samebits.evaluate(model, data["test"], teacher="none", options=options)["perplexity"]


for recipe in ("onnx-int8", "onnx-int4"):
    model = samebits.load("distilbert/distilgpt2")
    samebits.quantize(model, recipe)
    trained = samebits.finetune(
        model=model,
        data=data["train"],
        out=f"{flags.out}/{recipe}",
        optimizer=optax.lion(optax.cosine_decay_schedule(3e-5, flags.steps)),
        on_step=lambda step, metrics: print(f"step {step}: loss {metrics['loss']:.3f}"),
        steps=flags.steps,
        batch_size=flags.batch_size,
        sequence_length=128,
    )
    size, before, after = samebits.inspect(trained).bytes / 1e6, perplexity(model), perplexity(trained)
    print(f"{recipe}: {size:.1f} MB, perplexity {before:.1f} when rounded and {after:.1f} when trained")
