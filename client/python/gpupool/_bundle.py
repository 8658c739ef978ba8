"""Committed bundles: named, read-only groups of arrays that outlive their creator."""

import os
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

from gpupool import _connections, _core, _dtypes, _handles, _mappings, _residence
from gpupool._arguments import HOST, milliseconds
from gpupool._array import Array
from gpupool._errors import NoDaemonError, NotFoundError, TimedOutError

_STATES = {0: "empty", 1: "ready", 2: "loaded"}
_HOLDER_STATES = {0: "awake", 1: "asleep", 2: "waiting", 3: "silent"}


class BundleHolder(NamedTuple):
    pid: int  # as the daemon sees it; 0 if this user may not know
    label: str
    state: str  # "awake", "asleep", "waiting" for its turn, or "silent" if it does not answer the daemon
    waited: float  # the seconds that its oldest wake has waited


class BundleInfo(NamedTuple):
    name: str
    owner: int  # a uid, or a named tenant's id
    version: int  # from 1; 0 for a draft
    device: str  # as the daemon numbers its GPUs
    nbytes: int
    source_key: str
    state: str  # "empty" for a draft, "ready" in host memory only, or "loaded"
    current: bool  # false for a replaced or removed version that somebody still holds
    spillable: bool
    host_copy_bytes: int  # of the copy that a loaded bundle keeps in host memory
    switches: int  # how often the daemon has brought it onto its GPU from host memory
    switch_time: float  # the seconds spent in copying it onto the GPU and off it
    holders: tuple[BundleHolder, ...]


def info_from(fields: "_core.BundleInfo") -> BundleInfo:
    holders = tuple(
        BundleHolder(pid, label, _HOLDER_STATES.get(state, "unknown"), waited_ms / 1e3)
        for pid, label, state, waited_ms in fields[15]
    )
    state = _STATES.get(fields[6], "unknown")
    return BundleInfo(*fields[:6], state, fields[7] == 0, *fields[11:14], fields[14] / 1e9, holders)


class Block(Array):
    """One array of a bundle. Blocks of raw elements appear as uint8, with the element's bytes as a last dimension."""

    def __init__(self, owner: _core.Handle, fields: "_core.Block", readonly: bool, shift: int) -> None:
        tag, alias_of, address, size, device, code, shape = fields
        dtype = _dtypes.BY_CODE.get(code)
        if dtype is None:
            dtype, count = _dtypes.BYTE, _dtypes.BYTE.nbytes(shape)
            shape = shape if size == count else (*shape, size // count)
        super().__init__(owner, address and address + shift, device, dtype, shape, readonly)
        self._inheritable = readonly
        self.tag = tag
        #: The tag of the first block that has these bytes, or None if this is it.
        self.alias_of = alias_of


class Blocks(_handles.Holder, Mapping[str, Block]):
    """Blocks by tag, in the order in which they were given."""

    _readonly: bool
    _blocks: "dict[str, _core.Block]"
    _shift = 0  # from the library's addresses to those of our mapping

    def _list_blocks(self, bundle: _core.Handle) -> None:
        self._blocks = {fields[0]: fields for fields in _core.bundle_blocks(bundle)}

    def __getitem__(self, tag: str) -> Block:
        return Block(self._handle, self._blocks[tag], self._readonly, self._shift)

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


# The attributes of each handle's Bundle.
_descriptions: _handles.Registry[dict[str, object]] = _handles.Registry()


class Bundle(Blocks):
    """One version of a bundle. It stays mapped until it is closed and every view of it is gone."""

    _readonly = True
    _has_newer = False  # the daemon's news of that can come a moment after its answer to wait_newer()

    def __init__(self, handle: _core.Handle, *, created: bool) -> None:
        self._list_blocks(handle)
        self._map(handle)
        fields = _core.bundle_describe(handle)
        info, self._id, self._author = info_from(fields), *fields[8:10]
        #: Who made it: a uid, or a named tenant's id.
        self.owner = info.owner
        self.name = info.name
        self.version = info.version
        self.nbytes = info.nbytes
        self.source_key = info.source_key
        self.metadata: Mapping[str, str] = MappingProxyType(dict(_core.bundle_metadata(handle)))
        #: Whether this call published it, rather than found it.
        self.created = created
        _descriptions.add(handle, vars(self) | {"_held": None})

    @staticmethod
    def _of(handle: _core.Handle) -> "Bundle":
        """It asks the library only about a handle that came through a queue, so it works in a forked child too."""
        description = _descriptions.get(handle)
        if description is None:
            return Bundle(handle, created=False)
        bundle = object.__new__(Bundle)
        vars(bundle).update(description)
        bundle._map(handle)
        return bundle

    def _map(self, handle: _core.Handle) -> None:
        mapping = _mappings.map_bundle(handle)
        self._held, self._device, self._shift = mapping.owner, mapping.device, mapping.base - mapping.original

    @property
    def _bundle_handle(self) -> _core.Handle:
        return self._handle.parent if self._device == HOST else self._handle

    def _map_again(self) -> "Bundle":
        """The same version, without what has been written through this object's views. Writes to it stay its own."""
        return Bundle._of(self._bundle_handle)

    @property
    def _full_name(self) -> str:
        return f"~{self.owner}/{self.name}"

    @property
    def is_current(self) -> bool:
        """False once this version has been replaced or removed, or was lost with the daemon."""
        handle = self._bundle_handle
        if self._has_newer:
            return False
        if not handle.forked:
            return _core.bundle_is_current(handle)
        # The daemon's news goes to the parent, so a forked child asks.
        try:
            versions = _core.bundle_list(_connections.usable_context_of(handle), self._full_name)
        except NoDaemonError:
            return True  # as in the parent: only a daemon that has come back can say what it has lost
        return any(fields[8] == self._id and info_from(fields).current for fields in versions)

    def wait_newer(self, timeout: float | None = None) -> bool:
        """Waits until another version has this bundle's name, and says whether one has. It opens and loads nothing."""
        context = _connections.usable_context_of(self._handle)
        try:
            _core.bundle_wait_for_other(context, self._full_name, self._id, milliseconds(timeout))
        except (NotFoundError, TimedOutError):
            return False
        self._has_newer = True
        return True

    def resident(self, *, timeout: float | None = None) -> _residence.Resident:
        """A `with` or `async with` block during which it is on its GPU. See gpupool.resident()."""
        return _residence.Resident(lambda: (self._bundle_handle,), timeout)

    def sleep(self) -> None:
        """From now on it is awake only in resident() blocks. This moves nothing, and ends no block that is running."""
        _residence.put_to_sleep([self._bundle_handle])

    @property
    def is_asleep(self) -> bool:
        """Whether it must not be used now, be its bytes still on the GPU or not. Never true on the host."""
        return self._device != HOST and _core.bundle_is_asleep(self._handle)

    def __repr__(self) -> str:
        return f"<gpupool.Bundle {self.name!r} version {self.version}: {len(self)} blocks, {self.nbytes} bytes>"


def resident(*bundles: Bundle, timeout: float | None = None) -> _residence.Resident:
    """A `with` or `async with` block during which these bundles, of one context, are on their GPUs.

    Entering wakes all of them or none, at the addresses that they had, and waits up to `timeout` for room. After the
    last block they are asleep: the daemon may take their memory, and a kernel that touches it ends this process's use
    of CUDA. On the host it does nothing.

    The bundles must be spillable to be evicted. With sharing="ipc" this raises InvalidError. A TimedOutError names who
    was in the way; gpupool_bundle_wake() in <gpupool/bundle.h> says when the timeout can be overrun. After this process
    has freed a GPU buffer, it can also be overrun by one wait for the queued work.

    - Each open of a bundle has its own addresses, and sleeps by itself with all its views. What a process receives of
      one bundle through queues is one open. The daemon takes the memory once every open is asleep.
    - While a bundle is asleep, gpupool's own copies, queues and __cuda_array_interface__ raise AsleepError. DLPack
      views can be made at any time.
    - Any number of threads and tasks may use one block at once. A block inside another never queues behind those who
      wait for the outer one. Tasks and asyncio.to_thread() calls that a block starts are inside it while it lasts, but
      a plain thread is not.
    - Work that outlives a block is not covered, as when a task is cancelled during asyncio.to_thread(). So put the
      block in the thread that launches the kernels.
    - In asyncio, use `async with`. It uses none of the loop's executors, and cancelling it leaves nothing awake. Before
      driver 555, the end of the last block waits for the GPU's work, and so blocks the loop.
    - A sleep may run on a thread of gpupool's, so queue the work in the GPU's primary context, as PyTorch and CuPy do.
    - Capture and replay graphs inside a block. If the last block ends during a capture that gpupool knows of (see
      Context.trim()), the sleep follows about 10 ms after that capture. It would spoil any other capture, or one that
      another thread begins at that very moment.
    """
    if not bundles or not all(isinstance(each, Bundle) for each in bundles):
        given = ", ".join(type(each).__name__ for each in bundles) or "nothing"
        raise TypeError(f"give one or more Bundles, not {given}; gpupool.torch.resident() takes models")
    return _residence.Resident(lambda: [each._bundle_handle for each in bundles], timeout)


def source_key(*paths: str | os.PathLike[str]) -> str:
    """A key that changes when any of these files, or of the files in these folders, does. It reads almost nothing."""
    return _core.source_key(*map(os.fsencode, paths))
