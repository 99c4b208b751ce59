"""Graphs as users make them: a PyTorch model with a growing cache, through PyTorch's tracing exporter."""

import warnings

import torch
from torch import nn
from torch.nn import functional


class Layer(nn.Module):
    def __init__(self, width, inner, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.mixed_qkv = nn.Linear(width, 3 * width, bias=False)
        self.att_proj_linear = nn.Linear(width, width, bias=False)
        self.ff_gate_proj, self.ff_up_proj = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.ff_down_proj = nn.Linear(inner, width, bias=False)

    def forward(self, x, turn, mask, keys, values):
        thirds = self.mixed_qkv(self.norm1(x)).chunk(3, -1)
        q, k, v = (third.reshape(1, x.shape[1], self.heads, -1).transpose(1, 2) for third in thirds)
        keys, values = torch.cat([keys, turn(k)], 2), torch.cat([values, v], 2)
        mixed = functional.scaled_dot_product_attention(turn(q), keys, values, mask)
        x = x + self.att_proj_linear(mixed.transpose(1, 2).flatten(2))
        h = self.norm2(x)
        up = self.ff_up_proj(h)  # Before the gate, so that the order of the nodes does not tell them apart.
        return x + self.ff_down_proj(functional.silu(self.ff_gate_proj(h)) * up), keys, values


class Aria(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, layers = config.hidden_size, range(config.num_hidden_layers)
        self.tok_embeddings = nn.Embedding(config.vocab_size, width)
        self.encode_layers = nn.ModuleList(
            Layer(width, config.intermediate_size, config.num_attention_heads) for _ in layers
        )
        self.out_layer_norm = nn.LayerNorm(width)
        self.lm_head = nn.Linear(width, config.vocab_size, bias=False)
        rates = config.rope_theta ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
        self.register_buffer("rates", rates, persistent=False)

    def forward(self, tokens, *past):
        every = torch.arange(past[0].shape[2] + tokens.shape[1])
        new = every[past[0].shape[2] :, None]
        angles = new * self.rates[None]
        cos, sin = angles.cos(), angles.sin()

        def turn(x):
            low, high = x.chunk(2, -1)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

        x, present = self.tok_embeddings(tokens), []
        for layer, keys, values in zip(self.encode_layers, past[::2], past[1::2], strict=True):
            x, *cache = layer(x, turn, every <= new, keys, values)
            present += cache
        return self.lm_head(self.out_layer_norm(x)), *present


def export(module, path, inputs, outputs, axes, opset=17):
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        options = {"input_names": list(inputs), "output_names": outputs, "dynamic_axes": axes}
        torch.onnx.export(
            module.eval(), tuple(inputs.values()), path, opset_version=opset, dynamo=False, **options
        )
    return path


def export_aria(config, path, values=None, opset=17):
    """Without `values`, its norms are all equal, and so the exporter stores just one of them."""
    module = Aria(config)
    if values is not None:
        module.load_state_dict({name: torch.tensor(value) for name, value in values.items()})
    caches = [f"{kind}_{n}" for n in range(config.num_hidden_layers) for kind in ("key", "value")]
    shape = (1, config.num_attention_heads, 2, config.head_dim)
    inputs = {"tokens": torch.tensor([[1, 2, 3]])} | {f"past_{name}": torch.zeros(shape) for name in caches}
    outputs = ["logits", *(f"present_{name}" for name in caches)]
    axes = {name: {2 if "_" in name else 1: f"{name}_length"} for name in [*inputs, *outputs]}
    return export(module, path, inputs, outputs, axes, opset)


class Logits(nn.Module):
    """A model of transformers', without a cache."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, position_ids):
        future = position_ids[:, None, None, :] > position_ids[:, None, :, None]
        return self.model(
            input_ids, position_ids=position_ids, attention_mask=future * -1e9, use_cache=False
        ).logits


def export_gpt2(model, path, opset):
    inputs = {"input_ids": torch.tensor([[1, 2, 3]]), "position_ids": torch.tensor([[0, 1, 2]])}
    axes = {name: {1: "sequence"} for name in [*inputs, "logits"]}
    return export(Logits(model), path, inputs, ["logits"], axes, opset)
