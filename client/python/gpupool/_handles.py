"""Who holds the extension's handles, and which of them this process has."""

import os
import threading
import weakref
from typing import Generic, NamedTuple, Self, TypeVar

from gpupool import _arguments, _core
from gpupool._errors import ClosedError

_Value = TypeVar("_Value")


class Holder:
    """Holds a handle until it is closed. What the handle owns lasts until the views of it have gone too."""

    _held: _core.Handle | None = None

    @property
    def _handle(self) -> _core.Handle:
        handle = self._held
        if handle is None:
            raise ClosedError(f"this {type(self).__name__.lower()} is closed")
        return handle

    @property
    def closed(self) -> bool:
        return self._held is None

    def close(self) -> None:
        _core.let_go(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self.close()

    def __reduce__(self) -> str | tuple[object, ...]:
        raise TypeError(
            f"a gpupool {type(self).__name__} cannot be pickled: put arrays on a multiprocessing queue, "
            "and open bundles and channels by name in each process"
        )


class Settings(NamedTuple):
    """What connect() was given."""

    socket: str
    label: str | None
    sharing: int
    alloc_timeout_ms: int
    queue_hold_ms: int | None  # None for "auto"

    def connect(self, events: object) -> _core.Handle:
        return _core.connect(os.fsencode(self.socket), self.label, self.sharing, self.alloc_timeout_ms, events)


class Registry(Generic[_Value]):
    """Says something of each handle while it lives. Any thread may use it, and it has no lock for a fork to spoil."""

    def __init__(self) -> None:
        self._values: dict[weakref.ref[_core.Handle], _Value] = {}

    def add(self, handle: _core.Handle, value: _Value) -> None:
        self._values[weakref.ref(handle, self._values.pop)] = value

    def get(self, handle: _core.Handle) -> _Value | None:
        return self._values.get(weakref.ref(handle))

    def __getitem__(self, handle: _core.Handle) -> _Value:
        return self._values[weakref.ref(handle)]

    def __len__(self) -> int:
        return len(self._values)

    def items(self) -> list[tuple[_core.Handle, _Value]]:
        return [(handle, value) for reference, value in self._values.copy().items() if (handle := reference())]


class Session(NamedTuple):
    settings: Settings
    # Its allocations are a framework's segments, whose parts are reused without gpupool's knowledge.
    for_hooks: bool


sessions: Registry[Session] = Registry()
# The size of each allocation and opened ticket on the host. A forked child has these, but cannot ask the library.
host_buffers: Registry[int] = Registry()
# The stream of each consumer that was given one.
consumer_streams: Registry[int] = Registry()


def open_session(settings: Settings, *, for_hooks: bool = False, events: object = None) -> _core.Handle:
    _core.end_deferred()
    handle = settings.connect(events)
    sessions.add(handle, Session(settings, for_hooks))
    if for_hooks:
        _core.add_hooks_context(handle)
    return handle


def context_of(handle: _core.Handle) -> _core.Handle:
    while handle.parent is not None:
        handle = handle.parent
    return handle


def finish_work(handle: _core.Handle, device: int, stream: object) -> int:
    """Without a stream, nobody knows where the work is, so this waits for all of it. Gives the stream's handle."""
    if stream is None and device != _arguments.HOST:
        _core.finish_device(handle, device)
    return _arguments.stream_handle(stream)


_core.set_main_thread(threading.main_thread().ident or 0)
os.register_at_fork(after_in_child=lambda: _core.set_main_thread(threading.get_ident()))
