# A small Aria, trained from scratch on piano MIDI files through the deployed 4-bit format.
# It is far too short to learn music, and only shows the workflow.
#
#   samebits train --config examples/aria-onnx.yaml --data midi/ --out runs/aria-onnx
model: new:aria
architecture:
  hidden_size: 128
  intermediate_size: 512
  num_hidden_layers: 2
  num_attention_heads: 2
  max_seq_len: 1024
recipe: onnx-int4
sequence_length: 256
batch_size: 2
steps: 400
learning_rate: 3e-3
weight_decay: 0.1
