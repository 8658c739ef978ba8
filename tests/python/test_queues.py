"""What arrives, and in which way. test_queue_holds.py has the time between sending and receiving."""

import dataclasses
import multiprocessing
import multiprocessing.connection
import socket
import subprocess
import threading
from multiprocessing.reduction import ForkingPickler

import gpupool
import numpy as np
import pytest
from support import MIB, PATIENCE_S, PROGRAMS, held_tickets, is_all_returned, leased_bytes, run_python, wait_until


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


def test_empty_arrays_arrive(pool):
    block = pool.publish("b", {"x": np.arange(6).reshape(2, 3)})["x"]
    assert cross(block.numpy()[:0]).shape == (0, 3)
    with gpupool.local_daemon():
        later = gpupool.connect()  # whose daemon has nothing to do with it, and is gone
    assert cross(pool.empty((0, 2), "int8")).shape == (0, 2)
    later.close()


def test_trimming_returns_the_memory_of_received_arrays(pool, device):
    pickled = ForkingPickler.dumps(pool.array(b"abc", device=device))
    assert ForkingPickler.loads(pickled).read() == b"abc"
    assert is_all_returned(pool)


def test_an_item_holds_and_opens_a_buffer_once(pool):
    buffer = pool.array(np.arange(100))
    pickled = ForkingPickler.dumps([buffer, *buffer.numpy().reshape(50, 2)])
    assert held_tickets() == 1
    whole, *rows = ForkingPickler.loads(pickled)
    rows[49][1] = -1
    assert whole.numpy()[99] == buffer.numpy()[99] == -1


def test_a_cell_arrives_as_a_copy_and_goes_back_to_its_producer(pool, device):
    with pool.consumer("c") as consumer, pool.producer("c", 3, device=device, cells=1) as producer:
        producer.send(b"abc")
        with consumer.receive() as cell:
            pickled = ForkingPickler.dumps(cell)
        producer.send(b"xyz", timeout=PATIENCE_S)
        consumer.receive().close()
    arrived = ForkingPickler.loads(pickled)
    assert (arrived.read(), arrived.device, arrived.readonly) == (b"abc", device, False)


def test_contexts_with_either_kind_of_sharing_send_to_one_process(daemon, fake):
    for sharing in "ipc", "vmm":
        with gpupool.connect(sharing=sharing) as pool:
            assert cross(pool.array(sharing.encode(), device="cuda:0")).read() == sharing.encode()


# ---- Bundles ----


def test_a_block_arrives_as_its_own_version_without_a_copy(pool, device):
    first = pool.publish("b", {"pad": b"..", "x": np.arange(MIB)}, device=device)
    while_current = ForkingPickler.dumps([first["x"], first["x"].view(shape=2, offset=8)])
    pool.publish("b", {"x": np.zeros(3)}, device=device, replace=True).close()
    once_replaced = ForkingPickler.dumps(first["x"])
    assert (held_tickets(), leased_bytes()) == (2, 0)
    first.close()
    pool.remove_bundle("b")
    pool.trim()

    block, part = ForkingPickler.loads(while_current)
    assert (type(block), block.tag, block.device, block.readonly) == (gpupool.Block, "x", device, True)
    assert (part.address - block.address, part.read(), part.readonly) == (8, np.arange(1, 3).tobytes(), True)
    del block, part
    assert ForkingPickler.loads(once_replaced).read() == np.arange(MIB).tobytes()
    pool.trim()
    wait_until(lambda: not pool.bundles())


def test_writing_to_one_item_of_a_bundle_changes_nothing_else(pool):
    view = pool.publish("b", {"x": np.arange(4)})["x"].numpy()
    first, second = cross(view), cross(view)
    first[0] = 9
    assert (first[0], second[0], view[0], leased_bytes()) == (9, 0, 0, 0)
    assert cross(first).tolist() == [9, 1, 2, 3]


def test_a_receiver_may_keep_more_items_than_it_may_have_mappings(pool, monkeypatch):
    def mappings():
        with open("/proc/self/maps") as maps:
            return sum("memfd" in line for line in maps)

    monkeypatch.setattr("gpupool._queues.receiving._MAX_MAPPINGS", 5)
    rows = pool.publish("b", {"x": np.arange(100).reshape(50, 2)})["x"].numpy()
    before = mappings()
    kept = [cross(row) for row in rows]
    assert np.array_equal(kept, rows) and mappings() - before < 20


def test_the_hosts_copy_of_a_gpus_bundle_arrives_on_the_host(pool, fake):
    block = pool.publish("b", {"x": b"abc"}, device="cuda:0", ready=True)["x"]
    with pool.open_bundle("b"):
        assert (cross(block).device, cross(block).read()) == (block.device, b"abc")


# ---- When a reference or a copy is not to be had ----


def kinds_of_arrays(pool, consumer, producer):
    producer.send(np.arange(4))
    arrays = [pool.array(np.arange(4)), pool.publish("b", {"x": np.arange(4)})["x"], consumer.receive()]
    return arrays + [array.numpy() for array in arrays]


def assert_all_cross_a_queue(arrays):
    queue = multiprocessing.Queue()
    for array in arrays:
        queue.put(array)
    arrived = [queue.get(timeout=PATIENCE_S) for _ in arrays]
    assert [isinstance(each, gpupool.Array) for each in arrived] == [isinstance(each, gpupool.Array) for each in arrays]
    assert all(np.array(each).tolist() == [0, 1, 2, 3] for each in arrived)
    return arrived


def test_no_item_is_lost_to_a_full_pool():
    with gpupool.local_daemon(max_size="8MiB"), gpupool.connect(alloc_timeout=None) as pool:
        consumer, producer = pool.consumer("c"), pool.producer("c", 4, "int64")
        arrays, filler = kinds_of_arrays(pool, consumer, producer), pool.empty(2 * MIB)
        with pytest.raises(gpupool.NoMemoryError):
            gpupool.connect().empty(1)
        cell = assert_all_cross_a_queue(arrays)[2]
        assert np.from_dlpack(cross(cell), copy=True).tolist() == [0, 1, 2, 3]
        cell.close()
        assert cell.closed and not filler.closed


def test_no_item_is_lost_to_a_daemon_that_has_gone_or_is_new(tmp_path, monkeypatch):
    def start():
        started = subprocess.Popen([PROGRAMS / "gpupoold", "--config=/dev/null"], stderr=subprocess.DEVNULL)
        daemons.append(started)
        wait_until(lambda: subprocess.call([PROGRAMS / "gpupoolctl", "release"], stderr=subprocess.DEVNULL) == 0)

    monkeypatch.setenv("GPUPOOL_SOCKET", str(tmp_path / "socket"))
    daemons = []
    try:
        start()
        pool = gpupool.connect()
        consumer, producer = pool.consumer("c"), pool.producer("c", 4, "int64")
        arrays = kinds_of_arrays(pool, consumer, producer)
        on_its_way = ForkingPickler.dumps(arrays[0])
        daemons[0].kill()
        daemons[0].wait()
        assert_all_cross_a_queue(arrays)
        start()
        assert type(assert_all_cross_a_queue(arrays)[0]) is gpupool.Buffer
        with pytest.raises(gpupool.NotFoundError, match="has crashed"):
            ForkingPickler.loads(on_its_way)
        pool.close()
    finally:
        for each in daemons:
            each.terminate()
            each.wait()


def test_a_forked_child_sends_what_it_inherited(daemon):
    printed = run_python("""
        import multiprocessing, numpy
        pool, fork = gpupool.connect(), multiprocessing.get_context("fork")
        buffer, block = pool.array(numpy.arange(1 << 17)), pool.publish("b", {"x": numpy.arange(1 << 17)})["x"]
        queue = fork.Queue()
        child = fork.Process(target=queue.put, args=([buffer, buffer.numpy()[1:], block, block.numpy()[2:]],))
        child.start()
        child.join()  # by value they would fill the pipe, and it could not exit
        print([(type(each).__name__, int(numpy.asarray(each)[0])) for each in queue.get()])
        """)
    assert printed == "[('Buffer', 0), ('ndarray', 1), ('Block', 0), ('ndarray', 2)]"


def test_an_array_for_another_machine_goes_by_value(pool):
    with socket.create_server(("127.0.0.1", 0)) as server:
        sender = multiprocessing.connection.Client(server.getsockname())
        receiver = multiprocessing.connection.Connection(server.accept()[0].detach())
    with sender, receiver:
        sender.send(pool.array(np.arange(3)).numpy())
        pickled = receiver.recv_bytes()
    assert b"gpupool" not in pickled and ForkingPickler.loads(pickled).tolist() == [0, 1, 2]


# ---- Closing an array that is on a Queue ----


class Gate:
    """Keeps a queue's feeder thread from pickling the items behind it."""

    def __init__(self):
        self.opened = threading.Event()

    def __reduce__(self):
        assert self.opened.wait(PATIENCE_S)
        return int, ()


@dataclasses.dataclass
class Batch:
    data: object


class Opaque:
    def __init__(self, data):
        self.data = data


@pytest.mark.parametrize("kind", [multiprocessing.Queue, multiprocessing.JoinableQueue])
def test_an_array_may_be_closed_as_soon_as_it_has_been_put(pool, kind):
    queue, gate = kind(), Gate()
    queue.put(gate)
    with pool.array(b"abc") as buffer, pool.array(b"xyz") as hidden:
        queue.put(buffer)
        queue.put({"batches": [Batch(buffer)]})
        queue.put(Opaque(hidden))
    with pytest.raises(gpupool.ClosedError):
        queue.put([buffer])
    gate.opened.set()

    queue.get()
    assert queue.get().read() == queue.get()["batches"][0].data.read() == b"abc"
    with pytest.raises(gpupool.ClosedError, match="the sender of this item"):
        queue.get(timeout=PATIENCE_S)
    wait_until(lambda: is_all_returned(pool))


def test_a_full_queue_does_not_keep_the_array_that_it_refused(pool):
    queue = multiprocessing.Queue(1)
    queue.put(0)
    with pool.empty(1) as buffer, pytest.raises(multiprocessing.queues.Full):
        queue.put(buffer, block=False)
    assert is_all_returned(pool)


def test_arrays_are_kept_among_many_other_things(pool):
    queue, gate = multiprocessing.Queue(), Gate()
    queue.put(gate)
    with pool.array(b"abc") as buffer:
        queue.put({"labels": list(range(3000)), "rows": [{"id": number, "data": buffer} for number in range(1000)]})
    gate.opened.set()
    queue.get()
    assert queue.get(timeout=PATIENCE_S)["rows"][-1]["data"].read() == b"abc"


@dataclasses.dataclass
class WithoutItsData:
    data: object

    def __getstate__(self):
        return {}


def test_an_array_that_is_never_pickled_is_not_kept(pool):
    queue, buffer = multiprocessing.Queue(), pool.array(b"abc")
    for _ in range(2):  # open, and then closed
        queue.put(WithoutItsData(buffer))
        buffer.close()
        assert vars(queue.get(timeout=PATIENCE_S)) == {}
    wait_until(lambda: is_all_returned(pool))


def test_held_items_leave_their_receiver_room_in_the_quota(tmp_path):
    (tmp_path / "conf").write_text("[users]\nmax_objects = 100\n")
    with gpupool.local_daemon(config=tmp_path / "conf"), gpupool.connect() as pool:
        numbers = pool.array(np.arange(150)).numpy()
        messages = [ForkingPickler.dumps(numbers[index : index + 1]) for index in range(150)]
        assert [ForkingPickler.loads(message).item() for message in messages] == list(range(150))
