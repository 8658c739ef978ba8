"""The receiving end of a channel."""

import contextlib
import sys
import weakref
from typing import Self

from gpupool import _core, _handles
from gpupool._channels.cell import Cell
from gpupool._channels.jobs import Job, Jobs
from gpupool._channels.readiness import Waiters
from gpupool._errors import AbortedError, ClosedError


class Consumer(_core.Consumer, _handles.Holder):
    """The receiving end: an iterator of cells, for `for` and `async for`, that stops at the end of the stream.

    On a queue, a cell is either done or requeued, and that takes effect once the cell and its views are gone. Put `with
    cell:` around the work, above all before a `break`, in a batch, in a worker that takes one cell and exits, and in
    threads that share a consumer. In full, a cell is done only when the program does one of these:

    - It calls cell.close(), or ends `with cell:` without an exception.
    - It asks the consumer for a cell, on any thread. That covers the cells which it has let go of, or lets go of during
      the wait, but not the one that a running loop is at.
    - It goes round a `for` or `async for` holding only that cell, and lets go of it while the loop is at the next.
    - It reaches the end of the stream holding only that cell, and no exception then ends `with consumer:` or the
      program. An abort does not count as the end of the stream.
    - It closes the consumer while no exception is being handled. That covers the cells which this thread took without a
      loop.
    - It asks another consumer of the channel, or has to wait in its producer's acquire(), send() or drain(). That
      covers the cells which this thread has received and let go of.

    Any other cell is requeued, also at a normal exit. An exception that ends `with cell:`, a loop directly over the
    consumer, `with consumer:`, a thread or an asyncio task requeues the cells of that block, thread or task at once. If
    the program catches any other exception and asks for the next cell, the last one counts as done. After `cell =
    consumer.receive()`, the previous cell is still open while this one is processed, so a failure requeues both.
    """

    def __init__(self, handle: _core.Handle) -> None:
        self._held = handle
        self._waiters = Waiters(is_producer=False)
        self._jobs = Jobs(handle.channel)
        # Cells whose loops have raised. A loop's variable may still hold one, so the next loop closes them.
        self._failed: list[weakref.ref[Cell]] = []

    # ---- For receive(), which is the extension's ----

    def _come_back(self) -> None:
        self._jobs.come_back()

    def _begin_job(self, cell: Cell) -> None:
        cell._job, cell._held = self._jobs.begin(cell._handle)

    def _on_closed(self, task: object) -> None:
        if self._held is not None:
            self._jobs.end_of_stream(task)

    def _on_aborted(self, error: AbortedError, reason: str) -> None:
        """No job counts as done for being the last: the exception skips whatever would have followed its loop."""
        error.reason = reason
        self._done()

    # ---- The rest ----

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
            return self.receive()
        except ClosedError:
            self._done()
            raise StopIteration from None

    async def receive_async(self, *, timeout: float | None = None) -> Cell:
        """Cancelling it loses no cell."""
        import asyncio

        jobs = self._jobs
        try:
            jobs.tasks_asking.append(None)
            cell = await self._waiters.repeat(self, lambda: self._receive_at_once(asyncio.current_task()), timeout)
        finally:
            jobs.tasks_asking.pop()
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
