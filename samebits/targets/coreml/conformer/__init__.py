"""FastConformer programs, laid out as the Parakeet encoder ships for the Neural Engine."""

from samebits.targets.coreml.conformer.family import check, read, read_for_runtime, runtime, write
from samebits.targets.coreml.conformer.recipes import recipe

__all__ = ["check", "read", "read_for_runtime", "recipe", "runtime", "write"]
