"""A tiny quantized model of each family, with its teacher, its loss and a batch."""

import numpy as np
from flax import nnx

import samebits
from samebits.quant import BlockFloat, NNCFInt, ORTInt, Outliers, Palette, Recipe, Rule
from samebits.tasks.base import Objective
from samebits.tasks.language.task import LanguageTask
from samebits.tasks.speech.task import SpeechTask

SHAPES = {
    "aria": {
        "vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1,
        "num_attention_heads": 2,
    },
    "conformer": {
        "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32,
        "num_mel_bins": 16, "subsampling_conv_channels": 8, "subsampling_factor": 2, "conv_kernel_size": 3,
        "head": "ctc", "vocab_size": 16,
    },
    "deltanet": {
        "vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2,
        "full_attention_interval": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16,
        "linear_key_head_dim": 8, "linear_value_head_dim": 8,
    },
    "gpt2": {"vocab_size": 67, "n_positions": 32, "n_embd": 64, "n_layer": 1, "n_head": 2},
    "whisper": {
        "num_mel_bins": 16, "d_model": 32, "max_source_positions": 16, "encoder_layers": 1,
        "encoder_attention_heads": 2, "encoder_ffn_dim": 64, "decoder_layers": 0,
    },
}  # fmt: skip
RULES = {
    "aria": [Rule("*", ORTInt(block_size=16))],
    "conformer": [Rule("*.linear1", Outliers(Palette(4))), Rule("*.self_attn", Palette(4, group_size=16))],
    "deltanet": [Rule("lm_head.weight", None), Rule("*", ORTInt(block_size=16), "tuned")],
    "gpt2": [Rule("lm_head.weight", None), Rule("*", BlockFloat(bits=4, block_size=16))],
    "whisper": [Rule("*", NNCFInt(group_size=16), kinds=("linear",))],
}


def student_and_teacher(family, adapter_rank=0, repeats=1):
    depths = {"num_hidden_layers", "n_layer", "encoder_layers"}
    teacher = samebits.create(
        family, {k: x * repeats if k in depths else x for k, x in SHAPES[family].items()}
    )
    samebits.quantize(
        model := nnx.clone(teacher), Recipe(RULES[family], adapter_rank=adapter_rank, tied_head="shared")
    )
    return model, teacher


def task_of(family):
    return SpeechTask if family in ("conformer", "whisper") else LanguageTask


def loss_of(family):
    return task_of(family).training_loss(Objective(distill=1 if family == "whisper" else 0.5))


def batch_of(family, seed=0):
    """Four examples of different lengths, so that devices have different numbers of tokens."""
    generator, counts = np.random.default_rng(seed), np.int32([6, 2, 5, 3])
    if task_of(family) is LanguageTask:
        segments = (np.arange(24) < 4 * counts[:, None]) * (1 + (np.arange(24) > 9))
        ids = generator.integers(64, size=(4, 24), dtype=np.int32)
        return {"ids": ids, "segments": segments.astype(np.int32), "scored": segments > 0}
    tokens = generator.integers(15, size=(4, 6), dtype=np.int32)
    features = {"features": generator.standard_normal((4, 32, 16), np.float32), "lengths": 14 + 3 * counts}
    return features | {"tokens": tokens, "counts": counts, "teacher_tokens": tokens, "teacher_counts": counts}
