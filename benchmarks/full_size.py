"""The shapes of the released models that accelerators are measured on, and of their batches."""

ARCHITECTURES = {
    "deltanet": {  # Qwen3.5-0.8B
        "vocab_size": 248_320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
    },
    "whisper": {  # large-v3's encoder
        "num_mel_bins": 128,
        "d_model": 1280,
        "encoder_layers": 32,
        "encoder_attention_heads": 20,
        "encoder_ffn_dim": 5120,
    },
    "conformer": {"num_hidden_layers": 24},  # Parakeet 0.6B's encoder
}
QWEN_9B = {
    "vocab_size": 248_320,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "tie_word_embeddings": False,
}
BATCHES = {
    "delta_rule": (4, 2048, 16),
    "deltanet": (4, 2048),
    "whisper": (8, 3000, 128),
    "conformer": (32, 1500, 128),
}
"""Tokens by heads, token ids, or features at 100 frames a second."""

_PEAK_TFLOPS = {
    "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250,
    "TPU v4": 275, "TPU v5 lite": 197, "TPU v5": 459, "TPU v6 lite": 918,
}  # fmt: skip
"""The makers' figures for dense bfloat16 products."""


def peak_flops(device_kind: str) -> float | None:
    return next((1e12 * rate for name, rate in _PEAK_TFLOPS.items() if name in device_kind), None)
