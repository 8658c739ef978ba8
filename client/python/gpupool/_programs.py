"""The programs that the wheel carries, and the commands that start them."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

from gpupool import _core


def path_of(program: str) -> Path:
    return Path(_core.__file__).parent / "bin" / program


def _run(program: str) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(path_of(program), [program, *sys.argv[1:]])


def run_daemon() -> NoReturn:
    _run("gpupoold")


def run_ctl() -> NoReturn:
    _run("gpupoolctl")
