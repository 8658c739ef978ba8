"""The daemon holds a sent array for as long as somebody could receive it, and no longer."""

import json
import multiprocessing
import os
import signal
from multiprocessing.reduction import ForkingPickler

import gpupool
import numpy as np
import pytest
from support import MIB, PATIENCE_S, ctl, held_tickets, is_all_returned, senders, start_python, stats, wait_until


def a_queue(kind):
    queue = kind()
    return queue.put, queue.get, queue.close


def a_pipe(duplex):
    reader, writer = multiprocessing.Pipe(duplex)
    return writer.send, reader.recv, reader.close


ROUTES = {
    "Queue": lambda: a_queue(multiprocessing.Queue),
    "SimpleQueue": lambda: a_queue(multiprocessing.SimpleQueue),
    "pipe": lambda: a_pipe(duplex=False),
    "socket": lambda: a_pipe(duplex=True),
}


@pytest.mark.parametrize("route", ROUTES)
def test_unreceived_items_go_with_their_queue(pool, route):
    put, get, close = ROUTES[route]()
    bundle = pool.publish("b", {"x": b"abc"})
    for item in pool.array(b"first"), pool.empty(MIB).numpy(), bundle["x"]:
        put(item)
    del item
    bundle.close()
    pool.remove_bundle("b")
    assert get().read() == b"first"
    wait_until(lambda: held_tickets() == 2)

    close()
    wait_until(lambda: is_all_returned(pool) and not pool.bundles())


def test_one_queue_does_not_end_the_hold_of_another(pool):
    first, second, third = (multiprocessing.SimpleQueue() for _ in range(3))
    with pool.array(b"abc") as buffer:
        for queue in first, second, third:
            queue.put(buffer)
    second.get().close()
    third.close()
    wait_until(lambda: held_tickets() == 1)
    assert first.get().read() == b"abc"


def test_an_item_outlasts_its_deadline_only_while_it_waits_in_a_pipe(daemon, monkeypatch):
    monkeypatch.setattr("gpupool._queues.message._AUTO_HOLD_MS", 50)
    pool, limited = gpupool.connect(), gpupool.connect(queue_hold=0.1)
    queue = multiprocessing.SimpleQueue()
    queue.put(pool.array(b"waits"))
    queue.put(limited.array(b"was given a limit"))
    without_a_route = ForkingPickler.dumps(pool.array(b"is in no pipe"))
    wait_until(lambda: held_tickets() == 1)

    assert queue.get().read() == b"waits"
    for receive in queue.get, lambda: ForkingPickler.loads(without_a_route):
        with pytest.raises(gpupool.NotFoundError, match="queue_hold has passed"):
            receive()


def test_without_a_hold_a_buffer_is_the_senders_to_keep_and_a_copy_goes_by_value(daemon):
    buffer = gpupool.connect(queue_hold=0).array(np.arange(3))
    pickled = ForkingPickler.dumps([buffer, np.broadcast_to(buffer.numpy(), (2, 3))])
    assert held_tickets() == 0
    assert [np.asarray(each).sum() for each in ForkingPickler.loads(pickled)] == [3, 6]


def test_an_item_that_cannot_be_pickled_holds_nothing(pool):
    queue = multiprocessing.SimpleQueue()
    with pytest.raises(TypeError, match="generator"):
        queue.put([pool.empty(1), (each for each in "")])
    assert held_tickets() == 0


def test_the_feeder_thread_does_not_keep_the_last_item(pool):
    queue = multiprocessing.Queue()
    queue.put(pool.empty(1))
    queue.get().close()
    wait_until(lambda: is_all_returned(pool))


def test_the_reader_of_a_pipe_sees_its_end_and_may_unpickle_afterwards(pool):
    pipes = [multiprocessing.Pipe(duplex) for duplex in (False, True)]
    for _, writer in pipes:
        writer.send(pool.array(b"abc"))
        writer.close()
    messages = [reader.recv_bytes() for reader, _ in pipes]
    for reader, _ in pipes:
        assert reader.poll(PATIENCE_S)
        with pytest.raises(EOFError):
            reader.recv()
    assert [ForkingPickler.loads(message).read() for message in messages] == [b"abc", b"abc"]


def test_all_of_a_killed_jobs_memory_comes_back(daemon):
    job = start_python(
        """
        import multiprocessing, sys
        pool, fork = gpupool.connect(), multiprocessing.get_context("fork")
        queue = fork.SimpleQueue()
        worker = fork.Process(target=lambda: [queue.put(pool.empty(4 << 20)) for _ in range(3)])
        worker.start()
        worker.join()
        queue._reader.recv_bytes()  # as if it were killed in the middle of a get()
        print(worker.pid, flush=True)
        sys.stdin.read()
        """
    )
    worker = int(job.stdout.readline())
    wait_until(lambda: [sender["state"] for sender in senders()] == ["gone"])
    assert [(each["pid"], each["tickets"], each["bytes"]) for each in senders()] == [(worker, 3, 12 * MIB)]
    job.send_signal(signal.SIGKILL)
    job.communicate()
    wait_until(lambda: stats()["devices"][0]["reserved_bytes"] == 0)


class Exit:
    def __reduce__(self):
        return os._exit, (3,)


def check_sum(array, expected):
    assert array.sum() == expected


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_processs_arguments_are_held_until_it_has_them_or_has_died(pool, method):
    context = multiprocessing.get_context(method)
    bundle = pool.publish("b", {"x": np.arange(5)})
    lives = context.Process(target=check_sum, args=(bundle["x"].numpy(), 10))
    dies = context.Process(target=print, args=(Exit(), bundle["x"].numpy()))
    bundle.close()
    pool.remove_bundle("b")
    for process in lives, dies:
        process.start()
    for process in lives, dies:
        process.join(PATIENCE_S)
    assert (lives.exitcode, dies.exitcode) == (0, 3)
    dies.close()
    wait_until(lambda: not pool.bundles())


def test_gpupoolctl_shows_held_tickets_and_drops_them(daemon, device):
    pool, queue = gpupool.connect(label="loader\x1b[31m"), multiprocessing.SimpleQueue()
    with pool.empty(3 * MIB, device=device) as buffer:
        queue.put(buffer)
        queue.put(buffer)
    (sender,) = senders()
    assert (sender["pid"], sender["label"], sender["state"]) == (os.getpid(), "loader\x1b[31m", "connected")
    assert (sender["tickets"], sender["devices"]) == (2, [{"name": device, "bytes": 3 * MIB}])
    row = ctl("clients").decode().splitlines()[-1].split()
    assert [row[0], *row[2:4], *row[5:9]] == [str(os.getpid()), "connected", "2", "3", "MiB", device, r"loader\x1b[31m"]
    assert sum(each["ticket_bytes"] for each in stats()["devices"]) == 3 * MIB

    assert json.loads(ctl("release", "--json"))["dropped_tickets"] == 0
    if device != "host":
        assert json.loads(ctl("release", "--tickets", "--device", "host", "--json"))["dropped_tickets"] == 0
    assert ctl("release", "--tickets").startswith(b"dropped 2 held tickets\n")
    assert not senders() and is_all_returned(pool)
    with pytest.raises(gpupool.NotFoundError, match="release --tickets"):
        queue.get()
