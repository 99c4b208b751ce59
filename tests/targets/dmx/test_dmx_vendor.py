"""Exports in dmx-compressor itself."""

import dataclasses

import jax
import numpy as np
import pytest

import samebits
from benchmarks.dmx_perplexity import gap, own_losses, vendor_losses, windows_of
from samebits.layers.slots import slots
from samebits.targets.dmx import TARGET, checking
from tests.targets.dmx.tiny import MIXED, gpt2, saved
from tests.targets.dmx.vendor import interpreter

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def vendor(monkeypatch):
    monkeypatch.setenv(checking.INTERPRETER, str(interpreter()))


def outcomes(checks):
    return {check.name: check.passed for check in checks}


def test_every_kind_of_cast_agrees_with_the_vendor(tmp_path):
    model = gpt2(saved(tmp_path, MIXED))
    checks = samebits.verify(samebits.export(model, tmp_path / "out", to="dmx"), model).checks
    assert [name for name, passed in outcomes(checks).items() if not passed] == ["perplexity"], checks


def test_a_wrong_weight_cast_or_operation_fails(tmp_path):
    model = gpt2("dmx-bfp4")
    out = samebits.export(model, tmp_path / "out", to="dmx")
    weight = slots(model)["transformer.h.0.mlp.c_proj.bias"]
    weight.set_latent(weight.value() * np.float32(1 + 1e-6))
    block = model.transformer.h[0]
    block.mlp.act.function = lambda x: jax.nn.gelu(x, approximate=False)
    block.attn.matmul_1.output.set_format(
        dataclasses.replace(block.attn.matmul_1.output.format, fraction_bits=9)
    )
    found = outcomes(TARGET.check(out, model, [{"ids": np.arange(40, dtype=np.int32)[None]}]))
    assert [found[name] for name in ("weight casts", "activation casts", "outputs")] == [False] * 3


def test_distilgpt2_scores_the_same_in_the_vendors_model_up_to_chance(tmp_path, shared):
    """On so few tokens chance alone can pass 0.5% of the perplexity; the benchmark takes more."""
    model = samebits.load("distilbert/distilgpt2")
    samebits.quantize(model, shared / "reference" / "distilgpt2-bfp.yaml")
    ids = windows_of(shared / "data" / "wikitext2" / "wiki.train.head.raw", model, 4)
    (theirs,) = vendor_losses([samebits.export(model, tmp_path / "out", to="dmx")], ids)
    ratio, standard_error = gap(own_losses(model, ids), theirs)
    assert standard_error < 0.015
    assert abs(ratio) < 4 * standard_error
