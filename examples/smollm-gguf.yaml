# SmolLM2-135M-Instruct at Q4_0 for llama.cpp, by calibration with guided rounding. See docs/targets.md.
#
#   samebits train --config examples/smollm-gguf.yaml --data corpus.txt --out run
#   samebits export run --out smollm
#   llama-cli -m smollm/model.gguf
model: HuggingFaceTB/SmolLM2-135M-Instruct
recipe: gguf-q4_0
distill: 1
sequence_length: 256
batch_size: 4
calibration_batches: 24
steps: 0
