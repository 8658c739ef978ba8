"""NVIDIA's own Python packages, unmodified, on the fake driver: with their own allocators, and as users of our arrays.

They know nothing of gpupool, so they check what it says through DLPack. They also check the fake's reading of the ABI.
"""

import ctypes
import gc
import os

import numpy as np
import pytest
from support import MIB, is_all_returned, run_python

CHUNK = 32 * MIB  # the step in which the fake's pools grow


@pytest.fixture(scope="module")
def core(fake):
    """Imported only now: the packages look for libcuda.so.1 by name, and so find the one that `fake` has loaded."""
    import cuda.core
    import cuda.core.utils

    return cuda.core


@pytest.fixture
def gpu(core):
    device = core.Device(0)
    device.set_current()
    return device


@pytest.fixture
def stream(gpu):
    """It does not wait for the default stream."""
    created = gpu.create_stream()
    yield created
    created.sync()
    created.close()


class Borrowed:
    """One of our arrays as cuda.core sees it, through DLPack alone."""

    def __init__(self, core, array, stream):
        self.core, self.stream = core, stream
        self.view = core.utils.StridedMemoryView.from_dlpack(array, stream_ptr=int(stream.handle))
        self.buffer = core.Buffer.from_handle(self.view.ptr, self.view.size * self.view.dtype.itemsize)

    def read(self):
        data = read(self.core, self.buffer, self.stream)
        return np.frombuffer(data, self.view.dtype).reshape(self.view.shape)

    def queue_write(self, values):
        """From a pool of its own, so that the copy is still queued on return."""
        values = np.ascontiguousarray(values, self.view.dtype)
        staged = self.core.Device(0).allocate(values.nbytes, stream=self.stream)
        staged.copy_from(self.core.Buffer.from_handle(values.ctypes.data, values.nbytes), stream=self.stream)
        self.buffer.copy_from(staged, stream=self.stream)
        staged.close(self.stream)


def read(core, buffer, stream):
    pinned = core.LegacyPinnedMemoryResource().allocate(buffer.size, stream=stream)
    buffer.copy_to(pinned, stream=stream)
    stream.sync()
    data = ctypes.string_at(int(pinned.handle), buffer.size)
    pinned.close()
    return data


def test_it_reads_and_writes_a_buffer(core, stream, pool):
    values = np.arange(12, dtype="float32").reshape(3, 4)
    buffer = pool.array(values, device="cuda:0")
    borrowed = Borrowed(core, buffer, stream)
    view = borrowed.view
    assert (view.ptr, view.device_id, view.is_device_accessible, view.readonly) == (buffer.address, 0, True, False)
    assert np.array_equal(borrowed.read(), values)
    borrowed.queue_write(-values)
    assert buffer.read() == (-values).tobytes()


def test_its_stream_follows_what_the_default_stream_has_queued(core, stream, pool):
    buffer = pool.array(bytes(8), device="cuda:0")
    core.Buffer.from_handle(buffer.address, 8).fill(5, stream=core.LEGACY_DEFAULT_STREAM)
    assert Borrowed(core, buffer, stream).read().tolist() == [5] * 8


def test_its_view_keeps_a_closed_buffer(core, stream, pool):
    with pool.array(b"kept", device="cuda:0") as buffer:
        borrowed = Borrowed(core, buffer, stream)
    del buffer
    assert not is_all_returned(pool)
    assert borrowed.read().tobytes() == b"kept"
    del borrowed
    gc.collect()
    assert is_all_returned(pool)


def test_it_fills_a_draft_and_reads_the_bundle_in_another_process(core, stream, pool):
    draft = pool.draft("b", {"x": ((2, 3), "int16")}, device="cuda:0")
    Borrowed(core, draft["x"], stream).queue_write([[1, 2, 3], [4, 5, 6]])
    with draft.commit(stream=stream):
        printed = run_python("""
            import numpy as np
            from cuda.core import Device, utils
            from cuda.bindings import driver

            Device(0).set_current()
            stream = Device(0).create_stream()
            block = gpupool.connect().open_bundle("b")["x"]
            view = utils.StridedMemoryView.from_dlpack(block, stream_ptr=int(stream.handle))
            values = np.zeros(view.shape, view.dtype)
            (result,) = driver.cuMemcpyDtoHAsync(values.ctypes.data, view.ptr, values.nbytes, stream.handle)
            stream.sync()
            print(result.name, view.readonly, values.dtype, values.tolist())
        """)
    assert printed == "CUDA_SUCCESS True int16 [[1, 2, 3], [4, 5, 6]]"


def test_it_writes_and_reads_cells_on_streams_of_its_own(core, gpu, stream, pool):
    """With one cell, each write lands on the bytes that the last copy may not have read yet."""
    reading = gpu.create_stream()
    consumer = pool.consumer("c", stream=reading)
    producer = pool.producer("c", (4,), "uint8", device="cuda:0", cells=1)
    copies = [gpu.allocate(4, stream=reading) for _ in range(3)]
    for number, copy in enumerate(copies):
        cell = producer.acquire(timeout=60)
        Borrowed(core, cell, stream).queue_write([number] * 4)
        cell.send(stream=stream)
        with consumer.receive(timeout=60) as received:
            Borrowed(core, received, reading).buffer.copy_to(copy, stream=reading)
    assert [read(core, copy, reading) for copy in copies] == [bytes([number] * 4) for number in range(3)]
    consumer.close()
    producer.close()


def on_own_machine(tmp_path, code, **settings):
    """Runs it where no other test takes memory, and with nothing of gpupool loaded."""
    prelude = f"""if True:
        import ctypes
        from cuda.core import *
        from cuda.bindings import driver
        MIB = {MIB}
        def used():
            _, free, total = driver.cuMemGetInfo()
            return total - free
        gpu = Device(0)
        gpu.set_current()
        stream = gpu.create_stream()\n"""
    printed = run_python(code, prelude=prelude, env=os.environ | {"FAKECUDA_DIR": str(tmp_path)} | settings)
    assert not (tmp_path / "misuse").exists()
    return printed.split()


@pytest.mark.usefixtures("fake")
def test_its_allocators_give_usable_memory_and_take_what_they_should(tmp_path):
    printed = on_own_machine(
        tmp_path,
        """
        own_pool = DeviceMemoryResource(gpu, DeviceMemoryResourceOptions())
        host = LegacyPinnedMemoryResource().allocate(4 * MIB, stream=stream)
        resources = [own_pool, VirtualMemoryResource(gpu), PinnedMemoryResource(), ManagedMemoryResource()]
        for value, resource in enumerate([*resources, gpu.memory_resource], 1):
            before = used()
            buffer = resource.allocate(4 * MIB, stream=stream)
            buffer.fill(value, stream=stream)
            buffer.copy_to(host, stream=stream)
            stream.sync()
            assert ctypes.string_at(int(host.handle), host.size) == bytes([value]) * host.size
            print(used() - before)
            buffer.close(stream)
            stream.sync()
        own_pool.close()
        print(used() - gpu.memory_resource.attributes.reserved_mem_current)
        """,
    )
    assert [int(each) for each in printed] == [CHUNK, 4 * MIB, 0, 0, CHUNK, 0]


@pytest.mark.usefixtures("fake")
def test_it_runs_out_of_memory_and_goes_on(tmp_path):
    printed = on_own_machine(
        tmp_path,
        """
        first = gpu.allocate(48 * MIB, stream=stream)
        try:
            gpu.allocate(48 * MIB, stream=stream)
        except CUDAOutOfMemoryError:
            print("refused")
        first.close(stream)
        print(gpu.allocate(48 * MIB, stream=stream).size // MIB)
        """,
        FAKECUDA_MEMORY="64M",
    )
    assert printed == ["refused", "48"]


@pytest.mark.usefixtures("fake")
def test_its_graphs_take_memory_from_their_launch_until_a_trim(tmp_path):
    printed = on_own_machine(
        tmp_path,
        """
        resource, host = GraphMemoryResource(gpu), LegacyPinnedMemoryResource().allocate(MIB, stream=stream)
        builder = gpu.create_graph_builder().begin_building()
        scratch = resource.allocate(MIB, stream=builder)
        scratch.fill(7, stream=builder)
        scratch.copy_to(host, stream=builder)
        scratch.close()
        graph = builder.end_building().complete()
        print(used())
        graph.launch(stream)
        stream.sync()
        assert ctypes.string_at(int(host.handle), MIB) == bytes([7]) * MIB
        print(used(), resource.attributes.reserved_mem_current)
        graph.close()
        resource.trim()
        print(used())
        """,
    )
    assert [int(each) for each in printed] == [0, CHUNK, CHUNK, 0]


@pytest.mark.usefixtures("fake")
def test_its_bindings_can_use_the_per_thread_forms(tmp_path):
    printed = on_own_machine(
        tmp_path,
        """
        driver.cuStreamBeginCapture(driver.CU_STREAM_PER_THREAD, driver.CUstreamCaptureMode(0))
        result, address = driver.cuMemAllocAsync(MIB, 0)
        print(result.name, driver.cuStreamIsCapturing(0)[1].name, driver.cuStreamEndCapture(0)[0].name, used())
        """,
        CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM="1",
    )
    assert printed == ["CUDA_SUCCESS", "CU_STREAM_CAPTURE_STATUS_ACTIVE", "CUDA_SUCCESS", "0"]


@pytest.mark.usefixtures("fake")
def test_nvml_agrees_with_the_driver_about_a_gpu_whose_ordinal_differs(tmp_path):
    printed = on_own_machine(
        tmp_path,
        """
        import pynvml
        from cuda.core import system

        driver.cuMemAlloc(6 * MIB)
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{gpu.uuid}")
        assert pynvml.nvmlDeviceGetName(handle) == gpu.name
        assert pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(1)) == pynvml.nvmlDeviceGetUUID(handle)
        print(pynvml.nvmlDeviceGetCount())
        first, second = (pynvml.nvmlDeviceGetMemoryInfo(handle, version) for version in (None, pynvml.nvmlMemory_v2))
        for memory in (first, second, system.Device(index=1).memory_info):
            print(memory.total // MIB, memory.used // MIB, memory.free // MIB)
        pynvml.nvmlShutdown()
        """,
        CUDA_VISIBLE_DEVICES="1",
        FAKECUDA_MEMORY_1="64M",
    )
    assert printed == ["2", *["64", "6", "58"] * 3]
