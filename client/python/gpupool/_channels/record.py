"""Which of a program's objects become which fields of a record, and back.

A cell keeps an *entry* for each field. For an array that is its type, shape and address. For a scalar other than an
int64 or a float64 it is its type and its bytes. Any other entry is the value itself.
"""

import contextlib
import importlib
import struct
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from gpupool import _dtypes, _sources
from gpupool._errors import InvalidError
from gpupool._sources import Source

_SCALAR, _TEXT, _BYTES, _NONE = 2, 3, 4, 5  # gpupool_field_kind
_BOOL, _INT, _UNSIGNED, _FLOAT, _COMPLEX = (
    _dtypes.BY_NAME[name] for name in ("bool", "int64", "uint64", "float64", "complex128")
)


class Value(NamedTuple):
    kind: int
    dtype: _dtypes.DType
    data: bytes
    entry: object


def scalar(dtype: _dtypes.DType, data: bytes) -> Value:
    return Value(_SCALAR, dtype, data, (dtype, data))


def number_of(dtype: _dtypes.DType, data: bytes) -> Any:
    """Python's own types hold each of them exactly."""
    if dtype.format.startswith("Z"):
        return complex(*struct.unpack("2" + dtype.format[1], data))
    if dtype.format:
        return struct.unpack(dtype.format, data)[0]
    import numpy

    return float(numpy.frombuffer(data, getattr(importlib.import_module("ml_dtypes"), dtype.name))[0])


def _integer(value: int) -> Value:
    if not -(1 << 63) <= value < 1 << 64:
        raise InvalidError("the integer does not fit in 64 bits; send it as text")
    return scalar(_INT, struct.pack("q", value)) if value < 1 << 63 else scalar(_UNSIGNED, struct.pack("Q", value))


def _text(value: str) -> Value:
    try:
        return Value(_TEXT, _dtypes.BYTE, value.encode("utf-8", "surrogateescape"), value)
    except UnicodeEncodeError as error:
        raise InvalidError(f"the text is not Unicode: {error}") from None


def _part_of(value: Any) -> Value | Source:
    if isinstance(value, int):
        return scalar(_BOOL, bytes([value])) if isinstance(value, bool) else _integer(value)
    if isinstance(value, float):
        return scalar(_FLOAT, struct.pack("d", value))
    if isinstance(value, str):
        return _text(value)
    if isinstance(value, bytes):
        return Value(_BYTES, _dtypes.BYTE, value, value)
    if value is None:
        return Value(_NONE, _dtypes.BYTE, b"", None)
    if isinstance(value, complex):
        return scalar(_COMPLEX, struct.pack("2d", value.real, value.imag))
    if _sources.is_instance(value, "numpy", "generic"):
        return scalar(_dtypes.parse(value.dtype), value.tobytes())
    if not _sources.is_array(value) and not _has_only_numbers(value):
        raise InvalidError(
            f"a field is an array, a number, a str, bytes or None, which this {type(value).__name__} is not; "
            "give its parts fields of their own, or send it as text, for example with json.dumps()"
        )
    return _sources.describe(value)


def _has_only_numbers(value: object) -> bool:
    if isinstance(value, list | tuple):
        return not any(isinstance(each, str | bytes | Mapping | None) for each in value)
    with contextlib.suppress(TypeError):
        return memoryview(value) is not None  # type: ignore[arg-type]
    return False


def part_of(name: object, value: object) -> Value | Source:
    """What to write for a field. The error of a value that cannot be one names the field."""
    if not isinstance(name, str):
        raise TypeError(f"a field's name must be a str, not {type(name).__name__}")
    try:
        return _part_of(value)
    except InvalidError as error:
        raise InvalidError(f"field {name!r}: {error}") from None


class Message(NamedTuple):
    """What is to be copied into a cell."""

    own: Source | None
    fields: list[tuple[str, Value | Source]]

    @property
    def nbytes(self) -> int:
        parts = (self.own, *(part for _, part in self.fields))
        return sum(part.dtype.nbytes(part.shape) for part in parts if isinstance(part, Source))


def of_fields(items: Iterable[tuple[str, object]]) -> Message:
    return Message(None, [(name, part_of(name, value)) for name, value in items])


def of_sequence(items: list[Any] | tuple[Any, ...]) -> Message:
    """Numbers make one array, and so do host arrays of one type and shape. Anything else makes a field of each item."""
    layouts = {_layout_of(item) for item in items}
    if len(layouts) <= 1:
        try:
            return Message(_sources.describe(items), [])
        except InvalidError:
            if layouts == {None} and _has_only_numbers(items) and not any(map(_is_sequence, items)):
                raise
    return of_fields((str(place), item) for place, item in enumerate(items))


def _is_sequence(item: object) -> bool:
    return isinstance(item, list | tuple)


def _layout_of(item: Any) -> object:
    if not _sources.is_array(item):
        return None
    return str(getattr(item, "dtype", "")), tuple(getattr(item, "shape", ()))
