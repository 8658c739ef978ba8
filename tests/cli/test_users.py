"""What another user sees and may do. Only root can be two users."""

import os
import shutil

import pytest
from job_runner import SITTER, Runner, needs_jobs
from model_files import tensor, write
from private_daemon import CTL, MIB

STRANGER, TEAM = 64001, 64002

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.fixture
def shared(start):
    daemon = start("host", f"socket_group = {TEAM}")
    daemon.folder.chmod(0o755)
    return daemon


@pytest.fixture
def outsider(shared):
    """Options that run gpupoolctl as another user, who may not be able to reach the build."""
    return {"executable": shutil.copy(CTL, shared.folder), "user": STRANGER, "group": STRANGER, "extra_groups": []}


@pytest.fixture
def member(outsider):
    return outsider | {"extra_groups": [TEAM]}


def test_doctor_names_the_group_to_join(shared, outsider, member):
    assert f"usermod -aG {TEAM} {STRANGER}" in shared.text("doctor", status=1, **outsider)
    assert shared.json("doctor", **member)["ok"]
    closed = shared.folder / "closed"
    closed.mkdir(0o700)
    assert f"may not use {closed}, " in shared.text("doctor", "--socket", closed / "socket", status=1, **member)


def test_another_users_clients_are_hidden_and_safe(shared, member):
    holder = shared.hold("alloc", MIB, label="secret")
    assert shared.json("clients", **member) == {"clients": [], "senders": [], "jobs": []}
    assert "shown only to root" in shared.text("clients", **member)
    assert "secret" not in shared.text("stats", "--prometheus", **member)
    assert "only root" in shared.error("evict", "--pid", str(holder.pid), **member)
    assert holder.poll() is None


@needs_jobs
def test_another_users_jobs_are_hidden_and_safe(shared, member):
    job = Runner(shared, "--label", "secret", *SITTER)
    job.line()
    assert "secret" not in shared.text("clients", **member) + shared.text("stats", "--prometheus", **member)
    for words in (["limit", "secret", "0"], ["evict", "--job", job.info()["id"]]):
        assert "no job of yours" in shared.error(*words, **member)
    assert job.info()["max_size_bytes"] is None


def test_bundles_follow_their_mode(shared, member):
    path = write(shared.folder / "m.safetensors", {"w": tensor()})
    shared.load(path, name="private")
    shared.load(path, "--group", str(TEAM), name="public")
    assert shared.text("ls", "--names", **member) == "~root/public\n"
    assert shared.run("cat", "~root/public", "w", **member).stdout == tensor().data
    assert shared.run("cat", "~root/private", "w", status=1, **member).stdout == b""
    shared.error("rm", "~root/public", **member)
    assert len(shared.json("ls")["bundles"]) == 2


def test_files_are_read_with_the_callers_rights(shared, member):
    path = write(shared.folder / "m.safetensors", {"w": tensor()})
    path.chmod(0o600)
    assert "Permission denied" in shared.error("load", path, "--name", "model", **member)
