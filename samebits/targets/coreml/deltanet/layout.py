"""The program's learned tensors, in terms of the model's weights."""

import functools

import numpy as np

from samebits.models.deltanet import DeltaNetConfig
from samebits.targets.layout import Row


def _stack(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts)


def _tap(index: int, filters: np.ndarray) -> np.ndarray:
    return filters[:, 0, index]


def is_norm_weight(row: Row) -> bool:
    """True for a norm's weight, which a program may lack: coremltools deletes a product with ones."""
    return row.theirs.endswith("_w1")


def rows(config: DeltaNetConfig) -> list[Row]:
    found = [Row("emb", "embed_tokens.weight"), Row("norm_w1", "norm.weight")]
    if not config.tie_word_embeddings:
        found.append(Row("head_weight", "lm_head.weight"))
    for number, kind in enumerate(config.layer_types):
        mixer = _attention(config) if kind == "full_attention" else _delta(config)
        for row in (
            Row("n1_w1", "input_layernorm.weight"),
            *mixer,
            Row("n2_w1", "post_attention_layernorm.weight"),
            Row("gate_up_weight", ("mlp.gate_proj.weight", "mlp.up_proj.weight"), _stack),
            Row("down_weight", "mlp.down_proj.weight"),
        ):
            paths = tuple(f"layers.{number}.{path}" for path in row.paths)
            found.append(Row(f"layers_{number}_{row.theirs}", paths, row.view))
    return found


def _delta(config: DeltaNetConfig) -> list[Row]:
    inputs = tuple(f"linear_attn.in_proj_{part}.weight" for part in ("qkv", "z", "b", "a"))
    return [
        Row("qkvzba_weight", inputs, _stack),
        *(
            Row(f"conv_{index}", "linear_attn.conv1d.weight", functools.partial(_tap, index))
            for index in range(config.linear_conv_kernel_dim)
        ),
        Row("dt_bias", "linear_attn.dt_bias"),
        Row("negA", "linear_attn.A_log"),
        Row("gated_w1", "linear_attn.norm.weight"),
        Row("out_weight", "linear_attn.out_proj.weight"),
    ]


def _attention(config: DeltaNetConfig) -> list[Row]:
    found = [Row("qn_w1", "self_attn.q_norm.weight"), Row("kn_w1", "self_attn.k_norm.weight")]
    for part in ("weight", "bias") if config.attention_bias else ("weight",):
        found.append(Row(f"qkv_{part}", tuple(f"self_attn.{x}_proj.{part}" for x in "qkv"), _stack))
        found.append(Row(f"o_{part}", f"self_attn.o_proj.{part}"))
    return found
