"""Whether a cell that was received from a queue is done or requeued. Consumer's docstring states the rule.

A job has two handles. The program's cell and its views hold a *loan*, whose end tells us that they have let go. The
cell's own handle lasts as long as the loan, and also while the job is open. It is requeued unless told otherwise.
"""

import atexit
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from gpupool import _core, _handles
from gpupool._channels.readiness import wake_producers

if TYPE_CHECKING:
    import asyncio

# The cells of all jobs, open or not, each with the thread that received it.
_cells: _handles.Registry[int] = _handles.Registry()
# The Jobs of each consumer that has had one.
consumers: set[weakref.ref["Jobs"]] = set()


class Job:
    def __init__(self, jobs: "Jobs", cell: _core.Handle, loan: _core.Handle) -> None:
        self._jobs = weakref.ref(jobs)
        self._cell = weakref.ref(cell)
        self._loan = weakref.ref(loan)
        self.channel = cell.channel
        self.thread = threading.get_ident()
        self.task: asyncio.Task[Any] | None = None
        #: The loop whose latest cell this is.
        self.loop: weakref.ref[object] | None = None
        #: The next job of its loop, if the program held no other when the loop went round.
        self.successor: Job | None = None
        #: The stream has ended while this was the only cell that the program held.
        self.is_last = False

    @property
    def is_held(self) -> bool:
        return self._loan() is not None

    @property
    def is_in_loop(self) -> bool:
        return self.loop is not None and self.loop() is not None

    def end(self, *, failed: bool) -> None:
        """Only the first call counts. The cell goes back once the program has let go of it."""
        cell, jobs = self._cell(), self._jobs()
        self._cell = _nothing  # type: ignore[assignment]
        self.successor = self.task = None
        if cell is not None:
            _core.set_failed(cell, failed)
        if jobs is not None:
            jobs.open.pop(self, None)

    def mark_last(self) -> None:
        if (cell := self._cell()) is not None:
            self.is_last = True
            _core.set_failed(cell, False)

    def on_let_go(self, _: object) -> None:
        jobs, cell, successor = self._jobs(), self._cell(), self.successor
        is_asking = jobs is not None and cell is not None and (jobs.tasks_asking or cell.parent.n_receiving)
        # After an exception the loop has gone before its variables go.
        is_replaced = successor is not None and successor.is_in_loop and successor.is_held
        if self.is_last or is_replaced or (is_asking and not self.is_in_loop):
            self.end(failed=False)
        else:
            wake_producers(self.channel)  # a task of this thread's that waits there ends the job at its next attempt


def _is_of(job: Job, task: object) -> bool:
    """A task that has ended was only there to receive, as with asyncio.wait_for()."""
    return job.task is task or job.task is None or job.task.done()


def _nothing() -> None:
    return None


class Jobs:
    """One consumer's jobs that are neither done nor failed yet. Those that are left when it goes are requeued."""

    def __init__(self, channel: int) -> None:
        self._channel = channel
        self.open: dict[Job, tuple[_core.Handle, weakref.ref[_core.Handle]]] = {}
        #: An item for each task that waits for a cell. A list, since threads can change that without a lock.
        self.tasks_asking: list[None] = []
        self._tasks: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()
        self._is_watched = False

    def begin(self, cell: _core.Handle) -> tuple[Job, _core.Handle]:
        """Gives the job and its loan."""
        if not self._is_watched:
            self._is_watched = True
            consumers.add(weakref.ref(self, consumers.discard))
            _watch_threads()
        loan = _core.lend(cell)
        job = Job(self, cell, loan)
        self.open[job] = cell, weakref.ref(loan, job.on_let_go)
        _cells.add(cell, job.thread)
        return job, loan

    def end_all(self, which: Callable[[Job], bool], *, failed: bool) -> None:
        for job in self.open.copy():
            if which(job):
                job.end(failed=failed)

    def come_back(self) -> None:
        if self.open:
            self.end_all(lambda job: not job.is_held and not job.is_in_loop, failed=False)
        if len(consumers) > self._is_watched:
            before_waiting_on(self._channel)

    def _others_of_worker(self, thread: int, task: object) -> list[Job]:
        return [job for job in self.open.copy() if job.thread == thread and _is_of(job, task) and not job.is_in_loop]

    def follow(self, previous: Job, job: Job) -> None:
        """A loop's variables let go of a cell only just after they have been given the next."""
        if previous in self.open and self._others_of_worker(job.thread, job.task) == [previous]:
            previous.successor = job

    def end_of_stream(self, task: object) -> None:
        """A loop's variable keeps its last cell. More cells than that are a batch, which is still to be processed."""
        held = self._others_of_worker(threading.get_ident(), task)
        if len(held) == 1:
            held[0].mark_last()

    def close(self, *, failed: bool) -> bool:
        """Says whether any job has failed. A loop that was left early may not have begun its cell."""
        thread = threading.get_ident()
        if not failed:
            self.end_all(lambda job: job.is_last or (job.loop is None and job.thread == thread), failed=False)
        left = bool(self.open)
        # The program may still close a cell that it holds.
        self.end_all(lambda job: failed or not job.is_held, failed=True)
        return left

    def give_to_task(self, job: Job, task: "asyncio.Task[Any] | None") -> None:
        job.task = task
        if task is not None and task not in self._tasks:
            self._tasks.add(task)
            task.add_done_callback(_on_task_done)


def _open_everywhere() -> Iterator[Job]:
    for reference in consumers.copy():
        if (jobs := reference()) is not None:
            yield from jobs.open.copy()


def _end_everywhere(which: Callable[[Job], bool], *, failed: bool) -> None:
    for job in filter(which, _open_everywhere()):
        job.end(failed=failed)


def any_are_open() -> bool:
    return bool(consumers) and any((jobs := reference()) and jobs.open for reference in consumers.copy())


def before_waiting_on(channel: int) -> None:
    """A thread that waits for a cell which it has let go of itself would never come back to that cell's consumer."""
    mine = threading.get_ident(), channel
    _end_everywhere(lambda job: (job.thread, job.channel) == mine and not (job.is_held or job.is_in_loop), failed=False)


# ---- Another thread's or task's receive must not pass for the return of one that has failed ----


def _on_task_done(task: "asyncio.Task[Any]") -> None:
    # Task.exception() would keep asyncio from logging an exception that nobody retrieves.
    if task.cancelled() or getattr(task, "_exception", None) is not None:
        _end_everywhere(lambda job: job.task is task, failed=True)
    # Its result may be the cell, as with asyncio.wait_for(). The program could then never let go of that.
    for job in _open_everywhere():
        if job.task is task:
            job.task = None


class _ThreadHook:
    def __init__(self) -> None:
        self._previous = threading.excepthook

    def __call__(self, details: threading.ExceptHookArgs) -> None:
        _end_everywhere(lambda job: job.thread == threading.get_ident(), failed=True)
        self._previous(details)


def _watch_threads() -> None:
    if not isinstance(threading.excepthook, _ThreadHook):
        threading.excepthook = _ThreadHook()


@atexit.register
def _at_exit() -> None:
    """Python does not free every view as it exits, so a cell that is done could be delivered again."""
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        _end_everywhere(lambda job: True, failed=True)
    cut_off = {thread.ident for thread in threading.enumerate()} - {threading.get_ident()}
    for cell, thread in _cells.items():
        if thread not in cut_off:
            _core.end_at_exit(cell)
