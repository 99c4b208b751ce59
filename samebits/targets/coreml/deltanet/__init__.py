"""The hybrid gated-DeltaNet language model as an fp16 program with next-token and scoring functions."""

from samebits.targets.coreml.deltanet.checking import check, runtime
from samebits.targets.coreml.deltanet.reading import read
from samebits.targets.coreml.deltanet.writing import recipe, write

__all__ = ["check", "read", "recipe", "runtime", "write"]
