"""What the tests share: waiting, other processes, the daemon's figures, and the fake driver."""

import contextlib
import ctypes
import json
import os
import subprocess
import sys
import textwrap
import threading
import time
import types
from pathlib import Path

import gpupool

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("GPUPOOL_BUILD_DIR", ROOT / "build")).resolve()
PROGRAMS = Path(gpupool.__file__).parent.resolve() / "bin"
PATIENCE_S = 60
MIB = 1 << 20
TURN_SIZE = 4 * MIB


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def start_python(code, prelude="import gpupool\n", **options):
    """Python 3.12 warns of a fork in a process with threads, and a context has one."""
    command = [sys.executable, "-W", "ignore:This process", "-c", prelude + textwrap.dedent(code)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options)


def run_python(code, status=0, **options):
    """Gives what it printed. It must print nothing to standard error."""
    process = start_python(code, stderr=subprocess.PIPE, **options)
    printed, complaints = process.communicate(timeout=PATIENCE_S)
    assert (process.returncode, complaints) == (status, ""), complaints
    return printed.strip()


def state_of(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]


def is_asleep(pid):
    """Whether the main thread is in a system call that waits."""
    return state_of(pid) == "S"


def ctl(*words):
    return subprocess.run([PROGRAMS / "gpupoolctl", *words], check=True, capture_output=True).stdout


def stats():
    return json.loads(ctl("stats", "--json"))


def leased_bytes():
    return sum(device["leased_bytes"] for device in stats()["devices"])


def own_clients():
    return [client for client in json.loads(ctl("clients", "--json"))["clients"] if client["pid"] == os.getpid()]


def senders():
    return json.loads(ctl("clients", "--json"))["senders"]


def held_tickets():
    return sum(sender["tickets"] for sender in senders())


def deferred_bytes():
    """What `gpupoolctl clients` shows as waiting for this process's next call."""
    return sum(each["deferred_bytes"] for client in own_clients() for each in client["devices"])


def is_all_returned(pool):
    pool.trim()
    return leased_bytes() == 0


class Driver:
    """The fake's first GPU, as a framework uses it. Work that is queued runs only once something waits for it."""

    def __init__(self, library):
        self.library = library
        self.context = ctypes.c_void_p()
        self.gate = ctypes.POINTER(ctypes.c_uint32)()
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(self.context), 0)
        self.call("cuCtxSetCurrent", self.context)

    def call(self, name, *arguments):
        words = [ctypes.c_uint64(each) if isinstance(each, int) else each for each in arguments]
        assert getattr(self.library, name)(*words) == 0, name

    def stream(self):
        """It does not wait for the default stream."""
        stream = ctypes.c_void_p()
        self.call("cuStreamCreate", ctypes.byref(stream), 1)
        return stream.value

    def calls(self, name):
        """How often this process has made a call."""
        return self.library.fakecuda_calls(0, name.encode())

    def barriers(self):
        """How often this process has waited for a whole context."""
        return self.calls("cuCtxSynchronize") + self.calls("cuCtxRecordEvent")

    @contextlib.contextmanager
    def capture(self, stream=None):
        """Captures a graph as PyTorch does, in the global mode. Fails if anything in the block spoils the capture."""
        stream, graph = stream or self.stream(), ctypes.c_void_p()
        self.call("cuStreamBeginCapture_v2", stream, 0)
        try:
            yield stream
        finally:
            self.call("cuStreamEndCapture", stream, ctypes.byref(graph))
            self.call("cuGraphDestroy", graph)

    @contextlib.contextmanager
    def busy(self, stream=None):
        """Work that does not finish before the block does, or before the function that it gives is called."""
        if not self.gate:
            self.call("cuMemHostAlloc", ctypes.byref(self.gate), 4, 2)
            self.gate[0] = 0
        turn = self.gate[0] + 1

        def finish():
            self.gate[0] = max(self.gate[0], turn)

        self.call("cuStreamWaitValue32_v2", self.stream() if stream is None else stream, self.gate, turn, 0)
        try:
            yield finish
        finally:
            finish()

    def queue_fill(self, address, value, size, stream):
        self.call("cuMemsetD8Async", address, value, size, stream)

    def read(self, address, size, stream):
        pinned = ctypes.c_void_p()
        self.call("cuMemHostAlloc", ctypes.byref(pinned), size, 0)
        self.call("cuMemcpyDtoHAsync_v2", pinned, address, size, stream)
        self.call("cuStreamSynchronize", stream)
        data = ctypes.string_at(pinned, size)
        self.call("cuMemFreeHost", pinned)
        return data


def stand_in(framework, stream, is_capturing):
    """Neither framework runs on the fake. These have only the names that gpupool asks, and this thread has `stream`."""
    space, owner = types.SimpleNamespace, threading.current_thread()

    def captures_here():
        return threading.current_thread() is owner and is_capturing()

    if framework == "cupy":
        current = space(ptr=stream, is_capturing=captures_here)
        return space(cuda=space(get_current_stream=lambda: current, get_device_id=lambda: 0))
    on_this_thread, current = framework == "torch", space(device=space(index=0), cuda_stream=stream)
    return space(
        cuda=space(
            is_initialized=lambda: True,
            is_current_stream_capturing=lambda: on_this_thread and captures_here(),
            current_stream=lambda: current,
            graph=space(default_capture_stream=None if on_this_thread else current),
        )
    )


def assert_late_work_hits_no_later_allocation(fake, allocate, free):
    late, prompt = fake.stream(), fake.stream()
    first = allocate(MIB)
    fake.queue_fill(first, 1, MIB, late)
    free(first)
    second = allocate(MIB)
    fake.queue_fill(second, 2, MIB, prompt)
    fake.call("cuStreamSynchronize", prompt)
    fake.call("cuStreamSynchronize", late)
    assert fake.read(second, MIB, prompt) == bytes([2]) * MIB
    free(second)


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class DLVersioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.CFUNCTYPE(None, ctypes.c_void_p)),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )

    def delete(self):
        self.deleter(ctypes.addressof(self))


USED_NAME = b"used_dltensor_versioned"  # a capsule keeps only a pointer to its name


def look_inside(capsule, take=False):
    """Valid while the capsule lives. With `take`, until its delete(), as for a framework that imports it."""
    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    if "dltensor_versioned" in repr(capsule):
        tensor = DLVersioned.from_address(get(capsule, b"dltensor_versioned"))
        if take:
            ctypes.pythonapi.PyCapsule_SetName(ctypes.py_object(capsule), USED_NAME)
        return tensor
    return DLTensor.from_address(get(capsule, b"dltensor"))
