# A small gated-DeltaNet hybrid and its tokenizer, trained from scratch through fp16 on the text of --data.
#
#   samebits train --config examples/deltanet-coreml.yaml --data corpus.txt --out run
#   samebits export run --to coreml --data corpus.txt --out LM.mlpackage
#   samebits eval LM.mlpackage --data held-out.txt
model: new:deltanet
architecture:
  vocab_size: 2048
  hidden_size: 128
  intermediate_size: 384
  num_hidden_layers: 4 # Three delta layers, then attention.
  num_attention_heads: 4
  num_key_value_heads: 2
  head_dim: 32
  linear_num_key_heads: 2
  linear_num_value_heads: 4
  linear_key_head_dim: 32
  linear_value_head_dim: 32
recipe: coreml-fp16
sequence_length: 96
batch_size: 16
steps: 700
learning_rate: 3e-3
weight_decay: 0.1
