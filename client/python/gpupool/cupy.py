"""CuPy's memory from the pool."""

import ctypes
from typing import Any

import cupy

from gpupool import _capture, _core
from gpupool._context import Context

__all__ = ["memory_pool"]

_CUDA_ERROR_MEMORY_ALLOCATION = 2


def memory_pool(pool: Context) -> Any:
    """A cupy.cuda.MemoryPool that takes its segments from gpupool. Install it with cupy.cuda.set_allocator(it.malloc).

    CuPy's cache stays on top, and serves most allocations by itself.

    A request for a segment ignores `alloc_timeout`. If it fails, CuPy empties its cache and tries again, and
    gpupool.last_error() says why. After free_all_blocks(), Context.trim() hands the segments to the daemon at once.
    """
    library = ctypes.CDLL(_core.__file__)
    context = pool._hooks_handle()

    def allocator_with(allocate: Any) -> Any:
        hooks = [ctypes.cast(hook, ctypes.c_void_p).value for hook in (allocate, library.gpupool_cupy_free)]
        return cupy.cuda.CFunctionAllocator(context.pointer, *hooks, context)

    usual, capturing = allocator_with(library.gpupool_cupy_alloc), allocator_with(library.gpupool_cupy_alloc_capturing)

    def allocate_segment(size: int) -> Any:
        """CuPy does not check a C allocator's result, and drops its cache to try again only on this very error."""
        segment = (capturing if _capture.is_under_way() else usual).malloc(size)
        if size and not segment.ptr:
            error = cupy.cuda.runtime.CUDARuntimeError(_CUDA_ERROR_MEMORY_ALLOCATION)
            error.add_note(f"gpupool: {_core.last_error()}")
            raise error
        return segment

    return cupy.cuda.MemoryPool(allocate_segment)
