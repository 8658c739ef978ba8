"""Telling the program what has happened to its context. The extension queues the events, and a thread delivers them."""

import atexit
import contextlib
import inspect
import threading
import time
import weakref
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

from gpupool import _core, _errors

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

Kind: TypeAlias = Literal["error", "disconnected", "reconnected", "bundle_replaced", "bundle_removed"]

_KINDS: dict[int, Kind] = {1: "error", 2: "disconnected", 3: "reconnected", 4: "bundle_replaced", 5: "bundle_removed"}
_EXIT_PATIENCE_S = 1.0
_LOOP_CHECK_S = 0.1


class Event(NamedTuple):
    """What connect(notify=...) is told. Later releases may add kinds.

    "error": work that the library does outside a call has failed.
    "disconnected": the daemon went away. Memory stays usable, and the context connects again by itself.
    "reconnected": it has. `error` is None if bundles and channels have survived.
    "bundle_replaced", "bundle_removed": that has happened to a bundle which this context has open.
    """

    kind: Kind
    message: str  # a sentence for a log
    name: str | None  # of the bundle or channel
    version: int  # of the newer bundle; else 0
    error: _errors.Error | None
    missed: int  # earlier events that were lost, since the callback had fallen 1,024 behind


Callback: TypeAlias = Callable[[Event], object]


class Notifier:
    """Delivers events for as long as its context holds it.

    The thread holds it only during a delivery, so a callback that refers to the context does not keep that alive.
    """

    def __init__(self, callback: Callback) -> None:
        if not callable(callback):
            raise TypeError(f"notify must be a function that takes an Event, not {type(callback).__name__}")
        self._callback = callback
        self._loop = _running_loop() if inspect.iscoroutinefunction(callback) else None
        self.queue = _core.events_new()
        self.close = weakref.finalize(self, _core.events_close, self.queue)

    def start(self) -> None:
        thread = threading.Thread(target=_run, args=(weakref.ref(self), self.queue), name="gpupool-events", daemon=True)
        thread.start()
        _threads[thread] = self.queue

    def deliver(self, event: Event) -> None:
        try:
            result = self._callback(event)
            if inspect.iscoroutine(result):
                self._await(result)
        except BaseException as error:  # the later events are still wanted
            details = type(error), error, error.__traceback__, threading.current_thread()
            threading.excepthook(threading.ExceptHookArgs(details))

    def _await(self, coroutine: Coroutine[Any, Any, object]) -> None:
        """One at a time, which keeps the order and the bound. A loop that is closed finishes nothing."""
        import asyncio
        import concurrent.futures

        if self._loop is None:
            coroutine.close()
            raise TypeError("notify returned a coroutine, which nothing awaits; give the async function itself")
        try:
            future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        except RuntimeError:
            coroutine.close()
            self.close()
            return
        while self.close.alive and not self._loop.is_closed() and not future.done():
            with contextlib.suppress(TimeoutError, concurrent.futures.CancelledError):
                future.exception(_LOOP_CHECK_S)
        if future.done() and not future.cancelled():
            future.result()


def _running_loop() -> "AbstractEventLoop":
    import asyncio

    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        raise _errors.InvalidError(
            "notify is an async function, so call connect() in the loop that is to run it"
        ) from None


def _run(reference: weakref.ref[Notifier], queue: object) -> None:
    while fields := _core.events_next(queue):
        code, status, message, name, version, missed = fields
        notifier = reference()
        if notifier is not None and notifier.close.alive and code in _KINDS:
            error = _errors.from_status(status, message) if status else None
            notifier.deliver(Event(_KINDS[code], message, name, version, error, missed))
        del notifier


_threads: weakref.WeakKeyDictionary[threading.Thread, object] = weakref.WeakKeyDictionary()


@atexit.register
def _stop_all() -> None:
    """Python aborts if it stops a thread that holds the lock of a stream, as a callback does while it prints."""
    deadline = time.monotonic() + _EXIT_PATIENCE_S
    running = dict(_threads)
    for queue in running.values():
        _core.events_close(queue)
    for thread in running:
        thread.join(max(deadline - time.monotonic(), 0))
