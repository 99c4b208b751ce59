# DistilGPT2 in ONNX Runtime's 4-bit blocks, with its tied embedding quantized and stored once. It is
# calibrated; with `--recipe onnx-int2`, 200 steps of distillation follow.
#
#   samebits train --config examples/gpt2-onnx.yaml --data corpus.txt --out runs/gpt2-onnx
model: distilbert/distilgpt2
recipe: onnx-int4
distill: 1
sequence_length: 256
batch_size: 2
calibration_batches: 32
