"""GPU memory pooled and shared between processes. Start with connect(), or with local_daemon() if no daemon runs.

gpupool.torch, gpupool.transformers and gpupool.cupy import their libraries, and are themselves imported at first use.
"""

import importlib
from typing import TYPE_CHECKING

from gpupool import _library  # noqa: F401 - it must be the first to load the extension

# isort: split
from gpupool import _capture  # noqa: F401 - it registers itself with the extension
from gpupool._array import Array
from gpupool._buffer import Buffer
from gpupool._bundle import Block, Bundle, BundleHolder, BundleInfo, resident, source_key
from gpupool._channels import Cell, Consumer, Producer
from gpupool._channels.listing import ChannelInfo, PartyInfo, QueueCounts
from gpupool._context import Context, DeviceInfo, MemoryInfo, connect
from gpupool._core import last_error
from gpupool._core import version as __version__
from gpupool._daemon import LocalDaemon, local_daemon
from gpupool._draft import BundleOptions, Draft
from gpupool._errors import (
    AbortedError,
    AsleepError,
    ClosedError,
    DeniedError,
    DriverError,
    Error,
    ExistsError,
    ForkedError,
    InterruptError,
    InvalidError,
    LimitError,
    NoDaemonError,
    NoDeviceError,
    NoMemoryError,
    NotFoundError,
    ProtocolError,
    QuotaError,
    SystemCallError,
    TimedOutError,
)
from gpupool._events import Event
from gpupool._residence import Resident

__all__ = [
    "AbortedError",
    "Array",
    "AsleepError",
    "Block",
    "Buffer",
    "Bundle",
    "BundleHolder",
    "BundleInfo",
    "BundleOptions",
    "Cell",
    "ChannelInfo",
    "ClosedError",
    "Consumer",
    "Context",
    "DeniedError",
    "DeviceInfo",
    "Draft",
    "DriverError",
    "Error",
    "Event",
    "ExistsError",
    "ForkedError",
    "InterruptError",
    "InvalidError",
    "LimitError",
    "LocalDaemon",
    "MemoryInfo",
    "NoDaemonError",
    "NoDeviceError",
    "NoMemoryError",
    "NotFoundError",
    "PartyInfo",
    "Producer",
    "ProtocolError",
    "QueueCounts",
    "QuotaError",
    "Resident",
    "SystemCallError",
    "TimedOutError",
    "__version__",
    "connect",
    "last_error",
    "local_daemon",
    "resident",
    "source_key",
]

if TYPE_CHECKING:
    from gpupool import cupy as cupy
    from gpupool import torch as torch
    from gpupool import transformers as transformers
else:

    def __getattr__(name: str) -> object:
        if name in ("cupy", "torch", "transformers"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
