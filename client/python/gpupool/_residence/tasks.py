"""Waking and sleeping for asyncio's tasks, without blocking their loop.

Tasks that wait for the same bundles stand in one line, and one thread waits at the daemon for all of them. When its
turn comes, it gives each task a wake that is nested in its own. So they all get in, even if the daemon has asked for
the memory again before the loop comes round to them.
"""

import asyncio
import concurrent.futures
import copy
import functools
import os
import threading
from typing import NamedTuple

from gpupool import _capture, _core
from gpupool._errors import TimedOutError
from gpupool._residence.wakes import Wake, report_failed_sleep

_FOR_GOOD = -1


class _Waiter:
    def __init__(self, wake: Wake) -> None:
        self.wake = wake
        self.error: Exception | None = None
        self.is_over = False  # it has its wake or its error, or has given up
        self.answered = asyncio.get_running_loop().create_future()

    def notify(self) -> None:
        try:
            self.answered.get_loop().call_soon_threadsafe(self._resume)
        except RuntimeError:  # the loop has been closed, so the task will not go on
            abandoned = Wake(self.wake.owner)
            with _lock:
                abandoned.awake, self.wake.awake = self.wake.awake, []
            abandoned.end()

    def _resume(self) -> None:
        if not self.answered.done():
            self.answered.set_result(None)


class _Request(NamedTuple):
    bundles: frozenset[_core.Handle]
    within: frozenset[_core.Handle]  # what these tasks have awake already; they go ahead of those who wait for that
    timeout_ms: int


class _Line:
    def __init__(self, request: _Request) -> None:
        self.request = request
        self.waiters: dict[_Waiter, None] = {}
        self.is_empty = bytearray(1)  # the library reads it, and ends the thread's wait
        self.needs_thread = True

    def serve(self) -> None:
        with _lock:
            if not self.needs_thread:
                return
            self.needs_thread = False
        while (owner := self._next_owner()) is not None:
            self._take_turn(Wake(owner))

    def _next_owner(self) -> int | None:
        with _lock:
            if self.waiters:
                return next(iter(self.waiters)).wake.owner
            self.close()
            return None

    def close(self) -> None:
        if _lines.get(self.request) is self:
            _lines.pop(self.request, None)

    def _take_turn(self, turn: Wake) -> None:
        bundles = tuple(self.request.bundles)
        failure: Exception | None = None
        try:
            if not turn.begin(bundles, self.request.timeout_ms, self.is_empty):
                return
        except Exception as error:
            failure = error.with_traceback(None)  # which has this frame, and the cycle would keep the bundles open
        with _lock:
            waiters, self.waiters = list(self.waiters), {}
            answered = [each for each in waiters if self._answer(each, turn.owner, bundles, failure)]
        try:
            turn.end()
        except Exception as error:  # only the last sleep can fail, so no task has a wake that this concerns
            report_failed_sleep(error)
        for waiter in answered:
            waiter.notify()

    def _answer(self, waiter: _Waiter, owner: int, bundles: tuple[_core.Handle, ...], error: Exception | None) -> bool:
        if waiter.is_over:
            return False
        try:
            if error is None:
                waiter.wake.owner = owner
                if not waiter.wake.begin_at_once(bundles):
                    self.waiters[waiter] = None
                    return False
        except Exception as its_error:
            error = its_error.with_traceback(None)
        waiter.error, waiter.is_over = error, True
        return True


# It guards the lines and their waiters. The garbage collector may close a task at any time, so it is reentrant.
_lock = threading.RLock()
_lines: dict[_Request, _Line] = {}


def _join(request: _Request, waiter: _Waiter) -> None:
    with _lock:
        line = _lines.setdefault(request, _Line(request))
        line.waiters[waiter] = None
        line.is_empty[0] = False
    # Not under the lock: start() waits for the new thread, in which the garbage collector may close a task.
    if line.needs_thread:
        threading.Thread(target=line.serve, name="gpupool-wake", daemon=True).start()


def _leave(requests: tuple[_Request, ...], waiter: _Waiter) -> None:
    with _lock:
        waiter.is_over = True
        for line in filter(None, map(_lines.get, requests)):
            line.waiters.pop(waiter, None)
            line.is_empty[0] = not line.waiters
            if line.needs_thread and not line.waiters:  # its thread may have failed to start
                line.close()


async def begin(
    wake: Wake, bundles: tuple[_core.Handle, ...], within: frozenset[_core.Handle], timeout_ms: int
) -> None:
    """It may change the wake's owner. Whatever it raises, the caller must end the wake."""
    waiter = _Waiter(wake)
    patient, impatient = (_Request(frozenset(bundles), within, limit) for limit in (_FOR_GOOD, 0))
    try:
        if timeout_ms != 0:
            _join(patient, waiter)
            await asyncio.wait([waiter.answered], timeout=None if timeout_ms < 0 else timeout_ms / 1000)
        # The time is up. Only the daemon can say whether the bytes are on their way, or else who is in the way. The
        # first line keeps its place meanwhile, for the tasks that have more time.
        if not waiter.is_over:
            _join(impatient, waiter)
        await waiter.answered
    finally:
        _leave((patient, impatient), waiter)
    # The daemon knows only of the last request, which did not wait.
    if isinstance(waiter.error, TimedOutError) and timeout_ms > 0:
        raise TimedOutError(f"{str(waiter.error).partition(' (waited ')[0]} (waited {timeout_ms} ms)")
    if waiter.error is not None:
        raise copy.copy(waiter.error)  # each task adds a traceback of its own


async def end(wake: Wake) -> None:
    """For a bundle's first sleep, which waits for the daemon. It goes ahead even if the task is cancelled."""
    try:
        ended = _sleeper().submit(wake.end, _capture.streams())
    except RuntimeError:  # the process is ending
        wake.end()
    else:
        await asyncio.shield(asyncio.wrap_future(ended))


@functools.cache
def _sleeper() -> concurrent.futures.Executor:
    return concurrent.futures.ThreadPoolExecutor(1, "gpupool-sleep")


def _forget_in_child() -> None:
    _lines.clear()
    _sleeper.cache_clear()
    _lock._at_fork_reinit()  # type: ignore[attr-defined]


os.register_at_fork(after_in_child=_forget_in_child)
