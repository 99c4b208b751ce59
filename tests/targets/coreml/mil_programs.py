"""Small programs as text, and weight files by Apple's own writer."""

import re

import numpy as np

from samebits.targets.coreml.container import Container
from samebits.targets.coreml.text import ProgramText

BLOB = r"tensor<(\w+), \[([\d, ]+)\]>\(BLOBFILE\(path = [^)]*\), offset = uint64\((\d+)\)"


def blob(dtype, shape, offset):
    path = 'string("@model_path/weights/weight.bin")'
    return f"tensor<{dtype}, {list(shape)}>(BLOBFILE(path = {path}, offset = uint64({offset})))"


def const(name, value):
    return f'{value.partition("(")[0]} {name} = const()[name = string("{name}"), val = {value}];'


def op(kind, name, call, dtype="fp16"):
    """`kind` is the result's shape, or its whole type."""
    kind = kind if isinstance(kind, str) else f"tensor<{dtype}, {list(kind)}>"
    return f'{kind} {name} = {call}[name = string("{name}")];'


def function(statements, inputs="tensor<fp16, [2, 8]> x", outputs="y", name="main"):
    lines = [f"    func {name}<ios18>({inputs}) {{", *(" " * 12 + s for s in statements)]
    return "\n".join([*lines, f"        }} -> ({outputs});"])


def program(*functions):
    info = '[buildInfo = dict<string, string>({{"coremlc-version", "3600.25.1"}})]'
    return "\n".join(["program(1.3)", info, "{", *functions, "}"])


def _storage():
    from coremltools import libmilstoragepython

    return libmilstoragepython


def apple_write(path, tensors):
    """Writes pairs of a dtype and values, and returns their offsets."""
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = _storage()._BlobStorageWriter(str(path))
    offsets = []
    for dtype, values in tensors:
        flat = np.ascontiguousarray(values).ravel()
        write = getattr(writer, f"write_{dtype.replace('fp32', 'float')}_data")
        offsets.append(write(flat.view(np.uint16) if dtype == "fp16" else flat))
    del writer  # This closes the file.
    return offsets


def apple_read(path, dtype, offset):
    reader = _storage()._BlobStorageReader(str(path))
    values = np.asarray(getattr(reader, f"read_{dtype.replace('fp32', 'float')}_data")(offset))
    return values.astype(np.uint16).view(np.float16) if dtype == "fp16" else values


def blobs_in(text):
    """The dtype and shape at each offset, found without the parser under test."""
    return {int(at): (dtype, tuple(map(int, dims.split(",")))) for dtype, dims, at in re.findall(BLOB, text)}


def compiled(package, out):
    """The package's program as an `.mlmodelc`, which stands in for the output of Apple's compiler."""
    container = Container(package)
    speller = ProgramText(program(function([], outputs="x")))
    functions = [
        function(
            map(speller._statement, f.ops),
            ", ".join(f"tensor<{var.dtype}, {list(var.shape)}> {var.name}" for var in f.inputs),
            ", ".join(f.outputs),
            f.name,
        )
        for f in container.program.functions.values()
    ]
    (out / "weights").mkdir(parents=True)
    (out / "model.mil").write_text(program(*functions))
    (out / "weights/weight.bin").write_bytes((container.file.parent / "weights/weight.bin").read_bytes())
    (out / "coremldata.bin").write_bytes(b"description")
    return out


def contents(folder):
    """Of every file but the export's own manifest, which records where the model came from."""
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != "samebits.json")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def reload_with_coremltools(path):
    import coremltools as ct
    from coremltools.converters.mil.frontend.milproto.load import load

    model = ct.models.MLModel(str(path), skip_model_load=True)
    return load(model.get_spec(), model.get_spec().specificationVersion, model.weights_dir)
