"""Fine-tuning on chats by TRL's `SFTTrainer`, with the loss on the assistant's answers alone.

    python benchmarks/trl_sft.py MODEL CHATS.jsonl OUT [--epochs 1] [--learning-rate 3e-4] [--qat]

It needs `pip install trl`, for `--qat` also torchao, and nothing of samebits.
"""

import argparse
import json
from pathlib import Path


def main() -> None:
    import datasets
    import trl

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--learning-rate", type=float, default=3e-4)
    parser.add_argument("--bf16", action="store_true", help="mixed precision, for a processor that has it")
    parser.add_argument("--qat", action="store_true", help="through torchao's int4, in groups of 32")
    arguments = parser.parse_args()
    chats = [json.loads(line)["messages"] for line in arguments.data.read_text(encoding="utf-8").splitlines()]
    settings = trl.SFTConfig(
        output_dir=str(arguments.out),
        num_train_epochs=arguments.epochs,
        learning_rate=arguments.learning_rate,
        lr_scheduler_type="cosine",
        warmup_steps=0.05,
        # Batches of 8. A row at a time needs no padding, but QAT would round the weights for each.
        per_device_train_batch_size=8 if arguments.qat else 1,
        gradient_accumulation_steps=1 if arguments.qat else 8,
        train_sampling_strategy="group_by_length" if arguments.qat else "random",
        gradient_checkpointing=False,
        bf16=arguments.bf16,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        model_init_kwargs={"dtype": "float32"},
    )
    rows = datasets.Dataset.from_list([{"prompt": chat[:-1], "completion": chat[-1:]} for chat in chats])
    trainer = trl.SFTTrainer(arguments.model, settings, train_dataset=rows)
    if arguments.qat:
        import torch
        from torchao.quantization import qat, quantize_

        weights = qat.IntxFakeQuantizeConfig(torch.int4, group_size=32)
        quantize_(trainer.model.model.layers, qat.QATConfig(weight_config=weights, step="prepare"))
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
