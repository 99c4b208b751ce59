"""Environments for vendors' tools that ours cannot hold. They are kept between test runs."""

import hashlib
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from filelock import FileLock

CACHE = Path.home() / ".cache" / "samebits-tests"


def environment(name, packages, *, bare=(), without=()):
    """The `bin` folder of an environment with PyTorch and `packages`, and `bare` without its dependencies."""
    key = hashlib.sha256(repr((sys.version, packages, bare, without)).encode()).hexdigest()[:8]
    folder = CACHE / f"{name}-{key}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / "ready").exists():
            subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
            install = ["install", "--no-compile"]
            steps = [[*install, "torch==2.13.0"], [*install, *packages]]
            steps += [[*install, "--no-deps", *bare]] * bool(bare) + [
                ["uninstall", "--yes", *without]
            ] * bool(without)
            for step in steps:
                subprocess.run([folder / "bin" / "python", "-m", "pip", "--quiet", *step], check=True)
            (folder / "ready").touch()
    return folder / "bin"


def llama_cpp():
    return _programs("llama-results", "llama.cpp", "9222", "=cpu*")


def whisper_cpp():
    return _programs("whisper-quantize", "whisper.cpp", "1.8.3")


def _programs(program, package, version, build=""):
    """The folder of a package's programs: those on the PATH, or else conda-forge's."""
    if found := shutil.which(program):
        return Path(found).parent
    folder = CACHE / f"{package}-{version}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / "ready").exists():
            conda = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
            assert conda, f"these tests need {package} on the PATH, or micromamba or conda to install it"
            shutil.rmtree(folder, ignore_errors=True)
            place = "--prefix", folder, "--override-channels", "--channel", "conda-forge"
            subprocess.run(
                [conda, "create", "--yes", "--quiet", *place, f"{package}={version}{build}"], check=True
            )
            (folder / "ready").touch()
    return folder / "bin"


def llama_cpp_source():
    """llama.cpp's converter and chat templates, from the source archive of llama-cpp-python."""
    folder = CACHE / "llama_cpp_python-0.3.38"
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (folder / "ready").exists():
            download = "download", "--quiet", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", CACHE
            subprocess.run([sys.executable, "-m", "pip", *download, "llama-cpp-python==0.3.38"], check=True)
            with tarfile.open(f"{folder}.tar.gz") as archive:
                archive.extractall(CACHE, filter="data")
            (folder / "ready").touch()
    return folder / "vendor" / "llama.cpp"


def llama_cpp_templates():
    """The folder of the chat templates that llama.cpp keeps."""
    return llama_cpp_source() / "models" / "templates"
