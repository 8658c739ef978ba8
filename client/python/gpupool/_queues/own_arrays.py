"""Sending gpupool's own arrays: buffers, blocks, cells, and the results of their view()."""

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable
from typing import Any

from gpupool import _buffer, _dtypes
from gpupool._arguments import Shape
from gpupool._array import Array
from gpupool._bundle import Block
from gpupool._errors import Error
from gpupool._queues import places, receiving, route
from gpupool._queues.message import Message

# put() is to stay quick, so it looks for arrays among only this many other objects of an item.
_SEARCH_LIMIT = 256

# A view for each time that an array is on a Queue and has not been pickled yet.
_queued: weakref.WeakKeyDictionary[Array, list[Array]] = weakref.WeakKeyDictionary()


def reduce_array(message: Message, array: Array) -> Any:
    in_feeder = route.is_feeder()
    try:
        return _reduce(message, array, _queued[array].pop() if in_feeder and _queued.get(array) else array.view())
    except Error as error:  # it has been closed, or its memory cannot be read
        if not in_feeder:
            raise
        return _raise, (type(error), f"the sender of this item could not pickle {array!r}: {error}")


def _reduce(message: Message, array: Array, view: Array) -> Any:
    size, device = view.nbytes, view._device
    place = places.locate(device, view.address) if size else None
    if place and (same := message.refer(place, view.address, size)):
        names = (array.tag, array.alias_of) if isinstance(array, Block) else None
        return _rebuild, (same, view.dtype, view.shape, names)
    if place and (copy := message.copy(place, size, lambda buffer: buffer.write(view.view(_dtypes.BYTE.name, size)))):
        return _rebuild, (copy, view.dtype, view.shape, None)
    settings = None if view._owner().parent is None else places.session_of(view._context()).settings
    return _rebuild_by_value, (settings, device, view.read(), view.dtype, view.shape)


def _rebuild(raw: Array, dtype: str, shape: Shape, names: tuple[str, str | None] | None) -> Array:
    element = _dtypes.BY_NAME[dtype]
    if names:
        return Block(raw._owner(), (*names, raw.address, raw.nbytes, raw._device, element.code, shape), True, 0)
    if isinstance(raw, _buffer.Buffer):
        return _buffer.Buffer(raw._owner(), raw.address, raw._device, element, shape, False)
    return raw.view(dtype, shape)


def _rebuild_by_value(settings: Any, device: int, data: bytearray, dtype: str, shape: Shape) -> Array:
    return _rebuild(receiving.by_value(settings, device, data), dtype, shape, None)


def _raise(kind: type[Error], text: str) -> None:
    raise kind(text)


def keep_while_queued() -> None:
    """A Queue pickles in the background, by when the end of a `with` block may have closed the array."""
    from multiprocessing.queues import JoinableQueue, Queue

    for kind in Queue, JoinableQueue:
        kind.put = _keeping(kind.put)  # type: ignore[method-assign]


def _keeping(plain_put: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(plain_put)
    def put(self: object, obj: object, *arguments: Any, **options: Any) -> None:
        views = [(array, array.view()) for array in _arrays_in(obj)]
        for array, view in views:
            _queued.setdefault(array, []).append(view)
        try:
            plain_put(self, obj, *arguments, **options)
        except BaseException:
            for array, _ in views:
                with contextlib.suppress(IndexError):
                    _queued[array].pop()
            raise

    return put


def _arrays_in(item: object) -> set[Array]:
    """Searches the containers whose contents are sure to be pickled."""
    found: set[Array] = set()
    pending, others = [item], 0
    for each in pending:
        if isinstance(each, Array):
            found.add(each)
        elif (others := others + 1) > _SEARCH_LIMIT:
            break
        elif isinstance(each, tuple | list | dict) or hasattr(type(each), "__dataclass_fields__"):
            pending += gc.get_referents(each)
    return found
