"""dmx-compressor in an environment of its own: it needs transformers 4, and it patches PyTorch on import."""

import functools
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

_HOME = Path.home() / ".cache" / "samebits-tests" / "dmx-compressor-0.1.11"
_INSTALLS = (
    "torch==2.13.0",
    "numpy ninja transformers==4.46.3 parse bidict pyyaml graphviz pptree tabulate scikit-optimize",
    "--no-deps dmx-compressor==0.1.11",
)


@functools.cache
def interpreter():
    python, done = _HOME / "bin" / "python", _HOME / "installed"
    _HOME.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{_HOME}.lock"):
        if not done.exists():
            subprocess.run([sys.executable, "-m", "venv", "--clear", _HOME], check=True)
            for words in _INSTALLS:
                subprocess.run(
                    [python, "-m", "pip", "install", "-q", "--no-compile", *words.split()], check=True
                )
            done.touch()
    return python
