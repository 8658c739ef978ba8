"""Finds the pipe or socket that the message now being pickled will be written to.

multiprocessing tells a reducer nothing of that, so this looks at who has called the pickler. A caller that it does not
know has no route, and what it sends is held until its deadline.
"""

import os
import sys
import threading
from types import FrameType
from typing import Any

NO_ROUTE = -1

_PICKLING = ("gpupool._queues.", "multiprocessing.reduction")


def find() -> int:
    """A borrowed descriptor, or NO_ROUTE."""
    caller = _caller()
    try:
        if caller is None:
            return NO_ROUTE
        if caller.f_globals["__name__"].startswith("multiprocessing.popen_"):
            return _pipe_to_new_process()
        return int(_connection_of(caller).fileno())
    except (AttributeError, KeyError, StopIteration, OSError):  # another caller, or a closed connection
        return NO_ROUTE


def is_feeder() -> bool:
    """Whether a Queue's background thread has called the pickler. An exception there would only lose the item."""
    caller = _caller()
    return caller is not None and caller.f_code.co_qualname == "Queue._feed"


def _caller() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(_PICKLING):
        frame = frame.f_back
    return frame


def _connection_of(caller: FrameType) -> Any:
    name = caller.f_code.co_qualname
    if name == "Queue._feed":
        # Reading a frame's variables makes it keep a copy of them, and this frame would keep the item for good.
        arguments = threading.current_thread()._args  # type: ignore[attr-defined]
        return next(each.__self__ for each in arguments if getattr(each, "__name__", None) == "send_bytes")
    if name == "SimpleQueue.put":
        return caller.f_locals["self"]._writer
    if name in ("_ConnectionBase.send", "ConnectionWrapper.send"):  # the second is PyTorch's
        return caller.f_locals["self"]
    return None


def _pipe_to_new_process() -> int:
    """A process's arguments are pickled before their pipe is made, so another pipe stands in for it.

    The child inherits the reading end, which the parent keeps for as long as its Process object. The byte in it is
    never read, so to the daemon the message is on its way until both have closed that end.
    """
    from multiprocessing import util
    from multiprocessing.context import get_spawning_popen

    popen: Any = get_spawning_popen()
    if "_gpupool_pipe" not in vars(popen):
        ends = os.pipe()
        util.Finalize(popen, util.close_fds, ends)  # type: ignore[attr-defined]
        os.write(ends[1], b"\0")
        popen.duplicate_for_child(ends[0])
        popen._gpupool_pipe = ends[1]
    return int(popen._gpupool_pipe)
