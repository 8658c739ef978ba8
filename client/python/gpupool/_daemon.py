"""A private daemon, for notebooks and tests."""

import atexit
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Self

from gpupool import _connections, _programs
from gpupool._errors import NoDaemonError

_VARIABLE = "GPUPOOL_SOCKET"
# They are addressed to this process by its service manager.
_NOT_PASSED_ON = ("NOTIFY_SOCKET", "LISTEN_", "WATCHDOG_", "JOURNAL_STREAM")

# What $GPUPOOL_SOCKET was before the first of them, and then the socket of each local daemon that runs.
_sockets: list[str | None] = []


def local_daemon(
    *,
    max_size: int | str | None = None,
    idle_timeout: float | str | None = None,
    sharing: str | None = None,
    config: str | os.PathLike[str] = os.devnull,
) -> "LocalDaemon":
    """Starts a daemon that only this user can reach, and that ends when it is closed or this process ends.

    Meanwhile $GPUPOOL_SOCKET names it, so connect() and gpupoolctl find it, here and in the processes started from
    here. The arguments are gpupoold's flags: max_size="2GiB", idle_timeout=5.

    A forkserver keeps the variables that it started with, so pass its workers a context.
    """
    if isinstance(idle_timeout, int | float):
        idle_timeout = f"{round(idle_timeout * 1000)}ms"
    flags = {"config": os.fspath(config), "max-size": max_size, "idle-timeout": idle_timeout, "sharing": sharing}
    return LocalDaemon([f"--{name}={value}" for name, value in flags.items() if value is not None])


class LocalDaemon:
    """Made by local_daemon(). Memory that is mapped stays valid after it has ended."""

    def __init__(self, flags: list[str]) -> None:
        folder = tempfile.mkdtemp(prefix="gpupool-")
        self.socket = os.path.join(folder, "socket")
        self._owner = os.getpid()
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - it lasts as long as the daemon
        supervisor = [sys.executable, "-I", "-S", str(Path(__file__).with_name("_supervisor.py"))]
        daemon = [str(_programs.path_of("gpupoold")), f"--socket={self.socket}", *flags]
        self._supervisor = subprocess.Popen(
            [*supervisor, str(self._owner), folder, *daemon],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={name: value for name, value in os.environ.items() if not name.startswith(_NOT_PASSED_ON)},
            start_new_session=True,  # Ctrl-C is for the program, which may go on
        )
        _sockets.extend([self.socket] if _sockets else [os.environ.get(_VARIABLE), self.socket])
        os.environ[_VARIABLE] = self.socket
        atexit.register(self.close)
        try:
            assert self._supervisor.stdout is not None
            with self._supervisor.stdout as announcement:
                self.pid = int(announcement.readline() or 0)
            self._wait_until_ready()
        except BaseException:
            self.close()
            raise

    def _wait_until_ready(self) -> None:
        """That its socket takes a connection is not enough, since the named tenants get theirs later."""
        while self._supervisor.poll() is None:
            if " is ready on " in self.log():
                return
            time.sleep(0.002)
        raise NoDaemonError(f"the local daemon did not start: {self.log().strip()}")

    def log(self) -> str:
        """What the running daemon has logged so far."""
        fd = self._log.fileno()
        return os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace")

    def close(self) -> None:
        """Ends the daemon, and with it its bundles and channels. Does nothing in a forked child."""
        if os.getpid() != self._owner or self._log.closed:
            return
        atexit.unregister(self.close)
        self._log.close()
        _connections.forget_daemon(self.socket)
        _sockets.remove(self.socket)
        before = _sockets.pop() if len(_sockets) == 1 else _sockets[-1]
        if os.environ.get(_VARIABLE) == self.socket:
            del os.environ[_VARIABLE]
            os.environ.update({} if before is None else {_VARIABLE: before})
        self._supervisor.terminate()
        self._supervisor.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<gpupool.LocalDaemon at {self.socket}>"
