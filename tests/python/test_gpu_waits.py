"""A signal handler that raises ends a wait for the GPU's own work, and leaves everything as it was."""

import contextlib
import ctypes
import gc
import os
import signal
import subprocess
import threading
import traceback
from pathlib import Path

import gpupool
import pytest
from gpupool import _mappings
from support import (
    MIB,
    PATIENCE_S,
    TURN_SIZE,
    deferred_bytes,
    is_all_returned,
    is_asleep,
    run_python,
    start_python,
    wait_until,
)

GPU = "cuda:0"


class Stop(BaseException):
    pass


def stop(*_):
    raise Stop


@contextlib.contextmanager
def signalled(fake, handler=stop, stream=None):
    """The GPU is busy in the block, and the handler runs once the block has begun to wait for it."""

    def events():
        return fake.calls("cuCtxRecordEvent") + fake.calls("cuEventRecord")

    def send():
        wait_until(lambda: events() > before or left.is_set())
        if not left.is_set():
            os.kill(os.getpid(), signal.SIGUSR1)

    before, left, gave_in = events(), threading.Event(), []
    previous = signal.signal(signal.SIGUSR1, handler)
    with fake.busy(stream) as finish:
        watchdog = threading.Timer(PATIENCE_S / 4, lambda: (gave_in.append(True), finish()))
        threads = threading.Thread(target=send), watchdog
        for thread in threads:
            thread.start()
        try:
            yield finish
        finally:
            left.set()
            watchdog.cancel()
            for thread in threads:
                thread.join()
            signal.signal(signal.SIGUSR1, previous)
    assert not gave_in, "the wait went on until the GPU had finished"


@contextlib.contextmanager
def interrupted(fake, stream=None):
    with signalled(fake, stream=stream), pytest.raises(Stop) as caught:
        yield
    traceback.clear_frames(caught.tb)  # they refer to handles


@pytest.fixture(autouse=True)
def no_garbage_of_other_tests(fake, pool):
    gc.collect()
    pool.trim()


def test_copies_are_left_undone(fake, pool):
    buffer = pool.array(b"old", device=GPU)
    with interrupted(fake):
        buffer.write(b"new")
    with interrupted(fake):
        buffer.read()
    assert buffer.read() == b"old"


@pytest.mark.parametrize("has_stream", [False, True])
def test_sharing_can_be_repeated(fake, pool, has_stream):
    buffer, stream = pool.array(b"abc", device=GPU), fake.stream()
    with interrupted(fake, stream):
        buffer.share(hold=None, stream=stream if has_stream else None)
    assert pool.open(buffer.share(), 3).read() == b"abc"
    buffer.close()
    assert is_all_returned(pool)


@pytest.mark.parametrize("has_stream", [False, True])
def test_a_draft_stays_unpublished(fake, pool, has_stream):
    draft, stream = pool.draft("b", {"x": (4, "uint8")}, device=GPU), fake.stream()
    with interrupted(fake, stream):
        draft.commit(stream=stream if has_stream else None)
    assert [info.version for info in pool.bundles()] == [0]
    draft.close()
    with interrupted(fake):
        pool.publish("b", {"x": b"abcd"}, device=GPU)
    pool.trim()
    assert pool.bundles() == []


def test_a_commit_goes_on_after_a_handler_that_returns(fake, pool):
    draft, stream = pool.draft("b", {"x": (4, "uint8")}, device=GPU), fake.stream()
    with signalled(fake, lambda *_: finish(), stream) as finish:
        fake.queue_fill(draft["x"].address, 7, 4, stream)
        bundle = draft.commit(stream=stream)
    assert bundle["x"].read() == bytes([7]) * 4


CALLS = {
    "trim": lambda pool: pool.trim(),
    "empty": lambda pool: pool.empty(MIB, device=GPU),
    "connect": lambda pool: gpupool.connect(),
    "open_bundle": lambda pool: pool.open_bundle("b"),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_dropped_bundle_stays_deferred(fake, pool, call):
    pool.publish("b", {"x": bytes(MIB)}, device=GPU)
    with interrupted(fake):
        call(pool)
    assert len(pool.bundles()[0].holders) == 1
    pool.trim()
    assert pool.bundles()[0].holders == ()


@pytest.mark.parametrize("sharing", ["vmm", "ipc"])
def test_a_closed_buffer_is_not_reused_early(fake, daemon, sharing):
    pool = gpupool.connect(sharing=sharing)
    buffer = pool.empty(32 * MIB, device=GPU)
    for call in buffer.close, pool.trim, lambda: pool.empty(32 * MIB, device=GPU):
        with interrupted(fake):
            call()
    assert buffer.closed
    wait_until(lambda: deferred_bytes() == 32 * MIB)
    assert is_all_returned(pool)


def test_unmapping_by_ipc_does_not_wait_in_the_driver(fake, daemon):
    pool = gpupool.connect(sharing="ipc")
    pool.empty(32 * MIB, device=GPU).close()
    with interrupted(fake):
        pool.trim()
    assert is_all_returned(pool)


def test_an_allocation_that_needs_dropped_memory(fake, small_gpu):
    pool = small_gpu()
    pool.empty(2 * TURN_SIZE, device=GPU)
    with interrupted(fake):
        pool.empty(2 * TURN_SIZE, device=GPU)
    assert pool.empty(2 * TURN_SIZE, device=GPU).nbytes == 2 * TURN_SIZE


def test_a_cell_stays_unsent(fake, pool):
    consumer, producer = pool.consumer("c"), pool.producer("c", 1, device=GPU, cells=1)
    with interrupted(fake):
        producer.send(b"x")
    pool.trim()
    with interrupted(fake), producer.acquire():
        pass
    assert pool.channels()[0].sent == 0
    producer.send(b"y", timeout=PATIENCE_S / 4)
    assert consumer.receive().read() == b"y"


def test_a_closed_cell_stays_with_its_consumer(fake, pool):
    consumer, producer = pool.consumer("c"), pool.producer("c", 1, device=GPU, cells=1)
    producer.send(b"x")
    cell = consumer.receive()
    with interrupted(fake):
        cell.close()
    assert pool.channels()[0].in_flight == 1
    producer.send(b"y", timeout=PATIENCE_S)
    assert consumer.receive().read() == b"y"


def test_a_closed_cell_goes_back_although_the_default_stream_is_busy_again(fake, pool):
    consumer, producer = pool.consumer("c"), pool.producer("c", 1, device=GPU, cells=1)
    producer.send(b"x")
    cell = consumer.receive()
    with contextlib.ExitStack() as later:
        with signalled(fake, lambda *_: (finish(), later.enter_context(fake.busy(0)))) as finish:
            cell.close()
        assert pool.channels()[0].in_flight == 0


def test_one_signal_leaves_every_block(fake, pool):
    inner = gpupool.connect()
    bundle, producer = inner.publish("b", {"x": b"x"}, device=GPU), inner.producer("c", 1, device=GPU)
    buffer = inner.empty(32 * MIB, device=GPU)
    with interrupted(fake), inner, bundle, producer, buffer:
        buffer.read()
    assert all(each.closed for each in (inner, bundle, producer, buffer))
    assert [len(channel.producers) for channel in pool.channels()] == [1]
    pool.trim()
    assert (pool.channels(), pool.bundles()[0].holders) == ([], ())


def test_an_interrupted_context_closes_all_its_children(fake, pool):
    inner = gpupool.connect()
    producers = [inner.producer(name, 1, device=GPU) for name in "ab"]
    with interrupted(fake):
        inner.close()
    assert all(each.closed for each in (inner, *producers))


def test_what_comes_during_a_wait_is_neither_awaited_nor_freed(fake, pool):
    """As when another thread keeps the GPU busy. The handler also shows that it may call the package."""
    later = contextlib.ExitStack()
    buffers = [pool.empty(size, device=GPU) for size in (32 * MIB, MIB)]
    bundles = [pool.publish(name, {"x": b"x"}, device=GPU) for name in "ab"]

    def go_on(*_):
        pool.bundles()
        finish()
        later.enter_context(fake.busy())
        later.callback(watchdog.cancel)
        del held[-1]

    def give_in():
        gave_in.append(True)
        later.close()

    for held in buffers, bundles:
        gave_in, watchdog = [], threading.Timer(PATIENCE_S / 4, give_in)
        watchdog.start()
        with signalled(fake, go_on) as finish:
            held.pop(0).close()
        assert not gave_in
        if held is buffers:
            wait_until(lambda: deferred_bytes() == MIB)
        else:
            assert [len(info.holders) for info in pool.bundles()] == [0, 1]
        later.close()


def test_another_threads_wait_does_not_hold_the_main_one(fake, pool):
    bundle = pool.publish("b", {"x": b"x"}, device=GPU)
    thread, before = threading.Thread(target=bundle.close), fake.calls("cuCtxSynchronize")
    with interrupted(fake):
        thread.start()
        wait_until(lambda: fake.calls("cuCtxSynchronize") > before)
        pool.trim()
    thread.join()
    assert pool.bundles()[0].holders == ()


def test_a_running_copy_keeps_a_sleeping_bundle_in_place(fake, small_gpu):
    pool = small_gpu()
    bundle, target = pool.publish("b", {"x": b"x"}, device=GPU, spillable=True), pool.empty(1, device=GPU)
    in_place = _mappings.InPlace([bundle._handle])
    bundle.sleep()
    with interrupted(fake), in_place:
        target.read()
    assert [holder.state for holder in pool.bundles()[0].holders] == ["awake"]
    pool.trim()
    wait_until(lambda: [holder.state for holder in pool.bundles()[0].holders] == ["asleep"])


def test_a_created_context(fake, pool):
    buffer, context = pool.array(b"x", device=GPU), ctypes.c_void_p()
    fake.call("cuCtxCreate_v2", ctypes.byref(context), 0, 0)
    try:
        with interrupted(fake):
            buffer.read()
        assert buffer.read() == b"x"
    finally:
        fake.call("cuCtxDestroy_v2", context)
        fake.call("cuCtxSetCurrent", fake.context)


PRELUDE = f"""
import ctypes, signal, sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
import gpupool, support
signal.signal(signal.SIGINT, signal.default_int_handler)
fake, pool = support.Driver(ctypes.CDLL("libcuda.so.1")), gpupool.connect()
"""


def test_an_old_driver(pool):
    code = """
        buffer = pool.array(b"x", device="cuda:0")
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with fake.busy(0):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                buffer.read()
            except KeyboardInterrupt:
                print("interrupted")
        fake.queue_fill(buffer.address, 121, 1, fake.stream())
        print(buffer.read().decode(), fake.calls("cuCtxRecordEvent"))
        """
    assert (
        run_python(code, prelude=PRELUDE, env=os.environ | {"FAKECUDA_DRIVER_VERSION": "12040"}) == "interrupted\ny 0"
    )


def test_exit_waits_for_the_gpu_until_a_second_ctrl_c(fake, pool):
    code = """
        with pool.producer("c", 1, device="cuda:0"):
            buffer, busy = pool.empty(1, device="cuda:0"), fake.busy()
            busy.__enter__()
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(busy))
            print(flush=True)
            buffer.read()
        """
    child = start_python(code, prelude=PRELUDE, stderr=subprocess.PIPE)
    try:
        child.stdout.readline()
        wait_until(lambda: fake.library.fakecuda_calls(child.pid, b"cuCtxRecordEvent") > 0)
        child.send_signal(signal.SIGINT)
        wait_until(lambda: fake.library.fakecuda_calls(child.pid, b"cuCtxSynchronize") > 0 and is_asleep(child.pid))
        assert len(pool.channels()[0].producers) == 1
        child.send_signal(signal.SIGINT)
        assert child.communicate(timeout=PATIENCE_S)[1].endswith("KeyboardInterrupt\n")
    finally:
        child.kill()
    assert child.returncode == -signal.SIGINT
    wait_until(lambda: pool.channels() == [])
