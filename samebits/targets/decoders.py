"""What the targets without a graph share. Their runtimes have code of their own for each architecture."""

from typing import Any

from flax import nnx

from samebits.errors import InputError
from samebits.layers.apply import check_finite
from samebits.layers.slots import slots
from samebits.models.deltanet import DeltaNetConfig
from samebits.quant.format import Encoded

FAMILIES = ("deltanet", "llama")
HEAD, TABLE = "lm_head.weight", "embed_tokens.weight"


def encoded_weights(model: nnx.Module) -> dict[str, Encoded]:
    """Every weight that is stored. A tied head is one of them only if it has a format of its own."""
    found = {}
    for path, slot in slots(model).items():
        if not slot.is_alias:
            found[path] = slot.encoded()
            check_finite(slot, found[path].decode())
    return found


def attention_interval(config: DeltaNetConfig) -> int:
    """The `n` for which every `n`th layer has full attention."""
    full = [number for number, kind in enumerate(config.layer_types, 1) if kind == "full_attention"]
    interval = full[0] if full else config.num_hidden_layers + 1
    if full != list(range(interval, config.num_hidden_layers + 1, interval)):
        raise InputError("the runtime needs full attention in every nth layer, and layer_types is irregular")
    return interval


def check_architecture(config: Any) -> None:
    """Refuses the variations that transformers has, and that neither llama.cpp nor mlx-lm has."""
    kind = getattr(config, "model_type", "qwen3_5")
    if config.attention_bias and kind != "llama":
        raise InputError(f"the runtime has no attention_bias for a {kind} model")
    if kind == "qwen2" and config.head_dim * config.num_attention_heads != config.hidden_size:
        raise InputError("the runtime needs a qwen2 model's head_dim to be hidden_size / num_attention_heads")
    if (scaling := config.rotary.scaling) and scaling.rope_type == "yarn" and scaling.attention_factor:
        raise InputError("the runtime takes no attention_factor in rope_scaling; leave it out")
    if isinstance(config, DeltaNetConfig):
        attention_interval(config)
