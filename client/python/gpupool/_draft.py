"""Making bundles."""

import sys
import threading
import weakref
from collections.abc import Hashable, Mapping
from typing import Any, TypedDict

from gpupool import _arguments, _core, _handles, _mappings, _sources
from gpupool._bundle import Block, Blocks, Bundle
from gpupool._errors import InvalidError

_REPLACE, _SPILLABLE, _COMMIT_READY, _NOT_SPILLABLE, _KEEP_DEVICE = 1, 2, 4, 128, 256
NO_LOAD, MAY_SLEEP = 8, 512


class BundleOptions(TypedDict, total=False):
    """The keywords of the calls that make a bundle.

    A new version keeps the `ttl`, `mode`, `group` and `spillable` that are left out; with replace=True, `device` too.
    """

    device: object  # default: "host"
    metadata: Mapping[str, str]
    source_key: str | None  # says what it was loaded from; see gpupool.source_key()
    ttl: float | None  # it is removed once nobody has had it open for this many seconds; default: never
    mode: int  # as for a file; default 0o600
    group: str | int | None
    # While nobody has it open and awake, the daemon may move it to host memory when its GPU is short. If there is no
    # room for it now, any call but draft() gives it asleep.
    spillable: bool
    ready: bool  # keep it in host memory until it is first opened


def read_options(options: BundleOptions, *, replace: bool, may_sleep: bool = True) -> "tuple[int, _core.BundleOptions]":
    """Gives the device, and the rest."""
    if unknown := options.keys() - BundleOptions.__optional_keys__:
        raise TypeError(f"a bundle has no option {min(unknown)!r}; it has {', '.join(BundleOptions.__annotations__)}")
    ttl = options.get("ttl")
    if ttl is not None and (isinstance(ttl, str) or not 0 < ttl < 1e15):
        raise InvalidError(f"ttl is {ttl!r}; give a positive number of seconds, or None for never")
    flags = (
        _REPLACE * bool(replace)
        | _SPILLABLE * bool(options.get("spillable"))
        | _NOT_SPILLABLE * (not options.get("spillable", True))
        | _KEEP_DEVICE * (bool(replace) and "device" not in options)
        | _COMMIT_READY * bool(options.get("ready"))
        | MAY_SLEEP * bool(may_sleep and options.get("spillable") and not options.get("ready"))
    )
    return _arguments.device_ordinal(options.get("device", "host")), (
        flags,
        _arguments.count("mode", options.get("mode", 0)),
        _arguments.group_name(options.get("group")),
        _arguments.text_or_none("source_key", options.get("source_key")),
        max(round(ttl * 1000), 1) if ttl is not None else -1 if "ttl" in options else 0,
    )


class Contents:
    """What a bundle is to hold: a mapping of arrays, or a PyTorch module. Arrays on the same bytes are stored once."""

    def __init__(self, arrays: Any) -> None:
        self.metadata: dict[str, str] = {}
        if _sources.is_instance(arrays, "torch.nn", "Module") or _is_state_dict(arrays):
            from gpupool.torch import _state

            with _mappings.InPlace(_sources.gpu_bundles_of(arrays)):
                arrays, self.metadata = _state.contents_of(arrays)
        if not isinstance(arrays, Mapping):
            raise TypeError(f"a bundle is made from a mapping of arrays or a module, not {type(arrays).__name__}")

        self.sources: dict[int, tuple[str, _sources.Source]] = {}  # by index, without the aliases
        first: dict[Hashable, str] = {}
        specs = []
        for index, (tag, value) in enumerate(arrays.items()):
            _arguments.text("a tag", tag)
            try:
                source = _sources.describe(value)
            except InvalidError as error:
                raise InvalidError(f"{tag!r} cannot be stored: {error}") from None
            original = tag if 0 in source.shape else first.setdefault(source.identity(), tag)
            specs.append((tag, source.dtype.code, source.shape, None if original == tag else original))
            if original == tag and 0 not in source.shape:
                self.sources[index] = (tag, source)
        self.specs = tuple(specs)


def _is_state_dict(arrays: object) -> bool:
    """As PyTorch's state_dict() returns it."""
    return isinstance(arrays, dict) and hasattr(arrays, "_metadata") and "torch" in sys.modules


class Draft(Blocks):
    """A bundle that only its creator sees, with writable blocks. Closing it without a commit discards it."""

    _readonly = False

    def __init__(self, handle: _core.Handle, options: BundleOptions) -> None:
        self._held = handle
        self._device = _core.bundle_describe(handle)[10]
        self._lock = threading.Lock()
        self._given: weakref.WeakSet[Block] = weakref.WeakSet()
        self._list_blocks(handle)
        #: Text to be stored with the bundle.
        self.metadata = dict(options.get("metadata") or {})

    def __getitem__(self, tag: str) -> Block:
        block = super().__getitem__(tag)
        self._given.add(block)
        return block

    def _define(self, specs: "tuple[_core.Spec, ...]") -> None:
        _core.bundle_define(self._handle, specs)
        self._list_blocks(self._handle)

    def _fill(self, contents: Contents) -> None:
        """What lies ready in host memory goes in one call, on several threads; the rest one by one, to bound copies."""
        self.metadata |= contents.metadata
        fills = []
        for index, (tag, source) in contents.sources.items():
            if address := source.host_address():
                fills.append((index, 0, address, source.dtype.nbytes(source.shape)))
            else:
                with self[tag] as block:
                    block._write(source)
        _core.bundle_fill(self._handle, tuple(fills))

    def commit(self, *, stream: object = None) -> Bundle:
        """Publishes the bundle once the work on `stream` has finished: by default, on every stream.

        The blocks become read-only where they are, so a later write to a view of them changes nothing for others.
        On a GPU it is fatal.
        """
        with self._lock:
            for key, value in self.metadata.items():
                entry = _arguments.text("a metadata key", key), _arguments.text(f"the metadata of {key!r}", value)
                _core.bundle_set_metadata(self._handle, *entry)
            stream_handle = _handles.finish_work(self._handle, self._device, stream)
            try:
                _core.bundle_commit(self._handle, stream_handle)
                for block in list(self._given):
                    block._readonly = True
                _mappings.adopt_draft(self._handle)
                return Bundle(self._handle, created=True)
            finally:
                self.close()
