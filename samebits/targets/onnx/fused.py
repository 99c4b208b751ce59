"""The three language models as graphs of ONNX Runtime's fused operators, with their caches."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from samebits.models.aria import Aria
from samebits.models.base import LanguageModel
from samebits.models.deltanet import DeltaNet, DeltaNetConfig
from samebits.models.gpt2 import GPT2
from samebits.targets.onnx.builder import MICROSOFT, TOKENS, Builder, rotary_tables
from samebits.targets.onnx.datafile import DataFile
from samebits.targets.onnx.names import DATA, GRAPH


def build(model: LanguageModel, out: Path) -> None:
    with (out / DATA).open("wb") as file:
        b = Builder(model, DataFile(file, DATA))
        b.linear("lm_head", _TRUNKS[model.family](b, model), output="logits")
    b.save(out / GRAPH)


def _aria(b: Builder, model: Aria) -> str:
    config = model.config
    heads, size, eps = config.num_attention_heads, config.head_dim, config.layer_norm_eps
    tables: list[str] = []
    if size % 16:  # Only then can GroupQueryAttention not rotate the heads itself.
        angles = b.angles(size, config.rope_theta)
    else:
        cos, sin = rotary_tables(size, config.rope_theta, config.max_seq_len)
        tables = [b.tensor("rotary_cos", cos), b.tensor("rotary_sin", sin)]
    x, added = b.embed("tok_embeddings", TOKENS), None
    for layer in range(config.num_hidden_layers):
        block = f"encode_layers.{layer}"
        h, x = b.layer_norm(f"{block}.norm1", x, added, eps)
        qkv = [b.linear(f"{block}.mixed_qkv", h)]
        if not tables:
            *qk, v = b.split(qkv[0], *[config.hidden_size] * 3)
            qkv = [*(b.op("RotaryEmbedding", y, *angles, num_heads=heads) for y in qk), v]
        mixed = b.attend(layer, qkv, (heads, heads, size), size**-0.5, tables)
        h, x = b.layer_norm(f"{block}.norm2", x, b.linear(f"{block}.att_proj_linear", mixed), eps)
        added = _gated_mlp(b, f"{block}.ff_", h)
    return b.layer_norm("out_layer_norm", x, added, eps)[0]


def _gated_mlp(b: Builder, prefix: str, x: str) -> str:
    gate = b.silu(b.linear(f"{prefix}gate_proj", x))
    return b.linear(f"{prefix}down_proj", b.op("Mul", gate, b.linear(f"{prefix}up_proj", x)))


def _gpt2(b: Builder, model: GPT2) -> str:
    config, eps = model.config, model.config.layer_norm_epsilon
    shape = (config.n_head, config.n_head, config.head_dim)
    x, added = b.embed("transformer.wte", TOKENS), b.embed("transformer.wpe", b.positions())
    for layer, module in enumerate(model.transformer.h):
        block = f"transformer.h.{layer}"
        h, x = b.layer_norm(f"{block}.ln_1", x, added, eps)
        mixed = b.attend(layer, [b.linear(f"{block}.attn.c_attn", h)], shape, module.attn.scale)
        h, x = b.layer_norm(f"{block}.ln_2", x, b.linear(f"{block}.attn.c_proj", mixed), eps)
        h = b.linear(f"{block}.mlp.c_fc", h)
        if config.activation_function == "relu":
            h = b.op("Relu", h)
        else:
            h = b.op("Gelu", h, approximate="none" if config.activation_function == "gelu" else "tanh")
        added = b.linear(f"{block}.mlp.c_proj", h)
    return b.layer_norm("transformer.ln_f", x, added, eps)[0]


def _hybrid(b: Builder, model: DeltaNet) -> str:
    config, eps = model.config, model.config.rms_norm_eps
    angles = b.angles(config.rotary_dim, config.rope_theta) if "full_attention" in config.layer_types else ()
    x = b.embed("embed_tokens", TOKENS)
    for layer, kind in enumerate(config.layer_types):
        block = f"layers.{layer}"
        h = b.rms_norm(f"{block}.input_layernorm", x, eps)
        delta = kind == "linear_attention"
        mixed = _gated_delta(b, config, layer, h) if delta else _gated_attention(b, config, layer, h, angles)
        x = b.op("Add", x, mixed)
        h = b.rms_norm(f"{block}.post_attention_layernorm", x, eps)
        x = b.op("Add", x, _gated_mlp(b, f"{block}.mlp.", h))
    return b.rms_norm("norm", x, eps)


def _gated_attention(b: Builder, config: DeltaNetConfig, layer: int, x: str, angles: tuple[str, ...]) -> str:
    module, size = f"layers.{layer}.self_attn", config.head_dim
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads

    def rotated(y: str, norm: str, count: int) -> str:
        y = b.reshape(b.rms_norm(f"{module}.{norm}", y, config.rms_norm_eps), -1)
        return b.op("RotaryEmbedding", y, *angles, num_heads=count, rotary_embedding_dim=config.rotary_dim)

    q, gate = b.split(b.reshape(b.linear(f"{module}.q_proj", x), heads, 2 * size), size, size)
    k, v = b.reshape(b.linear(f"{module}.k_proj", x), kv_heads, size), b.linear(f"{module}.v_proj", x)
    qkv = [rotated(q, "q_norm", heads), rotated(k, "k_norm", kv_heads), v]
    mixed = b.attend(layer, qkv, (heads, kv_heads, size), size**-0.5)
    return b.linear(f"{module}.o_proj", b.op("Mul", mixed, b.op("Sigmoid", b.reshape(gate, -1))))


def _gated_delta(b: Builder, config: DeltaNetConfig, layer: int, x: str) -> str:
    module = f"layers.{layer}.linear_attn"
    heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
    key_size, value_size = config.linear_key_head_dim, config.linear_value_head_dim

    def with_weight(kind: str, y: str, name: str, *more: str, **attributes: Any) -> str:
        path = f"{module}.{name}"
        return b.op(kind, y, b.weight(path), *more, name=path, **attributes)

    def unit(y: str) -> str:
        """`y / sqrt(sum(y^2) + 1e-6)` in each key head, repeated for the value heads that share it."""
        scale = b.constant(np.full(key_size, key_size**-0.5), np.float32)
        y = b.op("RMSNormalization", b.reshape(y, key_heads, key_size), scale, epsilon=1e-6 / key_size)
        if heads > key_heads:
            y = b.op("Gather", y, b.constant(np.arange(heads) // (heads // key_heads)), axis=2)
        return b.reshape(y, -1)

    channels = 2 * config.key_dim + config.value_dim
    past, present = b.state(f"conv_{layer}", channels, config.linear_conv_kernel_dim - 1)
    y = b.op("Transpose", b.linear(f"{module}.in_proj_qkv", x), perm=[0, 2, 1])
    options = {"outputs": [f"{module}/convolved", present], "domain": MICROSOFT, "activation": "silu"}
    y = with_weight("CausalConvWithState", y, "conv1d.weight", "", past, **options)
    q, k, v = b.split(b.op("Transpose", y, perm=[0, 2, 1]), config.key_dim, config.key_dim, config.value_dim)

    beta = b.op("Sigmoid", b.linear(f"{module}.in_proj_b", x))
    step = b.op("Softplus", with_weight("Add", b.linear(f"{module}.in_proj_a", x), "dt_bias"))
    log_decay = with_weight("Mul", step, "A_log")
    past, present = b.state(f"recurrent_{layer}", heads, key_size, value_size)
    y = b.op(
        "LinearAttention",
        *(unit(q), unit(k), v, past, log_decay, beta),
        outputs=[f"{module}/mixed", present],
        domain=MICROSOFT,
        update_rule="gated_delta",
        q_num_heads=heads,
        kv_num_heads=heads,
        scale=key_size**-0.5,
    )
    y = b.reshape(b.rms_norm(f"{module}.norm", b.reshape(y, heads, value_size), config.rms_norm_eps), -1)
    return b.linear(f"{module}.out_proj", b.op("Mul", y, b.silu(b.linear(f"{module}.in_proj_z", x))))


_TRUNKS: dict[str, Callable[[Builder, Any], str]] = {"aria": _aria, "gpt2": _gpt2, "deltanet": _hybrid}
"""Each gives the hidden states after the last norm."""
