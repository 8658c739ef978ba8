"""Where this process has bundles mapped.

Each handle of a GPU's bundle has one read-only mapping, which keeps its addresses while it is asleep. A host bundle has
any number of private ones, which share its pages until they are written to. Each model gets its own, so that a write to
one model changes no other.
"""

from collections.abc import Iterable
from typing import NamedTuple

from gpupool import _core, _handles
from gpupool._arguments import HOST


class Mapping(NamedTuple):
    owner: _core.Handle  # keeps the memory, and the bundle
    device: int
    base: int
    size: int
    original: int  # the base of the library's own mapping, which its blocks' addresses refer to

    @property
    def bundle(self) -> _core.Handle:
        return self.owner if self.base == self.original else self.owner.parent

    def is_written(self, address: int, size: int) -> bool:
        """Whether this process has its own copy of any of these bytes."""
        return self.device == HOST and _core.is_written(self.bundle, self.base, address - self.base, size)


# The rest of each Mapping, by its owner.
_on_host: _handles.Registry[tuple[int, int, int, int]] = _handles.Registry()
on_gpus: _handles.Registry[tuple[int, int, int, int]] = _handles.Registry()


def _note(owner: _core.Handle, rest: tuple[int, int, int, int]) -> None:
    (_on_host if rest[0] == HOST else on_gpus).add(owner, rest)


def map_bundle(bundle: _core.Handle) -> Mapping:
    original, size, device = _core.bundle_memory(bundle)
    owner = _core.map_privately(bundle) if device == HOST else bundle
    rest = (device, owner.pointer if device == HOST else original, size, original)
    _note(owner, rest)
    return Mapping(owner, *rest)


def adopt_draft(bundle: _core.Handle) -> None:
    """For a draft that has just been committed, and may have views. They are like any others from now on."""
    base, size, device = _core.bundle_memory(bundle)
    _core.allow_writes(bundle)
    _note(bundle, (device, base, size, base))


def locate(device: int, address: int) -> Mapping | None:
    for owner, (its_device, base, size, original) in (_on_host if device == HOST else on_gpus).items():
        if its_device == device and base <= address < base + size:
            return Mapping(owner, device, base, size, original)
    return None


def gpu_bundle_at(device: int, address: int) -> list[_core.Handle]:
    """The bundle that has this address of a GPU, or none."""
    mapping = None if device == HOST else locate(device, address)
    return [mapping.bundle] if mapping else []


class InPlace:
    """Keeps the bytes of these bundles in place for a copy, even if another thread ends their last block meanwhile.

    Making it raises AsleepError if one is asleep. The copy must be complete before it is left or dropped.
    """

    def __init__(self, bundles: Iterable[_core.Handle]) -> None:
        self._copies = [*map(_core.bundle_begin_copy, bundles)]

    def __enter__(self) -> None:
        pass

    def __exit__(self, *details: object) -> None:
        self._copies.clear()
