# A fit test: a small Conformer learns 30 utterances of --data by heart.
#
#   samebits train --config examples/conformer-coreml.yaml --data SPEECH --out fit
#   samebits train fit --config examples/conformer-coreml-qat.yaml --data SPEECH --out qat
#   samebits export qat --to coreml --out trained.mlpackage
#   samebits eval trained.mlpackage --data SPEECH --max-examples 30
model: new:conformer
architecture:
  head: ctc
  vocab_size: 512
  hidden_size: 64
  num_hidden_layers: 2
  num_attention_heads: 2
  intermediate_size: 192
  num_mel_bins: 40
  subsampling_conv_channels: 16
  window: 1728  # The program has no mask, so the model trains on the padding too.
max_examples: 30
batch_size: 2
steps: 1200
learning_rate: 3e-3
train_batch_norm: true
save_every: 400
