"""Pickles any object with references in place of its tensors' bytes.

PyTorch's own pickling is not enough. It turns a subclass of Parameter into a plain one, drops hooks and gradients, and
refuses parametrized modules. Models also hold lambdas and locks, which pickle refuses.
"""

import copyreg
import functools
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Container
from typing import IO, Any, NamedTuple

import cloudpickle
import torch

from gpupool._arguments import HOST
from gpupool._errors import InvalidError
from gpupool.torch import _memory, _rebuild, _slots, _stamps
from gpupool.torch._memory import Extent

_STANDARD_REDUCERS = (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)
_MODULE_FIELDS = _slots.MODULE_FIELDS | {"_compiled_call_impl"}
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}
_CACHED_FUNCTION = type(functools.lru_cache(len))
_FUNCTION_FIELDS = (*functools.WRAPPER_ASSIGNMENTS, "__defaults__", "__kwdefaults__", "__dict__")


class Reference(NamedTuple):
    """Stands in the pickle for something that each worker looks up. `extent` is an index into Pickler.extents."""

    what: str  # "storage", or "origin" as in _rebuild.tensor()
    extent: int


class Pickler(cloudpickle.Pickler):  # type: ignore[misc, unused-ignore]
    def __init__(self, file: IO[bytes], device: int, staged: Container[int]) -> None:
        super().__init__(file, protocol=5, buffer_callback=self._stays_in_the_pickle)
        self._device = device
        self._torch_device = _memory.torch_device(device)
        self._staged = staged
        self.extents: list[Extent] = []
        self.arrays: list[int] = []  # the extent of each buffer that was left out, in order
        self.stamps: dict[str, str] = {}
        self.last: object = None  # what was being pickled, for a message

    def persistent_id(self, value: object) -> tuple[str, int] | None:
        if type(value) is Reference:
            return value.what, value.extent
        # Each process has its own numbers for the GPUs.
        return ("device", 0) if type(value) is torch.device and value == self._torch_device else None

    def _stays_in_the_pickle(self, buffer: pickle.PickleBuffer) -> bool:
        """NumPy arrays come here. On the host they are shared like tensors."""
        raw = buffer.raw()
        if self._device != HOST or not raw.nbytes:
            return True
        storage = torch.frombuffer(bytearray(raw) if raw.readonly else raw, dtype=torch.uint8).untyped_storage()
        self.arrays.append(self._add(Extent(storage, 0, raw.nbytes)))
        return False

    def _add(self, extent: Extent) -> int:
        self.extents.append(extent)
        return len(self.extents) - 1

    def reducer_override(self, value: Any) -> Any:
        self.last = value
        if isinstance(value, torch.Tensor):
            return self._reduce_tensor(value)
        if isinstance(value, torch.storage.TypedStorage):
            return _rebuild.typed_storage, (value._untyped_storage, value.dtype)
        if isinstance(value, torch.UntypedStorage):
            return self._reduce_storage(value)
        if isinstance(value, torch.nn.Module):
            return _reduce_module(value)
        if isinstance(value, type | types.FunctionType | _CACHED_FUNCTION):
            return self._reduce_code(value)
        if type(value) is types.CellType:
            return _reduce_cell(value)
        if type(value) is weakref.ref:
            return _rebuild.reference, (value(),)
        if type(value) in _LOCKS:
            return _LOCKS[type(value)], ()
        if _is_featureless(value):
            return self._reduce_sentinel(value)
        return NotImplemented

    # ---- Tensors ----

    def _device_of(self, storage: torch.UntypedStorage) -> torch.device:
        return self._torch_device if storage._cdata in self._staged else storage.device

    def _is_shareable(self, storage: torch.UntypedStorage) -> bool:
        """What a model on a GPU keeps on the host stays in the pickle."""
        device = self._device_of(storage)
        if device != self._torch_device and device.type != "cpu":
            raise InvalidError(
                f"it is on {device}, but the bundle is to be on {self._torch_device}. A bundle is on one device: "
                "give that as device=, or share each device's part under a name of its own"
            )
        return bool(device == self._torch_device)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        kind = type(tensor)
        if kind.__reduce_ex__ not in _STANDARD_REDUCERS:
            return NotImplemented
        extent = _memory.extent_of(tensor)
        maker: tuple[Any, ...]
        with torch._C.DisableTorchFunctionSubclass():
            if extent and _passes_gradients_to_its_base(tensor):
                offset = tensor.storage_offset() - tensor._base.storage_offset()
                maker = _rebuild.view, (tensor._base, tuple(tensor.shape), tensor.stride(), offset)
            elif extent and not tensor.is_quantized:
                maker = self._view(tensor, extent)
            elif kind is torch.Tensor:
                _check_has_elements(tensor)
                maker = tensor._reduce_ex_internal(5)
            elif kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
                return NotImplemented  # a wrapper, which is its attributes
            else:
                maker = _rebuild.subclass, (kind, torch.Tensor.detach(tensor), tensor.requires_grad)
            return *maker, _state_of(tensor), None, None, _rebuild.fill_tensor

    def _view(self, tensor: torch.Tensor, extent: Extent) -> tuple[Any, tuple[Any, ...]]:
        if extent.end > extent.storage.nbytes():
            raise InvalidError("its storage has been freed or shrunk")
        memory: tuple[object, object] = extent.storage, 0
        if self._is_shareable(extent.storage):
            index = self._add(extent)
            memory = Reference("storage", index), Reference("origin", index)
        layout = tensor.dtype, extent.start, tuple(tensor.shape), tensor.stride()
        return _rebuild.tensor, (
            type(tensor),
            *memory,
            *layout,
            tensor.is_conj(),
            tensor.is_neg(),
            tensor.requires_grad,
        )

    def _reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        if not storage.nbytes():
            return _rebuild.empty_storage, (self._device_of(storage),)
        if self._is_shareable(storage):
            return _rebuild.same, (Reference("storage", self._add(Extent(storage, 0, storage.nbytes()))),)
        return _rebuild.host_storage, (_memory.bytes_of(storage),)

    # ---- Classes and functions ----

    def _reduce_code(self, value: Any) -> Any:
        """By name wherever a name finds it, also in __main__: a copy would not be the class that the worker knows."""
        module, name = getattr(value, "__module__", None), getattr(value, "__qualname__", "")
        if isinstance(module, str) and _look_up(module, name) is value:
            self._note(module, name, value)
            return NotImplemented
        if isinstance(value, _CACHED_FUNCTION):
            return _rebuild.cached, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, types.FunctionType):
            home = value.__globals__.get("__name__")
            if getattr(sys.modules.get(home), "__dict__", None) is value.__globals__:  # type: ignore[arg-type]
                return self._reduce_local_function(value, str(home))
        return super().reducer_override(value)

    def _reduce_local_function(self, function: types.FunctionType, module: str) -> Any:
        """It gets the worker's own globals of its module, where cloudpickle would give it copies of the loader's."""
        for name in _global_names(function.__code__) & function.__globals__.keys():
            self._note(module, name, function.__globals__[name])
        # Its code is stored as it is now, so an edit of the function that it is written in must be noticed.
        outer = function.__code__.co_qualname.partition(".<locals>")[0]
        if (written_in := _look_up(module, outer)) is not None:
            self._note(module, outer, written_in)
        fields = {name: getattr(function, name) for name in _FUNCTION_FIELDS if hasattr(function, name)}
        arguments = function.__code__, _main_as_usual(module), function.__closure__
        return _rebuild.function, arguments, fields, None, None, _rebuild.set_attributes

    def _reduce_sentinel(self, value: object) -> Any:
        """Code compares such an object by identity, so it has to be the worker's own."""
        named = [path.partition(":")[::2] for path in self.stamps]
        places = [(module, "") for module in (type(value).__module__, *dict(named))] + named
        for module, name in places:
            holder = _look_up(module, name) if name else sys.modules.get(module)
            for attribute, each in list(getattr(holder, "__dict__", {}).items()):
                if each is value:
                    self._note(module, _slots.join(name, attribute), value)
                    return _rebuild.find, (_main_as_usual(module), _slots.join(name, attribute))
        return NotImplemented

    def _note(self, module: str, name: str, value: object) -> None:
        module = _main_as_usual(module)
        if (path := f"{module}:{name}") not in self.stamps:  # each layer's own lambda comes with the same names
            self.stamps[path] = _stamps.stamp(module, value)


def _reduce_module(module: torch.nn.Module) -> Any:
    """A module's own way of pickling often leaves out what all modules have, such as hooks. Those are added to it."""
    if isinstance(module, torch.jit.ScriptModule):
        raise InvalidError("TorchScript cannot be pickled; load it in each worker, and use attach()")
    kind = type(module)
    if torch.nn.utils.parametrize.is_parametrized(module):  # its class is made up, and only refuses to be pickled
        reduced = copyreg.__newobj__, (kind,), super(kind, module).__getstate__()  # type: ignore[attr-defined]
    elif module._compiled_call_impl is None and all(
        getattr(kind, name) is getattr(torch.nn.Module, name)
        for name in ("__getstate__", "__reduce__", "__reduce_ex__")
    ):
        return NotImplemented
    else:
        reduced = module.__reduce_ex__(5)
    if isinstance(reduced, str) or len(reduced) > 5:
        return reduced
    make, arguments, state, items, entries = (*reduced, None, None, None)[:5]
    fields = {name: value for name, value in vars(module).items() if name in _MODULE_FIELDS}
    return make, arguments, (state, fields), items, entries, _rebuild.fill_module


def _is_featureless(value: object) -> bool:
    kind = type(value)
    return kind.__new__ is object.__new__ and not getattr(value, "__dict__", None) and not hasattr(kind, "__slots__")


def _passes_gradients_to_its_base(tensor: torch.Tensor) -> bool:
    base = tensor._base
    is_plain_view = base is not None and base.dtype == tensor.dtype and not tensor.is_conj() and not tensor.is_neg()
    return bool(is_plain_view and not tensor.is_leaf and base.is_leaf and type(tensor) is torch.Tensor)


def _main_as_usual(module: str) -> str:
    """multiprocessing renames the main module in a spawned process."""
    return "__main__" if module == "__mp_main__" else module


def _look_up(module: str, name: str) -> object:
    try:
        return functools.reduce(getattr, name.split("."), sys.modules[module])
    except (KeyError, AttributeError):
        return None


def _global_names(code: types.CodeType) -> set[str]:
    inner = (_global_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)


def _reduce_cell(cell: types.CellType) -> Any:
    """It is filled afterwards, as what it holds may be the very function or module that has it."""
    try:
        return _rebuild.cell, (), {"cell_contents": cell.cell_contents}, None, None, _rebuild.set_attributes
    except ValueError:
        return _rebuild.cell, ()


def _check_has_elements(tensor: torch.Tensor) -> None:
    is_plain = tensor.layout is torch.strided and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
    if is_plain and tensor.numel():
        raise InvalidError(f"its elements are not in the memory of the host or of a GPU ({tensor.device})")


def _state_of(tensor: torch.Tensor) -> tuple[object, ...]:
    slot_names = copyreg._slotnames(type(tensor))  # type: ignore[attr-defined]
    return (
        vars(tensor),
        {name: getattr(tensor, name) for name in slot_names if hasattr(tensor, name)},
        tensor.grad if tensor.is_leaf else None,
        list((tensor._backward_hooks or {}).values()),
        list((tensor._post_accumulate_grad_hooks or {}).values()),
    )
