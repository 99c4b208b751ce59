# whisper-tiny's encoder at int4, by calibration with guided rounding. Any speech will do, without transcripts.
#   samebits train --config examples/whisper-openvino.yaml --data SPEECH --out run
model: openai/whisper-tiny
recipe: openvino-int4
distill: 1
calibration_batches: 93  # 186 recordings, which take 9 GB
