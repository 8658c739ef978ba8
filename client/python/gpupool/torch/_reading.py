"""Reading a bundle's bytes while a model is built on it, be it awake or asleep.

Making a tensor or a view touches no memory: DLPack names the device, so PyTorch does not even ask the driver about the
address. But private weights are copied, and a model's own code may compute from its weights as it is set up.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gpupool import _core, _dtypes, _handles, _mappings
from gpupool._arguments import HOST
from gpupool._array import Array
from gpupool._bundle import Bundle
from gpupool._draft import NO_LOAD
from gpupool._errors import AsleepError
from gpupool.torch import _memory

# They read no element, though their schemas do not say that they are views.
_ONLY_ADDRESSES = ("_unsafe_view", "is_set_to", "_has_compatible_shallow_copy_type", "set_", "empty_like", "new_empty")


@contextlib.contextmanager
def readable(bundle: Bundle) -> Iterator[None]:
    """In this block, PyTorch's operators may read the bundle's tensors. It wakes nothing."""
    if bundle._device == HOST:
        yield
        return
    # A signal can end this wait for earlier work. PyTorch's below is then for the block's own, which must finish.
    if not torch.cuda.current_stream(bundle._device).query():
        _core.finish_device(bundle._handle, bundle._device)
    keeper: contextlib.AbstractContextManager[object]
    try:
        keeper = _mappings.InPlace([bundle._handle])
    except AsleepError:
        keeper = _FromElsewhere(bundle)
    with keeper:
        try:
            yield
        finally:
            torch.cuda.current_stream(bundle._device).synchronize()


class _FromElsewhere(TorchDispatchMode):  # type: ignore[misc, unused-ignore]
    """Gives each operator a copy in place of a sleeping tensor, from wherever the daemon has the bundle now."""

    def __init__(self, bundle: Bundle) -> None:
        super().__init__()
        self._bundle = bundle
        self._base, self._size, _ = _core.bundle_memory(bundle._handle)
        self._source: Array | None = None

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        if self._source is not None:
            self._source.close()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a wrapper runs operators on the tensors inside it, and those come here
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if operator.overloadpacket.__name__ in _ONLY_ADDRESSES or not any(map(self._extent_if_asleep, tensors)):
            return operator(*args, **kwargs)
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            # In inference mode, to() and reshape() come here whole. They count as views, but may copy.
            with _again(self):
                result = operator.decompose(*args, **kwargs)
            return operator(*args, **kwargs) if result is NotImplemented else result
        args, kwargs = tree_map_only(torch.Tensor, self._stand_in, (args, kwargs))
        return operator(*args, **kwargs)

    def _extent_if_asleep(self, tensor: torch.Tensor) -> _memory.Extent | None:
        extent = _memory.extent_of(tensor)
        return extent if extent and 0 <= extent.address - self._base < self._size else None

    def _stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        if not (extent := self._extent_if_asleep(tensor)):
            return tensor
        raw = self._bytes(extent.address, extent.end - extent.start).to(tensor.device, copy=True)
        copy = raw.view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
        copy = copy.conj() if tensor.is_conj() else copy
        return torch._neg_view(copy) if tensor.is_neg() else copy

    def _bytes(self, address: int, size: int) -> torch.Tensor:
        """From the host copy, or from another mapping of the GPU's if the bundle is there."""
        if self._source is None:
            bundle, options = self._bundle, (NO_LOAD, 0, None, None, 0)
            handle = _core.bundle_open(_handles.context_of(bundle._handle), bundle._full_name, options, 0, bundle._id)
            base, whole, device = _core.bundle_memory(handle)
            self._source = Array(handle, base, device, _dtypes.BYTE, (whole,), True)
        return self._source.view(shape=size, offset=address - self._base).torch()


@contextlib.contextmanager
def _again(mode: TorchDispatchMode) -> Iterator[None]:
    """PyTorch turns a mode off while it handles an operator."""
    TorchDispatchMode.__enter__(mode)
    try:
        yield
    finally:
        TorchDispatchMode.__exit__(mode, None, None, None)
