"""Whether an address is in gpupool's memory, and in what."""

import bisect
import functools
import os
from typing import NamedTuple

from gpupool import _core, _handles, _mappings
from gpupool._arguments import HOST


class Place(NamedTuple):
    """An allocation, an opened ticket, a cell, a block of a draft, or a mapping of a bundle."""

    context: _core.Handle  # in a forked child it may be the parent's
    device: int
    base: int
    size: int
    mapping: _mappings.Mapping | None = None

    @property
    def session(self) -> _handles.Session:
        return _handles.sessions[self.context]


def locate(device: int, address: int) -> Place | None:
    if mapping := _mappings.locate(device, address):
        return Place(_handles.context_of(mapping.bundle), mapping.device, mapping.base, mapping.size, mapping)
    for context, _ in _handles.sessions.items():
        if found := _core.find(context, address):
            return Place(context, found[2], found[0], found[1])
    if device == HOST and (inherited := _inherited()):
        place = inherited[bisect.bisect_right(inherited, address, key=lambda each: each.base) - 1]
        if place.base <= address < place.base + place.size:
            return place
    return None


@functools.cache
def _inherited() -> list[Place]:
    """The buffers of this process's ancestors, in order. They stay mapped for as long as it lives."""
    places = [
        Place(owner.parent, HOST, owner.pointer, size) for owner, size in _handles.host_buffers.items() if owner.forked
    ]
    return sorted(places, key=lambda place: place.base)


os.register_at_fork(after_in_child=_inherited.cache_clear)
