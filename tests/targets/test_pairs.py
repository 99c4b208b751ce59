"""Every pair of model and target: stored tensors bit for bit, and outputs in the real runtime."""

import jax
import numpy as np
import pytest
from flax import nnx

import samebits
from samebits import Recipe, Rule
from samebits.layers.slots import slots
from samebits.layers.variables import variables
from samebits.models.base import Origin
from samebits.quant import CoreMLInt, Float16, NNCFInt, ORTInt, Outliers, Palette
from tests.families import SHAPES
from tests.whispers import SIZES

pytestmark = pytest.mark.slow

CONFORMER = SHAPES["conformer"] | {
    "subsampling_factor": 4,
    "convolution_bias": True,
    "decoder_hidden_size": 16,
}
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA = {
    "model_type": "qwen3", "vocab_size": 64, "hidden_size": 32, "intermediate_size": 48,
    **GROUPED, "head_dim": 16, "attention_bias": True,
    "num_hidden_layers": 1, "max_position_embeddings": 24,
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16},
}  # fmt: skip
MODELS = {
    "whisper": ("whisper", SIZES),
    "ctc": ("conformer", CONFORMER),
    "tdt": ("conformer", CONFORMER | {"head": "tdt"}),
    "deltanet": ("deltanet", SHAPES["deltanet"] | GROUPED | {"max_position_embeddings": 24}),
    "llama": ("llama", LLAMA),
    "gpt2": ("gpt2", SHAPES["gpt2"]),
    "aria": ("aria", SHAPES["aria"] | {"max_seq_len": 24}),
}
FORMATS = {
    "openvino": {
        "linear": NNCFInt(group_size=8),
        "embedding": NNCFInt(group_size=8),
        "conv": NNCFInt(bits=8),
    },
    "onnx": {"linear": ORTInt(block_size=16), "embedding": ORTInt(block_size=16), "conv": Float16()},
    "coreml": {
        "linear": CoreMLInt(block_size=8),
        "embedding": Palette(4),
        "conv": Outliers(Palette(3)),
        "vector": Float16(),
    },
}


class Own(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.embed, self.conv = nnx.Embed(11, 16, rngs=rngs), nnx.Conv(16, 32, 3, rngs=rngs)
        self.norm, self.dropout = nnx.LayerNorm(32, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 32, decode=False, rngs=rngs)
        self.out = nnx.Linear(32, 16, rngs=rngs)

    def __call__(self, ids, gain):
        x = self.norm(nnx.max_pool(nnx.gelu(self.conv(self.embed(ids))), (2,), (2,)))
        x = self.out(self.dropout(x + self.attention(x))) * gain[:, None, None]
        return {"scores": self.embed.attend(x), "best": x.argmax(-1)}


EXAMPLE = np.zeros((2, 6), np.int64), np.ones(2)


def tiny(name, to, **sizes):
    """Every weight is random, biases and norms too, so that no two tensors can be mixed up unnoticed."""
    model = Own(0) if name == "own" else samebits.create(MODELS[name][0], MODELS[name][1] | sizes)
    generator = np.random.default_rng(0)
    for variable in variables(model).values():
        if variable.dtype == np.float32:
            variable.set_value(
                jax.device_put(variable[...] + generator.normal(0, 0.05, variable.shape).astype("f4"))
            )
    samebits.quantize(model, Recipe())  # Gives Flax's layers their slots.
    scope = "encoder" if (name, to) in (("tdt", "openvino"), ("whisper", "coreml")) else "*"
    kinds = {slot.kind for path, slot in slots(model).items() if scope == "*" or path.startswith(scope)}
    rules = [Rule(path, None) for path, slot in slots(model).items() if slot.is_head]
    if name in ("ctc", "tdt") and to == "onnx":
        rules.append(Rule("*.pointwise_conv1", ORTInt(block_size=16)))
    rules += [Rule(scope, format, kinds=(kind,)) for kind, format in FORMATS[to].items() if kind in kinds]
    samebits.quantize(
        model,
        "coreml-palette4" if name in ("ctc", "tdt") and to == "coreml" else Recipe(rules, tied_head="shared"),
    )
    if name != "own":
        model.origin = Origin()
    return model


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("name", [*MODELS, "own"])
def test_a_pair_verifies_and_reads_back_as_the_same_bytes(name, to, tmp_path):
    model, options = tiny(name, to), {"example": EXAMPLE} if name == "own" else {}
    if to == "coreml" and name in ("aria", "deltanet", "gpt2", "llama"):
        options = {"lengths": [19]}
    suffix = ".mlpackage" * (to == "coreml")
    out = samebits.export(model, tmp_path / f"a{suffix}", **options)
    checks = samebits.verify(out, against=model).checks
    assert sum(check.passed is True for check in checks) >= 3, checks
    assert all(check.passed is not False for check in checks), checks
    again = samebits.export(
        samebits.load(out, into=Own(1) if name == "own" else None), tmp_path / f"b{suffix}", to, **options
    )
    weights = [path.relative_to(out) for path in out.rglob("*") if path.suffix in (".bin", ".data")]
    assert weights
    assert [name for name in weights if (out / name).read_bytes() != (again / name).read_bytes()] == []
