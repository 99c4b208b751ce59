import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samebits import InputError
from samebits.targets.coreml import blobs
from tests.targets.coreml.mil_programs import apple_write

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=60)
TENSORS = st.lists(st.tuples(st.sampled_from(list(blobs.CODES)), st.integers(1, 150)), min_size=1, max_size=5)


def random_values(dtype, count):
    generator, bits = np.random.default_rng(count), blobs.bits_of(dtype)
    if dtype.startswith("fp"):
        return generator.standard_normal(count).astype(blobs.numpy_dtype(dtype))
    low = -(2 ** (bits - 1)) if dtype.startswith("int") else 0
    return generator.integers(low, low + 2**bits, count).astype(blobs.numpy_dtype(dtype))


def write(path, tensors):
    with path.open("wb") as file:
        writer = blobs.BlobWriter(file)
        return [writer.write(blobs.to_bytes(values, dtype), dtype, values.size) for dtype, values in tensors]


@SEEDED
@given(TENSORS)
def test_files_equal_apples_and_read_back(tmp_path_factory, sizes):
    folder = tmp_path_factory.mktemp("blobs")
    tensors = [(dtype, random_values(dtype, count)) for dtype, count in sizes]
    offsets = apple_write(folder / "apple.bin", tensors)
    assert write(folder / "ours.bin", tensors) == offsets
    assert (folder / "ours.bin").read_bytes() == (folder / "apple.bin").read_bytes()
    file = blobs.BlobFile(folder / "apple.bin")
    for offset, (dtype, values) in zip(offsets, tensors, strict=True):
        np.testing.assert_array_equal(file.read(offset, dtype, values.shape), values, strict=True)


@SEEDED
@given(TENSORS, st.data())
def test_a_truncated_file_is_refused_by_name(tmp_path_factory, sizes, data):
    path = tmp_path_factory.mktemp("blobs") / "weight.bin"
    offsets = write(path, [(dtype, random_values(dtype, count)) for dtype, count in sizes])
    path.write_bytes(path.read_bytes()[: data.draw(st.integers(1, path.stat().st_size - 1))])
    with pytest.raises(InputError, match=r"weight\.bin: is truncated"):
        blobs.BlobFile(path).read(offsets[-1], sizes[-1][0], (sizes[-1][1],))


@SEEDED
@given(st.integers(0, 127), st.integers(1, 255))
def test_a_damaged_record_never_gives_other_values(tmp_path_factory, place, change):
    path, values = tmp_path_factory.mktemp("blobs") / "weight.bin", random_values("fp16", 40)
    write(path, [("fp16", values), ("fp16", random_values("fp16", 400))])
    data = bytearray(path.read_bytes())
    data[place] ^= change
    path.write_bytes(data)
    with contextlib.suppress(InputError):
        np.testing.assert_array_equal(blobs.BlobFile(path).read(64, "fp16", (40,)), values)


@pytest.mark.parametrize(
    ("offset", "dtype", "shape"), [(128, "fp16", (8,)), (64, "int16", (40,)), (64, "fp16", (39,))]
)
def test_a_blob_of_another_program_is_refused(tmp_path, offset, dtype, shape):
    write(tmp_path / "weight.bin", [("fp16", random_values("fp16", 40))])
    with pytest.raises(InputError, match="belongs to another program"):
        blobs.BlobFile(tmp_path / "weight.bin").read(offset, dtype, shape)


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((1 << 40,), "is truncated"),
        ((0, 1 << 62, 1 << 62), "impossible shape"),
        ((1,) * 70, "impossible shape"),
    ],
)
def test_a_shape_beyond_the_file_is_refused_before_it_is_read(tmp_path, shape, message):
    with (tmp_path / "weight.bin").open("wb") as file:
        offset = blobs.BlobWriter(file).write(np.zeros(1, np.uint8), "uint8", 1)
    with pytest.raises(InputError, match=rf"weight\.bin: .*{message}"):
        blobs.BlobFile(tmp_path / "weight.bin").read(offset, "uint8", shape)
