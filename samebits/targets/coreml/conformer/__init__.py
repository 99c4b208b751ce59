"""FastConformer programs, laid out as the Parakeet encoder ships for the Neural Engine."""

from samebits.targets.coreml.conformer.family import check, read, runtime, write
from samebits.targets.coreml.conformer.recipes import recipe

__all__ = ["check", "read", "recipe", "runtime", "write"]
