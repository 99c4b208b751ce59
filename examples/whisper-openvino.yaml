# whisper-tiny's encoder at int4, distilled from the float model. Any speech will do; it needs no transcripts.
#   samebits train --config examples/whisper-openvino.yaml --data SPEECH --out run
model: openai/whisper-tiny
recipe: openvino-int4
distill: 1
calibration_batches: 32
steps: 40
