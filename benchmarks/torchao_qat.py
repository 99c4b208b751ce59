"""GPT-2 through torchao's QAT, on the batches and with the schedule of a samebits run."""

import shutil
from pathlib import Path
from typing import Any

from samebits import output
from samebits.storage import hub
from samebits.train import arguments, preparation


def train(settings: dict[str, Any], bits: int, out: Path) -> None:
    """Asymmetric groups of 64 in the layers, and a float head. `out` gets the rounded weights as floats."""
    import torch
    import transformers
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    ours = preparation.prepare(*arguments.parse(None, settings | {"recipe": "none", "out": out}, None, None))
    source = hub.locate(settings["model"])
    model = transformers.GPT2LMHeadModel.from_pretrained(source).eval()  # Without dropout, as ours trains.
    layers = model.transformer.h
    # GPT-2 keeps its matrices transposed, in modules that torchao does not know.
    originals = {n: m for n, m in layers.named_modules() if isinstance(m, transformers.Conv1D)}
    for name, original in originals.items():
        linear = torch.nn.Linear(*original.weight.shape)
        linear.load_state_dict({"weight": original.weight.T, "bias": original.bias})
        layers.set_submodule(name, linear)
    weights = IntxFakeQuantizeConfig(getattr(torch, f"int{bits}"), group_size=64, is_symmetric=False)
    quantize_(layers, QATConfig(weight_config=weights, step="prepare"))

    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0, fused=True)
    for step, rate in enumerate(ours.learning_rates):
        batch = ours.batches[step]
        ids, scored = torch.tensor(batch["ids"]).long(), torch.tensor(batch["scored"]).bool()
        model(ids, labels=ids.where(scored, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), ours.config.clip_norm)
        optimizer.param_groups[0]["lr"] = float(rate)
        optimizer.step()
        optimizer.zero_grad()

    with torch.no_grad():
        for name, original in originals.items():
            trained = layers.get_submodule(name)
            rounded = trained.weight_fake_quantizer(trained.weight)
            original.load_state_dict({"weight": rounded.T, "bias": trained.bias})
            layers.set_submodule(name, original)
    with output.staged(out) as new:
        model.save_pretrained(new)
        shutil.copy(source / "tokenizer.json", new)
