"""New packages, from functions written with coremltools' MIL Builder."""

import importlib.util
import json
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from samebits import files
from samebits.errors import InputError
from samebits.progress import without_other_output
from samebits.targets.coreml.container import PACKAGE, PACKAGE_MANIFEST, Container
from samebits.targets.coreml.program import Var
from samebits.targets.coreml.protobuf import coremltools

Body = Callable[..., Any]
"""`body(mb, **inputs)` adds a function's ops through the Builder `mb`, and returns its output or a
tuple of them."""


def shared_const(mb: Any, name: str, values: np.ndarray) -> Any:
    """A `const` that has one blob for all functions that give the same name and shape."""
    var = mb.const(val=values, name=name)
    var.op.weight_id = f"{name}{values.shape}"
    return var


@contextmanager
def built(
    functions: Mapping[str, tuple[Sequence[Var], Body]], metadata: Callable[[], Mapping[str, str]] = dict
) -> Iterator[Container]:
    """An iOS 18 package with these inputs and bodies, to edit and `save` inside the block.

    The first function is the default; a single one has to be called `main`. No graph pass runs, since they
    merge constants that are nearly equal and delete multiplications by ones. So names have to be unique
    identifiers. The same functions always give the same bytes. `metadata` is called once the bodies have run.
    """
    ct = coremltools()
    if importlib.util.find_spec("coremltools.libmilstoragepython") is None:
        raise InputError(
            "coremltools was installed without its compiled part, as happens where it has no wheel (Windows, "
            "Python 3.14); build new packages on Linux or macOS, with Python 3.13 or older"
        )
    mil = ct.converters.mil.mil
    mil.Builder.name_count.clear()  # Generated names count from wherever an earlier program left off.
    program = mil.Program()
    for name, (inputs, body) in functions.items():
        placeholders = {
            var.name: (mil.Builder.state_tensor_placeholder if var.is_state else mil.Builder.placeholder)(
                var.shape, mil.types.string_to_builtin(var.dtype)
            )
            for var in inputs
        }
        with mil.Function(placeholders, opset_version=ct.target.iOS18) as function:
            outputs = body(mil.Builder, **function.inputs)
            function.set_outputs(list(outputs) if isinstance(outputs, tuple) else [outputs])
        program.add_function(name, function)
    program.default_function_name = next(iter(functions))
    program.export_as_multifunction = list(functions) != ["main"]
    program.skip_all_passes = True
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        path = Path(scratch) / f"new{PACKAGE}"
        with _writing(scratch), without_other_output():  # Progress bars of the passes that it skips.
            model = ct.converters.mil.converter.mil_convert(
                program,
                convert_from="milinternal",
                convert_to="mlprogram",
                specification_version=int(ct.target.iOS18),
                compute_units=ct.ComputeUnit.ALL,
                package_dir=str(path),
                skip_model_load=True,
            )
        (file,) = path.rglob("*.mlmodel")
        (spec := model.get_spec()).description.metadata.userDefined.update(metadata())
        file.write_bytes(spec.SerializeToString(deterministic=True))
        del model, program, function
        _fix_identifiers(path / PACKAGE_MANIFEST)
        yield Container(path)


@contextmanager
def _writing(scratch: str) -> Iterator[None]:
    """coremltools reports a failed write of its weights as it does its own faults."""
    try:
        yield
    except RuntimeError as error:
        if "FileWriter" not in str(error):
            raise
        raise OSError(
            f"{Path(scratch).parent}: cannot hold the new program; set TMPDIR to a folder with more room"
        ) from None


def _fix_identifiers(path: Path) -> None:
    """Replaces the manifest's random UUIDs with ones that follow from the items' paths."""
    manifest = files.read_json(path)
    items = manifest["itemInfoEntries"]
    fixed = {key: str(uuid.uuid5(uuid.NAMESPACE_URL, item["path"])).upper() for key, item in items.items()}
    manifest["itemInfoEntries"] = {fixed[key]: item for key, item in items.items()}
    manifest["rootModelIdentifier"] = fixed[manifest["rootModelIdentifier"]]
    # coremltools writes the manifest again whenever it opens a package. In this layout, that changes nothing.
    path.write_bytes(json.dumps(manifest, indent=4, sort_keys=True).encode() + b"\n")
