"""Seeded cases for the parsers: valid input comes back unchanged, and damaged input is read or refused.

The tests run a few cases of each. `python -m tests.fuzzing SECONDS [NAME...]` gives each that much CPU time.
"""

import contextlib
import itertools
import logging
import math
import random
import re
import sys
import tempfile
import time
import traceback
from pathlib import Path

import mido
import numpy as np

from samebits import InputError, Recipe
from samebits.data import midi
from samebits.quant import packing
from samebits.targets.coreml import blobs
from samebits.targets.coreml.text import ProgramText
from tests.targets.coreml.test_mil_text import TEXT

NUMBERS = [
    "0",
    "-1",
    "1",
    "3",
    "64",
    "65",
    "255",
    "1e9",
    "0.5",
    ".nan",
    ".inf",
    "2147483648",
    "9" * 20,
    "9" * 5000,
]
MIL_WORDS = [
    *'()[]<>{}",;=\\\n\r\0é',
    *blobs.DTYPES,
    "const",
    "val",
    "name",
    "0x1p+9999",
    "[0, 0]",
    '"\\ud800"',
]
YAML_WORDS = [
    *"[]{}:,-?&*!|>'\"#%\n\t\0é",
    *(f"!!{tag} " for tag in ("int", "bool", "float", "set", "omap", "binary", "timestamp", "map", "null")),
    *("null", "true", "no", "[]", "{}", "*p", "&q ", "<<: ", '"\\U99999999"', "2001-02-30", "0x_", "="),
]
RECIPE = """\
rules:
  - {match: "*.fc2", format: none}
  - match: encoder.layers
    format: {type: NNCFInt, bits: 4, symmetric: true, group_size: 16}
    state: fixed
  - match: "*.[qkv]_proj"
    format:
      type: Sliced
      parts: 2
      format: &p {type: Outliers, fraction: 0.01, dense: {type: Palette, bits: 2}}
  - {match: encoder, format: *p, kinds: [conv, vector]}
  - {match: a, format: {type: ORTInt, bits: 4, block_size: 32}}
activations:
  - {match: "encoder.*.input", format: {type: BlockFloat, bits: 8, block_size: 16, axis: -1}}
  - {match: b, format: Float16}
frozen: [decoder]
folds: gated_norm
"""


def damaged_text(rng, text, words):
    parts = re.findall(r"\w+|\W", text)
    numbers = [index for index, part in enumerate(parts) if part.isdigit()]
    names = [index for index, part in enumerate(parts) if part.isidentifier()]
    for _ in range(rng.choice([1, 1, 2, 4])):
        places, choices = rng.choice(
            [
                (numbers, NUMBERS),
                (names, [*words, *NUMBERS]),
                (names, [parts[index] for index in names]),
                (range(len(parts)), words),
                (range(len(parts)), [""]),
            ]
        )
        place = rng.choice(places)
        parts[place] = rng.choice(choices) + parts[place] * (rng.random() < 0.2)
    return "".join(parts)


def damaged_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 6])):
        place = rng.randrange(len(data))
        new = rng.choice([rng.randbytes(1), rng.randbytes(1), b"\0", b"\x7f", b"\xff" * rng.randint(1, 9)])
        data[place : place + rng.choice([len(new), len(new), len(new), 0, 3])] = new
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.05 else data)


def pack(rng, folder):
    bits, signed = rng.randint(1, 8), rng.random() < 0.5
    low, shape = -(2 ** (bits - 1)) * signed, [rng.randint(0, 9) for _ in range(rng.randint(0, 3))]
    dtype = rng.choice(["i4", "i8", "i1" if signed else "u1"])
    values = np.array([rng.randrange(low, low + 2**bits) for _ in range(math.prod(shape))], dtype)
    values = values.reshape(shape).T  # Not contiguous.
    flat = values.ravel().tolist()
    number = sum(value % 2**bits << index * bits for index, value in enumerate(flat))
    packed = packing.pack(values, bits)
    assert packed.tobytes() == number.to_bytes(packing.packed_size(len(flat), bits), "little")
    longer = np.frombuffer(packed.tobytes() + rng.randbytes(3), np.uint8)
    assert packing.unpack(longer, bits, len(flat), signed=signed).tolist() == flat


def mil(rng, folder):
    text = damaged_text(rng, TEXT, MIL_WORDS)
    try:
        parsed = ProgramText(text)
    except InputError:
        return
    assert parsed.render() == text
    for _, constant in parsed.program.constants():
        if constant.offset is None:
            assert constant.array().shape == constant.shape


def blob(rng, folder):
    dtype, count, path = rng.choice(list(blobs.CODES)), rng.choice([0, 1, 7, 40]), folder / "weight.bin"
    payload = np.frombuffer(rng.randbytes(packing.packed_size(count, blobs.bits_of(dtype))), np.uint8)
    with path.open("wb") as file:
        offset, shape = blobs.BlobWriter(file).write(payload, dtype, count), (count,)
    assert blobs.BlobFile(path).payload(offset, dtype, shape).tobytes() == payload.tobytes()
    if rng.random() < 0.5:
        path.write_bytes(damaged_bytes(rng, path.read_bytes()))
    else:  # The program is damaged instead.
        offset = rng.choice([offset, offset, offset, 0, 65, 2**63, 10**30])
        dtype = rng.choice([dtype, rng.choice(blobs.DTYPES)])
        shape = rng.choice([(count, 2**62, 2**62), (count, *[1] * 70), (count, 10**30), (1, count), ()])
    with contextlib.suppress(InputError):
        values = blobs.BlobFile(path).read(offset, dtype, shape)
        assert (values.shape, values.dtype) == (shape, blobs.numpy_dtype(dtype))


def recipe(rng, folder):
    path = folder / "recipe.yaml"
    path.write_bytes(damaged_text(rng, RECIPE, YAML_WORDS).encode())
    try:
        found = Recipe.read(path)
    except InputError as error:
        assert str(error).startswith(str(path))
        return
    found.write(path)
    assert Recipe.read(path) == found


def random_midi(rng):
    def message():
        common = {"time": rng.choice([0, 0, 5, 100, 4000]), "channel": rng.choice([0, 0, 1, 9])}
        return rng.choice(
            [
                lambda: mido.Message(
                    "note_on", note=rng.choice([0, 60]), velocity=rng.randrange(128), **common
                ),
                lambda: mido.Message("note_off", note=rng.choice([0, 60]), **common),
            ]
            * 4
            + [
                lambda: mido.Message("control_change", control=64, value=rng.randrange(128), **common),
                lambda: mido.Message("program_change", program=rng.randrange(128), **common),
                lambda: mido.MetaMessage("set_tempo", tempo=rng.choice([0, 1, 500_000, 2**24 - 1]), time=50),
            ]
        )()

    tracks = [[message() for _ in range(rng.randrange(30))] for _ in range(rng.randint(1, 3))]
    return mido.MidiFile(ticks_per_beat=rng.choice([24, 480]), tracks=tracks)


def tokenize(rng, folder):
    path = folder / "piece.mid"
    random_midi(rng).save(path)
    if rng.random() < 0.6:
        path.write_bytes(damaged_bytes(rng, path.read_bytes()))
    try:
        ids = midi.tokenize_midi(path)
    except InputError as error:
        assert str(error).startswith(str(path))
        return
    assert (ids[0], ids[-1]) == (midi.START, midi.END)
    # A drum that Aria lacks is `<U>` and an onset, which a sampler is never allowed.
    for end in range(1, len(ids)):
        if ids[end] != ids[end - 1] and midi.UNKNOWN not in ids[end - 1 : end + 1]:
            assert midi.allowed_next(ids[max(end - 2, 0) : end])[ids[end]]
    if midi.write_midi(ids, path):
        once = midi.tokenize_midi(path)
        midi.write_midi(once, path)
        assert sorted(midi.tokenize_midi(path)) == sorted(once)


CASES = {case.__name__: case for case in (pack, mil, blob, recipe, tokenize)}


def findings(name, seeds, folder):
    """The number of cases, and the first failure at each place in the code."""
    count, found = 0, {}
    for seed in seeds:
        count += 1
        try:
            CASES[name](random.Random(seed), folder)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{frame.filename}:{frame.lineno}"
            found.setdefault(place, f"{place}, seed {seed}: {error!r:.150}")
    return count, list(found.values())


def main(seconds, *names):
    logging.disable(logging.WARNING)
    for name in names or CASES:
        end = time.process_time() + float(seconds)
        seeds = itertools.takewhile(lambda _, end=end: time.process_time() < end, itertools.count())
        with tempfile.TemporaryDirectory() as folder:
            count, found = findings(name, seeds, Path(folder))
        print(f"{name}: {count:,} cases, {len(found)} findings", *found, sep="\n  ", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
