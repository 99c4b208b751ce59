"""ONNX Runtime: language models with MatMulNBits weights and a cache."""

from samebits.targets.onnx.target import OnnxTarget

TARGET = OnnxTarget()
