"""The memory that each device would need to train a hybrid of Qwen3.5-9B's shape. Nothing is allocated.

python -m benchmarks.large_hybrid
"""

from typing import Any

import jax

from samebits import TrainConfig
from samebits.layers.apply import apply_recipe
from samebits.models.deltanet import DeltaNet, DeltaNetConfig
from samebits.targets.recipes import resolve
from samebits.tasks.base import Objective
from samebits.tasks.language.task import LanguageTask
from samebits.train import memory
from samebits.train.devices import AXES, AXIS_TYPES, by_example
from samebits.train.step import Step
from samebits.train.stepper import make_stepper

SHAPE = DeltaNetConfig(
    vocab_size=248_320,
    hidden_size=4096,
    intermediate_size=12_288,
    num_hidden_layers=32,
    num_attention_heads=16,
    num_key_value_heads=4,
    head_dim=256,
    linear_num_key_heads=16,
    linear_num_value_heads=32,
    tie_word_embeddings=False,
)


def abstract_step(devices: int, adapter_rank: int = 0) -> tuple[Step, Any]:
    """Fine-tuning under `onnx-int4`, in bfloat16 with rematerialization, on 4,096 tokens for each device."""
    model = DeltaNet(SHAPE)
    recipe = resolve("onnx-int4", model)
    apply_recipe(model, type(recipe)(recipe.rules, adapter_rank=adapter_rank), state="abstract")
    mesh = jax.sharding.AbstractMesh((devices, 1), AXES, AXIS_TYPES)
    config = TrainConfig(dtype="bfloat16", remat=True)
    kinds = {"ids": "int32", "segments": "int32", "scored": "bool"}
    batch = {
        k: jax.ShapeDtypeStruct((devices, 4096), kind, sharding=by_example(mesh)) for k, kind in kinds.items()
    }
    loss = LanguageTask.training_loss(Objective(distill=0))
    return make_stepper(model, None, loss, config, mesh).step, batch


if __name__ == "__main__":
    for rank in (0, 16):
        print(f"8 devices, adapter rank {rank}:", memory.needs(*abstract_step(8, rank)))
