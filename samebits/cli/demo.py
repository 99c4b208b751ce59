"""`samebits demo`: the two main commands on whisper-tiny, and on synthetic speech from the package."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tyro

from samebits.errors import InputError, require

SPEECH = Path(__file__).parents[1] / "synthetic_speech"
_DATA = "--data speech/ --batch-size 1"
_STEPS = {
    "Round whisper-tiny's encoder to 4 bits for OpenVINO, and check the files in OpenVINO itself.": (
        f"quantize openai/whisper-tiny --recipe openvino-int4 {_DATA} --calibration-batches 3 --out small"
    ),
    "Go on from those files, and learn the transcripts through their 4-bit weights.": (
        f"train small {_DATA} --steps 3 --labels-as-written --out run"
    ),
}


def _copy_speech(folder: Path) -> None:
    """Each recording, with its transcript beside it."""
    if folder.exists():
        raise InputError(
            f"{folder}: exists, and the demo would write its own speech there; choose another --out"
        )
    folder.mkdir(parents=True)
    for row in map(json.loads, (SPEECH / "train.jsonl").read_text(encoding="utf-8").splitlines()):
        shutil.copyfile(SPEECH / row["audio"], folder / row["audio"])
        (folder / row["audio"]).with_suffix(".txt").write_text(row["text"], encoding="utf-8")


def run(commands: Mapping[str, Any], out: Path | None) -> int:
    """Prints and runs each command, in `out` or a temporary folder. It returns the exit status."""
    require("openvino", "openvino")
    with contextlib.ExitStack() as stack:
        out = out or Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="samebits-demo-")))
        _copy_speech(out / "speech")
        stack.enter_context(contextlib.chdir(out))
        for purpose, line in _STEPS.items():
            print(f"\n# {purpose}\n$ samebits {line}", flush=True)
            name, *arguments = line.split()
            if status := tyro.cli(commands[name], args=arguments).run():
                return status
    return 0
