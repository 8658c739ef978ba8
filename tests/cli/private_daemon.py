"""A daemon of one's own, and gpupoolctl pointed at it. GPUPOOL_BUILD_DIR names the build; by default it is build/."""

import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("GPUPOOL_BUILD_DIR", ROOT / "build")).resolve()
CTL = BUILD / "bin/gpupoolctl"
MIB = 1 << 20
PATIENCE_S = 60

Word = str | bytes | Path


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


class Daemon:
    """`kind` is "host", or the sharing of the fake GPUs: "auto", "ipc" or "vmm"."""

    def __init__(self, folder: Path, kind: str, config: str, variables: dict[str, str]) -> None:
        self.folder = folder
        self.socket = folder / "socket"
        self.device = "host" if kind == "host" else "cuda:0"
        self.holders: list[subprocess.Popen[bytes]] = []
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("CUDA_", "NOTIFY_"))}
        self.env["GPUPOOL_SOCKET"] = str(self.socket)
        if kind == "host":
            self.env["CUDA_VISIBLE_DEVICES"] = ""
        else:
            self.env |= {"LD_LIBRARY_PATH": str(BUILD / "fakecuda"), "FAKECUDA_DIR": str(folder)}
        self.env |= variables
        sharing = "auto" if kind == "host" else kind
        (folder / "config").write_text(f"[daemon]\nidle_timeout = 1h\nsharing = {sharing}\n{config}\n")
        self.start()

    def start(self) -> None:
        log = self.folder / "log"
        with log.open("wb") as stderr:
            command: list[Word] = [BUILD / "bin/gpupoold", "--config", self.folder / "config", "--socket", self.socket]
            self.process = subprocess.Popen(command, env=self.env, stderr=stderr)
        wait_until(lambda: b"is ready" in log.read_bytes() or self.process.poll() is not None)
        assert self.process.returncode is None, log.read_text()

    def stop(self) -> None:
        for holder in self.holders:
            holder.kill()
            holder.communicate()
        self.holders.clear()
        self.process.terminate()
        assert self.process.wait(PATIENCE_S) == 0, (self.folder / "log").read_text()

    def run(self, *words: Word, status: int = 0, **options: Any) -> subprocess.CompletedProcess[bytes]:
        env = self.env | options.pop("env", {})
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        done = subprocess.run([CTL, *words], env=env, timeout=PATIENCE_S, check=False, **options)
        assert done.returncode == status, (words, done.returncode, done.stdout, done.stderr)
        # A sanitizer exits with 1 too, which would pass for the failure that a test expects.
        assert not re.search(rb"Sanitizer|runtime error", done.stderr or b""), done.stderr.decode()
        return done

    def text(self, *words: Word, **options: Any) -> str:
        return self.run(*words, **options).stdout.decode()

    def json(self, *words: Word, **options: Any) -> Any:
        return json.loads(self.text(*words, "--json", **options))

    def error(self, *words: Word, status: int = 1, **options: Any) -> str:
        """What a command that must fail says."""
        return self.run(*words, status=status, **options).stderr.decode()

    def load(self, path: Word, *words: Word, name: str = "model") -> str:
        return self.text("load", path, "--name", name, "--device", self.device, *words)

    def figures(self, device: str | None = None) -> Any:
        return next(each for each in self.json("stats")["devices"] if each["name"] == (device or self.device))

    def hold(self, *actions: str | int, label: Word = "holder", **variables: str) -> subprocess.Popen[bytes]:
        """Starts a client (see holder.c), and returns once it has taken the actions."""
        command = [BUILD / "bin/cli-holder", label, self.device.removeprefix("cuda:"), *map(str, actions)]
        holder = subprocess.Popen(command, env=self.env | variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.holders.append(holder)
        assert holder.stdout and holder.stdout.readline() == b"ready\n"
        return holder

    def let_go(self, holder: subprocess.Popen[bytes]) -> None:
        holder.communicate(timeout=PATIENCE_S)
        self.holders.remove(holder)
        assert holder.returncode == 0


@contextmanager
def private_daemon(kind: str = "host", config: str = "", **variables: str) -> Iterator[Daemon]:
    with tempfile.TemporaryDirectory(prefix="gpupool-cli-") as folder:
        daemon = Daemon(Path(folder), kind, config, variables)
        try:
            yield daemon
        finally:
            daemon.stop()
        misuse = daemon.folder / "misuse"
        assert not misuse.exists() or not misuse.read_text(), misuse.read_text()
