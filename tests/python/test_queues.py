import multiprocessing
from multiprocessing.reduction import ForkingPickler

import gpupool
import numpy as np
import pytest
from support import MIB, PATIENCE_S, is_all_returned, wait_until


def cross(value):
    return ForkingPickler.loads(ForkingPickler.dumps(value))


def put_and_exit(queue, device):
    pool = gpupool.connect()
    buffer = pool.array(np.arange(MIB), device=device)
    queue.put({"buffer": buffer, "again": buffer.view(offset=8)})
    queue.put(buffer.numpy()[::-2] if device == "host" else buffer)


def test_arrays_survive_their_senders_exit(daemon, device):
    spawn = multiprocessing.get_context("spawn")
    queue = spawn.Queue()
    sender = spawn.Process(target=put_and_exit, args=(queue, device))
    sender.start()
    sender.join(PATIENCE_S)  # a copy would fill the pipe, and it could not exit
    assert sender.exitcode == 0

    first = queue.get()
    assert (type(first["buffer"]), first["buffer"].device, first["again"].shape) == (gpupool.Buffer, device, (MIB - 1,))
    assert first["buffer"].read() == np.arange(MIB).tobytes()
    del first
    second = queue.get()
    assert second[0] == MIB - 1 if device == "host" else second.read() == np.arange(MIB).tobytes()


def test_a_view_arrives_as_the_same_memory(pool):
    whole = pool.array(np.arange(24.0).reshape(4, 6)).numpy()
    for view in (whole, whole.T, whole[1:, ::-2], whole[2, 3, ...], whole.view("i4")):
        arrived = cross(view)
        view[...] += 1
        assert (arrived.dtype, arrived.strides, arrived.tolist()) == (view.dtype, view.strides, view.tolist())


def test_other_arrays_travel_as_before(pool):
    pool.empty(1).numpy()
    for array in (np.arange(3), np.array(["a", None]), np.zeros((0, 2)), np.ma.masked_less([1, 2], 2)):
        assert (type(cross(array)), cross(array).tolist()) == (type(array), array.tolist())


def test_what_has_no_ticket_arrives_as_a_copy(pool):
    block = pool.publish("b", {"x": np.arange(6).reshape(2, 3)})["x"]
    assert cross(block).numpy().tolist() == [[0, 1, 2], [3, 4, 5]]
    assert cross(block.numpy().T).tolist() == [[0, 3], [1, 4], [2, 5]]
    assert cross(block.numpy()[:0]).shape == (0, 3)
    with gpupool.local_daemon():
        later = gpupool.connect()  # whose daemon has nothing to do with it, and is gone
    assert cross(pool.empty((0, 2), "int8")).shape == (0, 2)
    later.close()


def test_an_array_that_nobody_receives_is_let_go(daemon):
    pool = gpupool.connect(queue_hold=0.05)
    message = ForkingPickler.dumps(pool.empty(MIB))
    wait_until(lambda: is_all_returned(pool))
    with pytest.raises(gpupool.NotFoundError):
        ForkingPickler.loads(message)


def test_trimming_returns_the_memory_of_received_arrays(pool, device):
    pickled = ForkingPickler.dumps(pool.array(b"abc", device=device))
    assert ForkingPickler.loads(pickled).read() == b"abc"
    assert is_all_returned(pool)
