"""whisper.cpp's `ggml-model.bin`."""

from samebits.targets.whisper_cpp.target import WhisperCppTarget

TARGET = WhisperCppTarget()
