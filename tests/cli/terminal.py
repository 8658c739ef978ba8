"""A real terminal of 80 by 24, in a tmux server of its own."""

import subprocess
import uuid
from collections.abc import Iterator
from contextlib import contextmanager

from private_daemon import Daemon, Word, wait_until


class Terminal:
    def __init__(self, daemon: Daemon) -> None:
        self.daemon = daemon
        self.name = f"tmux-{uuid.uuid4().hex[:8]}"

    def tmux(self, *words: str) -> str:
        command: list[Word] = ["tmux", "-u", "-f", "/dev/null", "-S", self.daemon.folder / self.name, *words]
        return subprocess.check_output(command, env=self.daemon.env, cwd=self.daemon.folder, text=True)

    def type(self, text: str) -> None:
        self.tmux("send-keys", "-l", text)

    def screen(self) -> str:
        return self.tmux("capture-pane", "-p")

    def await_text(self, text: str) -> None:
        try:
            wait_until(lambda: text in self.screen())
        except AssertionError:
            raise AssertionError(f"{text!r} never appeared in:\n{self.screen()}") from None


@contextmanager
def open_terminal(daemon: Daemon, script: str) -> Iterator[Terminal]:
    terminal = Terminal(daemon)
    terminal.tmux("new-session", "-d", "-x", "80", "-y", "24", "sh", "-c", script)
    try:
        yield terminal
    finally:
        terminal.tmux("kill-server")
