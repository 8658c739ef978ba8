"""A snapshot is a whole Python object as a bundle: its tensors' bytes in the blocks, and a pickle of all the rest.

The pickle is in the metadata, which the kernel has sealed. In a block on a GPU, any reader could change it.
docs/contributing/models.md has the format.
"""

import base64
import io
import json
import multiprocessing  # noqa: F401 - it lets the name __mp_main__, which a spawned loader's classes have, be imported
import pickle
from collections.abc import Container, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.hooks import RemovableHandle

from gpupool import _core
from gpupool._arguments import HOST
from gpupool._array import Array
from gpupool._bundle import Bundle
from gpupool._draft import Draft
from gpupool._errors import Error, InvalidError, LimitError
from gpupool.torch import _guard, _memory, _reading, _slots, _stamps, _transformers
from gpupool.torch._layout import Layout
from gpupool.torch._state import SNAPSHOT, SNAPSHOT_PICKLE

if TYPE_CHECKING:
    from gpupool.torch._pickler import Pickler

_FORMAT = 1
_MAX_PICKLE_BYTES = 90 << 20  # as base64, it leaves room in the metadata's 128 MiB
# On a GPU a write to shared memory is fatal. Caches and counters are written to, and are no larger than this.
_LARGEST_SCRATCH_BYTES = 1 << 20


class UnpicklingError(InvalidError):
    pass


class Snapshot:
    """Holds the object's memory, and not the object. `staged` has the host's storages that count as the GPU's."""

    def __init__(self, value: object, device: int, staged: Container[int] = ()) -> None:
        if value is None:
            raise InvalidError("the loader returned None")
        walk = _slots.Walk(value)
        slots, modules = [slot for slot in walk.slots if not slot.is_foreign], walk.modules
        if on_meta := [slot.name for slot in slots if slot.tensor.is_meta and slot.kind != "attribute"]:
            raise InvalidError(f"{_slots.some(on_meta)} cannot be shared: a tensor on the meta device has no data")
        stream = io.BytesIO()
        pickler = _pickle(value, walk, stream, device, staged)
        if stream.tell() > _MAX_PICKLE_BYTES:
            raise LimitError(
                f"besides its tensors on {_memory.torch_device(device)}, the object has {stream.tell() >> 20} MiB of "
                f"data; the limit is {_MAX_PICKLE_BYTES >> 20} MiB. Share the parts that are elsewhere separately"
            )
        self._layout = layout = Layout(pickler.extents, device)
        names = _name_blocks(layout, slots)
        description = {
            "format": _FORMAT,
            "python": _stamps.PYTHON,
            "stamps": pickler.stamps,
            "folders": _stamps.folders_of(pickler.stamps),
            "kernels": base64.b64encode(pickle.dumps(_transformers.kernels_of(modules))).decode(),
            "pieces": [(piece.block, piece.offset, piece.data.numel(), piece.origin) for piece in layout.pieces],
            "extents": [layout.index_of(extent) for extent in pickler.extents],
            "arrays": pickler.arrays,
            "names": names,
            "copied": _blocks_to_copy(slots, names, device) if modules else [],
            "modules": _outline(modules),
            "next_hook": RemovableHandle.next_id,
        }
        self._metadata = {
            SNAPSHOT: json.dumps(description),
            SNAPSHOT_PICKLE: base64.b64encode(stream.getbuffer()).decode(),
        }

    @property
    def nbytes(self) -> int:
        return sum(block.dtype.nbytes(block.shape) for block in self._layout.blocks)

    def move_to_host(self) -> None:
        """Lets go of the GPU's memory, for a model that does not fit there twice."""
        for piece in self._layout.pieces:
            piece.data = piece.data.cpu()

    def fill(self, draft: Draft) -> None:
        blocks = self._layout.blocks
        draft._define(tuple((block.tag, block.dtype.code, block.shape, None) for block in blocks))
        draft.metadata |= self._metadata
        fills = []
        for index, block in enumerate(blocks):
            done = 0  # pieces may overlap, and fills must not
            for piece in block.pieces:
                start = max(done, piece.offset)
                data = piece.data[start - piece.offset :]
                done = start + data.numel()
                if data.is_cuda:
                    _memory.flat_bytes(draft[block.tag])[start:done].copy_(data)
                elif data.numel():
                    fills.append((index, start, data.data_ptr(), data.numel()))
        _core.bundle_fill(draft._handle, tuple(fills))


def _pickle(value: object, walk: _slots.Walk, stream: io.BytesIO, device: int, staged: Container[int]) -> "Pickler":
    from gpupool.torch._pickler import Pickler  # only the worker that loads needs it, and cloudpickle

    pickler = Pickler(stream, device, staged)
    try:
        pickler.dump(value)
    except MemoryError:
        raise
    except Exception as error:
        culprit = walk.name_of(pickler.last) or f"a part of this {type(value).__name__}"
        kind = f"{type(pickler.last).__module__}.{type(pickler.last).__qualname__}"
        raise InvalidError(f"{culprit} ({kind}) cannot be shared: {error}") from error
    return pickler


def _name_blocks(layout: Layout, slots: list[_slots.Slot]) -> dict[str, list[int]]:
    """Gives the blocks of each tensor, by its name."""
    names: dict[str, list[int]] = {}
    tags: set[str] = set()
    for slot in slots:
        blocks = names.setdefault(slot.name, [])
        for number, part in enumerate(_memory.parts(slot.tensor)):
            extent = _memory.extent_of(part)
            if extent and (index := layout.index_of(extent)) is not None:
                layout.name(index, f"{slot.name}#{number}" if number else slot.name, part, tags)
                blocks.append(layout.pieces[index].block)
    return names


def _blocks_to_copy(slots: list[_slots.Slot], names: dict[str, list[int]], device: int) -> list[int]:
    """Those of which each worker needs its own. No memory of a bundle can be resized, nor a GPU's written to."""
    copied: set[int] = set()
    steady: set[int] = set()
    for slot in slots:
        is_resized = slot.kind == "buffer" and type(slot.holder).__module__.startswith("torch.ao.quantization.")
        may_change = slot.holder.training if slot.kind == "buffer" else slot.kind != "parameter"
        is_scratch = device != HOST and may_change and names[slot.name] and _is_small(slot.tensor)
        (copied if is_resized or is_scratch else steady).update(names[slot.name])
    return sorted(copied - steady)


def _is_small(tensor: torch.Tensor) -> bool:
    return bool(tensor.numel() * tensor.element_size() <= _LARGEST_SCRATCH_BYTES)


def _outline(modules: list[tuple[str, torch.nn.Module]]) -> dict[str, str]:
    """Enough to notice that a module's own pickling has given back something else."""
    kinds = {type(module) for _, module in modules}
    ancestry = {kind: " ".join(each.__qualname__.rpartition(".")[2] for each in kind.__mro__[:-2]) for kind in kinds}
    return {path: " ".join([ancestry[type(each)], *each._parameters, *each._buffers]) for path, each in modules}


def difference(bundle: Bundle) -> str | None:
    """Why this process cannot restore the bundle's object as it was, or None if it can."""
    description = json.loads(bundle.metadata[SNAPSHOT])
    if description["format"] != _FORMAT:
        return "it was made by a later release of gpupool"
    try:
        for kernel in pickle.loads(base64.b64decode(description["kernels"])):
            kernel.load()
    except Exception as error:
        return f"one of its kernels cannot be loaded: {error}"
    return _stamps.difference(description["python"], description["stamps"], description["folders"])


class _Unpickler(pickle.Unpickler):
    def __init__(self, bundle: Bundle, private: _slots.Patterns) -> None:
        description: Mapping[str, Any] = json.loads(bundle.metadata[SNAPSHOT])
        self._pieces, self._extents = description["pieces"], description["extents"]
        self._device = _memory.torch_device(bundle._device)
        self._blocks = list(bundle._map_again().values())
        self._storages: dict[int, torch.UntypedStorage] = {}
        self.next_hook: int = description["next_hook"]
        self.outline: dict[str, str] = description["modules"]

        names = description["names"]
        copied = {block for name in _slots.matching(names, private) for block in names[name]}
        copied.update(description["copied"])
        self._copies = {index: _memory.flat_bytes(self._blocks[index]).clone() for index in copied}
        arrays = list(map(self._array, description["arrays"]))
        super().__init__(io.BytesIO(base64.b64decode(bundle.metadata[SNAPSHOT_PICKLE])), buffers=arrays)

    def _bytes(self, piece: int) -> Array:
        """They count as writable, as the mapping is this object's own."""
        index, offset, size, _ = self._pieces[piece]
        view: Array = self._blocks[index].view("uint8", (size,), offset=offset)
        view._readonly = view._device != HOST
        return view

    def _array(self, extent: int) -> Any:
        index, offset, size, _ = self._pieces[self._extents[extent]]
        if index in self._copies:
            return self._copies[index].numpy()[offset : offset + size]
        return self._bytes(self._extents[extent])

    def _storage(self, piece: int) -> torch.UntypedStorage:
        if piece not in self._storages:
            index, offset, size, _ = self._pieces[piece]
            if index in self._copies:
                whole = self._copies[index].untyped_storage()  # a slice of it could not be resized
                self._storages[piece] = whole if size == whole.nbytes() else whole[offset : offset + size]
            else:
                self._storages[piece] = self._bytes(piece).torch().untyped_storage()
        return self._storages[piece]

    def persistent_load(self, reference: tuple[str, int]) -> object:
        what, extent = reference
        if what == "device":
            return self._device
        piece = self._extents[extent]
        return self._storage(piece) if what == "storage" else self._pieces[piece][3]


def restore(bundle: Bundle, private: _slots.Patterns) -> Any:
    """Unpickles, so the bundle's author must be trusted."""
    with _reading.readable(bundle):
        value = _unpickle(bundle, private)
    if bundle.is_asleep:
        _guard.protect(value)
    return value


def _unpickle(bundle: Bundle, private: _slots.Patterns) -> Any:
    unpickler = _Unpickler(bundle, private)
    try:
        value = unpickler.load()
        modules = _slots.modules(value)
    except (Error, MemoryError):
        raise
    except Exception as error:
        raise UnpicklingError(f"the object in bundle {bundle.name!r} cannot be unpickled: {error!r}") from error
    finally:
        torch._utils._sparse_tensors_to_validate.clear()  # only torch.load() empties this list, which keeps memory
    outline = _outline(modules)
    if changed := [path or "the model" for path, was in unpickler.outline.items() if outline.get(path) != was]:
        raise UnpicklingError(f"{_slots.some(changed)} cannot be shared: pickling changes its class or its tensors")
    _transformers.register_models(modules)
    # A module keeps its hooks by number, so a new hook must not get the number of one that came with it.
    RemovableHandle.next_id = max(RemovableHandle.next_id, unpickler.next_hook)
    return value
