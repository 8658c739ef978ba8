"""Whether a CUDA graph is being captured, so that a wait for all GPU work can be put off.

The driver answers only for a given stream. So this asks about every stream that we know of, and starts no framework.
"""

import sys

from gpupool import _core, _handles


def is_under_way() -> bool:
    return _in_torch() or _in_cupy() or any(_core.is_capturing(each.device, stream) for each, stream in _consumers())


def _consumers() -> list[tuple[_core.Handle, int]]:
    return [(handle, stream) for handle, stream in _handles.consumer_streams.items() if handle.uses_gpu]


def _in_torch() -> bool:
    """The current stream is this thread's. torch.cuda.graph() has one stream that shows other threads' captures too."""
    try:
        cuda = sys.modules["torch"].cuda
        if not cuda.is_initialized():
            return False
        if cuda.is_current_stream_capturing():
            return True
        shared = cuda.graph.default_capture_stream
        return shared is not None and _core.is_capturing(shared.device.index, shared.cuda_stream)
    except (KeyError, AttributeError, RuntimeError):  # not imported, half imported, or its driver call failed
        return False


def _in_cupy() -> bool:
    try:
        stream = sys.modules["cupy"].cuda.get_current_stream()
        return bool(stream.ptr and stream.is_capturing())
    except (KeyError, AttributeError, RuntimeError):
        return False


_core.set_capture_probe(is_under_way)
