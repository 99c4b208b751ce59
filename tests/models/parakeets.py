"""Tiny Parakeet models: transformers' own, and ours with every tensor random."""

import jax.numpy as jnp
import numpy as np
from flax import nnx

import samebits
from samebits.layers.slots import slots
from samebits.models.base import Origin

ENCODER = {
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "num_mel_bins": 16,
    "subsampling_conv_channels": 6,
    "conv_kernel_size": 5,
}
VOCAB, BLANK = 12, 11
LENGTHS = np.array([70, 43], np.int32)
FEATURES = np.random.default_rng(0).normal(size=(2, 70, 16)).astype(np.float32)
MASK = np.arange(70) < LENGTHS[:, None]
FEATURES[~MASK] = 0


def upstream(head=None, **changes):
    """A model of transformers, without dropout, whose biases and statistics are not zeros and ones."""
    import torch
    import transformers

    torch.manual_seed(0)
    still = dict.fromkeys(["dropout", "layerdrop", "activation_dropout", "attention_dropout"], 0.0)
    encoder = transformers.ParakeetEncoderConfig(**{**ENCODER, **still, **changes})
    if head is None:
        model = transformers.ParakeetEncoder(encoder)
    else:
        sizes = {} if head == "CTC" else {"blank_token_id": BLANK, "decoder_hidden_size": 8}
        config = getattr(transformers, f"Parakeet{head}Config")(
            encoder_config=encoder, vocab_size=VOCAB, pad_token_id=BLANK, **sizes
        )
        model = getattr(transformers, f"ParakeetFor{head}")(config)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                size = 0.1 if tensor.ndim == 1 else tensor[0].numel() ** -0.5
                tensor.add_(
                    size * (torch.rand_like(tensor) if "running_var" in name else torch.randn_like(tensor))
                )
    return model.eval()


def loaded(theirs, folder):
    theirs.save_pretrained(folder)
    return samebits.load(folder)


def upstream_inputs():
    import torch

    return {"input_features": torch.tensor(FEATURES), "attention_mask": torch.tensor(MASK).long()}


def tiny(recipe=None, **changes):
    model = samebits.create("conformer", {**ENCODER, "num_hidden_layers": 1, "vocab_size": VOCAB, **changes})
    generator = np.random.default_rng(1)
    for slot in slots(model).values():
        if slot.kind == "vector":
            slot.set_latent(slot.value() + generator.uniform(-0.2, 0.2, slot.shape))
    model.origin = Origin()
    model.mark_head_untrained()
    if recipe is not None:
        samebits.quantize(model, recipe)
    return model


def shake(model, size=0.01):
    """Moves every parameter, learned tables included, as training would."""
    generator = np.random.default_rng(2)
    for _, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Param):
            noise = generator.normal(0, size, node.shape).astype(np.float32)
            node.set_value(jnp.asarray(np.asarray(node.get_value()) + noise))
