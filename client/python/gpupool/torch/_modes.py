"""Running a model's own code, such as its eval(), without letting it change the weights.

Some layers fold an adapter into their weights on eval(), and take it out again on train(). On weights that were stored
folded that gives a wrong result, and on a GPU's shared weights it is fatal.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gpupool.torch import _memory
from gpupool.torch._slots import Slot


class WritesToWeightError(Exception):
    """Its argument is the weight's name."""


def has_own_modes(module: torch.nn.Module) -> bool:
    """Those of Transformers only choose kernels."""
    return any(
        getattr(type(module), name).__module__ not in (torch.nn.Module.__module__, "transformers.modeling_utils")
        for name in ("train", "eval")
    )


def flags_of(model: torch.nn.Module) -> dict[str, dict[str, bool]]:
    """For each module that does something of its own on eval(), the attributes that could say whether it has."""
    return {
        path: {name: value for name, value in vars(module).items() if type(value) is bool and name[0] != "_"}
        for path, module in model.named_modules()
        if has_own_modes(module)
    }


def hook_that_computes(slot: Slot) -> Callable[..., object] | None:
    """Weight norm, spectral norm and pruning compute an attribute from the parameters before each forward()."""
    hooks = getattr(slot.holder, "_forward_pre_hooks", {}) if slot.kind == "attribute" else {}
    for hook in hooks.values():
        if type(hook).__module__.startswith("torch.nn.utils.") and slot.key in (
            getattr(hook, "name", None),
            getattr(hook, "_tensor_name", None),
        ):
            return hook  # type: ignore[no-any-return]
    return None


def _storage_of(tensor: object) -> int | None:
    extent = _memory.extent_of(tensor) if isinstance(tensor, torch.Tensor) else None
    return extent and extent.storage._cdata


class _Guard(TorchDispatchMode):  # type: ignore[misc, unused-ignore]
    def __init__(self, names: dict[int | None, str]) -> None:
        super().__init__()
        self._names = names

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for index, argument in enumerate(operator._schema.arguments):
            if argument.alias_info and argument.alias_info.is_write:
                given = args[index] if index < len(args) else kwargs.get(argument.name)
                for storage in map(_storage_of, given if isinstance(given, list | tuple) else [given]):
                    if storage and storage in self._names:
                        raise WritesToWeightError(self._names[storage])
        return operator(*args, **kwargs)


@contextlib.contextmanager
def unchanged(weights: list[Slot]) -> Iterator[None]:
    """Stops a write to these before it happens, and notices afterwards if one has been replaced."""
    storages = [_storage_of(slot.tensor) for slot in weights]
    with _Guard({storage: slot.name for storage, slot in zip(storages, weights, strict=True)}):
        yield
    for storage, slot in zip(storages, weights, strict=True):
        if _storage_of(getattr(slot.holder, slot.key, None)) != storage:
            raise WritesToWeightError(slot.name)
