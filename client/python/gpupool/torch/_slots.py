"""Finding the tensors of a model, or of anything that holds models, by the names that users know them by."""

import fnmatch
import logging
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

import torch

from gpupool._errors import InvalidError

Patterns = str | Iterable[str]

_NAMES_IN_A_MESSAGE = 5
# What every module has: its parameters, buffers and children, which are walked by name, and its hooks.
MODULE_FIELDS = frozenset(vars(torch.nn.Module()))
_NOT_ENTERED = (type, types.ModuleType, types.FunctionType, types.MethodType, logging.Logger)
_SCALARS = frozenset([str, bytes, int, float, bool, type(None)])


class Slot(NamedTuple):
    """A place that holds a tensor."""

    name: str
    holder: Any  # a module, another object, a dict, a list or a tuple
    key: Any  # the attribute, key or index
    tensor: torch.Tensor
    # A state_dict has the first two. A "table" is a non-persistent buffer, and an "attribute" any other tensor.
    kind: Literal["parameter", "buffer", "table", "attribute"]
    # A module reaches it only through some other kind of object, such as an optimiser or a trainer.
    is_foreign: bool = False

    @property
    def is_state(self) -> bool:
        return self.kind in ("parameter", "buffer")

    def assign(self, tensor: torch.Tensor) -> None:
        if self.kind != "attribute":
            setattr(self.holder, self.key, tensor)
        elif isinstance(self.holder, dict | list | deque):
            self.holder[self.key] = tensor
        else:
            vars(self.holder)[self.key] = tensor


def join(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


class Walk:
    """All that can be reached from a root. It takes milliseconds, so whoever needs two of its results makes one."""

    def __init__(self, root: object) -> None:
        self.slots: list[Slot] = []
        self.modules: list[tuple[str, torch.nn.Module]] = []  # but for foreign ones
        self.paths: dict[int, str] = {}  # of every object met, by its id
        self._later: deque[tuple[object, str]] = deque()
        self._is_foreign = False
        if isinstance(root, torch.Tensor):
            self.slots.append(Slot("tensor", (root,), 0, root, "attribute"))
        else:
            self._enter(root, "", in_module=False)
        # Last, so that what has a name of its own is found under that name.
        self._is_foreign = True
        while self._later:
            self._enter(*self._later.popleft(), in_module=False)

    def name_of(self, part: object) -> str | None:
        return next((slot.name for slot in self.slots if slot.tensor is part), self.paths.get(id(part)))

    def _enter(self, holder: object, path: str, *, in_module: bool) -> None:
        if id(holder) in self.paths:
            return
        if in_module and not isinstance(holder, torch.nn.Module) and not _is_plain_container(holder):
            self._later.append((holder, path))
            return
        self.paths[id(holder)] = path
        if isinstance(holder, torch.nn.Module):
            self._enter_module(holder, path)
        elif not isinstance(holder, _NOT_ENTERED):
            self._enter_contents(holder, path, in_module)

    def _enter_module(self, root: torch.nn.Module, path: str) -> None:
        modules = list(root.named_modules(prefix=path, remove_duplicate=False))
        self.modules += [] if self._is_foreign else modules
        self.paths |= {id(module): name for name, module in modules}  # an attribute may refer back to any of them
        for its_path, module in modules:
            self.slots += _registered(module, its_path, self._is_foreign)
        for its_path, module in modules:
            self._enter_contents(module, its_path, in_module=True)

    def _enter_contents(self, holder: object, path: str, in_module: bool) -> None:
        for place, (key, value) in enumerate(contents(holder)):
            if type(value) in _SCALARS:
                continue
            name = join(path, key if isinstance(key, str | int) else place)
            if isinstance(value, torch.Tensor):
                self.slots.append(Slot(name, holder, key, value, "attribute", self._is_foreign))
            else:
                self._enter(value, name, in_module=in_module)


def _is_plain_container(value: object) -> bool:
    return isinstance(value, list | tuple | deque) or (
        isinstance(value, dict) and all(isinstance(key, str | int) for key in value)
    )


def slots(root: object) -> list[Slot]:
    """A module that is registered under two names has its slots under both, as in a state_dict."""
    return Walk(root).slots


def modules(root: object) -> list[tuple[str, torch.nn.Module]]:
    return Walk(root).modules


def _registered(module: torch.nn.Module, path: str, is_foreign: bool) -> Iterator[Slot]:
    for key, tensor in module._parameters.items():
        if tensor is not None:
            yield Slot(join(path, key), module, key, tensor, "parameter", is_foreign)
    for key, tensor in module._buffers.items():
        if tensor is not None:
            is_table = key in module._non_persistent_buffers_set
            yield Slot(join(path, key), module, key, tensor, "table" if is_table else "buffer", is_foreign)


def contents(holder: object) -> Iterable[tuple[object, object]]:
    if isinstance(holder, dict):
        return list(dict.items(holder))
    if isinstance(holder, list | tuple | deque):
        return enumerate(holder)
    try:
        attributes = list(vars(holder).items())
    except TypeError:
        return ()
    return [each for each in attributes if each[0] not in MODULE_FIELDS or not isinstance(holder, torch.nn.Module)]


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Those that it carries as attributes, such as a quantised weight's scales. A module that it refers to has none."""
    carried = [value for value in vars(tensor).values() if not isinstance(value, torch.nn.Module)]
    return [slot.tensor for slot in slots(carried) if slot.kind == "attribute"] if carried else []


def matching(names: Iterable[str], patterns: Patterns) -> set[str]:
    """A pattern that matches nothing is a mistake, whose price on a GPU would be a crash at the first write."""
    names = list(names)
    matched: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (matches := fnmatch.filter(names, pattern)):
            raise InvalidError(f"the pattern {pattern!r} matches no tensor; their names are {some(names)}")
        matched.update(matches)
    return matched


def some(names: Iterable[str]) -> str:
    names = list(names)
    more = len(names) - _NAMES_IN_A_MESSAGE
    return (", ".join(names[:_NAMES_IN_A_MESSAGE]) or "none") + (f" and {more} more" if more > 0 else "")
