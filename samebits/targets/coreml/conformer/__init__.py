"""FastConformer programs, laid out as the Parakeet encoder ships for the Neural Engine."""

from samebits.targets.coreml.conformer.family import (
    check,
    check_options,
    padded_to,
    read,
    read_for_runtime,
    runtime,
    write,
)

__all__ = ["check", "check_options", "padded_to", "read", "read_for_runtime", "runtime", "write"]
