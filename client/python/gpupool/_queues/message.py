"""The sender's side of one pickled item: what the daemon has been asked to hold for it."""

from collections.abc import Callable
from typing import NamedTuple

from gpupool import _buffer, _bundle, _core, _dtypes, _handles, _mappings
from gpupool._arguments import HOST
from gpupool._array import Array
from gpupool._connections import connection_for, usable_context_of
from gpupool._errors import Error, InvalidError, NoMemoryError
from gpupool._queues import receiving, route
from gpupool._queues.places import Place

# With queue_hold="auto", how long an item is held once it is not known to be waiting in a pipe.
_AUTO_HOLD_MS = 3_600_000


class _Call:
    """Arrives as the result of the call. Pickle makes it only once, however often the message mentions it."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[object, ...]:
        return self._reduced


class Reference(NamedTuple):
    """Arrives as an Array of bytes."""

    whole: _Call
    offset: int
    size: int

    def __reduce__(self) -> tuple[object, ...]:
        return receiving.part_of, tuple(self)


class Message:
    """Where refer() or copy() fails it gives None, and the caller tries the next way. A sleeping bundle has no way."""

    def __init__(self) -> None:
        self._wholes: dict[tuple[int, int], _Call | None] = {}  # by device and base
        self._holds: list[tuple[_core.Handle, int]] = []
        self._finished: set[int] = set()
        self._refused: dict[int, int] = {}  # the smallest copy that each device had no room for
        self._route: int | None = None
        self._leaves_the_user = False
        #: For each array that was open when the item was put on a Queue, a view that keeps its memory.
        self.views: dict[Array, Array] = {}
        #: The bundles on a GPU whose bytes stay in place until it has been pickled.
        self.in_place: dict[_core.Handle, _mappings.InPlace] = {}
        #: The addresses of the PyTorch storages that it has in full.
        self.storages: set[int] = set()

    def refer(self, place: Place, address: int, size: int) -> Reference | None:
        """A reference to these very bytes."""
        self.keep_in_place(place)
        if address < place.base or address + size > place.base + place.size or self._leaves_the_user:
            return None
        if place.mapping and place.mapping.is_written(address, size):
            return None
        key = place.device, place.base
        if key not in self._wholes:
            try:
                self._wholes[key] = self._hold_bundle(place) if place.mapping else self._hold_buffer(place)
            except Error:  # it is a cell or a draft, or the daemon has gone or has restarted since
                self._wholes[key] = None
        whole = self._wholes[key]
        return None if whole is None else Reference(whole, address - place.base, size)

    def copy(self, place: Place, size: int, fill: Callable[[_buffer.Buffer], object]) -> Reference | None:
        """A reference to a new buffer on the same device, which `fill` has written."""
        settings = place.session.settings
        if self._leaves_the_user or settings.queue_hold_ms == 0 or size >= self._refused.get(place.device, size + 1):
            return None
        try:
            context = connection_for(settings) if place.context.forked or settings.alloc_timeout_ms else place.context
            buffer = _buffer.allocate(context, place.device, _dtypes.BYTE, (size,))
            self.finish_work(place)
            fill(buffer)
            return Reference(self._hold_ticket(context, settings, buffer.address), 0, size)
        except NoMemoryError:
            self._refused[place.device] = size  # a refusal takes a recall, and a model has hundreds of tensors
        except Error:
            pass
        return None

    def keep_in_place(self, place: Place) -> None:
        if place.mapping and place.device != HOST and place.mapping.bundle not in self.in_place:
            self.in_place[place.mapping.bundle] = _mappings.InPlace([place.mapping.bundle])

    def finish_work(self, place: Place) -> None:
        """Nobody knows which stream has written to an array, so this waits for all."""
        if place.device != HOST and place.device not in self._finished:
            _core.finish_device(place.context, place.device)
            self._finished.add(place.device)

    def cancel(self) -> None:
        """Pickling has failed, so nobody will come for these."""
        for context, hold in self._holds:
            _core.end_hold(context, hold)

    def _hold_buffer(self, place: Place) -> _Call | None:
        session = place.session
        if place.context.forked or session.for_hooks:
            return None
        self.finish_work(place)
        return self._hold_ticket(place.context, session.settings, place.base)

    def _hold_ticket(self, context: _core.Handle, settings: _handles.Settings, address: int) -> _Call:
        ticket = _core.share(context, address, 0, 0)
        return _Call(receiving.open_ticket, settings, ticket, self._hold(context, settings, ticket, 0))

    def _hold_bundle(self, place: Place) -> _Call | None:
        assert place.mapping is not None
        fields = _core.bundle_describe(place.mapping.bundle)
        info, bundle_id, settings = _bundle.info_from(fields), fields[8], place.session.settings
        if place.device == HOST and info.state != "loaded":
            return None  # this is the host's copy of a GPU's bundle, and the receiver would get the GPU's
        hold = self._hold(usable_context_of(place.context), settings, None, bundle_id)
        return _Call(receiving.open_bundle, settings, f"~{info.owner}/{info.name}", bundle_id, hold)

    def _hold(self, context: _core.Handle, settings: _handles.Settings, ticket: str | None, bundle_id: int) -> int:
        limit = settings.queue_hold_ms
        if limit == 0:
            return 0
        if self._route is None:
            self._route = route.find()
        try:
            hold = _core.hold(context, ticket, bundle_id, limit or _AUTO_HOLD_MS, limit is None, self._route)
        except InvalidError:  # the connection may lead to another user or machine
            self._leaves_the_user = True
            raise
        self._holds.append((context, hold))
        return hold
