# Parakeet CTC 0.6B at 3 bits with 1% of outliers, for Core ML. Any speech will do; it needs no transcripts.
#   samebits train --config examples/parakeet-coreml.yaml --data SPEECH --out run
#   samebits export run --out Encoder.mlpackage
#   samebits verify Encoder.mlpackage --against run
model: nvidia/parakeet-ctc-0.6b
recipe: coreml-palette3
distill: 1
steps: 0  # Calibration with guided rounding.
learning_rate: 0  # With --steps, only the tables learn, in a fraction of the memory.
