"""One pass of fine-tuning Whisper in float by transformers' `Seq2SeqTrainer`, on a LibriSpeech folder.

    python benchmarks/seq2seq_trainer.py MODEL FOLDER OUT

It needs `pip install accelerate`, and nothing of samebits.
"""

import argparse
from pathlib import Path
from typing import Any


def main() -> None:
    import soundfile
    import transformers

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    processor = transformers.WhisperProcessor.from_pretrained(
        arguments.model, language="en", task="transcribe"
    )
    rows = [
        (listing.with_name(f"{name}.flac"), text)
        for listing in sorted(arguments.data.rglob("*.trans.txt"))
        for name, text in (line.split(" ", 1) for line in listing.read_text(encoding="utf-8").splitlines())
    ]

    def collate(rows: list[tuple[Path, str]]) -> dict[str, Any]:
        audio = [soundfile.read(path, dtype="float32")[0] for path, _ in rows]
        features = processor.feature_extractor(audio, sampling_rate=16_000, return_tensors="pt")
        # Capitals take twice as many tokens. The model adds the first token itself.
        tokens = processor.tokenizer([text.lower() for _, text in rows], padding=True, return_tensors="pt")
        return {**features, "labels": tokens.input_ids.where(tokens.attention_mask == 1, -100)[:, 1:]}

    settings = transformers.Seq2SeqTrainingArguments(
        output_dir=str(arguments.out),
        num_train_epochs=1,
        learning_rate=3e-5,
        per_device_train_batch_size=4,
        remove_unused_columns=False,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    )
    model = transformers.WhisperForConditionalGeneration.from_pretrained(arguments.model)
    trainer = transformers.Seq2SeqTrainer(model, settings, data_collator=collate, train_dataset=rows)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
