"""The task of a user's own model: rows are pytrees of arrays, and the loss is the user's or a teacher's."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from samebits.data import arrays
from samebits.data.bad_rows import BadRows
from samebits.data.rows import Source
from samebits.errors import InputError
from samebits.layers.compiled import compiled
from samebits.layers.dequantized import dequantized
from samebits.models.base import call
from samebits.models.runtime import Runtime
from samebits.tasks.base import Batch, Dataset, Metrics, Objective, Task
from samebits.tasks.scores import Scores


class CustomTask(Task):
    """Trains and scores a user's own model.

    Its distance from the teacher is the relative squared error of what calling the model returns.
    """

    default_batch_size = 8
    unused_options = (
        "template_options",
        "sequence_length",
        "tokenizer",
        "head_from",
        "language",
        "task",
        "normalize_text",
    )

    @staticmethod
    def pair(model: nnx.Module, teacher: nnx.Module | None, head_donor: Any | None) -> None:
        """Any two modules will do. `loss` checks that their outputs are alike."""

    def check(self, objective: Objective, *, augment: bool) -> None:
        if objective.distill < 1 and objective.user_loss is None:
            raise InputError(
                f"{type(self.model).__name__} is not a built-in family, so it has no loss of its own; "
                "give loss=, or a recipe to distil it into"
            )
        if augment or objective.hidden_weight:
            name = "augment" if augment else "hidden_weight"
            raise InputError(f"{name} means nothing for your own model; leave it out")

    def read(
        self, data: Source, *, need_labels: bool | None = False, runtime: Runtime | None = None
    ) -> Dataset:
        rows = arrays.ArrayRows(data, bad_rows := BadRows(), self.options.max_examples)
        skipped = bad_rows.report(skip=self.options.skip_bad_rows)
        if not rows:
            raise InputError(f"{data}: has no row that can be used")
        return Dataset(rows, rows.fingerprint, skipped=skipped)

    def inputs(self, examples: Sequence[Any]) -> Batch:
        return arrays.stack(examples)

    def collate(
        self, examples: Sequence[Any], objective: Objective, augment: np.random.Generator | None
    ) -> Batch:
        return arrays.stack(examples)

    @staticmethod
    def loss(model: Any, teacher: Any | None, batch: Any, objective: Objective) -> tuple[Array, Array]:
        error, size = _squared_errors(model, teacher, batch).sum(0)
        return error / jnp.maximum(size, 1e-30), jnp.ones(())

    def example_scores(self, dataset: Dataset) -> Scores:
        if self.teacher is None:
            return Scores({})
        model, teacher = dequantized(self.model), dequantized(self.teacher)
        model.eval()
        batches = (arrays.stack(examples) for examples, _ in self.in_order(dataset))
        rows = [_compiled_errors(model, teacher, batch) for batch in batches]
        return Scores({"state_error": np.concatenate(rows, dtype=float)})

    def evaluate(self, dataset: Dataset, runtime: Runtime | None = None) -> Metrics:
        scores = self.example_scores(dataset)
        return {"examples": len(dataset.examples)} | {name: scores.mean(name) for name in scores.sums}


def outputs(model: Any, batch: Any) -> Any:
    """Calls the model with those parts of a dict or a tuple that it takes, so that rows may have labels."""
    if not callable(model):
        raise InputError(f"{type(model).__name__} has no __call__, so samebits can run it only through loss=")
    signature = inspect.signature(model.__call__)
    parameters = signature.parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind == p.POSITIONAL_OR_KEYWORD]
    candidates = [batch]
    if isinstance(batch, Mapping):
        candidates += [{name: x for name, x in batch.items() if name in signature.parameters}, (batch,)]
    elif isinstance(batch, tuple):
        candidates += [batch[: len(required)]]
    for candidate in candidates:
        try:
            call(signature.bind, candidate)
        except TypeError:
            continue
        return call(model, candidate)
    shapes = jax.tree.map(lambda x: list(x.shape), batch)
    raise InputError(f"{type(model).__name__} takes ({', '.join(required)}), and a batch is {shapes}")


def _squared_errors(model: Any, teacher: Any, batch: Any) -> Array:
    """`[batch, 2]`: each example's squared distance from the teacher's outputs, and their squared size."""
    found, wanted = (
        [
            x.astype(jnp.float32)
            for x in jax.tree.leaves(outputs(m, batch))
            if jnp.issubdtype(x.dtype, jnp.floating)
        ]
        for m in (model, teacher)
    )
    size = len(jax.tree.leaves(batch)[0])
    shapes = [[list(x.shape) for x in side] for side in (found, wanted)]
    if not found or shapes[0] != shapes[1] or any(shape[:1] != [size] for shape in shapes[0]):
        raise InputError(
            f"the model returns floats of shapes {shapes[0]}, and the teacher {shapes[1]}; "
            "distillation needs the same shapes, each with the batch as its first axis"
        )
    ours, theirs = (jnp.concatenate([x.reshape(size, -1) for x in side], axis=1) for side in (found, wanted))
    theirs = jax.lax.stop_gradient(theirs)
    return jnp.stack([jnp.square(ours - theirs).sum(1), jnp.square(theirs).sum(1)], axis=1)


_compiled_errors = compiled(_squared_errors)
