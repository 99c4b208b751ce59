import os
from pathlib import Path

import pytest

# The vendors' telemetry stays off, in subprocesses too.
os.environ.update(CI="true", NNCF_CI="1", ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture(scope="session")
def shared():
    """The folder of reference files and data beside the checkout. A test that uses it is slow."""
    folder = ROOT.parent / "shared"
    assert folder.is_dir(), f"the slow tests read {folder}, which is missing"
    return folder


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "shared" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
