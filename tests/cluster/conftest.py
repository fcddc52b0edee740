import os

import pytest

from harness import ROOT


@pytest.fixture(autouse=True)
def tools_on_path(monkeypatch):
    """What `scripts/setup --cluster` fetched."""
    monkeypatch.setenv("PATH", f"{ROOT / '.venv-tools/bin'}:{os.environ['PATH']}")
