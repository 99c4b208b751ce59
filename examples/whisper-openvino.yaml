# whisper-tiny's encoder at int4, distilled from the float model. Any speech will do; it needs no transcripts.
#   samebits train --config examples/whisper-openvino.yaml --data SPEECH --out run
model: openai/whisper-tiny
recipe: openvino-int4
distill: 1
hidden_weight: 0.3
calibration_batches: 32
steps: 100
learning_rate: 1e-4
state_learning_rate: 1.5e-3
