"""`with` and `async with` blocks, and how they nest."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar

from gpupool import _core
from gpupool._arguments import HOST, milliseconds
from gpupool._residence.wakes import Wake, owners

# The wakes of the blocks that the running code has entered, the innermost first; some may have ended. A task or a
# thread that has been given a copy of the context is inside them too.
_entered: ContextVar[tuple[Wake, ...]] = ContextVar("gpupool.resident", default=())


def _new_entry(bundles: tuple[_core.Handle, ...]) -> tuple[Wake, list[Wake]]:
    """Gives the blocks around it too. It has the owner of one: if it can, of one that has some of the same bundles."""
    if not (outer := [each for each in _entered.get() if each.awake]):
        return Wake(next(owners)), outer
    related = (each for each in outer if any(bundle in each.awake for bundle in bundles))
    return Wake(next(related, outer[0]).owner), outer


class Resident:
    """A block during which some bundles are on their GPU, for `with` or `async with`. Made by the resident() calls.

    Any number of threads and tasks may be in it at once, and may enter it again.
    """

    def __init__(self, find: Callable[[], Iterable[_core.Handle]], timeout: float | None) -> None:
        self._find = find
        self._timeout_ms = milliseconds(timeout)
        self._entries: dict[Wake, bool] = {}

    def _bundles(self) -> tuple[_core.Handle, ...]:
        return tuple({each: None for each in self._find() if each.device != HOST})

    def __enter__(self) -> None:
        if not (bundles := self._bundles()):
            return
        entry, outer = _new_entry(bundles)
        try:
            if not entry.begin_at_once(bundles):
                entry.begin(bundles, self._timeout_ms)
            self._entries[entry] = True
            _entered.set((entry, *outer))
        except BaseException:
            self._entries.pop(entry, None)
            entry.end()
            raise

    async def __aenter__(self) -> None:
        if not (bundles := self._bundles()):
            return
        entry, outer = _new_entry(bundles)
        try:
            if not entry.begin_at_once(bundles):
                from gpupool._residence import tasks  # it imports asyncio

                within = frozenset(bundle for each in outer for bundle in each.awake.copy())
                await tasks.begin(entry, bundles, within, self._timeout_ms)
            self._entries[entry] = True
            _entered.set((entry, *outer))
        except BaseException:
            self._entries.pop(entry, None)
            entry.end()
            raise

    def __exit__(self, *details: object) -> None:
        if entry := self._take_entry():
            entry.end()

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if not (entry := self._take_entry()):
            return
        if kind is GeneratorExit or all(each.has_slept for each in entry.awake):
            entry.end()
        else:
            from gpupool._residence import tasks

            await tasks.end(entry)

    def _take_entry(self) -> Wake | None:
        """A framework may end a block in another context than it began in. Then any one of our entries will do."""
        for entry in _entered.get():
            if self._entries.pop(entry, False):
                return entry
        try:
            return self._entries.popitem()[0]
        except KeyError:  # the bundles are on the host
            return None


def put_to_sleep(bundles: Iterable[_core.Handle]) -> None:
    """As an empty block that never waits. A bare sleep would end the wake of a block that is running."""
    for bundle in bundles:
        if bundle.device != HOST and not _core.bundle_is_asleep(bundle):
            wake = Wake(next(owners))
            try:
                wake.begin_at_once((bundle,))  # if it cannot, the bundle has slept before
            finally:
                wake.end()
