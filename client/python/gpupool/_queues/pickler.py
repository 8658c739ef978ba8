"""Our place in multiprocessing's pickler.

It picks a reducer by an object's exact type, which would miss subclasses, and would depend on whether a framework
registers its own before or after us. So we use reducer_override(), which sees every object first.
"""

import sys
import types
from collections.abc import Callable
from typing import Any

from gpupool._array import Array
from gpupool._errors import AsleepError
from gpupool._queues import own_arrays, tensors, views
from gpupool._queues.message import Message

_REDUCERS: dict[tuple[str, str], Callable[[Message, Any], Any]] = {
    ("numpy", "ndarray"): views.reduce_numpy,
    ("cupy", "ndarray"): views.reduce_cupy,
    ("torch", "Tensor"): tensors.reduce_tensor,
    ("torch.nn.parameter", "Parameter"): tensors.reduce_tensor,
    ("torch.storage", "UntypedStorage"): tensors.reduce_storage,
}
_NAMES = frozenset(name for _, name in _REDUCERS)


def watch_frameworks() -> None:
    """From now on, multiprocessing asks us about every array that it sends."""
    from multiprocessing.reduction import ForkingPickler

    if hasattr(ForkingPickler, "_gpupool_message"):
        return
    plain_dump, earlier = ForkingPickler.dump, getattr(ForkingPickler, "reducer_override", None)

    def dump(pickler: Any, value: object, /) -> None:
        try:
            plain_dump(pickler, value)
        except BaseException:
            if pickler._gpupool_message is not None:
                pickler._gpupool_message.cancel()
            raise
        finally:
            if pickler._gpupool_message is not None:
                pickler._gpupool_message.in_place.clear()  # a traceback may keep the message
            pickler._gpupool_message = None

    def reducer_override(pickler: Any, value: object) -> Any:
        if reduce := _reducer_for(type(value)):
            if pickler._gpupool_message is None:
                pickler._gpupool_message = Message()
            try:
                reduced = reduce(pickler._gpupool_message, value)
            except AsleepError as error:
                return own_arrays.fail(error, f"a {type(value).__name__}")
            if reduced is not NotImplemented:
                return reduced
        return earlier(pickler, value) if earlier else NotImplemented

    for name, value in ("_gpupool_message", None), ("reducer_override", reducer_override), ("dump", dump):
        setattr(ForkingPickler, name, value)
    own_arrays.keep_while_queued()


def _reducer_for(kind: type) -> Callable[[Message, Any], Any] | None:
    """A subclass of a framework's array pickles itself. A tensor's does so by way of its storage, which comes here."""
    if kind is types.MethodType:
        return tensors.reduce_method
    if kind is own_arrays.Kept:
        return own_arrays.reduce_kept
    if kind.__name__ in _NAMES:
        for (module, name), reduce in _REDUCERS.items():
            if getattr(sys.modules.get(module), name, None) is kind:
                return reduce
    return own_arrays.reduce_array if issubclass(kind, Array) else None
