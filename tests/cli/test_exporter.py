"""gpupool-exporter, as Prometheus and worse-behaved scrapers see it."""

import re
import resource
import shutil
import signal
import socket
import subprocess
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from private_daemon import BUILD, MIB, PATIENCE_S, wait_until

EXPORTER = BUILD / "bin/gpupool-exporter"
REQUEST = b"GET /metrics HTTP/1.1\r\nHost: x\r\n\r\n"


@contextmanager
def exporter(daemon, *words, timeout="25s"):
    log = daemon.folder / "exporter.log"
    command = [EXPORTER, "--listen", "127.0.0.1:0", "--timeout", timeout, *words]
    with log.open("wb") as stderr, subprocess.Popen(command, env=daemon.env, stderr=stderr) as process:
        try:
            wait_until(lambda: "\n" in log.read_text())
            process.port = int(re.search(r"ready on port (\d+)", log.read_text())[1])
            yield process
        finally:
            process.terminate()
    assert process.returncode == 0, log.read_text()


def get(port, path="/metrics", body=None):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://127.0.0.1:{port}{path}", body, PATIENCE_S) as response:
        return response.read().decode()


def samples(port):
    return dict(line.rsplit(" ", 1) for line in get(port).splitlines() if not line.startswith("#"))


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is missing")
def test_promtool_accepts_what_it_serves(host):
    host.hold("alloc", 64 * MIB, label='a"b\\c\n')
    with exporter(host) as server:
        subprocess.run(["promtool", "check", "metrics"], input=get(server.port).encode(), check=True)
        assert samples(server.port)['gpupool_device_leased_bytes{device="host"}'] == str(64 * MIB)


def test_it_says_when_the_daemon_is_down_and_outlives_it(host):
    with exporter(host, "--socket", host.socket) as server:
        assert samples(server.port)["gpupool_up"] == "1"
        host.stop()
        assert samples(server.port) == {"gpupool_up": "0"}
        host.start()
        assert {"gpupool_up": "1", "gpupool_clients": "0"}.items() <= samples(server.port).items()


def test_a_daemon_that_hangs_is_down(host):
    with exporter(host, timeout="100ms") as server:
        host.process.send_signal(signal.SIGSTOP)
        try:
            with socket.create_connection(("127.0.0.1", server.port)) as impatient:
                impatient.sendall(REQUEST)
            with ThreadPoolExecutor(8) as pool:
                assert list(pool.map(samples, [server.port] * 8)) == [{"gpupool_up": "0"}] * 8
        finally:
            host.process.send_signal(signal.SIGCONT)
        assert Path(f"/proc/{server.pid}/task/{server.pid}/children").read_text() == ""


def test_slow_and_wrong_scrapers_stall_nobody(host):
    with exporter(host) as server, ExitStack() as stack:
        for sent in (b"", REQUEST[:10], REQUEST * 20, b"\xff" * 100 + b"\r\n\r\n"):
            slow = stack.enter_context(socket.socket())
            slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
            slow.connect(("127.0.0.1", server.port))
            slow.sendall(sent)
        for path, body in (("/other", None), ("/metrics", b"")):
            with pytest.raises(urllib.error.HTTPError):
                get(server.port, path, body)
        assert get(server.port, "/healthz") == ""
        assert samples(server.port)["gpupool_up"] == "1"


def test_it_recovers_from_its_open_file_limit(host):
    with exporter(host) as server:
        files = Path(f"/proc/{server.pid}/fd")
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (32, 32))
        with ExitStack() as stack:
            for _ in range(40):
                stack.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            wait_until(lambda: len(list(files.iterdir())) == 32)
        assert get(server.port, "/healthz") == ""
        wait_until(lambda: len(list(files.iterdir())) < 16)
        assert samples(server.port)["gpupool_up"] == "1"


def test_wrong_usage_is_named(host):
    def error(status, *words):
        done = subprocess.run([EXPORTER, *words], capture_output=True, timeout=PATIENCE_S, check=False)
        assert done.returncode == status
        return done.stderr.decode()

    assert "give --listen" in error(2)
    for address in ("9835", ":9835", "127.0.0.1", "127.0.0.1:65536", "[:1", "\x1b[2J:1"):
        assert "is not an IP address and a port" in (said := error(2, "--listen", address))
        assert "\x1b" not in said
    assert "above 0" in error(2, "--listen", "127.0.0.1:0", "--timeout", "0")
    with exporter(host) as server:
        assert "in use" in error(1, "--listen", f"127.0.0.1:{server.port}")
