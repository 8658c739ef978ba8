"""The sending end of a channel."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping
from typing import Self, TypeAlias, TypeVar

from gpupool import _core, _dtypes, _handles, _sources
from gpupool._arguments import Shape, ShapeLike, milliseconds, shape_of, text
from gpupool._channels import jobs, record
from gpupool._channels.cell import Cell
from gpupool._channels.readiness import Waiters
from gpupool._errors import InvalidError, TimedOutError
from gpupool._sources import Source

_Result = TypeVar("_Result")

#: A shape and a type for the name of each array field.
Layout: TypeAlias = Mapping[str, tuple[ShapeLike, object]]

# Each array of a record begins at a multiple of 256 bytes. With this much more, `cell_size` can be the plain sum of the
# sizes of 17 arrays.
ROOM_FOR_ALIGNMENT = 4096

_MAPPINGS = dict, Mapping  # the first is quick to check


def _message_of(data: object) -> record.Message:
    if isinstance(data, Cell):
        return data._as_message()
    if not hasattr(data, "__array__"):
        if isinstance(data, _MAPPINGS):
            return record.of_fields(data.items())
        if isinstance(data, list | tuple):
            return record.of_sequence(data)
        if dataclasses.is_dataclass(data):  # its asdict() would copy every array
            return record.of_fields((field.name, getattr(data, field.name)) for field in dataclasses.fields(data))
    return _sources.describe(data), {}


def _meta_of(data: object) -> bytes:
    return data._meta_to_send() if isinstance(data, Cell) else b""


def _array_field(name: str, form: tuple[ShapeLike, object]) -> tuple[str, _dtypes.DType, Shape]:
    if not isinstance(form, tuple | list) or len(form) != 2 or isinstance(form[1], int):
        raise TypeError(f"field {name!r} needs a shape and a type, such as ((480, 640), 'uint8')")
    return text("a field's name", name), _dtypes.parse(form[1]), shape_of(form[0])


class Producer(_core.Producer, _handles.Holder):
    """The sending end. The end of a `with` block finishes the stream unless it raises, and closes the producer."""

    def __init__(self, handle: _core.Handle, dtype: _dtypes.DType, shape: Shape | None, cell_size: int) -> None:
        self._held = handle
        self._dtype = dtype
        self._shape = shape
        self._has_ended = False
        self._waiters = Waiters(is_producer=True)
        #: The most bytes that a cell's arrays hold together.
        self.cell_size = cell_size

    # ---- Cells ----

    def _acquire_as(
        self, shape: ShapeLike | Layout | None = None, dtype: object = None, *, timeout: float | None = None
    ) -> Cell:
        """For acquire(), when it has arguments or this process has jobs."""
        if shape is None and dtype is None:
            return self._acquire(self._dtype, self._shape, timeout)
        if isinstance(shape, _MAPPINGS):
            if dtype is not None:
                raise TypeError("each field of a record has its own type, so give acquire() no dtype beside them")
            return self._acquire_record(shape, timeout)
        element = self._dtype if dtype is None else _dtypes.parse(dtype)
        extents = self._shape if shape is None else shape_of(shape)
        if extents is None:
            raise InvalidError("this producer has no shape of its own, so give acquire() one with the type")
        if element.nbytes(extents) > self.cell_size:
            raise self._too_large(element, extents)
        return self._acquire(element, extents, timeout)

    def _acquire_record(self, layout: Layout, timeout: float | None) -> Cell:
        arrays = [_array_field(name, form) for name, form in layout.items()]
        self._check_record(sum(dtype.nbytes(shape) for _, dtype, shape in arrays))
        cell = self._acquire(self._dtype, None, timeout)
        try:
            for array in arrays:
                cell._add_array(*array)
        except BaseException:
            cell.close()
            raise
        return cell

    def _too_large(self, dtype: _dtypes.DType, shape: Shape) -> InvalidError:
        return InvalidError(f"{dtype.name}{list(shape)} does not fit in this producer's {self.cell_size} bytes")

    def _check_record(self, nbytes: int) -> None:
        if nbytes > self.cell_size:
            raise InvalidError(
                f"a record with {nbytes} bytes of arrays does not fit in this producer's {self.cell_size} bytes; "
                "give producer() a larger cell_size"
            )

    def _acquire(self, dtype: _dtypes.DType, shape: Shape | None, timeout: float | None) -> Cell:
        if not jobs.consumers:
            return self._take(-1 if timeout is None else milliseconds(timeout), dtype, shape)
        return self._wait(self._take, timeout, dtype, shape)

    def _wait(self, call: Callable[..., _Result], timeout: float | None, *arguments: object) -> _Result:
        limit = milliseconds(timeout)
        if jobs.any_are_open():
            with contextlib.suppress(TimedOutError):
                return call(0, *arguments)
            jobs.before_waiting_on(self._handle.channel)
        return call(limit, *arguments)

    def _acquire_for(self, message: record.Message, timeout: float | None) -> Cell:
        own, fields = message
        if fields:
            self._check_record(sum([part.nbytes for part in (own, *fields.values()) if isinstance(part, Source)]))
        if own is None:
            return self._acquire(self._dtype, None, timeout)
        if own.nbytes > self.cell_size:
            raise self._too_large(own.dtype, own.shape)
        return self._acquire(own.dtype, own.shape, timeout)

    def send(self, data: object, *, meta: bytes | None = None, timeout: float | None = None) -> None:
        """Copies into a cell, and sends it: an array of any shape and type that fits, a record, or a received cell.

        A record is a mapping, dataclass, tuple or list. It arrives as follows:

        - A mapping or a dataclass has a field for each key.
        - A tuple or list gives its items back, as in `image, label = cell`. They are fields named "0", "1" and so on,
          or as in a named tuple.
        - A tuple or list of only numbers is one array, as from numpy.asarray(), and still gives its items back. So is
          one of equally long lists of numbers, or of host arrays of one type and shape. Up to 255 numbers keep their
          own types as items, and so do the lists in a tuple, which is then no array.
        - A received cell keeps its array, its fields and, unless you give another, its meta of up to 120 bytes.
          `{**cell, "boxes": boxes}` adds a field, and has no meta.

        A field that is an array, a Pillow image, a bytearray or other buffer, or a list of numbers arrives as an Array
        in the cell. A number, bool, str, bytes or None arrives as an equal value, which travels in host memory and
        stays valid when the cell is closed. Anything else, such as a list of strings or a dict within a dict, is
        refused: send it as JSON text.

        A record has up to 256 fields. Its names, str and bytes have 1 MiB together, or 64 MiB divided among the cells
        if there are more than 64. So send a large JPEG as a memoryview, which goes into the cell.
        """
        message, meta = _message_of(data), _meta_of(data) if meta is None else meta
        with self._acquire_for(message, timeout) as cell:
            cell._fill(message, meta)

    # ---- Endings ----

    def finish(self, *, timeout: float | None = None) -> None:
        """Marks the end of this producer's stream. Waits for min_consumers."""
        if not self._has_ended:
            _core.producer_finish(self._handle, milliseconds(timeout))
            self._has_ended = True

    def abort(self, reason: str | BaseException) -> None:
        """Ends the stream as a failure: consumers get what has been sent, and then an AbortedError with the reason.

        It waits only for the work that sends with a stream are behind. The first 4,000 bytes of the reason are kept.
        """
        if isinstance(reason, BaseException):
            reason = ": ".join(filter(None, (type(reason).__name__, str(reason))))
        said = text("a reason", reason)
        _core.producer_abort(self._handle, said.replace("\0", "\\x00").encode("utf-8", "backslashreplace"))
        self._has_ended = True

    def drain(self, *, timeout: float | None = None) -> None:
        """Waits until every cell that was sent has been released or dropped."""
        self._wait(lambda limit: _core.producer_drain(self._handle, limit), timeout)

    @property
    def dropped(self) -> list[int]:
        """The sequence numbers of this producer's cells that a queue has dropped so far, after three deliveries."""
        return list(memoryview(_core.producer_dropped(self._handle)).cast("Q"))

    def close(self) -> None:
        """Leaves, once every view of its cells is gone. Without a finish, consumers wait for another producer."""
        if (handle := self._held) is None:
            return
        forked = handle.forked
        _core.producer_stop(handle)
        del handle
        super().close()
        if not forked:
            self._waiters.wake_soon()

    def _should_finish(self, raised: type[BaseException] | None) -> bool:
        return raised is None and self._held is not None and not self._held.forked

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        with contextlib.closing(self):
            if self._should_finish(kind):
                self.finish()

    # ---- asyncio ----

    async def acquire_async(
        self, shape: ShapeLike | Layout | None = None, dtype: object = None, *, timeout: float | None = None
    ) -> Cell:
        """Tasks get cells in the order in which they asked, here and in send_async(). Cancelling loses no cell."""
        return await self._waiters.repeat_in_turn(self, lambda: self.acquire(shape, dtype, timeout=0), timeout)

    async def send_async(self, data: object, *, meta: bytes | None = None, timeout: float | None = None) -> None:
        """The data is copied when a cell is free, so leave it unchanged until then. If cancelled, it sends nothing."""
        message, meta = _message_of(data), _meta_of(data) if meta is None else meta
        with await self._waiters.repeat_in_turn(self, lambda: self._acquire_for(message, 0), timeout) as cell:
            cell._fill(message, meta)

    async def finish_async(self, *, timeout: float | None = None) -> None:
        await self._waiters.repeat(self, lambda: self.finish(timeout=0), timeout)

    async def drain_async(self, *, timeout: float | None = None) -> None:
        await self._waiters.repeat(self, lambda: self.drain(timeout=0), timeout)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        with contextlib.closing(self):
            if self._should_finish(kind):
                await self.finish_async()
