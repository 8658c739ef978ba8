"""The CDI file, and the files that it names."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import images
import pytest
from job_runner import OUT_OF_MEMORY, SUCCESS
from private_daemon import BUILD, MIB, private_daemon, wait_until

CDI_FILE = Path("/etc/cdi/gpupool.json")


@pytest.fixture
def rewrite_afterwards(daemon):
    yield
    daemon.run("cdi")


def test_a_root_container_cannot_change_what_is_mounted(podman):
    shell = podman.start("vision.limited", images.current, "sh")
    spec = json.loads(CDI_FILE.read_text())
    device = next(device for device in spec["devices"] if device["name"] == "vision.limited")
    places = [mount["containerPath"] for edits in (spec, device) for mount in edits["containerEdits"]["mounts"]]
    for place in (*places, "/run/gpupool/gpupool.sock"):
        # This would change nothing if it were allowed.
        assert "Read-only file system" in shell.do(f"chmod u+r {place}", status=1)
    assert "Read-only file system" in shell.do("rm /run/gpupool/gpupool.sock", status=1)


def test_two_tenants_at_once_are_refused(podman):
    complaint = podman.run("vision speech.limited", images.empty, "gpupoolctl", "stats", status=126).stderr
    assert "a container can be only one tenant" in complaint
    podman.run("vision vision.limited", images.empty, "gpupoolctl", "stats")


def test_a_tenant_comes_and_goes(podman, daemon, rewrite_afterwards):
    def configure(text, has_guest):
        config.write_text(text)
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: ('"guest"' in daemon.text("cdi", "--output", "-")) == has_guest)
        assert ("gpupool.io/tenant=guest.limited" in daemon.text("cdi")) == has_guest

    config = daemon.folder / "config"
    usual = config.read_text()
    configure(f"{usual}[tenant guest]\n", has_guest=True)
    shell = podman.start("guest", images.current, "sh")
    shell.do("gpupoolctl stats")
    configure(usual, has_guest=False)
    assert "/run/gpupool/gpupool.sock" in shell.do("gpupoolctl stats", status=1)
    assert "unresolvable CDI devices" in podman.run("guest", images.empty, "gpupoolctl", status=126).stderr
    configure(f"{usual}[tenant guest]\n", has_guest=True)
    shell.do("gpupoolctl stats")
    configure(usual, has_guest=False)


def test_a_running_container_keeps_its_tools_through_an_upgrade(podman, daemon, folder, rewrite_afterwards):
    prefix = folder / "a prefix"
    subprocess.run(["cmake", "--install", BUILD, "--prefix", prefix], check=True, stdout=subprocess.DEVNULL)
    daemon.run("cdi", executable=prefix / "bin/gpupoolctl")
    assert str(BUILD) not in CDI_FILE.read_text()
    shell = podman.start("small.limited", images.current, "sh")
    shell.do("true")
    shutil.rmtree(prefix)
    assert shell.do(f"echo {100 * MIB} | cli-allocator", status=1).endswith(str(OUT_OF_MEMORY))
    assert shell.do(f"echo {MIB} | gpupoolctl run cli-allocator") == str(SUCCESS)


def test_copied_tools_serve_without_cdi_as_in_a_pod(podman, daemon, folder):
    tools = folder / "tools"
    daemon.run("cdi", "--copy-tools", tools, umask=0o077, env={"GPUPOOL_SOCKET": "/absent"})
    volumes = {
        daemon.folder / "small/gpupool.sock.d/mount": "/run/gpupool",
        tools: "/opt/gpupool-tools",
        tools / "ld.so.preload": "/etc/ld.so.preload",
    }
    options = ["--name=pod", *(f"--volume={source}:{target}:ro" for source, target in volumes.items())]
    program = podman.start("", images.service, options=options)
    assert program.allocate(40 * MIB) == SUCCESS
    assert program.allocate(40 * MIB) == OUT_OF_MEMORY
    assert "small" in podman("exec", "pod", "/opt/gpupool-tools/gpupoolctl", "clients").stdout


def test_a_limited_container_says_so_if_the_daemon_lacks_its_gpu(podman, rewrite_afterwards):
    with private_daemon("host", "[tenant small]\nmax_size = 64MiB") as without_gpu:
        without_gpu.run("cdi")
        done = podman.run("small.limited", images.service, stdin=f"{100 * MIB}\n")
    assert "the tenant's limit does not hold on this GPU" in done.stderr


def test_a_failure_leaves_the_file_as_it_was(daemon, folder):
    before = CDI_FILE.read_text()
    assert json.loads(before) == json.loads(daemon.text("cdi", "--output", "-"))
    with private_daemon() as without_tenants:
        assert "no named tenant" in without_tenants.error("cdi")
    assert "cannot create" in daemon.error("cdi", "--output", folder / "absent/file")
    assert "only one of" in daemon.error("cdi", "--output=a", "--copy-tools=b", status=2)
    assert "not the state of a container" in daemon.error("cdi", "--hook", "limited")

    for name in ("bin/gpupoolctl", "lib/gpupool-launcher"):
        images.put(folder, name, BUILD / name)
    (folder / "lib/gpupool-launcher").chmod(0o700)
    assert "chmod a+rX" in daemon.error("cdi", executable=folder / "bin/gpupoolctl")
    assert CDI_FILE.read_text() == before
    assert not [name for name in os.listdir(CDI_FILE.parent) if name.startswith(".")]
