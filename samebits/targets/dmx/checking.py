"""Comparing a model with dmx-compressor, which runs in a subprocess because its import patches PyTorch.

Two float32 matrix products differ in their last bits, a cast turns that into a whole step now and then, and
later layers spread it. So free-running logits agree only loosely, and a loose limit would hide real faults.
The judged comparison is a replay instead: at every cast, the model is given the vendor's own input. Then each
cast has to give the vendor's bits, and each operation between two casts the vendor's float32 result.
"""

import hashlib
import importlib.metadata
import logging
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from samebits import files
from samebits.errors import InputError, some
from samebits.layers.compiled import compiled
from samebits.layers.dequantized import dequantized
from samebits.layers.site import Site
from samebits.layers.slots import sites, slots
from samebits.models.base import LanguageModel
from samebits.quant.cast import Cast, recast
from samebits.targets.base import Batch, Check, relative_l2
from samebits.targets.dmx import document, states, worker
from samebits.targets.dmx.config import Config
from samebits.targets.dmx.modules import ACTIVATIONS, casts_of, modules, path_of
from samebits.targets.dmx.writing import new_config
from samebits.targets.safetensors.tensors import Tensors, write_tensors

_log = logging.getLogger(__name__)

INTERPRETER = "SAMEBITS_DMX_PYTHON"

_PROBE_TOKENS = 160
"""Enough for one whole block of 128 positions and a short one."""
_STEP_LIMIT = 1e-5
"""Float32 sums in another order differ by under 1e-6. The two GELUs differ by more than 1e-4."""


def interpreter() -> Path | None:
    """The Python that has dmx-compressor."""
    if named := os.environ.get(INTERPRETER):
        if not (found := shutil.which(Path(named).expanduser())):
            raise InputError(
                f"{INTERPRETER} is {named}, which is no program; name an environment's bin/python"
            )
        return Path(found).absolute()
    try:
        importlib.metadata.version("dmx-compressor")
    except importlib.metadata.PackageNotFoundError:
        return None
    return Path(sys.executable)


def environment_for(python: Path, scratch: Path) -> dict[str, str]:
    """The environment variables of the vendor's process.

    It builds its kernel with the `ninja` beside its Python, and caches the state files in `scratch`.
    """
    path = f"{python.parent}{os.pathsep}{os.environ.get('PATH', '')}"
    return {
        **os.environ,
        "PATH": path,
        "TORCH_HOME": str(scratch),
        "HF_HUB_OFFLINE": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }


def run_vendor(config: Config, model: LanguageModel, batches: Sequence[Batch]) -> list[Check]:
    if (python := interpreter()) is None:
        remedy = f"dmx-compressor is not installed here, and {INTERPRETER} names no Python that has it"
        return [Check("outputs", None, f"not run, so this checked the stored values only: {remedy}")]
    urls = {path: file.absolute().as_uri() for path, file in states.local_files(config).items()}
    try:
        # The vendor's loader evaluates tags and fetches URLs, so it gets a config rebuilt from what was read.
        rebuilt = new_config(modules(model), config.casts, urls)
    except InputError:
        cause = "dmx-compressor's current grammar cannot say the config's block axes"
        return [Check("outputs", None, f"not run, so this checked the stored values only: {cause}")]
    _log.info("Running dmx-compressor in %s; its first import compiles a kernel.", python)
    probe = batches[0]["ids"][:1, :_PROBE_TOKENS]
    with tempfile.TemporaryDirectory(prefix="samebits-dmx-") as name:
        scratch = Path(name)
        document.write(scratch / "config.yaml", rebuilt)
        write_tensors(
            scratch / "ids.safetensors", {"probe": probe} | {str(i): b["ids"] for i, b in enumerate(batches)}
        )
        done = subprocess.run(
            [python, "-c", Path(worker.__file__).read_text(encoding="utf-8"), config.path.parent.absolute()],
            cwd=scratch,
            env=environment_for(python, scratch),
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            last = (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1]
            return [Check("outputs", False, f"dmx-compressor failed in {python}: {last}")]
        result = files.read_json(scratch / "result.json")
        vendor, digests = f"dmx-compressor {result['version']}", result["digests"]
        return [
            _check_weights(model, digests, vendor),
            *_replay(model, probe, Tensors(sorted(scratch.glob("*.safetensors"))), digests, vendor),
            _compare_perplexity(model, batches, result["loss"], vendor),
        ]


def _digest(values: np.ndarray | Array) -> str:
    return hashlib.sha256(np.ascontiguousarray(np.asarray(values) + np.float32(0)).data).hexdigest()


def _check_weights(model: LanguageModel, digests: Mapping[str, str], vendor: str) -> Check:
    by_path, casts, count, wrong = slots(model), casts_of(model), 0, []
    for path, module in modules(model).items():
        for name, place in module.parameters.items():
            found = digests.get(f"{module.name}.{name}") or digests.get(f"{module.name}.{name}_storage")
            format = casts.get(path, {}).get(name)
            # A tied table is stored uncast, so under stochastic rounding the vendor draws its own values.
            if found and not (format and format.stochastic and by_path[place].weight.tied_as):
                count += 1
                wrong += [place] * (found != _digest(by_path[place].value()))
    if wrong:
        return Check("weight casts", False, f"{vendor} computes with other values in {some(wrong)}")
    return Check(
        "weight casts", True if count else None, f"{vendor} casts {count} tensors to the model's bits"
    )


class _Replayed(Site):
    """Notes how far its input is from the vendor's, and then casts the vendor's."""

    def __init__(self, format: Cast, recorded: np.ndarray) -> None:
        super().__init__()
        self.cast, self.recorded = format, nnx.data(recorded)
        self.set_format(format)
        self.error, self.digest = math.inf, ""

    def __call__(self, x: Array) -> Array:
        # Masked scores are float32's minimum, which would drown all the others.
        floor = np.finfo(np.float32).min / 2
        self.error = relative_l2(*(np.where(a < floor, -1, a) for a in (np.asarray(x), self.recorded)))
        y = jnp.asarray(recast(self.cast, self.recorded))
        self.digest = _digest(y)
        return y


def _replay(
    model: LanguageModel, probe: np.ndarray, recorded: Tensors, digests: Mapping[str, str], vendor: str
) -> list[Check]:
    formats = {path: site.format for path, site in sites(model).items() if isinstance(site.format, Cast)}
    if any(format.stochastic for format in formats.values()):
        return [
            Check("outputs", None, "not compared step by step: the vendor draws its own random roundings")
        ]
    theirs = {}
    for name in digests:
        module, _, cast = name.rpartition(".")
        if cast in ACTIVATIONS:
            theirs[f"{path_of(module)}.{cast}"] = name
    ours = {f"{path}.{cast}" for path, own in casts_of(model).items() for cast in own if cast in ACTIVATIONS}
    if differing := sorted(ours ^ theirs.keys()):
        return [
            Check("activation casts", False, f"only one of the model and {vendor} casts {some(differing)}")
        ]
    replayed = dequantized(model)
    owners = {".".join(map(str, parts)): module for parts, module in nnx.iter_modules(replayed)}
    steps = {path: _Replayed(formats[path], recorded[name]) for path, name in theirs.items()}
    for path, step in steps.items():
        owner, _, cast = path.rpartition(".")
        setattr(owners[owner], cast, step)
    errors = {"logits": relative_l2(np.asarray(replayed(jnp.asarray(probe))), recorded["logits"])}
    errors |= {path: step.error for path, step in steps.items()}
    worst = max(errors, key=lambda path: np.nan_to_num(errors[path], nan=math.inf))
    detail = f"relative L2 error at most {errors[worst]:.1e}, at {worst} (limit {_STEP_LIMIT:.0e})"
    outputs = Check(
        "outputs", errors[worst] <= _STEP_LIMIT, f"step by step against {vendor}: {detail}", errors[worst]
    )
    if wrong := [path for path, step in steps.items() if step.digest != digests[theirs[path]]]:
        return [Check("activation casts", False, f"{vendor} gives other bits at {some(wrong)}"), outputs]
    detail = f"{len(steps)} give the bits of {vendor} on its own inputs"
    return [Check("activation casts", True if steps else None, detail), outputs]


@compiled
def _loss(model: LanguageModel, ids: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(model(ids)[:, :-1], ids[:, 1:]).sum()


def _compare_perplexity(
    model: LanguageModel, batches: Sequence[Batch], vendor_loss: float, vendor: str
) -> Check:
    rows = [row[None] for batch in batches for row in batch["ids"]]
    tokens, fixed = max(sum(row.size - 1 for row in rows), 1), dequantized(model)
    ours, theirs = np.exp(np.array([sum(float(_loss(fixed, row)) for row in rows), vendor_loss]) / tokens)
    detail = f"{ours:.3f} here and {theirs:.3f} in {vendor}, each running freely on {tokens:,} tokens"
    return Check("perplexity", None, detail, float(abs(ours / theirs - 1)))
