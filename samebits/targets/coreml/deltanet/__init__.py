"""The hybrid gated-DeltaNet language model as an fp16 program with next-token and scoring functions."""

from samebits.targets.coreml.deltanet.checking import check, runtime
from samebits.targets.coreml.deltanet.reading import read
from samebits.targets.coreml.deltanet.writing import write

read_for_runtime = read

__all__ = ["check", "read", "read_for_runtime", "runtime", "write"]
