"""Which of a program's objects become which fields of a record, and back.

The extension has an *entry* for each field. For an array that is its type, shape and address. For None, a bool, an
int64, a float64, text or bytes it is the value itself, and for any other scalar its type and its bytes.
"""

import importlib
import numbers
import struct
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from gpupool import _dtypes, _sources
from gpupool._errors import InvalidError
from gpupool._sources import Source

#: What is to be copied into a cell: its own array, and for each field an array's Source or a value's entry.
Message: TypeAlias = tuple[Source | None, dict[str, object]]

#: The key of a cell's own array. No field can have this name.
OWN_ARRAY = ""
#: A field without a value. It says that the others are the items of a tuple or list, whatever their names are, and
#: that the cell's own array only repeats them. A program does not see it.
ITEMS = "gpupool.items"

_MAX_FIELDS = 256
_VALUES = frozenset({float, str, bytes, bool, type(None)})


def number_of(dtype: _dtypes.DType, data: bytes) -> Any:
    """Python's own types hold each of them exactly."""
    if dtype.format.startswith("Z"):
        return complex(*struct.unpack("2" + dtype.format[1], data))
    if dtype.format:
        return struct.unpack(dtype.format, data)[0]
    import numpy

    return float(numpy.frombuffer(data, getattr(importlib.import_module("ml_dtypes"), dtype.name))[0])


def _part_of(value: Any) -> object:
    if isinstance(value, int):
        if not -(1 << 63) <= value < 1 << 64:
            raise InvalidError("the integer does not fit in 64 bits; send it as text")
        return value if value < 1 << 63 else (_dtypes.BY_NAME["uint64"], struct.pack("Q", value))
    if _sources.is_array(value):
        return _sources.describe(value)
    if _sources.is_instance(value, "numpy", "generic") and value.dtype.kind not in "SU":
        return _dtypes.parse(value.dtype), value.tobytes()
    if isinstance(value, float | str | bytes):
        return value
    if isinstance(value, complex):
        return _dtypes.BY_NAME["complex128"], struct.pack("2d", value.real, value.imag)
    if not _has_only_numbers(value):
        raise InvalidError(
            f"a field is an array, a number, a str, bytes or None, which this {type(value).__name__} is not; "
            "give its parts fields of their own, or send it as text, for example with json.dumps()"
        )
    return _sources.describe(value)


def _has_only_numbers(value: object) -> bool:
    return isinstance(value, list | tuple) and not any(isinstance(each, str | bytes | Mapping | None) for each in value)


def part_of(name: object, value: object) -> object:
    """A Source or an entry. The error of a value that cannot be one names the field."""
    if not isinstance(name, str):
        raise TypeError(f"a field's name must be a str, not {type(name).__name__}")
    if name == ITEMS:
        raise InvalidError(f"the name {ITEMS!r} is gpupool's own; give the field another")
    try:
        return value if type(value) in _VALUES else _part_of(value)
    except InvalidError as error:
        raise InvalidError(f"field {name!r}: {error}") from None


def of_fields(items: Iterable[tuple[str, object]]) -> Message:
    fields = {name: part_of(name, value) for name, value in items}
    if OWN_ARRAY not in fields:
        return None, fields
    if not isinstance(own := fields.pop(OWN_ARRAY), Source):
        raise InvalidError("the name '' is for the cell's own array; a field's name has 1 to 255 bytes")
    return own, fields


def of_sequence(items: list[Any] | tuple[Any, ...]) -> Message:
    """Numbers make one array, and so do host arrays of one type and shape. Anything else makes a field of each item.

    One array has one type and no names. Numbers that would lose theirs in it are sent as fields too.
    """
    names = getattr(type(items), "__match_args__", ())
    is_named = bool(names) and len(names) == len(items)
    are_numbers = all(map(_is_number, items))
    fits_record = len(items) < _MAX_FIELDS
    own = None
    if are_numbers or (not is_named and _are_rows(items)):
        try:
            own = _sources.describe(items)
        except InvalidError:
            if are_numbers and not fits_record:
                raise
    if own is not None and not (are_numbers and fits_record and (is_named or len(set(map(type, items))) > 1)):
        return own, {}
    _, fields = of_fields(zip(names if is_named else map(str, range(len(items))), items, strict=True))
    return own, (fields | {ITEMS: None} if is_named or own is not None else fields)


def _is_number(item: object) -> bool:
    return isinstance(item, int | float | numbers.Number) or _sources.is_instance(item, "numpy", "bool_")


def _are_rows(items: list[Any] | tuple[Any, ...]) -> bool:
    """Whether they are alike. In a tuple, each must also come out of their array as it would arrive by itself."""
    if len(layouts := set(map(_layout_of, items))) > 1:
        return False
    if isinstance(items, list):
        return True
    if layouts != {None}:
        return getattr(items[0], "shape", None) != ()  # the items of one dimension are numbers
    try:
        return len({_sources.describe(item).dtype for item in items}) == 1
    except InvalidError:
        return False


def _layout_of(item: Any) -> object:
    if not _sources.is_array(item):
        return None
    return str(getattr(item, "dtype", "")), tuple(getattr(item, "shape", ()))
