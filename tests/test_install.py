"""The package as a user gets it, away from the checkout."""

import functools
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests import jobs
from tests.conftest import ROOT
from tests.whispers import INT4

pytestmark = pytest.mark.slow


def run(*command, with_errors=False, **options):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr * with_errors


def package_files(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if name.startswith("samebits/")}


def pythons():
    """The oldest and the newest supported version that this machine has, on its PATH or under pyenv."""
    classifiers = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["classifiers"]
    pyenv, found = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv")), {}
    for version in (line.rpartition(" ")[2] for line in classifiers if "Python ::" in line):
        name = f"python{version}"
        for path in filter(None, [*pyenv.glob(f"versions/*/bin/{name}"), shutil.which(name)]):
            if subprocess.run([path, "--version"], capture_output=True).returncode == 0:  # Shims may not run.
                found.setdefault(version, path)
    return {version: found[version] for version in (min(found), max(found))}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    tmp_path = tmp_path_factory.mktemp("wheel")
    # A repository of the files that git would track, so that an ignored file cannot hide in the wheel.
    source = tmp_path / "source"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    for words in ("init -q", "add -A", "-c user.name=test -c user.email=test@example.org commit -qm test"):
        run("git", *words.split(), cwd=source)
    for name, origin in (("built", ROOT), ("cloned", f"git+{source.as_uri()}")):
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path / name, origin)
    (wheel,), (cloned,) = (list((tmp_path / name).glob("*.whl")) for name in ("built", "cloned"))
    assert package_files(wheel) == package_files(cloned)
    assert sum(len(data) for name, data in package_files(wheel).items() if "synthetic_speech" in name) < 2e6
    return wheel


@pytest.fixture(scope="module")
def installed(wheel):
    """The `samebits` command under a Python, with whatever versions pip picks within the declared bounds."""

    @functools.cache
    def install(version):
        run(pythons()[version], "-m", "venv", folder := wheel.parent.parent / version)
        run(folder / "bin/python", "-m", "pip", "install", "--no-compile", f"{wheel}[openvino]")
        return functools.partial(run, folder / "bin/samebits", cwd=folder)

    return install


@pytest.mark.parametrize("version", pythons())
def test_a_tiny_model_trains_exports_and_verifies_on_each_python(
    installed, version, whisper_checkpoint, speech, tmp_path
):
    samebits = installed(version)
    INT4.write(recipe := tmp_path / "recipe.yaml")
    samebits(
        "train", whisper_checkpoint, "--recipe", recipe, "--data", speech, "--steps", "2", "--out", "run"
    )
    samebits("export", "run", "--to", "openvino", "--out", "ir")
    assert "verified" in samebits("verify", "ir", "--against", "run", "--data", speech).splitlines()


def test_the_demo_runs_with_only_the_declared_dependencies(installed):
    printed = installed(max(pythons()))("demo", with_errors=True)
    assert "verified" in printed.splitlines()
    ours, plain = map(float, re.search(r"KL +(\S+), where plain rounding has (\S+)", printed).groups())
    assert ours < plain / 2
    before, after = map(float, re.search(r"Loss on .*: (\S+) before, (\S+) after", printed).groups())
    assert after < before
    assert "warn" not in printed.lower()


@pytest.mark.parametrize("name", jobs.NAMES)
def test_a_job_of_the_manual_prints_what_its_page_shows(name, wheel, shared, llama_cpp, tmp_path):
    """At full size, in an environment with only the extras that the page names."""
    (extras,) = re.findall(r"`pip install '\.(\[.*?\])'`", jobs.page(name))
    uv, environment, folder = (sys.executable, "-m", "uv"), tmp_path / "environment", tmp_path / "work"
    run(*uv, "venv", "--python", sys.executable, environment)
    run(*uv, "pip", "install", "--python", environment, f"{wheel}{extras}")
    speech, corpus = shared / "data/librispeech", shared / "data/wikitext2/wiki.train.head.raw"
    talk = next((speech / "dev").rglob("3080-5032-0009.flac"))
    jobs.lay_out(folder, {"speech": speech / "train", "talk.flac": talk, "corpus.txt": corpus})
    results = jobs.follow(name, folder, environment / "bin")
    assert [line for result in results for line in result.missing()] == []
