"""Sending PyTorch's views of gpupool's memory.

Every kind of tensor is pickled by way of its storage, so it is the storage that travels as a reference. PyTorch's own
way would move a host storage into shared memory of its own, which takes all the sender's views of it out of the pool.
"""

import types
from typing import Any

from gpupool import _core, _sources
from gpupool._arguments import HOST
from gpupool._array import Array
from gpupool._queues import places
from gpupool._queues.message import Message

# A storage that has to be copied goes in full, so that the item's views of it stay views of one storage. But one row
# must not cost a copy of a whole data set: above this size, a storage this many times a view's size is cut down to it.
_ALWAYS_IN_FULL = 1 << 20
_MOST_WASTE = 16


def _locate(storage: Any) -> places.Place | None:
    device = storage.device
    if device.type not in ("cpu", "cuda") or not storage.nbytes():
        return None
    return places.locate(HOST if device.type == "cpu" else device.index, storage.data_ptr())


def reduce_storage(message: Message, storage: Any) -> Any:
    import torch

    if not (place := _locate(storage)):
        return NotImplemented
    address, size = storage.data_ptr(), storage.nbytes()

    def fill(buffer: Array) -> None:
        buffer.write(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))

    if reference := message.refer(place, address, size) or message.copy(place, size, fill):
        return _rebuild_storage, (reference,)
    message.finish_work(place)
    data = bytearray(size)
    _core.copy(place.context, place.device, False, torch.frombuffer(data, dtype=torch.uint8).data_ptr(), address, size)
    return _rebuild_storage_by_value, (data, storage.device)


def _rebuild_storage(raw: Array) -> Any:
    return raw.torch().untyped_storage()


def _rebuild_storage_by_value(data: bytearray, device: Any) -> Any:
    import torch

    return torch.frombuffer(data, dtype=torch.uint8).to(device, copy=True).untyped_storage()


def reduce_tensor(message: Message, tensor: Any) -> Any:
    """For the two types that PyTorch has a reducer for. On a GPU, that would ask CUDA for a handle of the storage."""
    import torch

    if (tensor.requires_grad and not tensor.is_leaf) or tensor.is_quantized or tensor.is_mkldnn:
        return NotImplemented  # PyTorch refuses the first, and its way with the others leads to reduce_storage()
    if tensor.is_nested or tensor.layout is not torch.strided:
        return _reduce_composite(tensor)
    storage, offset = tensor.untyped_storage(), tensor.storage_offset()
    if not (place := _locate(storage)):
        return NotImplemented
    torch.utils.hooks.warn_if_has_hooks(tensor)  # type: ignore[no-untyped-call, unused-ignore]

    address, size, itemsize = storage.data_ptr(), storage.nbytes(), tensor.element_size()
    count = 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    used = count * itemsize if tensor.numel() else 0
    is_small_part = size > max(_ALWAYS_IN_FULL, _MOST_WASTE * used) and address not in message.storages
    if is_small_part and not message.refer(place, address, size):
        start = offset * itemsize if used else 0
        storage, offset = storage[start : start + max(used, 1)], 0
    else:
        message.storages.add(address)
    layout = tensor.dtype, offset, tuple(tensor.shape), tensor.stride()
    return _rebuild_tensor, (type(tensor), storage, *layout, tensor.requires_grad, tensor.is_conj(), tensor.is_neg())


def _rebuild_tensor(
    kind: type, storage: Any, dtype: Any, offset: int, shape: Any, strides: Any, trains: bool, conj: bool, neg: bool
) -> Any:
    import torch

    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)
    tensor = tensor.conj() if conj else tensor
    tensor = torch._neg_view(tensor) if neg else tensor
    return torch.nn.Parameter(tensor, trains) if kind is torch.nn.Parameter else tensor.requires_grad_(trains)


def _reduce_composite(tensor: Any) -> Any:
    """A sparse or nested tensor consists of strided ones, which are pickled one by one."""
    import torch

    parts: tuple[Any, ...]
    if tensor.is_nested:
        tables = tensor._nested_tensor_size(), tensor._nested_tensor_strides(), tensor._nested_tensor_storage_offsets()
        parts = (tensor.values(), *tables)
    else:
        parts = _sources.sparse_parts(tensor)
    if not any(_locate(part.untyped_storage()) for part in parts):
        return NotImplemented
    if tensor.is_nested:
        return _rebuild_nested, parts
    is_coalesced = tensor.layout is torch.sparse_coo and tensor.is_coalesced()
    return _rebuild_sparse, (tensor.layout, parts, tuple(tensor.shape), is_coalesced)


def _rebuild_nested(*parts: Any) -> Any:
    import torch

    return torch._nested_view_from_buffer_copy(*parts)


def _rebuild_sparse(layout: Any, parts: tuple[Any, ...], shape: Any, is_coalesced: bool) -> Any:
    import torch

    if layout is torch.sparse_coo:
        return torch.sparse_coo_tensor(parts[0], parts[1], shape, is_coalesced=is_coalesced)
    return torch.sparse_compressed_tensor(parts[0], parts[1], parts[2], shape, layout=layout)


def reduce_method(message: Message, method: Any) -> Any:
    """torchao binds a partial function to each module that it quantises. multiprocessing would ask for its name."""
    if hasattr(method.__func__, "__name__") or not _sources.is_instance(method.__self__, "torch.nn", "Module"):
        return NotImplemented
    return _bind, (method.__func__, method.__self__)


def _bind(function: Any, module: object) -> object:
    return types.MethodType(function, module)
