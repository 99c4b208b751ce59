"""Runs an export in dmx-compressor, in an interpreter that need not have samebits.

Its working folder has `config.yaml` and `ids.safetensors`, and its argument is the export. It leaves there
the summed loss, and, for the sequence `probe`, the logits and what entered and left every cast.
"""

import hashlib
import importlib.metadata
import json
import sys
from pathlib import Path
from typing import Any


def main(export: str) -> None:
    import torch
    from dmx.compressor import DmxModel
    from safetensors.torch import load_file, save_file
    from transformers import GPT2LMHeadModel

    torch.set_grad_enabled(False)
    batches = {name: ids.long() for name, ids in load_file("ids.safetensors").items()}
    probe = batches.pop("probe")
    model = GPT2LMHeadModel.from_pretrained(export, attn_implementation="eager", use_safetensors=True)
    model = DmxModel.from_torch(model.eval())
    model(probe)  # The modules exist only once a call has been traced.
    model.configure("config.yaml")

    loss = 0.0
    for ids in (row[None] for batch in batches.values() for row in batch):
        loss += float(
            torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:], reduction="sum")
        )

    digests = {}

    def record(name: str) -> Any:
        def hook(cast: Any, inputs: Any, output: Any) -> None:
            if repr(cast.format) != "SAME":
                # Adding zero clears the sign of a zero, which no product can see.
                digests[name] = hashlib.sha256((output + 0.0).contiguous().numpy()).hexdigest()
                if not name.endswith(("weight", "weight_storage", "bias")):
                    save_file({name: inputs[0].contiguous()}, f"{name}.safetensors")

        return hook

    for module_name, module in model.named_dmx_modules():
        for name, cast in module.named_modules():
            if name.endswith("_cast") and "smoothquant" not in name:
                cast.register_forward_hook(record(f"{module_name}.{name.rpartition('.')[2][:-5]}"))
    save_file({"logits": model(probe).logits.contiguous()}, "logits.safetensors")
    version = importlib.metadata.version("dmx-compressor")
    Path("result.json").write_text(json.dumps({"version": version, "loss": loss, "digests": digests}))


if __name__ == "__main__":
    main(sys.argv[1])
