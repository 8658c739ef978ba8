"""How asyncio tasks wait on a producer or a consumer: for its descriptor, with no thread of Python's."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from gpupool import _core, _handles
from gpupool._arguments import milliseconds
from gpupool._errors import TimedOutError

if TYPE_CHECKING:
    import asyncio

_Result = TypeVar("_Result")

_SHORTEST_SLICE_S, _LONGEST_SLICE_S = 0.001, 0.05

# The Waiters of each producer that has a task waiting, with its channel.
_waiting_producers: dict["Waiters", int] = {}


def wake_producers(channel: int) -> None:
    """For news of which their descriptors know nothing. On any thread."""
    for waiters, its_channel in _waiting_producers.copy().items():
        if its_channel == channel:
            waiters.wake_soon()


class Waiters:
    """The tasks that wait on one party. Cancelling one loses nothing, since each attempt is over at once."""

    def __init__(self, *, is_producer: bool) -> None:
        self._is_producer = is_producer
        self._fd: int | None = None
        self._futures: list[asyncio.Future[None]] = []
        self._line: tuple[asyncio.AbstractEventLoop, asyncio.Lock] | None = None

    async def repeat_in_turn(
        self, party: _handles.Holder, attempt: Callable[[], _Result], timeout: float | None
    ) -> _Result:
        """Only the first in line tries. Else each free cell would wake every task, and go to any of them."""
        import asyncio

        loop, line = asyncio.get_running_loop(), self._line
        if line is None or line[0] is not loop:
            line = self._line = loop, asyncio.Lock()
        lock = line[1]
        if timeout is None or milliseconds(timeout) < 0:
            await lock.acquire()
        else:
            deadline = loop.time() + timeout
            if not await _acquire_by(lock, deadline):
                return attempt()  # its error says where the cells are
            timeout = max(deadline - loop.time(), 0)
        try:
            return await self.repeat(party, attempt, timeout)
        finally:
            lock.release()

    async def repeat(self, party: _handles.Holder, attempt: Callable[[], _Result], timeout: float | None) -> _Result:
        """Until the attempt does not time out."""
        import asyncio

        began = time.monotonic()
        deadline = None if milliseconds(timeout) < 0 else began + (timeout or 0)
        await asyncio.sleep(0)  # a busy channel must not starve the other tasks
        while True:
            try:
                return attempt()
            except TimedOutError:
                left = None if deadline is None else deadline - time.monotonic()
                if left is not None and left <= 0:
                    raise
            if party._handle.uses_gpu:
                # A GPU cell that this process drops meanwhile goes back only in a call, and may be what we wait for.
                pause = min(max((time.monotonic() - began) / 8, _SHORTEST_SLICE_S), _LONGEST_SLICE_S)
                left = pause if left is None else min(left, pause)
            await self._until_readable(party, left)

    async def _until_readable(self, party: _handles.Holder, timeout: float | None) -> None:
        import asyncio

        loop = asyncio.get_running_loop()
        handle = party._handle  # keeps the descriptor open while the loop watches it
        if self._fd is None:
            self._fd = _core.party_fd(handle)
        future = loop.create_future()
        timer = None if timeout is None else loop.call_later(timeout, _finish, future)
        self._futures.append(future)
        if self._is_producer:
            _waiting_producers[self] = handle.channel
        loop.add_reader(self._fd, self._on_readable, self._fd)
        try:
            if not party.closed:
                await future
        finally:
            if timer:
                timer.cancel()
            self._futures.remove(future)
            if not self._futures:
                loop.remove_reader(self._fd)
                _waiting_producers.pop(self, None)
            del handle

    def _on_readable(self, fd: int) -> None:
        if self._is_producer:
            with contextlib.suppress(BlockingIOError):
                os.eventfd_read(fd)
        self._wake()

    def _wake(self) -> None:
        for future in self._futures:
            _finish(future)

    def wake_soon(self) -> None:
        """On any thread."""
        for future in self._futures[:1]:
            with contextlib.suppress(RuntimeError):  # its loop has been closed
                future.get_loop().call_soon_threadsafe(self._wake)


async def _acquire_by(lock: "asyncio.Lock", deadline: float) -> bool:
    import asyncio

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout_at(deadline):
            return await lock.acquire()
    return False


def _finish(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)


os.register_at_fork(after_in_child=_waiting_producers.clear)
