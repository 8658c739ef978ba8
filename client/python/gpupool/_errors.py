"""One exception for each gpupool_status. Its text is the library's sentence."""


class Error(Exception):
    """The base of gpupool's exceptions."""


class InvalidError(Error, ValueError):
    """A wrong argument."""


class NoDaemonError(Error, ConnectionError):
    """No daemon answers at the socket."""


class NoDeviceError(Error):
    """This process cannot see the device, or the daemon does not serve it."""


class NoMemoryError(Error, MemoryError):
    """The device, or the pool's cap on it, has no room."""


class QuotaError(NoMemoryError):
    """This user's quota has no room."""


class NotFoundError(Error, LookupError):
    """No such ticket or name."""


class ExistsError(Error):
    """The name is taken."""


class DeniedError(Error, PermissionError):
    """This user may not."""


class TimedOutError(Error, TimeoutError):
    """The timeout passed."""


class InterruptError(Error):
    """A signal ended a call that cannot be repeated."""


class ClosedError(Error):
    """The object has been closed, or the stream of cells has ended."""


class LimitError(Error):
    """A stated limit, or the open-file limit, was reached."""


class ForkedError(Error):
    """The object belongs to the parent process."""


class DriverError(Error):
    """The CUDA driver failed."""


class ProtocolError(Error):
    """The other side sent something that makes no sense."""


class SystemCallError(Error):
    """A system call failed."""


class AsleepError(Error):
    """The bundle is asleep. Use it inside a resident() block."""


class AbortedError(Error):
    """A producer has ended the stream with Producer.abort(), and all that was sent before has been received."""

    #: What the producer gave.
    reason = ""


_BY_STATUS: dict[int, type[Error]] = {
    1: InvalidError,
    2: NoDaemonError,
    3: NoDeviceError,
    4: NoMemoryError,
    5: QuotaError,
    6: NotFoundError,
    7: ExistsError,
    8: DeniedError,
    9: TimedOutError,
    10: InterruptError,
    11: ClosedError,
    12: LimitError,
    13: ForkedError,
    14: DriverError,
    15: ProtocolError,
    16: SystemCallError,
    17: AsleepError,
    18: AbortedError,
}


def from_status(status: int, sentence: str) -> Error:
    return _BY_STATUS.get(status, Error)(sentence)
