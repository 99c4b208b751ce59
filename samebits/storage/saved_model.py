"""Saving a model with its latent weights, recipe, quantizer state and codes."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from samebits import files, models, output, schema
from samebits.errors import InputError, at, some
from samebits.layers.apply import apply_recipe
from samebits.layers.placement import place
from samebits.layers.slots import slots
from samebits.models.assets import Assets
from samebits.models.base import Model, Origin
from samebits.progress import bar
from samebits.quant.format import Encoded
from samebits.quant.recipe import Recipe
from samebits.storage import manifest
from samebits.targets.safetensors.tensors import Tensors, write_tensors

_VARIABLES, _CODES = "variables.safetensors", "codes.safetensors"


def save(model: nnx.Module, folder: files.PathLike) -> None:
    """Writes everything that `samebits.load` needs to give this model back, to go on training or to export.

    The codes that this device computes are stored too, so that no other device can round them differently.
    """
    manifest.check_replaceable(Path(folder), "model")
    with output.staged(Path(folder)) as new:
        write(model, new)


@bar("Saving the model")
def write(model: nnx.Module, folder: Path) -> None:
    write_tensors(folder / _VARIABLES, {name: _to_numpy(v.get_value()) for name, v in _variables(model)})
    codes: dict[str, np.ndarray] = {}
    for path, slot in slots(model).items():
        if slot.format is not None:
            encoded = slot.encoded()
            codes |= {f"{path}/{i}": x for i, x in enumerate(jax.tree.leaves((encoded.codes, encoded.state)))}
    write_tensors(folder / _CODES, codes)
    if isinstance(model, Model):
        model.assets.write(folder)
    manifest.write(folder, "model", model, files=manifest.file_hashes(folder))


def read(folder: Path, description: dict[str, Any], into: nnx.Module | None) -> nnx.Module:
    with at(folder / manifest.NAME):
        recipe = schema.build(Recipe, description.get("recipe"))
        model = _declare(description) if into is None else into
    variables, codes = Tensors([folder / _VARIABLES]), Tensors([folder / _CODES])
    for name in (_VARIABLES, _CODES):
        if files.sha256(folder / name) != description.get("files", {}).get(name):
            raise InputError(f"{folder / name}: has changed since it was saved; restore it from a copy")
    with at(folder):
        if into is not None:  # Whatever can fail does so on a copy, and leaves the user's model as it was.
            _restore(nnx.clone(into), recipe, variables, codes)
        _restore(model, recipe, variables, codes)
    if isinstance(model, Model):
        model.assets = Assets.read(folder)
        model.origin = schema.build(Origin, description.get("origin", {}))
    return model


def fingerprint(model: nnx.Module) -> str:
    """A hash of all of the model's variables."""
    digest = hashlib.sha256()
    for _, variable in _variables(model):
        digest.update(np.ascontiguousarray(_to_numpy(variable.get_value())).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _declare(description: dict[str, Any]) -> Model:
    if "family" not in description:
        raise InputError("this is a model of your own class; build it, then call load(folder, into=model)")
    family = models.family(description["family"])
    return family(schema.build(family.config_type, description.get("config")))


def _restore(model: nnx.Module, recipe: Recipe, variables: Tensors, codes: Tensors) -> None:
    apply_recipe(model, recipe, state="abstract")
    places = dict(_variables(model))
    if differing := sorted(places.keys() ^ variables.keys()):
        raise InputError(f"the model and the saved one differ in {some(differing)}; build it as it was built")
    for name, variable in places.items():
        variable.set_value(_like(variable.get_value(), variables[name], name))
    for path, slot in slots(model).items():
        if (quantizer := slot.quantizer) is not None:
            w = jax.ShapeDtypeStruct(slot.shape, jnp.float32)
            state = jax.eval_shape(quantizer.state, w)
            structure: Any = jax.tree.structure((jax.eval_shape(quantizer.format.encode, w, state), state))
            leaves = [codes[f"{path}/{i}"] for i in range(structure.num_leaves)]
            slot.pin(Encoded(quantizer.format, *jax.tree.unflatten(structure, leaves)))


def _variables(model: nnx.Module) -> Iterator[tuple[str, nnx.Variable[Any]]]:
    for parts, node in nnx.iter_graph(model):
        # Kept codes come back from the file of codes.
        if isinstance(node, nnx.Variable) and not (
            parts[-2:-1] == ("kept",) and "quantizer" in str(parts[-3])
        ):
            yield ".".join(map(str, parts)), node


def _is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def _to_numpy(value: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(value) if _is_key(value) else value)


def _like(current: Any, stored: np.ndarray, name: str) -> jax.Array:
    value = jax.random.wrap_key_data(jnp.asarray(stored)) if _is_key(current) else stored
    if value.shape != np.shape(current):
        raise InputError(f"{name} was saved with shape {list(value.shape)}, not {list(np.shape(current))}")
    return place(value) if name.endswith(".latent") else jnp.asarray(value)
