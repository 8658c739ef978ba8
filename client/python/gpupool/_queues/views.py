"""Sending NumPy's and CuPy's views of gpupool's memory. By value, they travel in their framework's own way."""

import functools
import pickle
from typing import Any, NamedTuple

from gpupool._arguments import HOST
from gpupool._array import Array
from gpupool._queues import places
from gpupool._queues.message import Message


def _extent(array: Any) -> tuple[int, int]:
    """How far below the first element its lowest byte lies, and how many bytes there are up to its highest."""
    reaches = [stride * (length - 1) for length, stride in zip(array.shape, array.strides, strict=True)]
    return -sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + array.itemsize


def _may_overlap_itself(array: Any) -> bool:
    """As a broadcast does. Without gpupool each element would arrive as one of its own."""
    covered = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < covered:
            return True
        covered += stride * (length - 1)
    return False


class _Arrival(NamedTuple):
    in_native_order: bool
    writeable: bool


@functools.lru_cache(maxsize=256)
def _plain_arrival(dtype: Any, contiguous: bool, writeable: bool) -> _Arrival:
    """What pickling does to such an array depends on the versions of Python and NumPy, so this tries it."""
    import numpy

    sample = numpy.zeros(3, dtype)[:: 1 if contiguous else 2]
    sample.flags.writeable = writeable
    arrived = pickle.loads(pickle.dumps(sample))
    return _Arrival(arrived.dtype != dtype, arrived.flags.writeable)


def reduce_numpy(message: Message, array: Any) -> Any:
    import numpy

    owner = array if array.base is None else array.base
    if (type(owner) is numpy.ndarray and owner.flags.owndata) or not array.nbytes or array.dtype.hasobject:
        return NotImplemented
    address = array.ctypes.data
    if not (place := places.locate(HOST, address)):
        return NotImplemented

    plain = _plain_arrival(array.dtype, array.flags.forc, array.flags.writeable)
    # The receiver's mapping of a bundle is private. Through any other, it would write to what the sender has protected.
    unprotects = plain.writeable and not array.flags.writeable and not place.mapping
    if not (unprotects or plain.in_native_order or _may_overlap_itself(array)):
        below, size = _extent(array)
        if same := message.refer(place, address - below, size):
            return _rebuild_numpy, (same, array.shape, array.dtype, below, array.strides, None, plain.writeable)

    dtype = array.dtype.newbyteorder("=") if plain.in_native_order else array.dtype
    order: Any = "F" if array.flags.fnc else "C"

    def fill(buffer: Array) -> None:
        numpy.ndarray(array.shape, dtype, buffer.numpy(), order=order)[...] = array

    if copy := message.copy(place, array.nbytes, fill):
        return _rebuild_numpy, (copy, array.shape, dtype, 0, None, order, plain.writeable)
    return NotImplemented


def _rebuild_numpy(raw: Array, shape: Any, dtype: Any, offset: int, strides: Any, order: Any, writeable: bool) -> Any:
    import numpy

    raw._readonly = False
    array = numpy.ndarray(shape, dtype, raw, offset, strides, order)  # type: ignore[arg-type, unused-ignore]
    array.flags.writeable = writeable
    return array


def reduce_cupy(message: Message, array: Any) -> Any:
    if not array.nbytes or not (place := places.locate(array.device.id, array.data.ptr)):
        return NotImplemented
    message.keep_in_place(place)
    below, size = _extent(array)
    if not _may_overlap_itself(array) and (same := message.refer(place, array.data.ptr - below, size)):
        return _rebuild_cupy, (same, array.shape, array.dtype, below, array.strides)

    def fill(buffer: Array) -> None:
        with array.device:
            buffer.write(array.ravel().view("uint8"))

    if copy := message.copy(place, array.nbytes, fill):
        return _rebuild_cupy, (copy, array.shape, array.dtype, 0, None)
    message.finish_work(place)
    return NotImplemented


def _rebuild_cupy(raw: Array, shape: Any, dtype: Any, offset: int, strides: Any) -> Any:
    import cupy

    return cupy.ndarray(shape, dtype, raw.cupy().data + offset, strides)
