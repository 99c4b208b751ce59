"""ONNX graphs, which ONNX Runtime runs."""

from samebits.targets.onnx.target import OnnxTarget

TARGET = OnnxTarget()
