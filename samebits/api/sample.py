"""`sample`: text that a language model writes itself, to calibrate and distil on when there is no other."""

import io
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from samebits import files, output
from samebits.errors import InputError, RunError
from samebits.layers.compiled import compiled
from samebits.layers.dequantized import dequantized
from samebits.models.base import LanguageModel
from samebits.progress import track
from samebits.tasks.setup import ModelLike, as_model

_AT_ONCE = 32


def sample(
    model: ModelLike, out: files.PathLike, *, sequences: int = 256, length: int = 256, seed: int = 0
) -> Path:
    """Writes ids `[sequences, length]` to a new `.npy` file, which `--data` takes.

    Each sequence starts from a uniformly random token, and goes on at temperature 1 (Liu et al., 2023).
    """
    out = Path(out)
    if out.suffix != ".npy" or out.exists() or not out.parent.is_dir():
        raise InputError(f"{out}: has to be a new .npy file in an existing folder; choose another --out")
    model = as_model(model)
    if not isinstance(model, LanguageModel):
        raise InputError(
            f"a {model.family} model writes no text of its own; any speech will do for distillation"
        )
    if sequences < 1 or seed < 0 or not 2 <= length <= model.max_positions:
        raise InputError(
            f"it takes 1 or more sequences of 2 to {model.max_positions} tokens, and a seed from 0"
        )
    model, rows = dequantized(model), min(sequences, _AT_ONCE)
    keys = jax.random.split(jax.random.key(seed), (-(-sequences // rows), length, rows))
    ids = np.concatenate([_draw(model, part) for part in track(list(keys), "Sampling")])[:sequences]
    if ids.min() < 0:
        raise RunError("the model's logits are not finite; use an earlier checkpoint")
    np.save(buffer := io.BytesIO(), ids)
    output.write_whole(out, buffer.getvalue())
    return out


@compiled
def _draw(model: LanguageModel, keys: Array) -> Array:
    """`[rows, length]` for `keys: [length, rows]`. -1 marks a token that could not be drawn."""

    def step(carry: tuple[Array, object], keys: Array) -> tuple[tuple[Array, object], Array]:
        logits, cache = model.extend(carry[0][:, None], carry[1])
        # One uniform number for each row is much cheaper than one for each logit.
        sums = jax.nn.softmax(logits[:, 0]).cumsum(-1)
        ids = (sums[:, :-1] <= jax.vmap(jax.random.uniform)(keys)[:, None] * sums[:, -1:]).sum(-1)
        return (ids, cache), jnp.where(jnp.isfinite(sums[:, -1]), ids, -1)

    first = jax.vmap(lambda key: jax.random.randint(key, (), 0, model.vocab_size))(keys[0])
    rest = lax.scan(step, (first, model.new_cache(*keys.shape[::-1])), keys[1:])[1]
    return jnp.concatenate([first[None], rest]).T
