"""The most memory that this process, or the largest of its finished children, has held."""

import resource
import sys


def peak_resident_bytes(who: int = resource.RUSAGE_SELF) -> int:
    return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
