"""What the daemon says of channels. The counts are read while cells flow, so they need not add up exactly."""

from typing import NamedTuple

from gpupool import _core
from gpupool._errors import NotFoundError

_STATES = {0: "joined", 1: "finished", 2: "left"}
_DELIVERIES = {0: None, 1: "broadcast", 2: "queue"}


class QueueCounts(NamedTuple):
    waiting: int  # cells that wait for a consumer
    deliveries: int  # the most that any cell in flight has had
    requeued: int  # how often a cell has gone back to wait again
    dropped: int


class PartyInfo(NamedTuple):
    """A producer or a consumer. The other side's numbers are zero."""

    id: int  # a producer's is its cells' producer_id
    label: str  # of its context
    pid: int  # as the daemon sees it
    uid: int
    state: str  # "joined", "finished", or "left" for a producer that is gone and whose cells are still wanted
    in_flight: int  # a producer's cells that are sent and not back; those that a consumer holds or is owed
    # A producer's.
    device: str | None  # as the daemon numbers its GPUs
    cell_size: int  # with the room that producer(cell_size=...) adds for alignment
    nbytes: int  # reserved for its cells
    cells: int
    sent: int
    # A consumer's.
    latest: bool
    received: int
    skipped: int
    queue: QueueCounts | None  # for the producer of a queue


class ChannelInfo(NamedTuple):
    name: str
    owner: int  # a uid, or a named tenant's id
    group: int  # a gid
    mode: int
    delivery: str | None  # "broadcast" or "queue"; None while nobody has chosen
    nbytes: int
    cells: int
    in_flight: int
    sent: int  # this and the next include parties that are gone
    skipped: int
    producers: tuple[PartyInfo, ...]
    consumers: tuple[PartyInfo, ...]
    queue: QueueCounts | None  # for a queue; `requeued` and `dropped` include producers that are gone


def _party_from(fields: "_core.PartyInfo", *, has_queue: bool) -> PartyInfo:
    queue = QueueCounts(*fields[14]) if has_queue else None
    state = _STATES.get(fields[4], "unknown")
    return PartyInfo._make((*fields[:4], state, fields[5], fields[6] or None, *fields[7:14], queue))


def _channel_from(fields: "_core.ChannelInfo") -> ChannelInfo:
    delivery = _DELIVERIES.get(fields[4], "unknown")
    producers = tuple(_party_from(each, has_queue=delivery == "queue") for each in fields[10])
    consumers = tuple(_party_from(each, has_queue=False) for each in fields[11])
    queue = QueueCounts(*fields[12]) if delivery == "queue" else None
    return ChannelInfo(*fields[:4], delivery, *fields[5:10], producers, consumers, queue)


def list_channels(context: _core.Handle, name: str | None) -> list[ChannelInfo]:
    try:
        return [_channel_from(fields) for fields in _core.channel_list(context, name)]
    except NotFoundError:  # as for bundles, an unknown name lists nothing
        return []
