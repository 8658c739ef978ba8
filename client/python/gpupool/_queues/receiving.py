"""The receiver's side of a reference."""

import contextlib
import weakref
from collections.abc import Iterator

from gpupool import _buffer, _core, _dtypes, _handles, _mappings
from gpupool._arguments import HOST
from gpupool._array import Array
from gpupool._connections import connection_for
from gpupool._errors import Error, NotFoundError

# Each item has a mapping of its own, so that writing to one changes no other. A process has only so many mappings, so
# one that keeps more items of host bundles than this gets copies of the rest.
_MAX_MAPPINGS = 1024

_LOST = (
    "An array of this item was sent as a reference, and the daemon does not hold its memory any more. The daemon has "
    "been stopped or has crashed, `gpupoolctl release --tickets` has dropped it, queue_hold has passed, or its "
    "pipe was closed before it was unpickled."
)

# Each handle has addresses of its own, so one handle serves all the items of a bundle. They sleep and wake together.
_bundles: weakref.WeakValueDictionary[tuple[str, int], _core.Handle] = weakref.WeakValueDictionary()
_mapped: weakref.WeakSet[_core.Handle] = weakref.WeakSet()


class _ToCopyFrom(Array):
    """A bundle, for an item that gets no mapping to keep."""


def _connect(settings: _handles.Settings) -> _core.Handle:
    from gpupool._queues.pickler import watch_frameworks

    watch_frameworks()  # the receiver may pass the array on, and may never call connect()
    return connection_for(settings)


@contextlib.contextmanager
def _receiving(settings: _handles.Settings, hold: int) -> Iterator[_core.Handle]:
    """Gives the context to open it with. The hold ends whether or not that works, as nobody will try again."""
    context = _connect(settings)
    try:
        yield context
    except NotFoundError as error:
        error.add_note(_LOST)
        raise
    finally:
        if hold:
            _core.end_hold(context, hold)


def open_ticket(settings: _handles.Settings, ticket: str, hold: int) -> Array:
    with _receiving(settings, hold) as context:
        return _buffer.open_ticket(context, ticket, _dtypes.BYTE, None)


def open_bundle(settings: _handles.Settings, name: str, bundle_id: int, hold: int) -> Array:
    with _receiving(settings, hold) as context:
        bundle = _bundles.get((settings.socket, bundle_id))
        if bundle is None or bundle.forked:
            bundle = _core.bundle_open(context, name, (0, 0, None, None, 0), 0, bundle_id)
            _bundles[settings.socket, bundle_id] = bundle

    if bundle.device == HOST and len(_mapped) >= _MAX_MAPPINGS:
        base, size, _ = _core.bundle_memory(bundle)
        return _ToCopyFrom(bundle, base, HOST, _dtypes.BYTE, (size,), True)
    mapping = _mappings.map_bundle(bundle)
    if mapping.device == HOST:
        _mapped.add(mapping.owner)
    whole = Array(mapping.owner, mapping.base, mapping.device, _dtypes.BYTE, (mapping.size,), True)
    whole._inheritable = True
    return whole


def part_of(whole: Array, offset: int, size: int) -> Array:
    if isinstance(whole, _ToCopyFrom):
        return private_copy(whole.view(shape=size, offset=offset), readonly=True)
    if isinstance(whole, _buffer.Buffer) and offset == 0:
        return _buffer.Buffer(whole._owner(), whole.address, whole._device, _dtypes.BYTE, (size,), False)
    return whole.view(shape=size, offset=offset)


def by_value(settings: _handles.Settings | None, device: int, data: bytearray) -> Array:
    """A buffer with these bytes. On the host, private memory will do if the pool cannot give one."""
    try:
        if settings is not None:
            return _buffer.copy_of(_connect(settings), device, data)
    except Error:
        if device != HOST:
            raise
    return private_copy(data, readonly=False)


def private_copy(data: Array | bytearray, *, readonly: bool) -> Array:
    size = data.nbytes if isinstance(data, Array) else len(data)
    owner = _core.alloc_private(size)
    copy = Array(owner, owner.pointer, HOST, _dtypes.BYTE, (size,), False)
    copy.write(data)
    copy._readonly = readonly
    return copy
