"""PyTorch models on shared weights, and PyTorch's memory from the pool. Start with shared()."""

from gpupool.torch._attach import attach, attach_or_load
from gpupool.torch._inspect import bundle_of, is_shared, unshared
from gpupool.torch._mem_pool import mem_pool
from gpupool.torch._resident import resident, sleep
from gpupool.torch._shared import shared
from gpupool.torch._state import state_dict

__all__ = [
    "attach",
    "attach_or_load",
    "bundle_of",
    "is_shared",
    "mem_pool",
    "resident",
    "shared",
    "sleep",
    "state_dict",
    "unshared",
]
