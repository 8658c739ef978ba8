"""Allocations from the pool."""

from gpupool import _core, _dtypes, _handles, _sources
from gpupool._arguments import HOST, Shape, milliseconds
from gpupool._array import Array
from gpupool._errors import InvalidError


class Buffer(Array):
    """An allocation, or an opened ticket. It goes back to the pool when it is closed and every view of it is gone."""

    _inheritable = True

    def share(self, *, hold: float | None = 0, stream: object = None) -> str:
        """A ticket with which another process of this user opens the buffer, for as long as anyone holds it.

        With `hold`, the daemon holds it too, until it is opened or for that many seconds, so this process may exit.
        The ticket is given once the work on `stream` has finished: by default, on every stream.
        """
        owner = self._owner()
        handle = _handles.finish_work(owner, self._device, stream)
        return _core.share(owner.parent, self._address, handle, milliseconds(hold))


def allocate(context: _core.Handle, device: int, dtype: _dtypes.DType, shape: Shape) -> Buffer:
    owner = _core.alloc(context, device, dtype.nbytes(shape))
    if device == HOST:
        _handles.host_buffers.add(owner, dtype.nbytes(shape))
    return Buffer(owner, owner.pointer, device, dtype, shape, False)


def copy_of(context: _core.Handle, device: int, data: object) -> Buffer:
    source = _sources.describe(data)
    buffer = allocate(context, device, source.dtype, source.shape)
    buffer._write(source)
    return buffer


def open_ticket(context: _core.Handle, ticket: str, dtype: _dtypes.DType, shape: Shape | None) -> Buffer:
    owner = _core.open(context, ticket)
    found = _core.find(context, owner.pointer)
    assert found is not None
    address, size, device = found
    if device == HOST:
        _handles.host_buffers.add(owner, size)
    if shape is None:
        shape = (size * 8 // dtype.bits,)
    if dtype.nbytes(shape) > size:
        raise InvalidError(f"{dtype.name}{list(shape)} does not fit in the ticket's {size} bytes")
    return Buffer(owner, address, device, dtype, shape, False)
