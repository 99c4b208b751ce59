"""Core ML's ML Programs, as `.mlpackage` and `.mlmodelc`."""

from samebits.targets.coreml.target import CoreMLTarget

TARGET = CoreMLTarget()
