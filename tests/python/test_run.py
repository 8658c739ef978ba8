"""NVIDIA's own Python packages, unmodified, as jobs of `gpupoolctl run`."""

import subprocess
import sys
import textwrap

import gpupool
import pytest
from support import MIB, PATIENCE_S, PROGRAMS

# used() waits for the daemon's count to be what the fake driver has in use, since a pool shrinks where no hook sees it.
PRELUDE = f"""
import ctypes, json, subprocess, time
from cuda.bindings import driver
from cuda.core import *

MIB = {MIB}
gpu = Device(0)
gpu.set_current()
stream = gpu.create_stream()
in_driver = ctypes.CDLL("libcuda.so.1").fakecuda_bytes_in_use
in_driver.restype = ctypes.c_uint64

def counted():
    (job,) = json.loads(subprocess.check_output([{str(PROGRAMS / "gpupoolctl")!r}, "clients", "--json"]))["jobs"]
    return sum(device["used_bytes"] for device in job["devices"])

def used():
    while counted() != in_driver(0):
        time.sleep(0.02)
    return in_driver(0) // MIB
"""


@pytest.fixture
def run(fake, tmp_path, monkeypatch):
    """Runs code as a job with a limit of 128 MiB, on a machine where no other test takes memory."""
    monkeypatch.setenv("FAKECUDA_DIR", str(tmp_path))

    def run_job(code, status=0):
        program = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
        command = [PROGRAMS / "gpupoolctl", "run", "--max-size", "128MiB", "--label", "script", *program]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S, check=False)
        assert done.returncode == status, done.stderr
        return done

    with gpupool.local_daemon():
        yield run_job
    assert not (tmp_path / "misuse").exists()


def test_every_package_sees_the_limit(run):
    done = run("""
        import pynvml
        from cuda.core import system

        driver.cuMemAlloc(28 * MIB)
        _, free, total = driver.cuMemGetInfo()
        print(total // MIB, free // MIB, driver.cuDeviceTotalMem(0)[1] // MIB)
        pynvml.nvmlInit()
        handle = pynvml.nvmlDeviceGetHandleByIndex(0)
        first, second = (pynvml.nvmlDeviceGetMemoryInfo(handle, version) for version in (None, pynvml.nvmlMemory_v2))
        for memory in (first, second, system.Device(index=0).memory_info):
            print(memory.total // MIB, memory.free // MIB, memory.used // MIB)
    """)
    assert done.stdout.splitlines() == ["128 100 128", *["128 100 28"] * 3]


@pytest.mark.parametrize("per_thread", ["0", "1"])
def test_the_bindings_get_the_whole_limit_and_no_more(run, monkeypatch, per_thread):
    monkeypatch.setenv("CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM", per_thread)
    done = run("""
        plain, ordered = driver.cuMemAlloc(64 * MIB)[1], driver.cuMemAllocAsync(64 * MIB, 0)[1]
        print(used(), driver.cuMemAlloc(1)[0].name, driver.cuMemAllocAsync(1, 0)[0].name)
        driver.cuMemFree(plain)
        driver.cuMemFreeAsync(ordered, 0)
        driver.cuStreamSynchronize(0)
        print(used())
    """)
    assert done.stdout.split() == ["128", *["CUDA_ERROR_OUT_OF_MEMORY"] * 2, "0"]


def test_the_resources_of_cuda_core_are_counted_refused_and_returned(run):
    done = run("""
        own_pool = DeviceMemoryResource(gpu, DeviceMemoryResourceOptions())
        for resource in (own_pool, VirtualMemoryResource(gpu), gpu.memory_resource):
            buffer = resource.allocate(96 * MIB, stream=stream)
            print(used())
            try:
                resource.allocate(96 * MIB, stream=stream)
            except CUDAOutOfMemoryError:
                print("refused")
            buffer.close(stream)
            stream.sync()
        # cuda.core has its pools keep what is freed.
        driver.cuMemPoolTrimTo(gpu.memory_resource.handle, 0)
        pinned = PinnedMemoryResource().allocate(256 * MIB, stream=stream)
        print(used())
    """)
    assert done.stdout.split() == [*["96", "refused"] * 3, "0"]


def test_a_graph_of_cuda_core_counts_until_a_trim(run):
    done = run("""
        resource, builder = GraphMemoryResource(gpu), gpu.create_graph_builder().begin_building()
        resource.allocate(MIB, stream=builder).close()
        graph = builder.end_building().complete()
        graph.launch(stream)
        stream.sync()
        print(used())
        graph.close()
        resource.trim()
        print(used())
    """)
    assert done.stdout.split() == ["32", "0"]


def test_a_script_that_dies_of_a_refusal_is_told_why(run):
    done = run("kept = [gpu.allocate(96 * MIB, stream=stream) for _ in range(2)]", status=1)
    assert "CUDA_ERROR_OUT_OF_MEMORY" in done.stderr
    assert "gpupoolctl: the job was refused memory: cannot get 96 MiB on cuda:0: job script" in done.stderr
    assert "uses 96 MiB of its limit of 128 MiB" in done.stderr
