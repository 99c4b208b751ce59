"""The reference program, at its full width and with its first two layers. benchmarks/ runs all 24."""

import filecmp
import re

import numpy as np
import pytest

import samebits
from samebits.layers.slots import slots
from samebits.models.conformer import ConformerConfig
from samebits.targets.base import relative_l2
from samebits.targets.coreml import TARGET
from samebits.targets.coreml.conformer.matching import match
from samebits.targets.coreml.container import Container
from tests.models.parakeets import shake
from tests.targets.coreml import parakeet_reference

FEATURES = np.random.default_rng(0).normal(size=(1, 404, 128)).astype(np.float32)
FILES = ["model.mil", "weights/weight.bin"]


@pytest.fixture(scope="module")
def reference(shared, tmp_path_factory):
    """The compiled model, its bare text, and its weights."""
    folder, text = tmp_path_factory.mktemp("reference"), parakeet_reference.text(shared, layers=2)
    (folder / "text.mil").write_text(text)
    return folder / "in.mlmodelc", folder / "text.mil", parakeet_reference.write(text, folder / "in.mlmodelc")


@pytest.fixture
def model(reference):
    return samebits.load(reference[0])


def program_error(path, model):
    return relative_l2(TARGET.runtime(path, model).encode(FEATURES, np.array([404])), model.encode(FEATURES))


def test_the_whole_reference_is_the_default_config(shared):
    found = match(Container(shared / "reference/fastconformer.mil.xz").program)
    assert (found.config, found.window) == (ConformerConfig(), 404)
    assert sum(len(piece) == 2 for pieces in found.weights.values() for piece in pieces) == 966


def test_an_import_has_the_files_values_and_computes_as_transformers(reference, model):
    for path, slot in slots(model).items():
        np.testing.assert_array_equal(slot.value().ravel(), reference[2][path.removeprefix("encoder.")], path)
    assert (
        relative_l2(model.encode(FEATURES), parakeet_reference.upstream_states(reference[2], FEATURES)) < 1e-4
    )
    assert program_error(reference[0], model) < 1e-3


def test_an_import_gives_its_bytes_back_and_training_leaves_its_text_alone(reference, model, tmp_path):
    samebits.quantize(model, "coreml-palette8")
    samebits.save(model, tmp_path / "saved")
    out = samebits.export(
        samebits.load(tmp_path / "saved"), tmp_path / "out.mlmodelc", "coreml", reference[1]
    )
    assert filecmp.cmpfiles(reference[0], out, FILES, shallow=False)[0] == FILES
    shake(model, 0.003)
    out = samebits.export(model, out, "coreml", reference[1])
    assert filecmp.cmpfiles(reference[0], out, FILES, shallow=False)[0] == FILES[:1]
    assert program_error(out, model) < 1e-3


def test_four_bits_change_only_types_counts_and_offsets(reference, model, tmp_path):
    samebits.quantize(model, "coreml-palette4")
    out = samebits.export(model, tmp_path / "four.mlmodelc", "coreml", reference[1])
    wanted = reference[1].read_text().replace("<uint8,", "<uint4,").replace("1, 256, 1]", "1, 16, 1]")
    wanted = wanted.replace("[10487]", "[10486]")
    assert re.sub(r"uint64\(\d+\)", "", (out / "model.mil").read_text()) == re.sub(
        r"uint64\(\d+\)", "", wanted
    )
    assert program_error(out, model) < 1e-3
    again = samebits.export(samebits.load(out), tmp_path / "again.mlmodelc", "coreml", out)
    assert filecmp.cmpfiles(out, again, FILES, shallow=False)[0] == FILES


def test_a_new_program_has_the_ops_of_the_reference(reference, model, tmp_path):
    def outline(path):
        function = Container(path).program.functions["main"]
        steps = [(op.kind, op.output.shape) for op in function.ops if op.kind != "const"]
        names = [
            op.output.name for op in function.ops if op.kind.startswith("constexpr") and "conv" in op.name
        ]
        return sorted(function.inputs), function.outputs, sorted(steps), names

    out = samebits.export(model, tmp_path / "new.mlpackage", "coreml", contract="unmasked")
    assert outline(out) == outline(reference[0])
    assert program_error(out, model) < 1e-3
    (weights,) = out.rglob("weight.bin")
    assert weights.stat().st_size <= (reference[0] / FILES[1]).stat().st_size + 64
