"""The allocators for PyTorch and CuPy, called through their C signatures on the fake driver."""

import ctypes
import time
import weakref

import gpupool
import pytest
from gpupool import _core
from support import MIB, PATIENCE_S, assert_late_work_hits_no_later_allocation, leased_bytes, wait_until

pytestmark = pytest.mark.usefixtures("fake")


def hook(name, result, *parameters):
    return ctypes.CFUNCTYPE(result, *parameters)((name, ctypes.CDLL(_core.__file__)))


POINTER, SIZE, INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def torch_hooks(context, stream):
    _core.set_torch_context(context)
    allocate = hook("gpupool_torch_alloc", POINTER, SIZE, INT, POINTER)
    free = hook("gpupool_torch_free", None, POINTER, SIZE, INT, POINTER)
    return lambda size: allocate(size, 0, stream), lambda address: free(address, MIB, 0, stream)


def cupy_hooks(context, _):
    allocate = hook("gpupool_cupy_alloc", POINTER, POINTER, SIZE, INT)
    free = hook("gpupool_cupy_free", None, POINTER, POINTER, INT)
    return lambda size: allocate(context.pointer, size, 0), lambda address: free(context.pointer, address, 0)


@pytest.mark.parametrize("hooks", [torch_hooks, cupy_hooks])
def test_allocator_hooks(pool, fake, hooks):
    context = pool._hooks_handle()
    allocate, free = hooks(context, fake.stream())
    assert_late_work_hits_no_later_allocation(fake, allocate, free)
    assert allocate(0) is None
    free(None)
    assert allocate(2 << 30) is None
    assert "GiB" in gpupool.last_error()

    # A framework that drops its cache asks again at once.
    for _ in range(3):
        segment = allocate(800 * MIB)
        assert segment and leased_bytes() >= 800 * MIB
        fake.queue_fill(segment, 1, 1, fake.stream())
        free(segment)
    pool.trim()
    assert leased_bytes() == 0


def test_allocator_hooks_are_refused_at_once_so_that_a_framework_drops_its_cache(daemon):
    with gpupool.connect(alloc_timeout=PATIENCE_S) as pool:
        allocate, free = cupy_hooks(pool._hooks_handle(), None)
        cached, began = allocate(800 * MIB), time.monotonic()
        assert allocate(800 * MIB) is None
        assert time.monotonic() - began < PATIENCE_S
        free(cached)


def test_pytorchs_segments_go_back_to_the_context_they_came_from(pool):
    earlier = weakref.ref(pool._hooks_handle())
    allocate, free = torch_hooks(earlier(), None)
    segment = allocate(MIB)
    pool.close()
    torch_hooks(gpupool.connect()._hooks_handle(), None)
    free(segment)
    _core.trim(earlier())
    wait_until(lambda: leased_bytes() == 0)


def test_pytorchs_hooks_spoil_no_capture_on_their_stream(pool, fake):
    stream = fake.stream()
    allocate, free = torch_hooks(pool._hooks_handle(), stream)
    before, buffer = allocate(64 * MIB), pool.empty(64 * MIB, device="cuda:0")
    bundle = pool.publish("b", {"x": b"x"}, device="cuda:0")
    with fake.capture(stream):
        del buffer, bundle
        free(before)
        during = allocate(64 * MIB)
        assert during not in (None, before)
        free(during)
    pool.trim()
    assert leased_bytes() == 0


@pytest.mark.parametrize("hooks", [torch_hooks, cupy_hooks])
@pytest.mark.parametrize("kind", ["buffer", "producer"])
@pytest.mark.parametrize("sharing", ["ipc", "vmm"])
def test_a_segment_gets_the_memory_of_dropped_objects(daemon, hooks, kind, sharing):
    pool = gpupool.connect(sharing=sharing)
    allocate, free = hooks(pool._hooks_handle(), None)
    if kind == "buffer":
        pool.empty(800 * MIB, device="cuda:0")
    else:
        pool.producer("c", 800 * MIB, device="cuda:0", cells=1)
    segment = allocate(800 * MIB)
    assert segment, gpupool.last_error()
    free(segment)
