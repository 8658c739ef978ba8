"""The memory that a tensor is a view of."""

import ctypes
from collections.abc import Iterator
from typing import NamedTuple

import torch

from gpupool import _sources
from gpupool._arguments import HOST
from gpupool._array import Array
from gpupool.torch import _slots


class Extent(NamedTuple):
    """From a tensor's first byte to its last, counted from the start of its storage."""

    storage: torch.UntypedStorage
    start: int
    end: int

    @property
    def device(self) -> int:
        return ordinal_of(self.storage.device)

    @property
    def address(self) -> int:
        return int(self.storage.data_ptr()) + self.start


def ordinal_of(device: torch.device) -> int:
    return HOST if device.type == "cpu" else int(device.index)


def torch_device(ordinal: int) -> torch.device:
    return torch.device("cpu") if ordinal == HOST else torch.device("cuda", ordinal)


def extent_of(tensor: torch.Tensor) -> Extent | None:
    """None unless its elements lie in a storage of its own, on the host or a GPU."""
    with torch._C.DisableTorchFunctionSubclass():
        if tensor.layout is not torch.strided or tensor.is_nested or not (tensor.is_cpu or tensor.is_cuda):
            return None
        try:
            storage = tensor.untyped_storage()
            if not storage.data_ptr() or not tensor.numel():
                return None
        except RuntimeError:  # a wrapper of other tensors
            return None
        start = int(tensor.storage_offset()) * tensor.element_size()
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return Extent(storage, start, start + (last + 1) * tensor.element_size())


def bytes_of(storage: torch.UntypedStorage) -> bytes:
    """Of a storage on the host. bytes() would ask for them one by one."""
    return bytes((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))


def flat_bytes(array: Array) -> torch.Tensor:
    return array.view("uint8", array.nbytes).torch()


def parts(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The tensors that hold its bytes: itself, or for a sparse or quantised one its indices, values and scales."""
    if sparse := _sources.sparse_parts(tensor):
        yield from sparse
        return
    inner = [each for each in _slots.inner_tensors(tensor) if each is not tensor]
    if not inner or extent_of(tensor):
        yield tensor
    for each in inner:
        yield from parts(each)
