"""`gpupoolctl send` and `receive` as stages of a pipeline, on the channel "c"."""

import fcntl
import os
import random
import struct
import subprocess
import termios
from typing import Any

from private_daemon import CTL, PATIENCE_S, Daemon, Word, wait_until


def noise(size: int, seed: int = 0) -> bytes:
    return random.Random(seed).randbytes(size)


def unread(pipe: Any) -> int:
    return int(struct.unpack("i", fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))[0])


def channel(daemon: Daemon) -> Any:
    """As `ls --json` shows it; empty if there is none."""
    return next((each for each in daemon.json("ls")["channels"] if each["name"] == "c"), {})


def await_consumers(daemon: Daemon, count: int) -> None:
    wait_until(lambda: len(channel(daemon).get("consumers", [])) == count)


class Stage(subprocess.Popen[bytes]):
    """It is killed with its daemon at the latest."""

    def __init__(self, daemon: Daemon, *words: Word, **options: Any) -> None:
        env = daemon.env | options.pop("env", {})
        options = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | options
        super().__init__([CTL, *words], env=env, bufsize=0, **options)
        self.daemon = daemon
        daemon.holders.append(self)

    def feed(self, data: bytes) -> None:
        """Returns once it has read the bytes."""
        assert self.stdin
        assert os.write(self.stdin.fileno(), data) == len(data)
        wait_until(lambda: unread(self.stdin) == 0)

    def close_output(self) -> None:
        assert self.stdout
        self.stdout.close()
        self.stdout = None

    def end(self, status: int = 0) -> tuple[bytes, str]:
        """Ends its standard input, and gives the rest of its standard output and error."""
        output, complaints = self.communicate(timeout=PATIENCE_S)
        self.daemon.holders.remove(self)
        assert self.returncode == status, complaints
        assert b"Sanitizer" not in complaints and b"runtime error" not in complaints, complaints
        return output, complaints.decode()


def sender(daemon: Daemon, size: int | str, *words: Word, data: bytes | None = None, **options: Any) -> Stage:
    """With `data` it reads a file, and otherwise a pipe."""
    words = ("send", "c", "--shape", str(size), "--device", daemon.device, *words)
    if data is None:
        return Stage(daemon, *words, **options)
    with open(os.memfd_create("frames"), "w+b") as file:
        file.write(data)
        file.seek(0)
        return Stage(daemon, *words, stdin=file, **options)


def receiver(daemon: Daemon, *words: Word, **options: Any) -> Stage:
    return Stage(daemon, "receive", "c", *words, **options)


def fill_queue(daemon: Daemon, size: int, data: bytes) -> None:
    assert sender(daemon, size, "--queue", "--no-wait", data=data).end() == (b"", "")
