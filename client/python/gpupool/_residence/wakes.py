"""One wake of some bundles, and its end.

The last sleep of a bundle would spoil any graph capture in the process. So a wake that ends during a capture is put
off, and a thread ends it once the capture is over.
"""

import contextlib
import itertools
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Iterator

from gpupool import _capture, _core
from gpupool._errors import Error

_POLL_S = 0.01
# This handle names a different stream in each thread, so no other thread can ask about its capture.
_PER_THREAD_STREAM = 2

#: The library tells nested wakes by their owner, which is any odd number.
owners: Iterator[int] = itertools.count(1, 2)


class Wake:
    __slots__ = ("awake", "owner")

    def __init__(self, owner: int) -> None:
        self.owner = owner
        #: The bundles that it has woken and has yet to put to sleep. The extension adds and removes them.
        self.awake: list[_core.Handle] = []

    def begin_at_once(self, bundles: tuple[_core.Handle, ...]) -> bool:
        return _core.bundle_wake_at_once(bundles, self.awake, self.owner)

    def begin(self, bundles: tuple[_core.Handle, ...], timeout_ms: int, cancel: bytearray | None = None) -> bool:
        """Gives False if the byte of `cancel` was set while it waited."""
        _end_those_put_off()  # they may have the room that this needs
        return _core.bundle_wake(bundles, self.awake, self.owner, timeout_ms, cancel or bytearray(1))

    def end(self, streams: list[_capture.Stream] | None = None) -> None:
        """`streams` are those that may be being captured: by default, the ones that this thread knows of."""
        try:
            if self.awake:
                streams = _capture.streams() if streams is None else streams
                self.sleep_unless_capturing(streams)
        finally:
            if self.awake:
                _put_off(self, streams or [])
        if _waiting:
            _end_those_put_off()

    def sleep_unless_capturing(self, streams: list[_capture.Stream]) -> None:
        while self.awake and _core.bundle_sleep(self.awake, self.owner, streams):
            pass


# Each wake that was put off, the streams that were to blame, and the only thread that can ask about them, if any.
_waiting: deque[tuple[Wake, list[_capture.Stream], int | None]] = deque()
_poller = threading.Lock()  # held by the thread that polls, for as long as it lives


def _put_off(wake: Wake, streams: list[_capture.Stream]) -> None:
    is_private = any(handle == _PER_THREAD_STREAM for _, handle, _ in streams)
    _waiting.append((wake, streams, threading.get_ident() if is_private else None))
    _start_polling()


def _start_polling() -> None:
    if _waiting and _poller.acquire(blocking=False):
        try:
            threading.Thread(target=_poll, name="gpupool-sleep", daemon=True).start()
        except RuntimeError:  # the process is ending, or has too many threads; its next block tries again
            _poller.release()


def _poll() -> None:
    try:
        while _waiting:
            time.sleep(_POLL_S)
            _end_those_put_off()
    finally:
        _poller.release()
        _start_polling()


def _end_those_put_off() -> None:
    for _ in range(len(_waiting)):
        with contextlib.suppress(IndexError):  # another thread has taken it
            wake, streams, thread = entry = _waiting.popleft()
            try:
                if thread in (None, threading.get_ident()):
                    wake.sleep_unless_capturing(streams + _capture.streams())
            except Error as error:
                report_failed_sleep(error)
            finally:
                if wake.awake:
                    _waiting.append(entry)
                    _start_polling()


def report_failed_sleep(error: Exception) -> None:
    """For a sleep that has no caller to raise it in."""
    logging.getLogger("gpupool").warning("gpupool: a bundle stays awake until the end of its next block: %s", error)


def _forget_in_child() -> None:
    _waiting.clear()
    if _poller.locked():
        _poller.release()


os.register_at_fork(after_in_child=_forget_in_child)
