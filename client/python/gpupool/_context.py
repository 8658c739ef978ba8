"""A connection to the daemon, and everything that starts from one."""

import os
import weakref
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, TypeVar, Unpack

from gpupool import _arguments, _buffer, _bundle, _connections, _core, _dtypes, _handles, _queues, _sources
from gpupool._arguments import Shape, ShapeLike, count, device_ordinal, milliseconds, shape_of, text, text_or_none
from gpupool._buffer import Buffer
from gpupool._bundle import Bundle, BundleInfo
from gpupool._channels import Consumer, Producer
from gpupool._channels.listing import ChannelInfo, list_channels
from gpupool._channels.producer import ROOM_FOR_ALIGNMENT
from gpupool._draft import MAY_SLEEP, BundleOptions, Contents, Draft, read_options
from gpupool._errors import InvalidError
from gpupool._events import Event, Notifier

_DEFAULT_SOCKET = "/run/gpupool/gpupool.sock"
_SHARING = {"auto": 0, "ipc": 1, "vmm": 2}
_DELIVERY = {"broadcast": 1, "queue": 2}

_Child = TypeVar("_Child", bound=_handles.Holder)


class DeviceInfo(NamedTuple):
    device: str
    model: str
    size: int
    limit: int  # the most that the pool may hold on it


class MemoryInfo(NamedTuple):
    available: int  # an estimate of what this context could still get
    limit: int  # the most that this user may hold


def connect(
    socket: str | os.PathLike[str] | None = None,
    *,
    label: str | None = None,
    sharing: str = "auto",
    alloc_timeout: float | None = 0,
    queue_hold: float | Literal["auto"] | None = "auto",
    notify: Callable[[Event], object] | None = None,
) -> "Context":
    """Connects to the daemon at `socket`: by default $GPUPOOL_SOCKET, else the system's.

    `label` is what `gpupoolctl clients` shows, and `sharing` is "auto", "ipc" or "vmm". A request waits `alloc_timeout`
    seconds for memory.

    An array that is put on a multiprocessing queue waits at most `queue_hold` seconds for its receiver. By default it
    waits for as long as any process could still get it from that queue, and the arguments of a process that died while
    starting go with its Process object. Where gpupool cannot watch the pipe, the default is an hour: for a bare
    ForkingPickler.dumps(), and for a two-way Pipe() on a kernel without unix_diag. Bytes from recv_bytes() must be
    unpickled within a second of closing their connection, and within the hour. Items survive `systemctl restart`. After
    a crash or a stop of the daemon, or `gpupoolctl release --tickets`, get() raises NotFoundError for an item whose
    memory has gone.

    `notify` gets each Event, one at a time, on a thread of gpupool's; an async function runs in the loop that is
    running now. That lasts until the context is closed or dropped, and only in this process. If it raises,
    threading.excepthook is told, and the events go on.
    """
    path = os.path.abspath(socket or os.environ.get("GPUPOOL_SOCKET") or _DEFAULT_SOCKET)
    label = text_or_none("the label", label)
    kind = _arguments.choice("sharing", sharing, _SHARING)
    hold = None if queue_hold == "auto" else milliseconds(queue_hold)
    return Context(_handles.Settings(path, label, kind, milliseconds(alloc_timeout), hold), notify)


class Context(_handles.Holder):
    """Made by connect(). Any thread may use it. A forked child, or one that is sent it, gets a connection of its own.

    Times are in seconds, and None is for good. A device is "host", "cuda:N", or a device of PyTorch or CuPy.

    After a fork, views of host buffers and of committed host bundles stay valid in the child, and their memory returns
    only when the child has gone. Cells, drafts and GPU memory are not inherited, and touching an old view of them is
    fatal. Python 3.12 warns of a fork in a process with threads; a context's own thread is safe to fork with.

    Waits release the GIL, and end on Ctrl-C or on a signal handler's exception, even if the daemon is stopped. A wait
    for the GPU ends within 20 ms, and its call then has no effect: a cell stays unsent, a copy is not made, and what
    was closed waits for the next call. An interrupted commit(stream=...) discards its draft. Python's exit waits for
    the GPU again, and a second Ctrl-C ends the process there. These run to their end first:

    - a copy that has begun, the frameworks' allocators, and a framework's own waits.
    - a receive that unmaps a departed producer's cells, if they are pinned or shared by IPC handle.
    - with sharing="ipc", an allocation that gives up an idle lease for a new one.
    - before driver 555, waits for non-blocking streams, and a bundle's sleep.
    """

    def __init__(self, settings: _handles.Settings, notify: Callable[[Event], object] | None = None) -> None:
        self._settings = settings
        self._notifier = None if notify is None else Notifier(notify)
        self._held = _handles.open_session(settings, events=self._notifier and self._notifier.queue)
        self._hooks: _core.Handle | None = None
        self._children: set[weakref.ref[_handles.Holder]] = set()
        _queues.watch_frameworks()
        if self._notifier:
            self._notifier.start()

    @property
    def _handle(self) -> _core.Handle:
        handle = super()._handle
        if handle.forked:
            handle = self._held = _handles.open_session(self._settings)
        return handle

    def _hooks_handle(self) -> _core.Handle:
        """The frameworks' allocators have a connection to themselves, for three reasons.

        It tells their segments from buffers. It lasts as long as the process, like their caches, while this one can be
        closed. And it never waits for memory: a framework holds its allocator's lock meanwhile, and CuPy the GIL.
        """
        if self._hooks is None or self._hooks.forked:
            _ = self._handle
            self._hooks = _handles.open_session(self._settings._replace(alloc_timeout_ms=0), for_hooks=True)
        return self._hooks

    def _adopt(self, child: _Child) -> _Child:
        self._children.add(weakref.ref(child, self._children.discard))
        return child

    @property
    def socket(self) -> str:
        return self._settings.socket

    def close(self) -> None:
        """Closes its producers, consumers and drafts. The connection ends when the last of its memory is let go."""
        if self._notifier:
            self._notifier.close()
        try:
            self._close_children()
        except BaseException:  # Ctrl-C in one's wait for the GPU must not leave the rest open
            self._close_children()
            raise
        finally:
            self._held = self._hooks = None
        _core.end_deferred()

    def _close_children(self) -> None:
        for reference in self._children.copy():
            if (child := reference()) is not None:
                child.close()

    def __reduce__(self) -> tuple[object, ...]:
        return Context, (self._settings,)

    def __repr__(self) -> str:
        return f"<gpupool.Context at {self.socket}{' closed' if self.closed else ''}>"

    def devices(self) -> list[DeviceInfo]:
        """The host, then the GPUs that both this process and the daemon can use."""
        return [DeviceInfo(_arguments.device_name(each[0]), *each[1:]) for each in _core.devices(self._handle)]

    def mem_info(self, device: object = "host") -> MemoryInfo:
        return MemoryInfo(*_core.mem_info(self._handle, device_ordinal(device)))

    @property
    def tenant(self) -> int:
        """Who owns what this context makes: a uid, or the id of the named tenant whose socket it has connected to."""
        return _core.tenant(self._handle)

    def tenant_name(self, tenant: int) -> str | None:
        """The name of a named tenant, given its id, as in a bundle's `owner`. None for a uid."""
        return _core.tenant_name(self._handle, tenant) or None

    def trim(self) -> None:
        """Hands unused memory back to the daemon now, also that of dropped objects, queues and allocator hooks.

        Host memory goes back as soon as it is let go. Reusing GPU memory takes a wait for all GPU work, which would
        spoil a graph capture, and so happens only inside the program's own calls. Without a trim:

        - Closed buffers go back once 32 MiB or 1,024 of them have gathered, or the daemon needs them, in that close or
          at a later call. Dropped ones do so only at a later call, and with sharing="ipc" closed ones too.
        - A bundle, draft, producer, consumer, context or cell goes back at once if it is closed, and at the next call
          if it is dropped. A dropped consumer stops receiving at once, and a dropped cell also goes back in a receive
          or an acquire that is waiting on its channel.
        - A cell of a consumer with a stream goes back when the stream gets there.

        The next call is trim(), connect(), a context's close(), or one that allocates, opens or closes GPU memory. A
        call on a channel counts only for that channel's cells, and for what its own thread has dropped. A request that
        is already waiting for memory gets dropped buffers, but not dropped bundles or producers, so close those. A
        resident() block that has to ask the daemon gets all that was dropped before it began.

        These calls put the wait off during a capture on PyTorch's or CuPy's current stream, in torch.cuda.graph(), or
        on a consumer's stream. Keep them out of any other capture. Calls that must wait, such as read(), or send()
        without a stream, belong in no capture.
        """
        # Received arrays come first: one of them may be the last holder of an allocation of ours.
        for context in (*_connections.connections_to(self.socket), self._handle, self._hooks):
            if context is not None and not context.forked:
                _core.trim(context)

    # ---- Buffers ----

    def empty(self, shape: ShapeLike, dtype: object = "uint8", *, device: object = "host") -> Buffer:
        """Allocates an array, which is not cleared."""
        return _buffer.allocate(self._handle, device_ordinal(device), _dtypes.parse(dtype), shape_of(shape))

    def array(self, data: object, *, device: object = "host") -> Buffer:
        """Allocates a copy of an array."""
        return _buffer.copy_of(self._handle, device_ordinal(device), data)

    def open(self, ticket: str, shape: ShapeLike | None = None, dtype: object = "uint8") -> Buffer:
        """Opens a ticket from Buffer.share() or gpupool_share(). The default shape covers the whole allocation."""
        extents = None if shape is None else shape_of(shape)
        return _buffer.open_ticket(self._handle, text("a ticket", ticket), _dtypes.parse(dtype), extents)

    # ---- Bundles ----

    def publish(self, name: str, arrays: object, *, replace: bool = False, **options: Unpack[BundleOptions]) -> Bundle:
        """Copies a mapping of arrays, such as a state_dict, or a PyTorch module with all its buffers, into a bundle."""
        contents = Contents(arrays)
        with self._draft(name, contents.specs, replace, options, may_sleep=True) as draft:
            draft._fill(contents)
            return draft.commit()

    def draft(
        self,
        name: str,
        blocks: Mapping[str, tuple[ShapeLike, object]],
        *,
        replace: bool = False,
        **options: Unpack[BundleOptions],
    ) -> Draft:
        """Begins a bundle to fill in place, all zero. `blocks` gives a shape and a type for each tag."""
        specs = tuple(
            (text("a tag", tag), _dtypes.parse(dtype).code, shape_of(shape), None)
            for tag, (shape, dtype) in blocks.items()
        )
        # A draft that begins asleep moves at its commit, from under the views that the caller has made of it.
        return self._adopt(self._draft(name, specs, replace, options, may_sleep=False))

    def _draft(
        self, name: str, specs: "tuple[_core.Spec, ...]", replace: bool, options: BundleOptions, *, may_sleep: bool
    ) -> Draft:
        device, rest = read_options(options, replace=replace, may_sleep=may_sleep)
        return Draft(_core.bundle_create(self._handle, _name(name), device, rest, specs), options)

    def open_bundle(
        self, name: str, *, timeout: float | None = 0, source_key: str | None = None, spillable: bool = False
    ) -> Bundle:
        """Opens the newest version, waiting up to `timeout` for one: with `source_key`, for one that has that key.

        With `spillable`, a spillable bundle for which its GPU has no room now is opened asleep.

        While the daemon cannot use the bundle's GPU, this waits up to `timeout` and then raises NoDeviceError. An open
        host bundle takes one file descriptor.
        """
        options = (MAY_SLEEP * bool(spillable), 0, None, text_or_none("source_key", source_key), 0)
        handle = _core.bundle_open(self._handle, _name(name), options, milliseconds(timeout))
        return Bundle(handle, created=False)

    def open_or_publish(
        self, name: str, loader: Callable[[], object], *, timeout: float | None = None, **options: Unpack[BundleOptions]
    ) -> Bundle:
        """Opens the bundle, or else publishes what `loader` returns. Of all who call, one loads, and the rest wait.

        If the loader raises or dies, another caller takes over. A bundle with another source_key is replaced.
        """
        check_loader(loader)
        found = self._open_or_draft(name, timeout, options)
        if isinstance(found, Bundle):
            return found
        with found as draft:
            contents = Contents(loader())
            draft._define(contents.specs)
            draft._fill(contents)
            return draft.commit()

    def _open_or_draft(
        self, name: str, timeout: float | None, options: BundleOptions, *, other_than: int = 0
    ) -> Bundle | Draft:
        """A draft makes the caller the one who loads. The version whose id is `other_than` counts as stale."""
        device, rest = read_options(options, replace=False)
        wait = milliseconds(timeout)
        handle, must_load = _core.bundle_open_or_create(self._handle, _name(name), device, rest, wait, other_than)
        return Draft(handle, options) if must_load else Bundle(handle, created=False)

    def bundles(self, name: str | None = None) -> list[BundleInfo]:
        """Every version that this user may read, of all names or of one."""
        return [_bundle.info_from(fields) for fields in _core.bundle_list(self._handle, text_or_none("a name", name))]

    def remove_bundle(self, name: str) -> None:
        """Frees the name at once. Readers keep the bytes until they let go."""
        _core.bundle_remove(self._handle, _name(name))

    def spill_bundle(self, name: str) -> None:
        """Moves a bundle that nobody has awake from its GPU to host memory, until it is next opened or woken."""
        _core.bundle_spill(self._handle, _name(name))

    # ---- Channels ----

    def channels(self, name: str | None = None) -> list[ChannelInfo]:
        """The channels that this user may see, with their parties: all, or the one with this name if there is one."""
        return list_channels(self._handle, text_or_none("a name", name))

    def remove_channel(self, name: str) -> None:
        """Removes a queue that is kept only for its waiting cells, and those with it. It must have no party."""
        _core.channel_remove(self._handle, _name(name))

    def producer(
        self,
        name: str,
        shape: ShapeLike | None = None,
        dtype: object = "uint8",
        *,
        cell_size: int | None = None,
        device: object = "host",
        cells: int = 4,
        delivery: str | None = None,
        min_consumers: int = 0,
        keep_consumers: int = 0,
        spin: float | None = None,
        pinned: bool = False,
        mode: int = 0,
        group: str | int | None = None,
    ) -> Producer:
        """Joins a channel with `cells` cells, each with room for an array of this shape and type.

        For records, `cell_size` is the most bytes that the arrays of one have together. `spin` is as for consumer().

        `delivery` is "broadcast" or "queue". A broadcast reaches only those who have joined, so the stream starts once
        `min_consumers` have, and pauses while there are fewer than `keep_consumers`.

        `cell_size` allows for the padding between up to 17 arrays, each of which begins at a multiple of 256 bytes.
        `pinned` page-locks host cells in this process, so that copies to and from a GPU are asynchronous. `mode` and
        `group` let others in: read to consume, and write to produce. A channel takes 64 producers and 32 consumers, and
        a producer has up to 4,096 cells.
        """
        element, extents = _dtypes.parse(dtype), None if shape is None else shape_of(shape)
        size = _cell_size(element, extents, cell_size)
        counts = count("min_consumers", min_consumers), count("keep_consumers", keep_consumers)
        options = (*_channel_terms(group, mode, delivery, pinned, spin), *counts, False, 0, 0)
        room, cells = size if cell_size is None else size + ROOM_FOR_ALIGNMENT, count("cells", cells)
        handle = _core.producer_open(self._handle, _name(name), device_ordinal(device), room, cells, options)
        return self._adopt(Producer(handle, element, extents, size))

    def consumer(
        self,
        name: str,
        *,
        delivery: str | None = None,
        latest: bool = False,
        max_held: int | None = None,
        min_producers: int = 1,
        stream: object = None,
        spin: float | None = None,
        pinned: bool = False,
        mode: int = 0,
        group: str | int | None = None,
    ) -> Consumer:
        """Joins a channel. Its stream ends once `min_producers` have finished, and none is left.

        A `latest` consumer skips to the newest cell, and holds at most `max_held`: by default 2, since a loop still
        has one when it asks for the next. A GPU cell goes back once the work on `stream` has finished, without a wait;
        by default, after a wait for every stream, when it is closed or at the next receive.

        A wait polls for `spin` seconds before it sleeps. By default it polls only while the stream is busy.

        `spin=0` never polls. Each producer must have more cells than all `latest` consumers may hold together, or the
        join raises LimitError. A queue has no `latest` consumers.
        """
        held = count("max_held", 2 * bool(latest) if max_held is None else max_held)
        terms = _channel_terms(group, mode, delivery, pinned, spin)
        options = (*terms, 0, 0, latest, held, count("min_producers", min_producers))
        stream_handle = _arguments.stream_handle(stream)
        handle = _core.consumer_open(self._handle, _name(name), options, stream, stream_handle)
        if stream_handle:
            _handles.consumer_streams.add(handle, stream_handle)
        return self._adopt(Consumer(handle))


def check_loader(loader: object) -> None:
    if not callable(loader) or _sources.is_instance(loader, "torch.nn", "Module"):
        raise TypeError(f"the loader must be a function that returns the weights, not {type(loader).__name__}")


def _name(name: str) -> str:
    return text("a name", name)


def _cell_size(dtype: _dtypes.DType, shape: Shape | None, given: int | None) -> int:
    if given is None and shape is None:
        raise TypeError("a producer needs the shape of its arrays, or a cell_size in bytes for its records")
    needed = 0 if shape is None else dtype.nbytes(shape)
    size = needed if given is None else _arguments.size("cell_size", given)
    if size < needed:
        raise InvalidError(f"{dtype.name}{list(shape or ())} does not fit in a cell_size of {size} bytes")
    return size


def _channel_terms(
    group: str | int | None, mode: int, delivery: str | None, pinned: bool, spin: float | None
) -> tuple[str | None, int, int, bool, int]:
    kind = 0 if delivery is None else _arguments.choice("delivery", delivery, _DELIVERY)
    return _arguments.group_name(group), count("mode", mode), kind, pinned, _arguments.spin_us(spin)
