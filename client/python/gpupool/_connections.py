"""Connections for when the program has none to offer: to receive from a queue, and for a forked child's inheritance."""

from gpupool import _core, _handles

# By socket and kind of sharing, since a context cannot open a ticket of the other kind.
_connections: dict[tuple[str, int], _core.Handle] = {}


def connection_for(settings: _handles.Settings) -> _core.Handle:
    """One serves all that this process receives from a daemon, and keeps its mappings warm.

    It never waits for memory, as the memory that it would wait for may be further down the same queue.
    """
    key = settings.socket, settings.sharing
    context = _connections.get(key)
    if context is None or context.forked:
        context = _connections[key] = _handles.open_session(settings._replace(label=None, alloc_timeout_ms=0))
    return context


def usable_context_of(handle: _core.Handle) -> _core.Handle:
    """The handle's context, or in a forked child a connection of the child's own to the same daemon."""
    context = _handles.context_of(handle)
    return connection_for(_handles.sessions[context].settings) if context.forked else context


def connections_to(socket: str) -> list[_core.Handle]:
    return [context for (its_socket, _), context in _connections.copy().items() if its_socket == socket]


def forget_daemon(socket: str) -> None:
    for key in _connections.copy():
        if key[0] == socket:
            _connections.pop(key, None)
