"""Users' arguments, as the extension takes them."""

import math
import operator
import re
from collections.abc import Iterable, Mapping
from typing import Any, SupportsIndex, TypeAlias

from gpupool import _core
from gpupool._errors import InvalidError

HOST = -1
MAX_DIMS = 16
_INT_MAX = 2**31 - 1

Shape: TypeAlias = tuple[int, ...]
ShapeLike: TypeAlias = SupportsIndex | Iterable[SupportsIndex]


def device_ordinal(device: object) -> int:
    """Takes "host", "cpu", "cuda:N", "cuda" for the current one, an ordinal, or a device of PyTorch or CuPy."""
    text = str(getattr(device, "id", device)).strip().lower()
    if text in ("host", "cpu", "cpu:0", "-1"):
        return HOST
    if text == "cuda":
        return _core.current_gpu()
    if match := re.fullmatch(r"(?:cuda:)?([0-9]{1,9})", text):
        return int(match[1])
    raise InvalidError(f"{device!r} is no device; give 'host', or 'cuda:0' and so on")


def device_name(ordinal: int) -> str:
    return "host" if ordinal == HOST else f"cuda:{ordinal}"


def milliseconds(seconds: float | None) -> int:
    """None, and anything above 24 days, is for good."""
    if isinstance(seconds, str):
        raise TypeError(f"{seconds!r} is text; give a number of seconds, or None for no limit")
    if seconds is None or seconds * 1000 > _INT_MAX:
        return -1
    if not seconds >= 0:
        raise InvalidError(f"{seconds} is no length of time; give seconds, or None for no limit")
    return math.ceil(seconds * 1000)


def spin_us(seconds: float | None) -> int:
    """For gpupool_channel_options, where 0 is the default and -1 is never. The most is 35 minutes."""
    if seconds is None:
        return 0
    if isinstance(seconds, bool | str):
        raise TypeError(f"spin is {seconds!r}; give a number of seconds, or None to have it adapt")
    if not seconds >= 0:
        raise InvalidError(f"spin is {seconds}; give a number of seconds, or None to have it adapt")
    return math.ceil(min(seconds * 1e6, _INT_MAX)) or -1


def stream_handle(stream: Any) -> int:
    """Takes a stream of PyTorch, CuPy or cuda.core, or a cudaStream_t as an integer. None gives the default stream."""
    if stream is None:
        return 0
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    return operator.index(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)))


def shape_of(given: ShapeLike) -> Shape:
    try:
        shape = tuple(map(operator.index, given)) if isinstance(given, Iterable) else (operator.index(given),)
    except TypeError:
        raise TypeError(f"a shape is an integer or a sequence of integers, not {given!r}") from None
    if len(shape) > MAX_DIMS:
        raise InvalidError(f"the shape has {len(shape)} dimensions; the limit is {MAX_DIMS}")
    for extent in shape:
        if not 0 <= extent < 1 << 63:
            raise InvalidError(f"the shape {shape} has an extent that is negative or too large")
    return shape


def count(name: str, value: int) -> int:
    if not 0 <= operator.index(value) <= _INT_MAX:
        raise InvalidError(f"{name} is {value}, which is negative or too large")
    return value


def size(name: str, value: int) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}; give a whole number of bytes")
    if not 0 <= (nbytes := operator.index(value)) < 1 << 63:
        raise InvalidError(f"{name} is {value}, which is negative or too large")
    return nbytes


def text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a str, not {type(value).__name__}")
    return value


def text_or_none(what: str, value: object) -> str | None:
    return None if value is None else text(what, value)


def choice(name: str, value: str, values: Mapping[str, int]) -> int:
    found = values.get(str(value).strip().lower())
    if found is None:
        raise InvalidError(f"{name} is {value!r}; give one of {', '.join(values)}")
    return found


def group_name(group: str | int | None) -> str | None:
    return None if group is None else str(group)
