"""Which block of a bundle goes into which slot of a model. Whatever would not give the right model is refused here."""

import weakref
from typing import NamedTuple

import torch

from gpupool._errors import InvalidError
from gpupool.torch import _slots, _state, _transformers
from gpupool.torch._slots import Slot
from gpupool.torch._state import EXTRA_STATE, USE_SHARED, Tensors


class _Attached(NamedTuple):
    tensor: "weakref.ref[torch.Tensor]"
    tie: object


# Attaching ties and unties slots as each bundle has it. This remembers how the model had them, by module and attribute.
_as_built: "weakref.WeakKeyDictionary[torch.nn.Module, dict[str, _Attached]]" = weakref.WeakKeyDictionary()


class Match:
    def __init__(self, model: torch.nn.Module, tensors: Tensors) -> None:
        self._model, self._tensors = model, tensors
        self._bundle = f"bundle {tensors.bundle.name!r}"
        self._names = _transformers.tags_by_name(model, tensors.names)
        self.slots = _slots.slots(model)
        self._ties = self._ties_as_built()
        #: For each slot's name, the name of its tensor in the bundle.
        self.sources: dict[str, str] = {}
        self.missing: list[str] = []
        self.extra_states: list[tuple[torch.nn.Module, str]] = []

        registered = {id(slot.tensor) for slot in self.slots if slot.kind != "attribute"}
        own_modules = {id(module) for module in model.modules()}
        tied: dict[object, list[str]] = {}
        for slot in self.slots:
            if slot.name in self._names:
                tied.setdefault(self._ties[slot.name], []).append(slot.name)
        for slot in self.slots:
            if slot.is_foreign or _state.is_derived(slot, registered):
                continue
            if source := self._source_of(slot, tied.get(self._ties[slot.name], [])):
                self._check_fits(slot, source)
                self.sources[slot.name] = source
            elif slot.is_state and id(slot.holder) in own_modules:
                self.missing.append(slot.name)
        self._match_extra_states()
        self._check_numbers()

    def _ties_as_built(self) -> dict[str, object]:
        """Slots that the model ties have the same object."""
        ties: dict[str, object] = {}
        by_tensor: dict[int, object] = {}
        for slot in self.slots:
            before = _as_built.get(slot.holder, {}).get(slot.key) if slot.kind != "attribute" else None
            if before and before.tensor() is slot.tensor:
                ties[slot.name] = before.tie
                by_tensor.setdefault(id(slot.tensor), before.tie)
        for slot in self.slots:
            if slot.name not in ties:
                ties[slot.name] = by_tensor.setdefault(id(slot.tensor), object())
        return ties

    def remember_ties(self) -> None:
        for slot in self.slots:
            if slot.kind != "attribute" and slot.name in self.sources:
                attached = _Attached(weakref.ref(getattr(slot.holder, slot.key)), self._ties[slot.name])
                _as_built.setdefault(slot.holder, {})[slot.key] = attached

    def _source_of(self, slot: Slot, tied: list[str]) -> str | None:
        """A file has tied weights under only one of their names."""
        if reason := self._tensors.details.unusable.get(self._tensors.prefix + self._names.get(slot.name, slot.name)):
            raise InvalidError(f"{self._bundle} has no usable {slot.name}: {reason}. {USE_SHARED}")
        if slot.name in self._names or not tied:
            return self._names.get(slot.name)
        if (declared := _transformers.tied_to(self._model, slot.name)) in tied:
            return self._names[declared]
        first, *others = (self._names[name] for name in tied)
        if not all(self._are_equal(first, other) for other in others):
            raise InvalidError(
                f"{self._bundle} lacks {slot.name}, and the weights tied to it in the model differ: {_slots.some(tied)}"
            )
        return first

    def _are_equal(self, first: str, second: str) -> bool:
        if self._tensors.original(first) == self._tensors.original(second):
            return True
        one, other = (self._tensors.bundle[self._tensors.prefix + name].torch() for name in (first, second))
        return bool(one.dtype == other.dtype and one.equal(other))

    def _check_fits(self, slot: Slot, source: str) -> None:
        _state.check_is_plain(slot, "attached")
        if slot.kind == "attribute" and isinstance(slot.holder, tuple):
            raise InvalidError(f"{slot.name} cannot be attached: it is in a tuple. {USE_SHARED}")
        offered = self._tensors.bundle[self._tensors.prefix + source].torch()
        if offered.shape != slot.tensor.shape:
            raise InvalidError(
                f"{slot.name} has a shape of {list(offered.shape)} in {self._bundle}, "
                f"but {list(slot.tensor.shape)} in the model"
            )
        if slot.kind == "parameter" and number_kind(offered) != number_kind(slot.tensor):
            raise InvalidError(
                f"{slot.name} is {offered.dtype} in {self._bundle}, but {slot.tensor.dtype} in the model; "
                f"it may be quantised. {USE_SHARED}"
            )

    def _check_numbers(self) -> None:
        """A cache that the loader has filled makes no sense beside the position of one that is empty."""
        modules = dict(self._model.named_modules(remove_duplicate=False))
        recorded = self._tensors.for_modules(self._tensors.details.numbers)
        for slot in self.slots:
            if slot.is_state or slot.name not in self.sources:
                continue
            path = _state.owner_of(slot.name, modules)
            ours, theirs = _state.numbers_of(modules[path]), recorded.get(path, {})
            for name in ours.keys() & theirs.keys():
                if repr(ours[name]) != repr(theirs[name]):
                    raise InvalidError(
                        f"{slot.name} in {self._bundle} goes with {_slots.join(path, name)} = {theirs[name]}, but the "
                        f"model has {ours[name]}. Publish the module before it has been run. {USE_SHARED}"
                    )

    def _match_extra_states(self) -> None:
        for path, module in self._model.named_modules():
            if type(module).set_extra_state is not torch.nn.Module.set_extra_state:
                name = _slots.join(path, EXTRA_STATE)
                if name in self._names:
                    self.extra_states.append((module, self._names[name]))
                else:
                    self.missing.append(name)

    def check_nothing_is_lost(self) -> None:
        """A layer whose bias, scale or extra state has no place would compute something else. Others may be spare."""
        modules = dict(self._model.named_modules(remove_duplicate=False))
        used = {*self.sources.values(), *(name for _, name in self.extra_states)}
        lost = []
        for name, source in self._names.items():
            path, _, key = name.rpartition(".")
            if source not in used and self._tensors.is_state(source) and (module := modules.get(path)) is not None:
                is_layer = not module._modules and any(each is not None for each in module._parameters.values())
                if is_layer or key in module._parameters or key == EXTRA_STATE:
                    lost.append(name)
        if lost:
            raise InvalidError(
                f"{self._bundle} has {_slots.some(lost)}, for which the model's layers have no place. "
                "Build the model as the one that was saved, or pass strict=False to leave them out"
            )


def number_kind(tensor: torch.Tensor) -> tuple[bool, bool, bool]:
    """A model takes a bundle's precision, but not its integers in place of reals."""
    return tensor.is_floating_point(), tensor.is_complex(), tensor.dtype is torch.bool
