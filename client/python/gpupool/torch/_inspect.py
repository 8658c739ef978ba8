"""Whether a model is on shared weights, and on which."""

import torch

from gpupool import _mappings
from gpupool._bundle import Bundle
from gpupool.torch import _bundles, _memory, _slots
from gpupool.torch._slots import Patterns


def _is_in_a_bundle(tensor: torch.Tensor) -> bool:
    extent = _memory.extent_of(tensor)
    if extent is None:
        return not torch.nn.parameter.is_lazy(tensor) and tensor.numel() == 0
    mapping = _mappings.locate(extent.device, extent.address)
    return mapping is not None and not mapping.is_written(extent.address, extent.end - extent.start)


def _packed_weights(modules: list[tuple[str, torch.nn.Module]]) -> list[str]:
    """PyTorch's own quantised layers keep their weights in C++ objects, of which each process packs its own."""
    return [
        _slots.join(path, key)
        for path, module in modules
        for key, value in vars(module).items()
        if isinstance(value, torch.ScriptObject)
        if not isinstance(module, torch.jit.ScriptModule) or "PackedParams" in module.original_name
    ]


def unshared(model: object, *, private: Patterns = ()) -> list[str]:
    """The names of the weights that are not wholly in a bundle's memory, but for those meant to be `private`.

    half(), to() and the like copy without a word, and so does a write on the host. Weights are what a state_dict has;
    any other tensor counts only if it is on the meta device. `model` may be a pipeline, or whatever shared() returned.
    """
    walk = _slots.Walk(model)
    slots, packed = walk.slots, _packed_weights(walk.modules)
    if (
        not slots
        and not packed
        and (not isinstance(model, torch.nn.Module) or isinstance(model, torch.jit.ScriptModule))
    ):
        raise TypeError(f"this {type(model).__name__} has no tensors to be seen; give a module, or what holds one")
    if not walk.modules:  # tensors without a module are all weights
        slots = [slot._replace(kind="buffer") for slot in slots]
    expected = _slots.matching((slot.name for slot in slots), private)
    excused = {id(slot.tensor) for slot in slots if slot.name in expected}
    names: dict[int, list[str]] = {}  # tied weights stand together
    for slot in slots:
        counts = slot.is_state and not slot.is_foreign and id(slot.tensor) not in excused
        if slot.tensor.is_meta or (counts and not all(map(_is_in_a_bundle, _memory.parts(slot.tensor)))):
            names.setdefault(id(slot.tensor), []).append(slot.name)
    return [name for tied in names.values() for name in tied] + packed


def is_shared(model: object, *, private: Patterns = ()) -> bool:
    """Whether unshared() finds nothing."""
    return not unshared(model, private=private)


def bundle_of(model: object) -> Bundle:
    """The bundle that holds the model's weights, for its `is_current`, `wait_newer()`, `is_asleep` and `created`."""
    for slot in _slots.slots(model):
        for bundle in _bundles.of_tensor(slot.tensor):
            return Bundle._of(bundle)
    raise _bundles.not_found(model)
