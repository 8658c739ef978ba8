import os
import subprocess
import tempfile
from pathlib import Path

import pytest
from podman import Podman
from private_daemon import private_daemon

TENANTS = """
[tenant vision]
[tenant speech]
[tenant small]
max_size = 64MiB
"""


@pytest.fixture(scope="session")
def folder():
    """Also hides the folders that Podman and `gpupoolctl cdi` write to, so that the machine's own stay as they are."""
    assert os.getppid() == 1 and os.getpid() < 10, "start these tests with tests/containers/run"
    for hidden in ("/run", "/var/lib", "/dev/shm"):
        subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", hidden], check=True)
    for name in ("changes", "work"):
        Path("/run/etc", name).mkdir(parents=True)
    layers = "lowerdir=/etc,upperdir=/run/etc/changes,workdir=/run/etc/work"
    subprocess.run(["mount", "-t", "overlay", "-o", layers, "overlay", "/etc"], check=True)
    tempfile.tempdir = "/var/lib"
    return Path(tempfile.mkdtemp())


@pytest.fixture(scope="session")
def daemon(folder):
    """All tests share it, so each leaves nothing behind."""
    state = folder / "gpu"
    state.mkdir()
    state.chmod(0o777)
    folder.chmod(0o755)
    with private_daemon("auto", TENANTS, FAKECUDA_DIR=str(state)) as daemon:
        daemon.folder.chmod(0o755)
        daemon.run("cdi")
        yield daemon
    misuse = state / "misuse"
    assert not misuse.exists() or not misuse.read_text(), misuse.read_text()


@pytest.fixture(scope="session")
def shared_podman(folder, daemon):
    podman = Podman(folder, daemon.env["FAKECUDA_DIR"])
    yield podman
    podman.clean_up()


@pytest.fixture
def podman(shared_podman):
    yield shared_podman
    shared_podman.end_attached()
