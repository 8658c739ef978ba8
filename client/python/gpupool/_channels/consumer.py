"""The receiving end of a channel."""

import contextlib
import sys
import weakref
from typing import Self

from gpupool import _core, _handles
from gpupool._arguments import milliseconds
from gpupool._channels.cell import Cell
from gpupool._channels.jobs import Job, Jobs, consumers
from gpupool._channels.readiness import Waiters
from gpupool._errors import AbortedError, ClosedError


class Consumer(_handles.Holder):
    """The receiving end: an iterator of cells, for `for` and `async for`, that stops at the end of the stream."""

    def __init__(self, handle: _core.Handle) -> None:
        self._held = handle
        self._waiters = Waiters(is_producer=False)
        self._jobs = Jobs(handle.channel)
        # Cells whose loops have raised. A loop's variable may still hold one, so the next loop closes them.
        self._failed: list[weakref.ref[Cell]] = []

    def receive(self, *, timeout: float | None = None) -> Cell:
        """The next cell.

        Raises ClosedError at the end of the stream, AbortedError if a producer has aborted it, and TimedOutError after
        `timeout` seconds.
        """
        return self._receive(-1 if timeout is None else milliseconds(timeout))

    def _receive(self, timeout_ms: int, task: object = None) -> Cell:
        jobs = self._jobs
        try:
            jobs.asking.append(None)
            if consumers:
                jobs.come_back()
            cell = _core.receive(Cell, self._held or self._handle, timeout_ms)
            if cell.deliveries:
                cell._job, cell._held = jobs.begin(cell._handle)
            return cell
        except ClosedError:
            if self._held is not None:
                jobs.end_of_stream(task)
            raise
        except AbortedError as error:
            if (handle := self._held) is not None:
                error.reason = _core.abort_reason(handle)
            del handle  # the traceback would keep it
            self._done()
            raise
        finally:
            jobs.asking.pop()

    def _done(self) -> None:
        """A loop's variable keeps its last cell, for which the other workers of a queue must not wait."""
        if (handle := self._held) is not None:
            _core.consumer_done(handle)

    def fileno(self) -> int:
        """For select: once it is readable, receive with a timeout of 0 until that times out."""
        return _core.party_fd(self._handle)

    def close(self) -> None:
        """Stops receiving, and ends the waits of other threads and tasks. Cells that are still in use stay valid."""
        self._close(sys.exc_info()[0])

    def _close(self, raised: type[BaseException] | None) -> None:
        if (handle := self._held) is None:
            return
        forked = handle.forked
        try:
            has_failed = self._jobs.close(failed=raised not in (None, ClosedError))
            _core.consumer_stop(handle)
            if not has_failed and not self._failed:
                self._done()
        finally:
            del handle
            super().close()
        if not forked:
            self._waiters.wake_soon()

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._close(kind)

    def __iter__(self) -> "_Loop":
        return _Loop(self)

    def __next__(self) -> Cell:
        try:
            return self._receive(-1)
        except ClosedError:
            self._done()
            raise StopIteration from None

    async def receive_async(self, *, timeout: float | None = None) -> Cell:
        """Cancelling it loses no cell."""
        import asyncio

        jobs = self._jobs
        try:
            jobs.asking.append(None)
            cell = await self._waiters.repeat(self, lambda: self._receive(0, asyncio.current_task()), timeout)
        finally:
            jobs.asking.pop()
        if cell._job:
            jobs.give_to_task(cell._job, asyncio.current_task())
        return cell

    def __aiter__(self) -> "_Loop":
        return _Loop(self)

    async def __anext__(self) -> Cell:
        try:
            return await self.receive_async()
        except ClosedError:
            self._done()
            raise StopAsyncIteration from None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self.__exit__(kind)


class _Loop:
    """The iterator of one `for` or `async for`. If the loop's body raises, the job that it was given has failed."""

    def __init__(self, consumer: Consumer) -> None:
        failed = consumer._failed
        while failed:
            with contextlib.suppress(IndexError):  # another thread's loop has taken it
                if (cell := failed.pop()()) is not None:
                    cell.close()
        # The cell is weak, so that we learn when the program lets go of it.
        current: list[tuple[Job, weakref.ref[Cell]]] = []

        def on_exception(_: type[BaseException]) -> None:
            for job, cell in current:
                if job in jobs.open:
                    job.end(failed=True)
                    failed.append(cell)

        jobs = consumer._jobs
        self._consumer = consumer
        self._current = current
        self._watch = _core.watch_unwinding(on_exception)

    def _go_round(self) -> Job | None:
        if not self._current:
            return None
        job, _ = self._current.pop()
        job.loop = None
        return job

    def _give(self, cell: Cell, previous: Job | None) -> Cell:
        if job := cell._job:
            job.loop = weakref.ref(self)
            self._current.append((job, weakref.ref(cell)))
            if previous:
                self._consumer._jobs.follow(previous, job)
        return cell

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Cell:
        previous = self._go_round() if self._current else None
        cell = self._consumer.__next__()
        return self._give(cell, previous) if cell.deliveries else cell

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Cell:
        previous = self._go_round()
        return self._give(await self._consumer.__anext__(), previous)
