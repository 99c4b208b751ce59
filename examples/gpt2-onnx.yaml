# DistilGPT2 in ONNX Runtime's 4-bit blocks, with its tied embedding quantized and stored once. It is
# calibrated, and then distilled from the float model. docs/onnx.md has the commands that ship and score it.
#
#   samebits train --config examples/gpt2-onnx.yaml --data corpus.txt --out runs/gpt2-onnx
model: distilbert/distilgpt2
recipe: onnx-int4
sequence_length: 256
batch_size: 4
calibration_batches: 8
steps: 10
learning_rate: 3e-5
