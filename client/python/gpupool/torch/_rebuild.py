"""What a snapshot calls as it is unpickled. Stored snapshots have these names and arguments in them: keep both."""

import functools
import importlib
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch


def tensor(
    kind: type[torch.Tensor],
    storage: torch.UntypedStorage,
    origin: int,
    dtype: torch.dtype,
    start: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    is_conj: bool,
    is_neg: bool,
    requires_grad: bool,
) -> torch.Tensor:
    """`start` is a byte of the tensor's first storage, of which this one has the bytes from `origin` on."""
    made = torch.empty(0, dtype=dtype, device=storage.device)
    made.set_(storage, (start - origin) // dtype.itemsize, shape, strides)
    made = made.conj() if is_conj else made
    made = torch._neg_view(made) if is_neg else made
    return subclass(kind, made, requires_grad)


def subclass(kind: type[torch.Tensor], data: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """It does not call the class's constructor, which may convert or quantise what it is given."""
    made: torch.Tensor = torch.Tensor._make_subclass(kind, data, requires_grad)
    return made


def view(base: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> torch.Tensor:
    with torch.enable_grad():
        return base.as_strided(shape, strides, base.storage_offset() + offset)


def fill_module(module: torch.nn.Module, states: tuple[Any, dict[str, Any]]) -> None:
    state, fields = states
    if state is not None:
        module.__setstate__(state)
    # A module that has rebuilt its own tensors and children keeps those.
    own = {name: value for name, value in vars(module).items() if name in ("_parameters", "_buffers", "_modules")}
    vars(module).update(fields | own)


def fill_tensor(made: torch.Tensor, state: tuple[Any, ...]) -> None:
    attributes, fields, grad, hooks, later_hooks = state
    vars(made).update(attributes)
    for name, value in fields.items():
        object.__setattr__(made, name, value)
    if grad is not None:
        made.grad = grad
    for hook in hooks:
        torch.Tensor.register_hook(made, hook)
    for hook in later_hooks:
        torch.Tensor.register_post_accumulate_grad_hook(made, hook)


def same(value: object) -> object:
    return value


def empty_storage(device: torch.device) -> torch.UntypedStorage:
    return torch.UntypedStorage(0, device=device)


def host_storage(data: bytes) -> torch.UntypedStorage:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).clone().untyped_storage()


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> object:
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def find(module: str, name: str) -> Any:
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


def function(code: types.CodeType, module: str, cells: tuple[types.CellType, ...] | None) -> Callable[..., Any]:
    return types.FunctionType(code, vars(importlib.import_module(module)), closure=cells)


def set_attributes(target: object, attributes: dict[str, object]) -> None:
    for name, value in attributes.items():
        setattr(target, name, value)


def cell() -> types.CellType:
    return types.CellType()


def cached(wrapped: Callable[..., Any], parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(wrapped)


def reference(target: object) -> Callable[[], object]:
    if target is None:
        return weakref.ref(set())  # dead at once, like the one that was stored
    return weakref.ref(target)
