"""GGUF files, which llama.cpp runs."""

from samebits.targets.gguf.target import GgufTarget

TARGET = GgufTarget()
