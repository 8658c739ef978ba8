import os
import subprocess
from pathlib import Path

import pytest


@pytest.fixture(scope="session", autouse=True)
def folder():
    """Hides the folders that Podman and the chart write to, and gives one that goes when the tests end."""
    assert os.getppid() == 1, "start these tests with tests/kubernetes/run"
    for hidden in ("/dev/shm", "/run", "/var/lib"):
        subprocess.run(["mount", "--types=tmpfs", "--options=mode=755", "tmpfs", hidden], check=True)
    os.environ["HOME"] = "/var/lib"
    return Path("/var/lib")
