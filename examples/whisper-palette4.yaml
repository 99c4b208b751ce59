# whisper-tiny's encoder with 4-bit palettes. No target takes this pair, so it is scored in JAX.
#   samebits train --config examples/whisper-palette4.yaml --data SPEECH --out run
model: openai/whisper-tiny
recipe: whisper-palette4.recipe.yaml
distill: 1
hidden_weight: 0.3
calibration_batches: 8
steps: 10
learning_rate: 1e-4
state_learning_rate: 1e-3
