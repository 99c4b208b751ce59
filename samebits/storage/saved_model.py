"""A model with its latent weights, recipe, quantizer state and codes, in a folder.

The arrays are in two safetensors files or, for the model in a run's checkpoint, in Orbax's shards. A third
file has any tensors that the model only carries.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from samebits import files, models, schema
from samebits.errors import InputError, at, some
from samebits.layers import foreign
from samebits.layers.apply import apply_recipe
from samebits.layers.placement import place, to_host
from samebits.layers.slots import slots
from samebits.layers.variables import Tree, from_storable, to_storable, values_of, variables
from samebits.models.assets import Assets
from samebits.models.base import Model, Origin
from samebits.models.carried import Carried
from samebits.progress import bar
from samebits.quant.format import Encoded
from samebits.quant.recipe import Recipe
from samebits.storage import manifest
from samebits.targets.safetensors.tensors import Tensors, write_tensors

_PARTS = ("variables", "codes")
_CARRIED = "carried.safetensors"
_SHARDED_VERSION = 2

Arrays = Mapping[str, Mapping[str, Any]]
"""By part, and then by name."""


@bar("Saving the model")
def write(model: nnx.Module, folder: Path) -> None:
    """Fills an empty folder with a model that needs nothing but safetensors to read."""
    for part, arrays in _arrays_of(model).items():
        write_tensors(folder / f"{part}.safetensors", arrays)
    _write_assets(model, folder)
    manifest.write(folder, "model", model, files=manifest.file_hashes(folder))


def checkpoint_arrays(model: nnx.Module) -> Tree:
    """The arrays for a checkpoint, where they lie. `describe_checkpoint` writes the rest."""
    return {f"{part}/{name}": x for part, arrays in _arrays_of(model).items() for name, x in arrays.items()}


def describe_checkpoint(model: nnx.Module, folder: Path) -> None:
    _write_assets(model, folder)
    manifest.write(folder, "model", model, format_version=_SHARDED_VERSION)


def read(folder: Path, description: dict[str, Any], into: nnx.Module | None, *, trial: bool = True) -> Any:
    """Reads a saved model, into `into` if that is given. With `trial`, a failure leaves `into` unchanged."""
    with at(folder / manifest.NAME):
        recipe = schema.build(Recipe, description.get("recipe"))
        model = _declare(description) if into is None else into
    arrays = _read_arrays(folder, description)
    with at(folder):
        if into is not None and trial:
            _restore(nnx.clone(into), recipe, arrays)
        _restore(model, recipe, arrays)
    if isinstance(model, Model):
        model.assets = Assets.read(folder)
        if (folder / _CARRIED).exists():
            model.carried = Carried(Tensors([folder / _CARRIED]))
        model.origin = schema.build(Origin, description.get("origin", {}))
    return model


def fingerprint(model: nnx.Module) -> str:
    """A hash of all of the model's variables."""
    digest = hashlib.sha256()
    for value in values_of(_stored_variables(model)).values():
        digest.update(np.ascontiguousarray(to_host(to_storable(value))).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _stored_variables(model: nnx.Module) -> dict[str, nnx.Variable[Any]]:
    """All but a quantizer's kept codes, which are stored with the other codes."""
    return {path: v for path, v in variables(model).items() if "quantizer.kept." not in path}


def _arrays_of(model: nnx.Module) -> Arrays:
    codes: Tree = {}
    for path, slot in slots(model).items():
        if slot.quantizer is not None and not slot.is_float_head:
            leaves = jax.tree.leaves(slot.quantizer.codes_and_state(slot.weight.unquantized()))
            codes |= {f"{path}/{index}": x for index, x in enumerate(leaves)}
    values = values_of(_stored_variables(model))
    return {"variables": {path: to_storable(x) for path, x in values.items()}, "codes": codes}


def _write_assets(model: nnx.Module, folder: Path) -> None:
    if isinstance(model, Model):
        model.assets.write(folder)
        if model.carried:
            write_tensors(folder / _CARRIED, model.carried)


def _read_arrays(folder: Path, description: dict[str, Any]) -> Arrays:
    if description["format_version"] == _SHARDED_VERSION:
        from samebits.storage import arrays  # Importing Orbax would slow every other command.

        found: dict[str, Tree] = {part: {} for part in _PARTS}
        for name, x in arrays.read(folder).items():
            found[name.partition("/")[0]][name.partition("/")[2]] = x
        return found
    tensors = {part: Tensors([folder / f"{part}.safetensors"]) for part in _PARTS}
    hashes = description.get("files", {})
    for name in (*(f"{part}.safetensors" for part in _PARTS), *hashes.keys() & {_CARRIED}):
        if files.sha256(files.check_file(folder / name)) != hashes.get(name):
            raise InputError(f"{folder / name}: has changed since it was saved; restore it from a copy")
    return tensors


def _declare(description: dict[str, Any]) -> Model:
    if "family" not in description:
        raise InputError("this is a model of your own class; build it, then call load(folder, into=model)")
    family = models.family(description["family"])
    return family(schema.build(family.config_type, description.get("config")))


def _restore(model: nnx.Module, recipe: Recipe, arrays: Arrays) -> None:
    foreign.keep_as_stored(model, arrays["variables"].keys())
    apply_recipe(model, recipe, state="abstract")
    places = _stored_variables(model)
    if differing := sorted(places.keys() ^ arrays["variables"].keys()):
        raise InputError(f"the model and the saved one differ in {some(differing)}; build it as it was built")
    for path, variable in places.items():
        value, shape = (
            from_storable(arrays["variables"][path], variable.get_value()),
            np.shape(variable.get_value()),
        )
        if value.shape != shape:
            raise InputError(f"{path} was saved with shape {list(value.shape)}, not {list(shape)}")
        variable.set_value(place(value) if path.endswith(".latent") else jnp.asarray(value))
    for path, slot in slots(model).items():
        if (quantizer := slot.quantizer) is not None and not slot.is_float_head:
            w = jax.ShapeDtypeStruct(slot.weight.shape, jnp.float32)
            state = jax.eval_shape(quantizer.state, w)
            structure: Any = jax.tree.structure((jax.eval_shape(quantizer.format.encode, w, state), state))
            leaves = [arrays["codes"][f"{path}/{index}"] for index in range(structure.num_leaves)]
            slot.pin(Encoded(quantizer.format, *jax.tree.unflatten(structure, leaves)))
