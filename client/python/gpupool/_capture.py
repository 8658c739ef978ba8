"""Whether a CUDA graph is being captured, so that what would spoil the capture can be put off.

The driver answers only for a given stream. So this asks about every stream that we know of, and starts no framework.
"""

import sys
from typing import TypeAlias

from gpupool import _core, _handles

# Its device, its handle, and what keeps it alive.
Stream: TypeAlias = tuple[int, int, object]


def is_under_way() -> bool:
    return any(_core.is_capturing(device, handle) for device, handle, _ in streams())


def streams() -> list[Stream]:
    """Those that may be being captured. Another thread can ask about them later, when they are no longer current."""
    found = _of_torch() if "torch" in sys.modules else []
    if "cupy" in sys.modules:
        found += _of_cupy()
    if _handles.consumer_streams:
        found += [(each.device, stream, each) for each, stream in _handles.consumer_streams.items() if each.uses_gpu]
    return found


def _of_torch() -> list[Stream]:
    """The current stream is this thread's. torch.cuda.graph() has one stream that shows other threads' captures too."""
    try:
        cuda = sys.modules["torch"].cuda
        if not cuda.is_initialized():
            return []
        current = cuda.current_stream() if cuda.is_current_stream_capturing() else None
        both = current, cuda.graph.default_capture_stream
        return [(each.device.index, each.cuda_stream, each) for each in both if each is not None]
    except (KeyError, AttributeError, RuntimeError):  # half imported, or its driver call failed
        return []


def _of_cupy() -> list[Stream]:
    try:
        cuda = sys.modules["cupy"].cuda
        stream = cuda.get_current_stream()
        return [(cuda.get_device_id(), stream.ptr, stream)] if stream.ptr and stream.is_capturing() else []
    except (KeyError, AttributeError, RuntimeError):
        return []


_core.set_capture_probe(is_under_way)
