"""A module's tensors as a bundle's blocks, and back.

The blocks are those of its state_dict, row-major, so that any framework can read them. What else PyTorch needs to give
the same results is in further blocks, and in the metadata.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from gpupool import _sources
from gpupool._bundle import Bundle
from gpupool._errors import InvalidError
from gpupool.torch import _memory, _modes, _reading, _slots, _transformers
from gpupool.torch._slots import Patterns, Slot

# Metadata keys. docs/contributing/models.md has their formats.
NON_PERSISTENT = "gpupool.non_persistent"
MODULE = "gpupool.module"
SNAPSHOT, SNAPSHOT_PICKLE = "gpupool.snapshot", "gpupool.snapshot.pickle"

EXTRA_STATE = "_extra_state"
USE_SHARED = "gpupool.torch.shared() takes any model"
_IN_MEMORY_ORDER = "#strided"


@dataclass
class Details:
    """What the blocks cannot say. Tensors go by their tags, and modules by their paths."""

    strides: dict[str, list[int]] = field(default_factory=dict)
    on_host: list[str] = field(default_factory=list)  # attributes and extra state, which to() does not move
    unusable: dict[str, str] = field(default_factory=dict)  # with the reason
    flags: dict[str, dict[str, bool]] = field(default_factory=dict)  # see _modes.flags_of()
    # The numbers of each module that has tensors outside its state, such as the position in a cache.
    numbers: dict[str, dict[str, object]] = field(default_factory=dict)
    generation: dict[str, str] = field(default_factory=dict)


def check_is_plain(slot: Slot, verb: str) -> None:
    """Its bytes, type and shape must be all there is to it, but for attributes that hold no tensor."""
    tensor, kind = slot.tensor, type(slot.tensor)
    if torch.nn.parameter.is_lazy(tensor):
        raise InvalidError(f"{slot.name} cannot be {verb}: it has no shape until its lazy module has been run")
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or kind.to is not torch.Tensor.to:
        raise InvalidError(f"{slot.name} cannot be {verb}: a {kind.__name__} is more than its elements. {USE_SHARED}")
    if _slots.inner_tensors(tensor):
        raise InvalidError(f"{slot.name} cannot be {verb}: it has other tensors as attributes. {USE_SHARED}")


def is_derived(slot: Slot, registered: set[int]) -> bool:
    """An attribute that is only another name for a parameter or buffer, or that a hook computes from them."""
    return slot.kind == "attribute" and (id(slot.tensor) in registered or bool(_modes.hook_that_computes(slot)))


def contents_of(source: Any) -> tuple[dict[str, Any], dict[str, str]]:
    """The arrays and the metadata for a module, or for what its state_dict() returned."""
    details, is_module = Details(), isinstance(source, torch.nn.Module)
    state = dict(source.state_dict() if is_module else source)
    others = _beyond_the_state(source, state, details) if is_module else {}
    for tag, value in list((state | others).items()):
        is_extra_state = str(tag).rpartition(".")[2] == EXTRA_STATE
        if not isinstance(value, torch.Tensor):
            if is_extra_state or is_module:
                raise InvalidError(f"{tag!r} cannot be stored: it is a {type(value).__name__}, no tensor. {USE_SHARED}")
            continue
        if is_extra_state and value.is_cpu:
            details.on_host.append(tag)
        if (permuted := _in_memory_order(value)) is not None:
            details.strides[tag] = list(value.stride())
            if not value.is_contiguous():
                others[tag + _IN_MEMORY_ORDER] = permuted
    metadata = {NON_PERSISTENT: json.dumps(list(others))} if others else {}
    return state | others, metadata | {MODULE: json.dumps(asdict(details))}


def _beyond_the_state(module: torch.nn.Module, state: dict[str, Any], details: Details) -> dict[str, Any]:
    details.flags = _modes.flags_of(module)
    details.generation = _transformers.generation_configs(module)
    slots = [slot for slot in _slots.slots(module) if not slot.is_foreign]
    registered = {id(slot.tensor) for slot in slots if slot.kind != "attribute"}
    others = {}
    for slot in slots:
        if slot.kind != "attribute":
            check_is_plain(slot, "stored")
            if slot.name not in state:
                others[slot.name] = slot.tensor
            elif not _is_same_memory(state[slot.name], slot.tensor):
                details.unusable[slot.name] = "the module's state_dict() gave something else in its place"
        elif not is_derived(slot, registered):
            try:
                _sources.describe(slot.tensor)
            except InvalidError as error:
                details.unusable[slot.name] = str(error)
                continue
            others[slot.name] = slot.tensor
            if slot.tensor.is_cpu:
                details.on_host.append(slot.name)
    modules = dict(module.named_modules(remove_duplicate=False))
    details.numbers = {path: numbers_of(modules[path]) for path in {owner_of(name, modules) for name in others}}
    return others


def owner_of(name: str, modules: Mapping[str, object]) -> str:
    """The path of the innermost module that a tensor is in."""
    while name not in modules:
        name = name.rpartition(".")[0]
    return name


def numbers_of(module: object) -> dict[str, object]:
    return {
        name: value
        for name, value in vars(module).items()
        if type(value) in (int, float, type(None)) and name not in _slots.MODULE_FIELDS
    }


def _is_same_memory(saved: object, tensor: torch.Tensor) -> bool:
    if not isinstance(saved, torch.Tensor) or (saved.dtype, saved.shape) != (tensor.dtype, tensor.shape):
        return False
    theirs, ours = _memory.extent_of(saved), _memory.extent_of(tensor)
    if theirs and ours and theirs.address == ours.address and saved.stride() == tensor.stride():
        return True
    return ours is None or saved.to(tensor.device).equal(tensor)


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor | None:
    """For a tensor without gaps that is not row-major, such as one that is channels_last: a row-major view of it."""
    if _memory.extent_of(tensor) is None or tensor.stride() == torch.empty(tensor.shape, device="meta").stride():
        return None
    permuted = tensor.detach().permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    return permuted if permuted.is_contiguous() else None


class Tensors:
    """A bundle's blocks as tensors, on a mapping of their own. Tied blocks give one tensor, or views of one."""

    def __init__(self, bundle: Bundle, prefix: str) -> None:
        if not isinstance(bundle, Bundle):
            raise TypeError(f"give a Bundle, such as pool.open_bundle(name), not a {type(bundle).__name__}")
        if SNAPSHOT in bundle.metadata:
            raise InvalidError(f"bundle {bundle.name!r} holds a whole object; gpupool.torch.shared() gives it back")
        self.bundle, self.prefix = bundle._map_again(), prefix
        #: Without the prefix, as all names here are.
        self.names = [tag.removeprefix(prefix) for tag in bundle if tag.startswith(prefix)]
        if prefix and not self.names:
            raise InvalidError(f"no tag of bundle {bundle.name!r} starts with {prefix!r}; it has {_slots.some(bundle)}")
        try:
            self.details = Details(**json.loads(bundle.metadata.get(MODULE, "{}")))
            self._not_state = set(json.loads(bundle.metadata.get(NON_PERSISTENT, "[]")))
        except (TypeError, ValueError) as error:
            raise InvalidError(f"bundle {bundle.name!r} has damaged metadata: {error}") from None
        self._copies: dict[str, torch.Tensor] = {}
        self._made: dict[object, torch.Tensor] = {}

    def is_state(self, name: str) -> bool:
        return self.prefix + name not in self._not_state

    def _tag(self, name: str) -> str:
        tag = self.prefix + name
        return tag + _IN_MEMORY_ORDER if tag in self.details.strides and tag + _IN_MEMORY_ORDER in self.bundle else tag

    def original(self, name: str) -> str:
        """The tag of the first block that has its bytes."""
        tag = self._tag(name)
        return self.bundle._blocks[tag][1] or tag

    def make_private(self, name: str) -> None:
        """And with it all that is tied to it. Before any of them is asked for."""
        original = self.original(name)
        if original not in self._copies:
            self._copies[original] = _memory.flat_bytes(self.bundle[original]).clone()

    def is_private(self, name: str) -> bool:
        return self.original(name) in self._copies

    def __getitem__(self, name: str) -> torch.Tensor:
        block, strides = self.bundle[self._tag(name)], self.details.strides.get(self.prefix + name)
        original, shape = self.original(name), self.bundle._blocks[self.prefix + name][6]
        key = (original, block.dtype, shape, repr(strides))
        if key not in self._made:
            tensor = block.torch()
            if original in self._copies and tensor.numel():
                tensor = self._copies[original].view(tensor.dtype).view(tensor.shape)
            self._made[key] = tensor if strides is None else tensor.as_strided(shape, strides)
        return self._made[key]

    def for_modules(self, by_path: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the bundle's modules that are under the prefix, by their paths without it."""
        start = self.prefix.removesuffix(".")
        return {
            path.removeprefix(self.prefix) if path != start else "": value
            for path, value in by_path.items()
            if path == start or path.startswith(self.prefix)
        }


def state_dict(bundle: Bundle, *, prefix: str = "", private: Patterns = ()) -> dict[str, torch.Tensor]:
    """Views of the bundle's tensors whose tags start with `prefix`, named without it.

    On a GPU they are read-only. Those whose names match a `private` pattern, such as "*.attn.*.weight", are copies.
    """
    tensors = Tensors(bundle, prefix)
    names = list(filter(tensors.is_state, tensors.names))
    if copied := _slots.matching(names, private):
        with _reading.readable(bundle):
            for name in copied:
                tensors.make_private(name)
    return {name: tensors[name] for name in names}
