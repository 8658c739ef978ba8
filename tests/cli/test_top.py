"""top, in a real terminal."""

import re
import shlex
import shutil
import signal
import subprocess

import pytest
from model_files import tensor, write
from private_daemon import CTL, MIB, wait_until
from terminal import open_terminal

pytestmark = pytest.mark.skipif(not shutil.which("tmux"), reason="tmux is missing")


@pytest.fixture
def daemon(start):
    return start("host", "max_size = 256M")


@pytest.fixture
def terminal(daemon):
    script = f"trap : INT; echo before; {shlex.quote(str(CTL))} top --interval 50ms; echo status $?; stty -a; cat"
    with open_terminal(daemon, script) as terminal:
        yield terminal


def test_it_follows_the_pool_and_fits_the_window(daemon, terminal, tmp_path):
    terminal.await_text("0%  0 B of 256 MiB")
    daemon.hold("alloc", 128 * MIB, label="trainer")
    terminal.await_text("[" + "#" * 19 + " " * 19 + "]  50%  128 MiB of 256 MiB")
    terminal.await_text("trainer")
    path = write(tmp_path / "m.safetensors", {"w": tensor()})
    for number in range(8):
        daemon.load(path, name=f"model-{number}")
    terminal.await_text("model-7")
    terminal.tmux("resize-window", "-x", "50", "-y", "12")
    terminal.await_text("... and 5 more")
    assert terminal.screen().startswith("gpupool: 1 client, 8 bundles")


def test_it_names_a_tenant_without_a_second_session(start):
    daemon = start("host", "[tenant vision]\nmax_sessions = 1")
    socket = str(daemon.folder / "vision/gpupool.sock")
    daemon.hold("alloc", MIB, GPUPOOL_SOCKET=socket)
    # gpupoolctl may have 8 sessions beyond the quota. This leaves one of them.
    command = [CTL, "receive", "idle", "--socket", socket]
    others = [subprocess.Popen(command, env=daemon.env, stdout=subprocess.DEVNULL) for _ in range(7)]
    try:
        wait_until(lambda: daemon.json("stats")["clients"] == 8)
        with open_terminal(daemon, shlex.join([str(CTL), "top", "--socket", socket])) as terminal:
            terminal.await_text("holder")
            assert re.search(r"vision.*holder|holder.*vision", terminal.screen())
    finally:
        for other in others:
            other.kill()
            other.wait()


def test_it_waits_for_a_daemon_that_is_gone(daemon, terminal):
    terminal.await_text("0 clients")
    daemon.stop()
    terminal.await_text("Waiting for the daemon")
    daemon.start()
    terminal.await_text("0 clients")


@pytest.mark.parametrize("key", ["q", "C-c"])
def test_it_leaves_the_terminal_as_it_was_even_if_the_daemon_hangs(daemon, terminal, key):
    terminal.await_text("0 clients")
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        terminal.tmux("send-keys", key)
        terminal.await_text("icanon")
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    screen = terminal.screen()
    assert screen.startswith("before\nstatus 0\n")
    assert {"icanon", "echo"} <= set(screen.split())
