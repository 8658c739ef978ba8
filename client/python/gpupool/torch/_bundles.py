"""Which bundles a model's tensors are in.

Finding out takes milliseconds, and every resident() block asks, so the answer is remembered. It holds while the process
has no other bundle on a GPU than the model's, since none can have come into the model. Otherwise a quick outline of the
model shows whether any of its parts has been replaced.
"""

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from gpupool import _core, _mappings
from gpupool._arguments import HOST
from gpupool._errors import NotFoundError
from gpupool.torch import _memory, _slots


def of_tensor(tensor: torch.Tensor) -> Iterator[_core.Handle]:
    for extent in map(_memory.extent_of, _memory.parts(tensor)):
        if extent and (mapping := _mappings.locate(extent.device, extent.address)):
            yield mapping.bundle


def not_found(model: object) -> NotFoundError:
    return NotFoundError(
        f"no tensor of this {type(model).__name__} is in a bundle. Get it from shared(), from_pretrained() or "
        "attach(), and do not convert it afterwards: to() and half() copy"
    )


class Survey:
    """What one walk has found. It keeps neither the model nor its bundles alive."""

    def __init__(self, root: object) -> None:
        walk = _slots.Walk(root)
        found = {bundle for slot in walk.slots for bundle in of_tensor(slot.tensor)}
        self._bundles = list(map(weakref.ref, found))
        self._n_on_gpus = sum(each.device != HOST for each in found)
        paths = {slot.name[:end] for slot in walk.slots for end, each in enumerate(slot.name) if each == "."}
        self._holders = {identity for identity, path in walk.paths.items() if path in paths}
        # The walk has met no cycle of modules. One that is made later has more of them, which ends the outline.
        self._most_modules = sys.maxsize
        self._outline = self._outline_of(root)
        self._most_modules = self._outline[0]
        self.is_guarded = False  # for _guard.py

    def bundles(self) -> list[_core.Handle]:
        return [bundle for each in self._bundles if (bundle := each())]

    def holds_for(self, root: object) -> bool:
        if len(self.bundles()) < len(self._bundles):
            return False
        return self._n_on_gpus == len(_mappings.on_gpus) <= 1 or self._outline == self._outline_of(root)

    def _outline_of(self, root: object) -> tuple[int, list[int]]:
        """It changes with any parameter, buffer or submodule, and with any part of a pipeline."""
        modules: list[Any] = []
        tensors: list[Any] = []
        pending, seen = [root], set()
        for each in pending:
            if isinstance(each, torch.nn.Module):
                modules.append(each)
            elif isinstance(each, torch.Tensor):
                tensors.append(each)
            elif id(each) not in seen and (each is root or id(each) in self._holders):
                seen.add(id(each))
                pending += [value for _, value in _slots.contents(each)]
        _core.list_tensors(modules, tensors, self._most_modules, ("_parameters", "_buffers", "_modules"))
        with torch._C.DisableTorchFunctionSubclass():
            try:
                addresses = [each.data_ptr() or id(each) for each in tensors]
            except RuntimeError:  # a sparse tensor has no address
                addresses = list(map(id, tensors))
        return len(modules), addresses


# By the id of the model, which need not be hashable.
_surveys: dict[int, tuple["weakref.ref[object]", Survey]] = {}


def last_survey(root: object) -> Survey:
    """It may be out of date."""
    known = _surveys.get(id(root))
    return known[1] if known else new_survey(root)


def new_survey(root: object) -> Survey:
    made, identity, surveys = Survey(root), id(root), _surveys
    with contextlib.suppress(TypeError):  # nothing would tell us when it has gone
        surveys[identity] = weakref.ref(root, lambda _: surveys.pop(identity, None)), made
    return made


def survey(root: object) -> Survey:
    known = _surveys.get(id(root))
    return known[1] if known and known[1].holds_for(root) else new_survey(root)


def on_gpus(model: object) -> list[_core.Handle]:
    if not _mappings.on_gpus:
        return []
    found = of_tensor(model) if isinstance(model, torch.Tensor) else survey(model).bundles()
    return [each for each in found if each.device != HOST]
