"""Exports in dmx-compressor itself."""

import dataclasses
import subprocess

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import samebits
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


def test_trained_distilgpt2_has_its_perplexity_in_the_vendors_model(tmp_path, shared):
    """The vendor starts from the float checkpoint, so only the state files carry the training."""
    model = samebits.load("distilbert/distilgpt2")
    samebits.quantize(model, shared / "reference" / "distilgpt2-bfp.yaml")
    text = (shared / "data" / "wikitext2" / "wiki.train.head.raw").read_text(encoding="utf-8")[:12_000]
    ids = np.array(model.assets.tokenizer.encode(text).ids[:2048], np.int32).reshape(8, 256)

    def loss(model, ids):
        return optax.softmax_cross_entropy_with_integer_labels(model(ids)[:, :-1], ids[:, 1:]).mean()

    @nnx.jit
    def step(model):
        update = jax.tree.map(
            lambda w, g: w - 1e-3 * g, nnx.state(model, nnx.Param), nnx.grad(loss)(model, ids[:1, :64])
        )
        nnx.update(model, update)

    ours = []
    for name in ("before", "after"):
        if name == "after":
            step(model)
        ours.append(np.exp(float(nnx.jit(loss)(model, ids))))
        samebits.export(model, tmp_path / name, to="dmx")
    np.save(tmp_path / "ids.npy", ids)
    script = """
import numpy, torch, transformers
from dmx.compressor import DmxModel
torch.set_grad_enabled(False)
ids = torch.tensor(numpy.load("ids.npy")).long()
model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", attn_implementation="eager")
model = DmxModel.from_torch(model.eval())
model(ids[:1, :2])
for name in ("before", "after"):
    logits = model.configure(f"{name}/config.yaml")(ids).logits
    print(torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).exp().item())
"""
    python = interpreter()
    environment = checking.environment_for(python, tmp_path)
    printed = subprocess.check_output([python, "-c", script], cwd=tmp_path, env=environment, text=True)
    print("perplexity before and after training, here and in dmx-compressor:", ours, printed.split()[-2:])
    assert abs(ours[1] / ours[0] - 1) > 0.02
    np.testing.assert_allclose(ours, [float(line) for line in printed.split()[-2:]], rtol=0.005)
