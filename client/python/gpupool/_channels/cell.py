"""A cell as the program sees it. The extension acquires, sends and receives it."""

import operator
from collections.abc import Iterator
from typing import Any, SupportsIndex

from gpupool import _core, _dtypes, _sources
from gpupool._arguments import ShapeLike, shape_of, stream_handle, text
from gpupool._array import Array
from gpupool._channels import record
from gpupool._errors import InvalidError, LimitError
from gpupool._sources import Source

_MAX_META = 120


class Cell(_core.Cell, Array):
    """One message on a channel: an array, a record of fields, or an array with fields.

    A producer's is writable until it is sent, which the end of a `with` block does unless it raises or has called
    discard(). A consumer's is read-only, and goes back to its producer when it is closed and every view of it is gone.
    A queue's is done after close(), a `with` block that does not raise, or once the program has let go of it and asks
    for another. Otherwise it is requeued.

    `cell[name]` is a field: an Array in the cell, or a number, str, bytes or None. `cell[0]` is an item of the tuple or
    list that was sent. Iterating gives what it would for the dict, tuple or list that was sent. The cell's own array,
    if it has one, goes by the name "", so that `dict(cell)` and `{**cell}` lose nothing.
    """

    # ---- Endings ----

    def send(self, *, stream: object = None) -> None:
        """Sends a producer's cell, and closes it. Views of it must not be written to any more.

        With a stream this returns at once, and consumers see the cell when the work on that stream has finished.
        Without, a GPU cell first waits for every stream.
        """
        if self._readonly:
            raise InvalidError("a received cell cannot be sent; give it to Producer.send(), which copies it")
        self._send(None if stream is None else stream_handle(stream))

    def discard(self) -> None:
        """Gives a producer's cell back unsent, and closes it. Views of it must not be written to any more.

        A GPU cell first waits for every stream. It does nothing to a cell that is closed already.
        """
        if self._readonly:
            raise InvalidError("only an acquired cell can be discarded; close() or requeue() a received one")
        if self._held is not None:
            self._discard()

    def requeue(self) -> None:
        """Closes a received cell that could not be processed.

        Once every view of it is gone, a queue delivers it again, or drops it if that was its third delivery.
        """
        if not self._readonly:
            raise InvalidError("only a received cell can be requeued; discard() gives an acquired one back unsent")
        if self._handle and self._job:
            self._job.end(failed=True)
        self.close()

    def close(self) -> None:
        if self._job:
            self._job.end(failed=False)
        _core.let_go(self)

    def _end_block(self, has_raised: bool) -> None:
        if self._job:
            self._job.end(failed=has_raised)
        if self._held is not None:
            self.close()

    # ---- The cell's own array ----

    def _owner(self) -> _core.Handle:
        owner = super()._owner()
        if self._is_absent:
            remedy = "use cell[name]" if self._readonly else "add() one as a field, or give acquire() a shape"
            raise InvalidError(f"{self!r} has no array of its own; {remedy}")
        return owner

    def _whole(self) -> Array:
        if self._entries and (self._is_absent or record.ITEMS not in self._entries):
            raise InvalidError(f"{self!r} would lose its fields; give one of them, or dict() of it")
        return self.view()

    def __repr__(self) -> str:
        names = f"fields {self._names()}"
        if self._is_absent:
            return f"<gpupool.Cell of {names} on {self.device}{' closed' if self.closed else ''}>"
        return f"{super().__repr__()[:-1]} with {names}>" if self._entries else super().__repr__()

    # ---- Reading fields ----

    def _look_up(self, key: str | SupportsIndex) -> Any:
        """For `cell[key]`, which itself gives only the arrays and the plain values of an open cell."""
        if not isinstance(key, str):
            return self._item(self._place_of(key))
        if key == record.OWN_ARRAY and not self._is_absent:
            return self.view()
        if key not in self._entries:
            _ = self._readonly or self._handle
            raise KeyError(f"{self!r} has no field {key!r}")
        entry = self._entries[key]
        if type(entry) is not tuple:
            return entry
        if len(entry) == 2:
            return record.number_of(*entry)
        dtype, shape, address = entry
        return Array(super()._owner(), address, self._device, dtype, shape, self._readonly)

    def _names(self) -> list[str]:
        return [name for name in self._entries if name != record.ITEMS]

    def _is_sequence(self) -> bool:
        if self._entries:
            return record.ITEMS in self._entries or all(name == str(place) for place, name in enumerate(self._entries))
        return not self._is_absent and bool(self._shape)

    def _length(self) -> int:
        if not self._is_sequence():
            raise TypeError(f"{self!r} was not sent as a tuple or a list, so it has no numbered items")
        return len(self._names()) if self._entries else self._shape[0]

    def _place_of(self, key: SupportsIndex) -> int:
        if not isinstance(key, SupportsIndex):
            raise TypeError(f"{key!r} is no field's name or item's number; slice the cell's numpy() or torch()")
        place, length = operator.index(key), self._length()
        if not -length <= place < length:
            raise IndexError(f"{self!r} has no item {place}")
        return place % length

    def _item(self, place: int) -> Any:
        """Numbers or arrays of one type and shape are stacked, which their consumer need not know."""
        if self._entries:
            return self[self._names()[place]]
        item = self.view(None, self._shape[1:], offset=place * self._dtype.nbytes(self._shape[1:]))
        is_number = self._readonly and not item.shape and self._dtype.bits >= 8
        return record.number_of(self._dtype, bytes(item.read())) if is_number else item

    def __iter__(self) -> Iterator[Any]:
        if self._is_sequence() or not (self._entries or self._is_absent):
            return map(self._item, range(self._length()))
        return iter(self.keys())

    def __contains__(self, name: object) -> bool:
        if name != record.OWN_ARRAY:
            return name in self._entries and name != record.ITEMS
        if record.ITEMS in self._entries:
            return False
        # A record with no fields arrives as an array of no bytes.
        return not self._is_absent and (self._shape != (0,) or self._dtype is not _dtypes.BYTE or bool(self._entries))

    def keys(self) -> list[str]:
        """The names of the fields, after "" if the cell has an array of its own."""
        return [record.OWN_ARRAY, *self._names()] if record.OWN_ARRAY in self else self._names()

    def values(self) -> list[Any]:
        return [self[name] for name in self.keys()]

    def items(self) -> list[tuple[str, Any]]:
        return [(name, self[name]) for name in self.keys()]

    def get(self, name: str, default: object = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def _as_message(self) -> record.Message:
        """For sending it on, with the types of its scalars as they are."""
        fields = {
            name: _sources.describe(self[name]) if type(entry) is tuple and len(entry) == 3 else entry
            for name, entry in self._entries.items()
        }
        return None if self._is_absent else _sources.describe(self.view()), fields

    def _meta_to_send(self) -> bytes:
        """A cell that nobody has described has more, but only zeros beyond what its producer wrote."""
        meta = bytes(self.meta)
        if any(meta[_MAX_META:]):
            raise LimitError(
                f"{self!r} has {len(meta.rstrip(bytes(1)))} bytes of meta, and only {_MAX_META} can be sent on; "
                "give send() the part to keep as meta="
            )
        return meta[:_MAX_META]

    # ---- Writing fields ----

    def _check_writable(self) -> None:
        if self._readonly:
            raise InvalidError("a received cell is read-only; send {**cell, name: value} to pass it on with more")

    def add(self, name: str, shape: ShapeLike, dtype: object = "uint8") -> Array:
        """Gives a producer's cell an array field, to fill in place. It has the cell's old contents."""
        self._check_writable()
        return self._add_array(text("a field's name", name), _dtypes.parse(dtype), shape_of(shape))

    def __setitem__(self, name: str, value: object) -> None:
        """Copies a value or an array into a field. An array that the cell has already keeps its shape and type."""
        self._check_writable()
        part = record.part_of(name, value)
        if not isinstance(part, Source):
            self._set_value(name, part)
        elif name in self and isinstance(existing := self[name], Array):
            existing._write(part)
        else:
            self._add_array(name, part.dtype, part.shape)._copy_in(part)

    def _fill(self, message: record.Message, meta: bytes) -> None:
        own, fields = message
        if own is not None:
            self._copy_in(own)
        for name, part in fields.items():
            if isinstance(part, Source):
                self._add_array(name, part.dtype, part.shape)._copy_in(part)
            else:
                self._set_value(name, part)
        self.meta = meta
