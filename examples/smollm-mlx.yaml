# SmolLM2-135M-Instruct at 4 bits for mlx-lm, by calibration with guided rounding. See docs/targets.md.
#
#   samebits train --config examples/smollm-mlx.yaml --data corpus.txt --out run
#   samebits export run --out smollm
#   mlx_lm.generate --model smollm --prompt "Hello"
model: HuggingFaceTB/SmolLM2-135M-Instruct
recipe: mlx-int4
distill: 1
sequence_length: 256
batch_size: 4
calibration_batches: 24
steps: 0
