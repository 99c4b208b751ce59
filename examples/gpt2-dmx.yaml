# DistilGPT2 under d-Matrix's block floating point: 4-bit weights, 8-bit inputs to every product, and a 16-bit
# float between modules. It is calibrated, and then distilled from the float model. See docs/targets.md.
#
#   samebits train --config examples/gpt2-dmx.yaml --data corpus.txt --out runs/gpt2-dmx
model: distilbert/distilgpt2
recipe: dmx-bfp4
distill: 1
sequence_length: 256
batch_size: 2
calibration_batches: 40
# Only norms and biases learn. Steps on the matrices would flip codes that make up for each other.
freeze: ["*.c_*.weight", "*.wte", "*.wpe"]
steps: 150
learning_rate: 1.5e-3
