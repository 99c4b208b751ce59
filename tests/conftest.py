import ctypes
import gc
import importlib.metadata
import os
import re
import sys
from pathlib import Path

import pytest

# The vendors' telemetry stays off, in subprocesses too.
os.environ.update(CI="true", NNCF_CI="1", ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

ROOT = Path(__file__).resolve().parents[1]


def pytest_addoption(parser):
    parser.addoption(
        "--quick-compile", action="store_true", help="tiny models spend most of their time in LLVM"
    )


def pytest_configure(config):
    if config.getoption("--quick-compile"):
        flags = ["--xla_backend_optimization_level=0"]
        if importlib.metadata.version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it lacks.
            flags.append("--xla_cpu_use_fusion_emitters=false")
        os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Tracing makes much garbage, and each collection would go through all the libraries' objects."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def own_cache_of_origins(tmp_path_factory):
    """Exports remember their checkpoints' paths there, and not in the user's cache."""
    from huggingface_hub import constants

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_ASSETS_CACHE", folder := str(tmp_path_factory.mktemp("assets")))
        patch.setattr(constants, "HF_ASSETS_CACHE", folder)
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder of reference files and data beside the checkout. A test that uses it is slow."""
    folder = ROOT.parent / "shared"
    assert folder.is_dir(), f"the slow tests read {folder}, which is missing"
    return folder


@pytest.fixture(scope="session")
def llama_cpp():
    """Puts llama.cpp's programs on the PATH. A test that uses it is slow."""
    from tests import environments

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{os.environ['PATH']}{os.pathsep}{environments.llama_cpp()}")
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    lines = (ROOT / "tests" / "thorough.txt").read_text().splitlines()
    thorough = re.compile("|".join(f"tests/{line}" for line in lines if not line.startswith("#")))
    for item in items:
        if thorough.match(item.nodeid):
            item.add_marker(pytest.mark.thorough)
        if {"shared", "llama_cpp"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def speech(tmp_path_factory):
    """The manifest of six short recordings."""
    from tests.whispers import write_speech

    return write_speech(tmp_path_factory.mktemp("speech"))


@pytest.fixture(scope="session")
def whisper_checkpoint(tmp_path_factory):
    import samebits
    from tests.whispers import tiny_whisper

    return samebits.export(tiny_whisper(), tmp_path_factory.mktemp("whisper") / "float", to="safetensors")


@pytest.fixture
def takes_signals():
    """OpenVINO's CPU plugin sets a stack for signal handlers, and may have freed it. This unsets it."""
    if sys.platform == "linux":
        disabled = (ctypes.c_size_t * 3)(0, 2, 0)
        assert ctypes.CDLL(None).sigaltstack(disabled, None) == 0


@pytest.fixture
def stop_at_matrix(monkeypatch):
    """Interrupts calibration once, at the matrix of that number. It returns the list of all calls."""
    from samebits.calibration.methods import gptq

    def arrange(number):
        solve, solved = gptq.solve, []

        def stopping(*arguments):
            solved.append(arguments)
            if len(solved) == number:
                raise KeyboardInterrupt
            return solve(*arguments)

        monkeypatch.setattr(gptq, "solve", stopping)
        return solved

    return arrange


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and returns its exit status, standard output and standard error."""
    from samebits.cli import main

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
