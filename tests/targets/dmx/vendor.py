"""dmx-compressor in an environment of its own: it needs transformers 4, and it patches PyTorch on import."""

from tests.environments import environment

_NEEDS = "numpy ninja transformers==4.46.3 parse bidict pyyaml graphviz pptree tabulate scikit-optimize"


def interpreter():
    return environment("dmx", _NEEDS.split(), bare=["dmx-compressor==0.1.11"]) / "python"
