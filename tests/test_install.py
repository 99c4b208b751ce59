"""The package as a user gets it, away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.conftest import ROOT

pytestmark = pytest.mark.slow


def run(*command, **options):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def package_files(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in archive.namelist() if name.startswith("samebits/")}


def test_the_demo_runs_from_a_wheel_with_only_the_declared_dependencies(tmp_path):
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

    run(sys.executable, "-m", "venv", tmp_path / "env")
    scripts = tmp_path / "env" / "bin"
    run(scripts / "python", "-m", "pip", "install", "--no-compile", f"{wheel}[openvino]")
    printed = run(scripts / "samebits", "demo", cwd=tmp_path / "env")
    print(printed)
    assert "verified" in printed.splitlines()
    (row,) = (line for line in printed.splitlines() if line.startswith("KL per token"))
    original, rounded, trained = map(float, row.split()[-3:])
    assert original < 1e-6
    assert trained < rounded / 2
