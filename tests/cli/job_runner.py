"""Jobs that a test starts with `gpupoolctl run`, and talks to through their standard streams."""

import os
import select
import subprocess
from pathlib import Path
from typing import Any

import pytest
from private_daemon import BUILD, CTL, PATIENCE_S, Daemon, Word

LIBRARY = BUILD / "lib/libgpupool-preload.so"
ALLOCATOR = BUILD / "bin/cli-allocator"
SUCCESS, OUT_OF_MEMORY = 0, 2

# Prints its pid, and stays until its standard input ends.
SITTER = ("sh", "-c", "echo $$; exec cat")

needs_jobs = pytest.mark.skipif(not LIBRARY.exists(), reason="a host-only build cannot run jobs")


def state_of(pid: int) -> str:
    """The kernel's letter, which is Z also for a process that has gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


def has_output(stream: Any, timeout: float = 0) -> bool:
    return bool(select.select([stream], [], [], timeout)[0])


def read_line(stream: Any) -> str:
    assert has_output(stream, PATIENCE_S), "nothing was printed"
    return str(stream.readline().decode().removesuffix("\n"))


class Runner(subprocess.Popen[bytes]):
    """It is killed with its daemon at the latest."""

    def __init__(self, daemon: Daemon, *words: Word, before: tuple[Word, ...] = (), **options: Any) -> None:
        options = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | options
        super().__init__([*before, CTL, "run", *words], env=daemon.env, bufsize=0, **options)
        self.daemon = daemon
        daemon.holders.append(self)

    def line(self) -> str:
        return read_line(self.stdout)

    def complaint(self) -> str:
        return read_line(self.stderr)

    def tell(self, line: object) -> None:
        assert self.stdin
        os.write(self.stdin.fileno(), f"{line}\n".encode())

    def allocate(self, size: int) -> int:
        """For a job whose program is ALLOCATOR."""
        self.tell(size)
        return int(self.line())

    def finish(self, status: int = 0) -> str:
        """Ends its standard input, and gives the rest of its standard error."""
        _, complaints = self.communicate(timeout=PATIENCE_S)
        self.daemon.holders.remove(self)
        assert self.returncode == status, complaints
        return (complaints or b"").decode()

    def info(self) -> Any:
        """As `clients --json` shows it, or None."""
        return next((job for job in self.daemon.json("clients")["jobs"] if job["pid"] == self.pid), None)

    def state(self) -> str | None:
        return (self.info() or {}).get("state")
