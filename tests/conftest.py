"""Keeps every test off the cloud and out of the user's own files."""

import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from tests.standins.offline import NO_METADATA

os.environ.update(
    NO_METADATA,
    JAX_PLATFORMS="cpu",
    TPU_SKIP_MDS_QUERY="1",
    CLOUDSDK_CONFIG=str(Path(__file__).parent / "no-credentials"),
    PULUMI_SKIP_UPDATE_CHECK="true",
    PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION="true",
    PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # hundreds of processes would each compile the launcher again
for name in ("GOOGLE_APPLICATION_CREDENTIALS", "PULUMI_ACCESS_TOKEN", "PULUMI_BACKEND_URL", "PULUMI_STACK"):
    os.environ.pop(name, None)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_homes(tmp_path_factory, monkeypatch):
    scratch = tmp_path_factory.mktemp("homes")
    monkeypatch.setenv("LAUNCHER_HOME", str(scratch / "launcher"))
    monkeypatch.setenv("PULUMI_HOME", str(scratch / "pulumi"))
