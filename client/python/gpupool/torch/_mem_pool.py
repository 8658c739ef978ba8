"""PyTorch's own GPU memory, from the pool."""

import threading
from typing import Any

import torch

from gpupool import _core
from gpupool._context import Context
from gpupool._errors import NoDeviceError

# The MemPools made so far, by connection, GPU and options, each with the thread that last asked for it.
_mem_pools: dict[object, list[tuple[threading.Thread, Any]]] = {}
_mem_pools_lock = threading.Lock()


def mem_pool(pool: Context, **options: Any) -> Any:
    """A torch.cuda.MemPool, made with `options`, that takes its segments from gpupool. It lasts as long as the process.

    Use it with torch.cuda.use_mem_pool(), on the GPU that is current now. Asking again gives the same one. PyTorch lets
    only one `with` block use a MemPool at a time, so another live thread, or a nested block, gets another. PyTorch's
    cache stays on top. All such pools take new segments from the context that was given last.

    A request for a segment ignores `alloc_timeout`. If it fails, PyTorch raises OutOfMemoryError even if it has unused
    segments, and gpupool.last_error() says why. PyTorch keeps the segments after empty_cache().
    """
    if not torch.backends.cuda.is_built():
        raise NoDeviceError("this PyTorch was built without CUDA, and a MemPool holds only GPU memory")
    device, thread = torch.cuda.current_device(), threading.current_thread()
    with _mem_pools_lock:
        context = pool._hooks_handle()
        _core.set_torch_context(context)
        known = _mem_pools.setdefault((context, device, frozenset(options.items())), [])
        for index, (user, made) in enumerate(known):
            # A MemPool counts one use of its own, and one for each block that is inside it.
            if (user is thread or not user.is_alive()) and made.use_count() == 1:
                known[index] = (thread, made)
                return made
        made = _new_mem_pool(options)
        known.append((thread, made))
        return made


def _new_mem_pool(options: dict[str, Any]) -> Any:
    allocator = torch.cuda.memory.CUDAPluggableAllocator(_core.__file__, "gpupool_torch_alloc", "gpupool_torch_free")
    made = torch.cuda.MemPool(allocator.allocator(), **options)
    # PyTorch crashes if either dies before the tensors in the pool, and Python's exit clears modules in any order.
    _core.keep_for_good((allocator, made))
    return made
