"""The programs that the wheel carries, and the commands that start them."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from gpupool import _core


def path_of(program: str) -> Path:
    return Path(_core.__file__).parent / "bin" / program


def _first_environment() -> dict[bytes, bytes]:
    """As it was before Python started, which sets LC_CTYPE in the C locale. `gpupoolctl run` hands it to a program."""
    try:
        entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    except OSError:
        return dict(os.environb)
    return {name: value for name, equals, value in (entry.partition(b"=") for entry in entries) if name and equals}


def _run(program: str) -> NoReturn:
    # Python does not remember whether these were ignored before it started. They seldom are.
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execve(path_of(program), [program, *sys.argv[1:]], _first_environment())


def run_daemon() -> NoReturn:
    _run("gpupoold")


def run_ctl() -> NoReturn:
    _run("gpupoolctl")
