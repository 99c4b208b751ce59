"""ONNX Runtime Web in real Chromium, on software WebGPU."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock

import samebits
from samebits import Recipe
from samebits.quant.ort import ORTGatherInt, ORTInt
from samebits.targets.base import relative_l2
from tests.environments import CACHE
from tests.targets.onnx import tiny, traced, vendor

pytestmark = pytest.mark.slow

PACKAGES = ("onnxruntime-web@1.31.1", "playwright-core@1.66.1")
PLACED = re.compile(r"placed on \[(\w+)ExecutionProvider\]\. Number of nodes: (\d+)")


@pytest.fixture(scope="module")
def packages():
    missing = [program for program in ("chromium", "node", "npm") if not shutil.which(program)]
    assert not missing, f"{missing} not found; on Debian: apt-get install chromium nodejs npm"
    folder = CACHE / "+".join(PACKAGES)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "installed").exists():
            quiet = ("--ignore-scripts", "--no-audit", "--no-fund")
            subprocess.run(["npm", "install", "--prefix", folder, *quiet, *PACKAGES], check=True, timeout=600)
            (folder / "installed").touch()
    return folder


def run_in_chromium(packages, folder, pieces=tiny.PIECES):
    """The flat logits, the number of nodes on each provider, and the number of copy nodes."""
    job = {
        "chromium": shutil.which("chromium"),
        "packages": str(packages),
        "folder": str(folder),
        "pieces": [piece.tolist() for piece in pieces],
        "result": str(folder.parent / "result.json"),
    }
    (folder.parent / "job.json").write_text(json.dumps(job))
    script = Path(__file__).parent / "browser/run.mjs"
    subprocess.run(["node", script, folder.parent / "job.json"], check=True, timeout=600)
    result = json.loads(Path(job["result"]).read_text())
    placed = {provider: int(count) for provider, count in PLACED.findall(result["log"])}
    copies = len(re.findall(r"Memcpy(?:From|To)Host \(", result["log"]))
    return np.array(result["logits"]), placed, copies


@pytest.mark.parametrize(
    ("recipe", "layers"),
    [
        ("onnx-int4", 16),
        (Recipe({"tok_embeddings": ORTGatherInt(), "*": ORTInt(bits=8, scale_dtype="float16")}), 2),
    ],
    ids=["deployed recipe", "8 bits and a quantized embedding"],
)
def test_the_aria_graph_stays_on_the_gpu_and_gives_the_training_logits(packages, recipe, layers, tmp_path):
    model = tiny.model("aria", recipe, num_hidden_layers=layers)
    logits, placed, copies = run_in_chromium(packages, samebits.export(model, tmp_path / "out", to="onnx"))
    error = relative_l2(logits, tiny.logits(model).ravel())
    print(f"{placed}, {copies} copies, relative L2 error {error:.1e}")
    assert placed == {"WebGpu": 10 * layers + 3}
    assert copies == 0
    assert error < 1e-5


def test_a_traced_graph_falls_back_to_the_cpu(packages, tmp_path):
    """The same harness sees the fallbacks and copies that the fused graph is built to avoid."""
    graph = traced.export_aria(tiny.model("aria").config, tmp_path / "float.onnx")
    _, placed, copies = run_in_chromium(
        packages, vendor.quantize_file(graph, tmp_path / "deployed"), pieces=()
    )
    assert placed["CPU"] > 0 and copies > 0
