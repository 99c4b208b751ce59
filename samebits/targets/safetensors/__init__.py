"""Checkpoint folders as the upstream libraries keep them."""

from samebits.targets.safetensors.target import SafetensorsTarget

TARGET = SafetensorsTarget()
