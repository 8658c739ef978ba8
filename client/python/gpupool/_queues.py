"""Pooled arrays on multiprocessing's queues and pipes: a ticket travels, and the daemon holds the memory meanwhile.

multiprocessing picks a reducer by type, so ours stands in front of each framework's own, and passes on every array that
is not in gpupool's memory. It is put there when a framework first gets such memory.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from gpupool import _core, _handles

Reducer = Callable[[Any], Any]

_watched: set[str] = set()
_FRAMEWORKS = ("gpupool", "numpy", "torch", "cupy")


def watch_frameworks() -> None:
    for name in _FRAMEWORKS:
        if name not in _watched and name in sys.modules:
            _watched.add(name)
            _register(name)


def _register(framework: str) -> None:
    from multiprocessing.reduction import ForkingPickler

    module = sys.modules[framework]
    reducers = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
    if framework == "gpupool":
        kinds = [module.Array, module.Buffer, module.Block, module.Cell]
    else:
        kinds = [module.Tensor if framework == "torch" else module.ndarray]
    if framework == "torch":
        kinds.append(module.nn.Parameter)
    for kind in kinds:
        ForkingPickler.register(kind, functools.partial(_reduce, framework, reducers.get(kind, kind.__reduce__)))


class Layout(NamedTuple):
    """Where an array lies in its allocation, in bytes, and what it needs besides to be made again."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any
    traits: tuple[bool, ...]


def _layout(framework: str, array: Any) -> Layout | None:
    """The offset is an address here. None if the array is not plain memory."""
    if framework == "gpupool":
        return Layout(array.view().address, array.shape, (), array.dtype, ())
    if framework == "numpy":
        return Layout(array.ctypes.data, array.shape, array.strides, array.dtype, (array.flags.writeable,))
    if framework == "cupy":
        return Layout(array.data.ptr, array.shape, array.strides, array.dtype, ())
    torch = sys.modules["torch"]
    if array.layout is not torch.strided or array.is_nested or not (array.is_cpu or array.is_cuda):
        return None
    strides = tuple(stride * array.element_size() for stride in array.stride())
    traits = (isinstance(array, torch.nn.Parameter), array.requires_grad, array.is_conj(), array.is_neg())
    return Layout(array.data_ptr(), tuple(array.shape), strides, array.dtype, traits)


def _reduce(framework: str, default: Reducer, array: Any) -> Any:
    layout = _layout(framework, array)
    if layout is None:
        return default(array)
    for context, session in _handles.sessions.items():
        if found := _core.find(context, layout.offset):
            return _reduce_pooled(framework, array, layout, context, session, found)
    if framework == "gpupool":  # empty, or a forked child's inheritance
        settings = dict(_handles.sessions.items())[array._context()].settings
        return _rebuild_copy, (settings, array.read(), array.dtype, array.shape, array.device)
    return default(array)


def _reduce_pooled(
    framework: str,
    array: Any,
    layout: Layout,
    context: _core.Handle,
    session: _handles.Session,
    found: tuple[int, int, int],
) -> Any:
    from gpupool import _buffer, _errors

    base, _, device = found
    hold = session.settings.queue_hold_ms
    _core.finish_device(context, device)
    if not session.for_hooks:
        try:
            ticket = _core.share(context, base, 0, hold)
            return _rebuild, (framework, session.settings, ticket, layout._replace(offset=layout.offset - base))
        except _errors.InvalidError:
            pass

    # Blocks, cells and a framework's segments have no tickets, so a pooled copy goes in their place.
    copy = _buffer.copy_of(context, device, array)
    plain = (*layout.traits[:2], False, False) if framework == "torch" else layout.traits
    layout = layout._replace(offset=0, strides=_row_major(copy.nbytes, layout.shape), traits=plain)
    if not copy.nbytes:
        copy = _buffer.copy_of(context, device, b"\0")
    return _rebuild, (framework, session.settings, _core.share(context, copy.address, 0, hold), layout)


def _row_major(nbytes: int, shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = []
    for extent in shape:
        nbytes //= extent or 1
        strides.append(nbytes)
    return tuple(strides)


_receiving: dict[str, _core.Handle] = {}


def _context_for(settings: _handles.Settings) -> _core.Handle:
    """One connection to each daemon serves all that this process receives, and keeps its mappings warm."""
    context = _receiving.get(settings.socket)
    if context is None or context.forked:
        context = _receiving[settings.socket] = _handles.open_session(settings._replace(label=None))
    return context


def receiving_context(socket: str) -> _core.Handle | None:
    return _receiving.get(socket)


def forget_daemon(socket: str) -> None:
    _receiving.pop(socket, None)


def _rebuild_copy(settings: _handles.Settings, data: bytearray, dtype: str, shape: tuple[int, ...], device: str) -> Any:
    from gpupool import _arguments, _buffer, _dtypes

    buffer = _buffer.allocate(_context_for(settings), _arguments.device_ordinal(device), _dtypes.parse(dtype), shape)
    buffer.write(data)
    return buffer


def _rebuild(framework: str, settings: _handles.Settings, ticket: str, layout: Layout) -> Any:
    from gpupool import _buffer, _dtypes

    context = _context_for(settings)
    if framework == "gpupool" and layout.offset == 0:
        return _buffer.open_ticket(context, ticket, _dtypes.parse(layout.dtype), layout.shape)
    whole = _buffer.open_ticket(context, ticket, _dtypes.BYTE, None)
    if framework == "gpupool":
        return whole.view(layout.dtype, layout.shape, offset=layout.offset)
    return {"numpy": _rebuild_numpy, "torch": _rebuild_torch, "cupy": _rebuild_cupy}[framework](whole, layout)


def _rebuild_numpy(whole: Any, layout: Layout) -> Any:
    import numpy

    array = numpy.ndarray(layout.shape, layout.dtype, whole, layout.offset, layout.strides)
    array.flags.writeable = layout.traits[0]
    return array


def _rebuild_cupy(whole: Any, layout: Layout) -> Any:
    import cupy

    return cupy.ndarray(layout.shape, layout.dtype, whole.cupy().data + layout.offset, layout.strides)


def _rebuild_torch(whole: Any, layout: Layout) -> Any:
    import torch

    is_parameter, requires_grad, is_conj, is_neg = layout.traits
    size = layout.dtype.itemsize
    elements = whole.view(shape=(whole.nbytes - layout.offset) // size * size, offset=layout.offset)
    tensor = elements.torch().view(layout.dtype).as_strided(layout.shape, [stride // size for stride in layout.strides])
    tensor = tensor.conj() if is_conj else tensor
    tensor = torch._neg_view(tensor) if is_neg else tensor
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)
