"""The reference FastConformer program with random weights, written without any code of samebits.

Tables are shuffled and repeat an entry, and the indices under outliers are arbitrary, so an import has to
keep the file's own codes to give its bytes back.
"""

import lzma
import math
import re

import numpy as np

_BLOB = re.compile(r"(\w+) = tensor<(\w+), \[([\d, ]+)\]>\(BLOBFILE\([^)]*\), offset = uint64\((\d+)\)")
_RESULT = re.compile(r"\s*tensor<fp16, \[[\d, ]+\]> (\w+) = ")
_RENAMED = (
    (r"pre_encode_conv_(\d)", r"subsampling.layers.\1"),
    (r"pre_encode_out", "subsampling.linear"),
    (r"layers_(\d+)_", r"layers.\1."),
    (r"\.(feed_forward\d|self_attn|conv)_", r".\1."),
    (r"linear_pos", "relative_k_proj"),
    (r"linear_out", "o_proj"),
    (r"linear_([qkv])", r"\1_proj"),
    (r"batch_norm", "norm"),
    (r"(_dense_conv|_sparse_conv)?_(weight|bias|running_mean|running_var)_to_fp16.*", r".\2"),
    (r"proj_\d+", "proj"),
)


def text(shared, layers=24):
    """The program, cut after some layers. A short one gets the odd counts that the later layers have."""
    whole = lzma.decompress((shared / "reference/fastconformer.mil.xz").read_bytes()).decode()
    if layers == 24:
        return whole
    end = whole.index("\n", whole.index(f"gamma = layers_{layers - 1}_norm_out_weight"))
    body, last = whole[:end].rsplit("\n", 1)
    last = re.sub(r"> \w+ = ", "> output = ", last, count=1)
    body = body.replace("tensor<fp16, [9216]>", "tensor<fp16, [9215]>")
    return (
        body.replace("tensor<fp16, [10486]>", "tensor<fp16, [10487]>", 1)
        + f"\n{last}\n        }} -> (output);\n}}"
    )


def write(program, folder):
    """Writes an `.mlmodelc` through coremltools' blob writer. Returns flat weights by transformers' names."""
    from coremltools.libmilstoragepython import _BlobStorageWriter

    (folder / "weights").mkdir(parents=True)
    (folder / "model.mil").write_text(program)
    writer, generator = _BlobStorageWriter(str(folder / "weights/weight.bin")), np.random.default_rng(0)
    written, pieces, unnamed = set(), {}, _unnamed()
    for line in program.splitlines():
        if not (blobs := _BLOB.findall(line)):
            continue
        name = _RESULT.match(line)[1]
        shapes = {key: tuple(map(int, shape.split(","))) for key, _, shape, _ in blobs}
        arrays, value = _random(name, shapes, generator)
        for key, dtype, _, offset in sorted(blobs, key=lambda blob: int(blob[3])):
            if offset not in written:
                data = arrays[key].ravel()
                place = getattr(writer, f"write_{dtype}_data")(
                    data.view(np.uint16) if dtype == "fp16" else data
                )
                assert place == int(offset)
                written.add(offset)
        if value is not None:
            path = next(unnamed) if name.startswith(("var_", "op_")) else _upstream_name(name)
            found = pieces.setdefault(path, {})
            part = re.sub("_(dense|sparse)_.*", "", name)
            found[part] = found.get(part, 0) + value.astype(np.float32).ravel()
    del writer  # It finishes the file as it closes.
    return {path: np.concatenate(list(pieces.pop(path).values())) for path in list(pieces)}


def _unnamed():
    yield from (f"subsampling.layers.{index}.bias" for index in (0, 2, 3, 5, 6))
    yield "subsampling.linear.bias"
    for layer in range(24):
        yield from [f"layers.{layer}.self_attn.bias_{side}" for side in "uv"] * 8


def _upstream_name(name):
    for pattern, replacement in _RENAMED:
        name = re.sub(pattern, replacement, name)
    return name


def _random(name, shapes, generator):
    """The arrays of one statement, and the tensor that they stand for."""
    if "val" in shapes:
        centre = 1 if re.search("_(weight|var)_to", name) else 0
        values = np.float16(centre + generator.uniform(-0.2, 0.2, shapes["val"]))
        return {"val": values}, values
    shape = shapes.get("indices") or shapes["mask"]
    size, spread = math.prod(shape), math.prod(shape[1:]) ** -0.5
    if "lut" in shapes:
        table, indices = (
            np.float16(generator.normal(0, spread, 256)),
            generator.integers(0, 256, shape, np.uint8),
        )
        table[7] = table[200]
        return {"indices": indices, "lut": table}, table[indices]
    mask, dense = np.zeros(size, np.uint8), np.zeros(size, np.float16)
    if "nonzero_data" not in shapes:
        return {"mask": mask}, None
    (count,), depthwise = shapes["nonzero_data"], shape[1] > 1 and shape[2] > 1
    if depthwise:
        diagonal = (np.arange(shape[0])[:, None] * (shape[0] + 1) * 9 + np.arange(9)).ravel()
        places, spread = np.delete(diagonal, [1234][: len(diagonal) - count]), 0.1
    else:
        places = np.sort(generator.choice(size, count, replace=False))
    values = np.float16(generator.normal(0, 3 * spread, count))
    values[1] = 0
    mask[places], dense[places] = 1, values
    return {"mask": mask, "nonzero_data": values}, dense[diagonal] if depthwise else dense


def upstream_states(weights, features):
    """What transformers' encoder makes of `features` with these weights."""
    import torch
    import transformers

    layers = sum(name.endswith("norm_out.bias") for name in weights)
    config = transformers.ParakeetEncoderConfig(
        num_hidden_layers=layers,
        num_mel_bins=128,
        attention_bias=False,
        convolution_bias=False,
        scale_input=False,
    )
    with torch.device("meta"):
        model = transformers.ParakeetEncoder(config).eval()
    state = {
        name: torch.from_numpy(weights[name]).reshape(tensor.shape) if tensor.ndim else torch.tensor(0)
        for name, tensor in model.state_dict().items()
    }
    model.load_state_dict(state, assign=True)
    model.encode_positions = type(model.encode_positions)(config)
    with torch.no_grad():
        return model(torch.from_numpy(features)).last_hidden_state.numpy()
