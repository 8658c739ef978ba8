"""Finding out what a model's to() would put on a GPU, without using any of that GPU's memory.

The model's own to() runs, and sets whatever attributes it sets. But each tensor that it moves stays in host memory,
in a storage of its own that is *staged*: the snapshot takes it as being on the GPU.
"""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from gpupool.torch import _memory, _slots

_CPU = torch.device("cpu")


def is_possible(value: object) -> bool:
    """Other kinds of tensor are packed as they are moved, and so are the weights of a recurrent layer."""
    walk = _slots.Walk(value)
    return all(_is_plain(slot.tensor) for slot in walk.slots) and not any(
        isinstance(module, torch.nn.RNNBase) for _, module in walk.modules
    )


def _is_plain(tensor: torch.Tensor) -> bool:
    is_strided = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return bool(type(tensor) in (torch.Tensor, torch.nn.Parameter) and is_strided)


class Staging(TorchFunctionMode):  # type: ignore[misc, unused-ignore]
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        #: By their identity, which they keep for as long as they are held.
        self.storages: dict[int, torch.UntypedStorage] = {}
        self._answers = {
            torch.Tensor.device.__get__: device,
            torch.Tensor.is_cuda.__get__: True,
            torch.Tensor.is_cpu.__get__: False,
        }

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in self._answers and self._is_staged(args[0]):
            return self._answers[function]
        if function is torch._C._nn._parse_to:  # a module's to() reads its arguments with it
            return function(*args, **kwargs)
        if function is torch.Tensor.to:
            return self._to(*args, **kwargs)
        if function is torch.Tensor.cpu:
            return self._to(args[0], _CPU, **kwargs)
        if function is torch.Tensor.type_as and len(args) == 2:
            return self._to(*args)
        # What is made on the GPU, or computed from what is there, is there too.
        if kwargs.get("device") is not None:
            is_there = self._is_ours(torch.device(kwargs["device"]))
            kwargs = kwargs | {"device": _CPU} if is_there else kwargs
        else:
            is_there = any(map(self._is_staged, tree_leaves((args, kwargs))))
        result = function(*args, **kwargs)
        return tree_map_only(torch.Tensor, self._stage, result) if is_there and _is_new(result, args) else result

    def _is_ours(self, device: torch.device) -> bool:
        return device.type == "cuda" and device.index in (None, self._device.index)

    def _is_staged(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and _is_plain(value) and value.untyped_storage()._cdata in self.storages

    def _stage(self, tensor: torch.Tensor) -> torch.Tensor:
        if _is_plain(tensor) and tensor.is_cpu:
            self.storages[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    def _to(self, tensor: torch.Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> torch.Tensor:
        device, dtype, _, layout = torch._C._nn._parse_to(*args, **kwargs)
        was_there = self._is_staged(tensor)
        # It may be given a tensor to go to, and a staged one reads as being on the host.
        is_there = was_there if device is None else self._is_ours(device) or any(map(self._is_staged, args))
        options = {} if layout is None else {"memory_format": layout}
        result = tensor.to(_CPU if is_there else device, dtype, copy=copy, **options)
        if result is tensor and is_there != was_there:
            result = _in_a_new_storage(tensor)
        return self._stage(result) if is_there else result


def _is_new(result: object, args: Any) -> bool:
    """host.copy_(staged) gives back a tensor that stays on the host."""
    return not (args and result is args[0])


def _in_a_new_storage(tensor: torch.Tensor) -> torch.Tensor:
    """As a move lays it out. It keeps the memory where it can, as that is often a mapped file and costs nothing."""
    extent = _memory.extent_of(tensor)
    is_dense = tensor.stride() == torch.empty_like(tensor, device="meta").stride()
    is_tracked = tensor.requires_grad and torch.is_grad_enabled()
    if extent is None or not is_dense or is_tracked or tensor.is_conj() or tensor.is_neg():
        return tensor.clone()
    storage = extent.storage[extent.start : extent.end]
    return torch.empty(0, dtype=tensor.dtype, device=_CPU).set_(storage, 0, tensor.shape, tensor.stride())
