# whisper-tiny's encoder in the mix of OpenVINO's formats that is best within the size of uniform int4.
#   samebits train --config examples/whisper-planned.yaml --data SPEECH --out run
model: openai/whisper-tiny
to: openvino
size: 6.57MB
distill: 1
calibration_batches: 45  # 90 windows, or 38 minutes of speech
steps: 0
