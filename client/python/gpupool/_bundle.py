"""Committed bundles: named, read-only groups of arrays that outlive their creator."""

import os
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

from gpupool import _core, _dtypes, _handles
from gpupool._array import Array

_STATES = {0: "empty", 1: "ready", 2: "loaded"}


class BundleInfo(NamedTuple):
    name: str
    owner: int  # a uid
    version: int  # from 1; 0 for a draft
    device: str  # as the daemon numbers its GPUs
    nbytes: int
    source_key: str
    state: str  # "empty" for a draft, "ready" in host memory only, or "loaded"
    current: bool  # false for a replaced or removed version that somebody still holds


def info_from(fields: "_core.BundleInfo") -> BundleInfo:
    return BundleInfo(*fields[:6], _STATES.get(fields[6], "unknown"), fields[7] == 0)


class Block(Array):
    """One array of a bundle. Blocks of raw elements appear as uint8, with the element's bytes as a last dimension."""

    def __init__(self, owner: _core.Handle, fields: "_core.Block", readonly: bool) -> None:
        tag, alias_of, address, size, device, code, shape = fields
        dtype = _dtypes.BY_CODE.get(code)
        if dtype is None:
            dtype, count = _dtypes.BYTE, _dtypes.BYTE.nbytes(shape)
            shape = shape if size == count else (*shape, size // count)
        super().__init__(owner, address, device, dtype, shape, readonly)
        self._inheritable = readonly
        self.tag = tag
        #: The tag of the first block that has these bytes, or None if this is it.
        self.alias_of = alias_of


class Blocks(_handles.Holder, Mapping[str, Block]):
    """Blocks by tag, in the order in which they were given."""

    _readonly: bool
    _blocks: "dict[str, _core.Block]"

    def _list_blocks(self) -> None:
        self._blocks = {fields[0]: fields for fields in _core.bundle_blocks(self._handle)}

    def __getitem__(self, tag: str) -> Block:
        return Block(self._handle, self._blocks[tag], self._readonly)

    def __contains__(self, tag: object) -> bool:
        return tag in self._blocks

    def __iter__(self) -> Iterator[str]:
        return iter(self._blocks)

    def __len__(self) -> int:
        return len(self._blocks)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)


class Bundle(Blocks):
    """One version of a bundle. It stays mapped until it is closed and every view of it is gone."""

    _readonly = True

    def __init__(self, handle: _core.Handle, *, created: bool) -> None:
        self._held = handle
        self._list_blocks()
        info = info_from(_core.bundle_describe(handle))
        self.name = info.name
        self.version = info.version
        self.nbytes = info.nbytes
        self.source_key = info.source_key
        self.metadata: Mapping[str, str] = MappingProxyType(dict(_core.bundle_metadata(handle)))
        #: Whether this call published it, rather than found it.
        self.created = created

        if filled := [(address, device) for _, _, address, size, device, _, _ in self._blocks.values() if size]:
            start, device = min(filled)
            _handles.bundles.add(handle, (device, range(start, start + info.nbytes)))

    @property
    def is_current(self) -> bool:
        """False once this version has been replaced or removed, or was lost with the daemon."""
        return _core.bundle_is_current(self._handle)

    def __repr__(self) -> str:
        return f"<gpupool.Bundle {self.name!r} version {self.version}: {len(self)} blocks, {self.nbytes} bytes>"


def source_key(*paths: str | os.PathLike[str]) -> str:
    """A key that changes when any of these files, or of the files in these folders, does. It reads almost nothing."""
    return _core.source_key(*map(os.fsencode, paths))
