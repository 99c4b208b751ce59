# whisper-tiny's encoder at int4, by calibration with guided rounding. Any speech will do, without transcripts.
#   samebits train --config examples/whisper-openvino.yaml --data SPEECH --out run
model: openai/whisper-tiny
recipe: openvino-int4
distill: 1
calibration_batches: 45  # 90 windows, or 38 minutes of speech
