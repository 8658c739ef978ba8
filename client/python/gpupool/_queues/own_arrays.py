"""Sending gpupool's own arrays: buffers, blocks, cells, and the results of their view()."""

import functools
import gc
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any, cast

from gpupool import _buffer, _core, _dtypes, _handles, _mappings, _sources
from gpupool._arguments import Shape
from gpupool._array import Array
from gpupool._bundle import Block
from gpupool._errors import AsleepError, Error
from gpupool._queues import places, receiving, route
from gpupool._queues.message import Message

# put() is to stay quick, so it looks for arrays among only this many of the things in an item's containers.
_SEARCH_LIMIT = 10_000


class Kept:
    """An item that waits in a Queue, with what keeps its arrays open and awake. It arrives as the item alone."""

    def __init__(self, item: object) -> None:
        self.item = item
        self.views: dict[Array, Array] = {}
        self.in_place: dict[_core.Handle, _mappings.InPlace] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return operator.getitem, ((self.item,), 0)


def reduce_kept(message: Message, kept: Kept) -> Any:
    message.views, kept.views = kept.views, {}
    message.in_place, kept.in_place = kept.in_place, {}
    return NotImplemented


def reduce_array(message: Message, array: Array) -> Any:
    try:
        return _reduce(message, array, message.views[array] if array in message.views else array._whole())
    except Error as error:  # it has been closed, or its memory cannot be read
        return fail(error, repr(array))


def fail(error: Error, what: str) -> Any:
    """Raises it, or has the receiver raise it if the sender would not see it."""
    if not route.is_feeder():
        raise error
    return _raise, (type(error), f"the sender of this item could not pickle {what}: {error}")


def _reduce(message: Message, array: Array, view: Array) -> Any:
    size, device = view.nbytes, view._device
    place = places.locate(device, view.address) if size else None
    if place and (same := message.refer(place, view.address, size)):
        names = (array.tag, array.alias_of) if isinstance(array, Block) else None
        return _rebuild, (same, view.dtype, view.shape, names)
    if place and (copy := message.copy(place, size, lambda buffer: buffer.write(view.view(_dtypes.BYTE.name, size)))):
        return _rebuild, (copy, view.dtype, view.shape, None)
    settings = None if view._owner().parent is None else _handles.sessions[view._context()].settings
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
    """A Queue pickles in the background, by when a `with` block may have closed the array or put it to sleep."""
    from multiprocessing.queues import JoinableQueue, Queue

    for kind in Queue, JoinableQueue:
        kind.put = _keeping(kind.put)  # type: ignore[method-assign]


def _keeping(plain_put: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(plain_put)
    def put(self: object, obj: object, *arguments: Any, **options: Any) -> None:
        kept = Kept(obj)
        try:
            _keep_arrays(kept)
            plain_put(self, kept if kept.views or kept.in_place else obj, *arguments, **options)
        except BaseException:
            kept.views.clear()  # a traceback would keep them
            kept.in_place.clear()
            raise

    return put


def _keep_arrays(kept: Kept) -> None:
    """Raises for a closed or sleeping array that is sure to be pickled. A dataclass may leave a field out."""
    pending, left = [(kept.item, True)], _SEARCH_LIMIT
    for each, is_sure in pending:
        kind = type(each)
        if _mappings.on_gpus:
            _keep_in_place(kept, each, is_sure)
        if issubclass(kind, Array):
            array = cast(Array, each)
            if is_sure or not array.closed:
                kept.views[array] = array._whole()
        elif left > 0 and (contents := _contents(each, kind)) is not None:
            looked_at = list(itertools.islice(contents, left))
            left -= len(looked_at)
            # Numbers, text and NumPy's arrays are of no concern to the garbage collector, which sorts them out fast.
            pending += zip(filter(gc.is_tracked, looked_at), itertools.repeat(is_sure and kind in (tuple, list, dict)))


def _keep_in_place(kept: Kept, value: object, is_sure: bool) -> None:
    for bundle in _sources.gpu_bundles_of(value):
        try:
            if bundle not in kept.in_place:
                kept.in_place[bundle] = _mappings.InPlace([bundle])
        except AsleepError:
            if is_sure:
                raise


def _contents(container: Any, kind: type) -> Iterable[object] | None:
    if issubclass(kind, dict):
        return dict.values(container)
    if issubclass(kind, tuple | list):
        return (tuple if issubclass(kind, tuple) else list).__iter__(container)
    return gc.get_referents(container) if hasattr(kind, "__dataclass_fields__") else None
