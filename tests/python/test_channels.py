import asyncio
import contextlib
import ctypes
import gc
import json
import os
import struct
import subprocess
import threading

import gpupool
import numpy as np
import pytest
from support import PATIENCE_S, ctl, is_asleep, run_python, start_python, wait_until

META_OFFSET = 96  # in a gpupool_cell


def test_arrays_keep_shape_type_and_order_across_processes(pool, device):
    sender = start_python(f"""
        import numpy
        with gpupool.connect().producer("c", 400, device="{device}", cells=2, min_consumers=1) as producer:
            for i in range(50):
                producer.send(numpy.full((i, 2), i, "f4" if i % 2 else "i2"), meta=b"n%d" % i)
        """)
    count = 0
    for i, cell in enumerate(pool.consumer("c")):
        expected = np.full((i, 2), i, "f4" if i % 2 else "i2")
        assert (cell.shape, cell.dtype, cell.read()) == (expected.shape, expected.dtype, expected.tobytes())
        assert (cell.sequence, cell.meta, cell.device, cell.readonly) == (i, b"n%d" % i, device, True)
        count += 1
    sender.communicate()
    assert (count, sender.returncode) == (50, 0)


def test_a_cell_is_sent_at_the_end_of_its_block_unless_that_raises(pool):
    consumer, producer = pool.consumer("c"), pool.producer("c", (2, 2), "int32", cells=1)
    with pytest.raises(ZeroDivisionError), producer.acquire() as cell:
        cell.numpy()[:] = 1 / 0
    with producer.acquire(timeout=0) as cell:
        cell.numpy()[:] = 4
    assert consumer.receive().numpy().tolist() == [[4, 4], [4, 4]]
    with pytest.raises(TimeoutError, match="'c' in 120 ms"):
        consumer.receive(timeout=0.12)
    with pytest.raises(gpupool.ClosedError):
        cell.send()


def test_what_does_not_fit_is_refused_and_costs_no_cell(pool):
    consumer, producer = pool.consumer("c"), pool.producer("c", 8, cells=1)
    with pytest.raises(gpupool.InvalidError, match="does not fit"):
        producer.send(np.zeros(2))
    with pytest.raises(gpupool.LimitError, match="120"):
        producer.send(b"x", meta=bytes(121))
    producer.send(b"x", meta=bytes(120), timeout=0)
    assert consumer.receive().meta == bytes(120)


def test_a_view_holds_its_cell_and_nothing_else_past_close(pool):
    consumer, producer = pool.consumer("c"), pool.producer("c", 1, cells=2)
    producer.send(b"A")
    producer.send(b"B")
    view = consumer.receive().numpy()
    with pytest.raises(TimeoutError):
        producer.acquire(timeout=0)
    consumer.close()
    for _ in range(5):
        producer.send(b"C", timeout=PATIENCE_S)
    producer.close()
    assert bytes(view) == b"A"


def test_a_latest_consumer_skips_and_can_be_iterated(pool):
    consumer, producer = pool.consumer("c", latest=True), pool.producer("c", (), "int64")
    for first in (0, 10, 20):
        for value in range(first, first + 10):
            producer.send(value, timeout=0)
        cell = next(consumer)
        assert (cell.numpy(), cell.missed) == (first + 9, 9)


def test_a_queue_gives_each_cell_to_one_consumer(pool):
    consumers = [pool.consumer("c", delivery="queue") for _ in range(2)]
    with pool.producer("c", 1) as producer:
        for value in b"abcd":
            producer.send(bytes([value]))
    assert [next(consumer).read() for consumer in consumers * 2] == [b"a", b"b", b"c", b"d"]
    assert list(consumers[0]) == []


def test_a_producer_that_raises_does_not_end_the_stream(pool):
    consumer = pool.consumer("c")
    with pytest.raises(ZeroDivisionError), pool.producer("c", 1) as producer:
        producer.send(1 / 0)
    with pytest.raises(TimeoutError):
        consumer.receive(timeout=0.01)


def test_cells_as_a_c_producer_describes_them(pool):
    consumer, producer = pool.consumer("c"), pool.producer("c", 16)

    def send(meta):
        with producer.acquire(12) as cell:
            ctypes.memmove(cell._handle.pointer + META_OFFSET, meta.ljust(256, b"\0"), 256)

    send(b"its own")
    cell = consumer.receive()
    assert (cell.dtype, cell.shape, cell.meta) == ("uint8", (12,), b"its own".ljust(256, b"\0"))
    producer.send(cell)
    assert consumer.receive().meta == b"its own".ljust(120, b"\0")
    send(b"x" * 121)
    with pytest.raises(gpupool.LimitError, match=r"121 bytes of meta.*meta="):
        producer.send(consumer.receive())
    send(b"GPA1" + struct.pack("=BBH16Q", 5, 2, 2, 2, 3, *[0] * 14) + b"hi")
    cell = consumer.receive()
    assert (cell.dtype, cell.shape, cell.meta) == ("int16", (2, 3), b"hi")
    send(b"GPA1" + struct.pack("=BBHQ", 5, 1, 0, 7))
    with pytest.raises(gpupool.ProtocolError, match="12 bytes"):
        consumer.receive()


def test_cells_are_described_as_the_first_release_did(pool):
    consumer, producer = pool.consumer("c"), pool.producer("c", 16)
    producer.send(np.zeros((2, 3), "i2"), meta=b"hi")
    cell = consumer.receive()
    expected = b"GPA1" + struct.pack("=BBH16Q", 5, 2, 2, 2, 3, *[0] * 14) + b"hi"
    assert ctypes.string_at(cell._handle.pointer + META_OFFSET, 256) == expected.ljust(256, b"\0")


def test_closing_the_context_ends_another_threads_loop(pool):
    consumer = pool.consumer("c")
    thread = threading.Thread(target=list, args=[consumer], daemon=True)
    thread.start()
    wait_until(lambda: is_asleep(thread.native_id))
    pool.close()
    thread.join(PATIENCE_S)
    assert not thread.is_alive()


def test_threads_may_share_a_producer_and_a_consumer(pool):
    consumer, producer, got = pool.consumer("c"), pool.producer("c", (), "int64", cells=16), []
    senders = [threading.Thread(target=lambda: [producer.send(i) for i in range(100)]) for _ in range(3)]
    readers = [threading.Thread(target=lambda: got.extend([int(c.numpy()) for c in consumer])) for _ in range(2)]
    for thread in senders + readers:
        thread.start()
    for thread in senders:
        thread.join()
    producer.finish()
    for thread in readers:
        thread.join()
    assert sorted(got) == sorted(3 * list(range(100)))


def test_both_ends_in_one_event_loop(pool):
    async def produce():
        async with pool.producer("c", (), "int64", cells=3, min_consumers=1) as producer:
            for value in range(0, 40, 2):
                await producer.send_async(value)
                with await producer.acquire_async() as cell:
                    cell.write(value + 1)

    async def consume(consumer):
        return [int(cell.numpy()) async for cell in consumer]

    async def main():
        async with pool.consumer("c") as consumer:
            return await asyncio.wait_for(asyncio.gather(consume(consumer), consume(consumer), produce()), PATIENCE_S)

    first, second, _ = asyncio.run(main())
    assert sorted(first + second) == list(range(40))


def test_async_waits_time_out_cancel_and_end_on_close(pool):
    async def main():
        consumer, producer = pool.consumer("c"), pool.producer("c", 1, cells=1)
        with pytest.raises(gpupool.TimedOutError):
            await consumer.receive_async(timeout=0.01)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(consumer.receive_async(), 0.01)
        await producer.send_async(b"x")
        with pytest.raises(gpupool.TimedOutError):
            await producer.acquire_async(timeout=0.01)
        assert (await consumer.receive_async()).read() == b"x"

        asyncio.get_running_loop().call_later(0.01, consumer.close)
        with pytest.raises(gpupool.ClosedError):
            await asyncio.wait_for(consumer.receive_async(), PATIENCE_S)

    asyncio.run(main())


def test_a_cell_that_is_sent_on_keeps_its_meta_unless_given_another(pool):
    consumer, producer = pool.consumer("c"), pool.producer("c", 1)
    producer.send(b"x", meta=b"left\0")
    producer.send(consumer.receive())
    asyncio.run(producer.send_async(consumer.receive()))
    cell = consumer.receive()
    producer.send(cell, meta=b"")
    assert (cell.meta, consumer.receive().meta) == (b"left\0", b"")


def test_meta_from_an_array_arrives_whole(pool):
    consumer, stamps = pool.consumer("c"), np.array([1 << 60, 2 << 60])
    pool.producer("c", 1).send(b"x", meta=memoryview(stamps))
    assert consumer.receive().meta == stamps.tobytes()


@pytest.mark.parametrize("take_back", [lambda cell: setattr(cell, "meta", b""), lambda cell: delattr(cell, "meta")])
def test_meta_can_be_taken_back_after_a_send_has_failed(pool, fake, take_back):
    consumer, cell = pool.consumer("c"), pool.producer("c", 1).acquire()
    cell.meta = b"old"
    with fake.capture() as stream, pytest.raises(gpupool.InvalidError, match="captured"):
        cell.send(stream=stream)
    take_back(cell)
    cell.send()
    assert consumer.receive().meta == b""


@pytest.mark.parametrize("use", ["received['a']", "acquired['a']", "acquired.add('b', 1)"])
def test_a_cell_may_be_closed_at_any_collection_while_its_fields_are_used(daemon, use):
    """Python 3.11 collects inside an allocation, where a finaliser or another thread then runs."""
    code = f"""
        import contextlib, gc
        pool = gpupool.connect()
        consumer, producer = pool.consumer("c"), pool.producer("c", cell_size=64)

        def close(phase, _):
            global left
            litter.extend([] for _ in range(100))  # the next allocation collects too
            left -= phase == "start"
            if left == 0:
                received.close()
                acquired.close()

        for turn in range(1, 12):
            producer.send({{"a": [7]}})
            received, acquired = consumer.receive(), producer.acquire({{"a": (1, "int64")}})
            left, litter, result = turn, [], None
            gc.set_threshold(1)
            gc.callbacks.append(close)
            with contextlib.suppress(gpupool.ClosedError):
                result = {use}
            gc.callbacks.remove(close)
            received.close()
            acquired.close()
            if isinstance(result, gpupool.Array):
                result.read()
            del result
        print(producer.acquire(timeout=0).keys())
        """
    spoil_what_is_freed = {"MALLOC_PERTURB_": "165", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    assert run_python(code, env=os.environ | spoil_what_is_freed) == "[]"


# ---- A queue loses no job ----


def queue_of(pool, jobs, device="host"):
    producer = pool.producer("c", 1, cells=len(jobs), delivery="queue", device=device)
    for job in jobs:
        producer.send(bytes([job]))
    producer.finish(timeout=0)
    return producer


def rest_of(consumer):
    return [(cell.read(), cell.deliveries) for cell in consumer]


def test_a_job_whose_block_raises_is_tried_three_times_and_reported(pool, device):
    producer, tried = queue_of(pool, b"abc", device), []
    with pytest.raises(gpupool.TimedOutError, match="3 wait in the queue"):
        producer.drain(timeout=0.01)
    for cell in pool.consumer("c"):
        with contextlib.suppress(ZeroDivisionError), cell:
            tried.append((cell.read(), cell.deliveries))
            _ = 1 / (cell.read() != b"b")
    asyncio.run(producer.drain_async(timeout=PATIENCE_S))
    assert tried == [(b"a", 1), (b"b", 1), (b"b", 2), (b"b", 3), (b"c", 1)]
    assert producer.dropped == [1]


def test_a_requeued_cell_goes_back_when_its_views_are_gone(pool):
    producer, consumer = queue_of(pool, b"a"), pool.consumer("c")
    cell = consumer.receive()
    view = cell.numpy()
    cell.requeue()
    with pytest.raises(gpupool.TimedOutError):
        pool.consumer("c").receive(timeout=0)
    del view
    assert (rest_of(consumer), producer.dropped) == ([(b"a", 2)], [])


def test_a_loop_that_raises_requeues_its_job_and_one_that_breaks_does_not(pool, device):
    queue_of(pool, b"abcd", device).close()
    consumer = pool.consumer("c")
    for cell in consumer:  # noqa: B007
        break
    with pytest.raises(ZeroDivisionError):
        for number, cell in enumerate(consumer):  # noqa: B007
            _ = 1 / (1 - number)
    assert rest_of(consumer) == [(b"c", 2), (b"d", 1)]


def yields_in_with(consumer):
    def cells():
        for cell in consumer:
            with cell:
                yield cell

    for cell in cells():
        _ = 1 / (1 - cell.sequence)


def wraps_the_loop(consumer):
    for cell in (cell for cell in consumer):
        _ = 1 / (1 - cell.sequence)


def keeps_only_a_view(consumer):
    for cell in consumer:
        cell = cell.view("uint8")  # noqa: PLW2901
        _ = 1 / (ord("b") - cell.read()[0])


def receives(consumer):
    while True:
        _ = 1 / (1 - consumer.receive().sequence)


def breaks_before_the_job(consumer):
    with consumer:
        for cell in consumer:
            if cell.sequence == 1:
                break


@pytest.mark.parametrize("work", [yields_in_with, wraps_the_loop, keeps_only_a_view, receives, breaks_before_the_job])
def test_only_the_job_that_a_worker_has_not_finished_is_requeued(pool, device, work):
    queue_of(pool, b"abc", device).close()
    with contextlib.suppress(ZeroDivisionError):
        work(pool.consumer("c"))
    pool.trim()
    assert sorted(rest_of(pool.consumer("c"))) == [(b"b", 2), (b"c", 1)]


def test_a_thread_that_fails_is_not_covered_by_one_that_goes_on(pool, monkeypatch):
    monkeypatch.setattr(threading, "excepthook", lambda _: None)
    queue_of(pool, b"abc").close()
    consumer = pool.consumer("c")
    thread = threading.Thread(target=receives, args=[consumer])
    thread.start()
    thread.join()
    assert rest_of(consumer) == [(b"b", 2), (b"c", 1)]


def test_cells_that_are_only_dropped_stall_no_producer(pool, device):
    producer, consumer = pool.producer("c", 1, cells=1, delivery="queue", device=device), pool.consumer("c")
    for job in (b"a", b"b", b"c"):
        producer.send(job, timeout=PATIENCE_S)
        assert consumer.receive(timeout=PATIENCE_S).read() == job
    producer.drain(timeout=PATIENCE_S)


def test_the_collector_requeues_the_job_of_an_abandoned_task(pool):
    async def work():
        _cell = await pool.consumer("c").receive_async()
        loop.stop()
        await loop.create_future()

    queue_of(pool, b"a").close()
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        loop.set_exception_handler(lambda *_: None)
        loop.create_task(work())
        loop.run_forever()
    gc.collect()
    assert pool.consumer("c").receive(timeout=0).deliveries == 2


def test_the_task_that_only_received_a_job_does_not_keep_it(pool):
    """Before Python 3.12, asyncio.wait_for() makes such a task."""

    async def main():
        producer, consumer = pool.producer("c", 1, cells=2, delivery="queue"), pool.consumer("c")
        for sequence in range(20):
            await producer.send_async(b"x", timeout=PATIENCE_S)
            assert (await asyncio.create_task(consumer.receive_async())).sequence == sequence

    asyncio.run(main())


def test_a_cancelled_async_loop_requeues_its_job(pool):
    async def work(consumer, busy):
        async for _ in consumer:
            busy.set()
            await asyncio.Event().wait()

    async def main():
        consumer, busy = pool.consumer("c"), asyncio.Event()
        task = asyncio.create_task(work(consumer, busy))
        await busy.wait()
        task.cancel()
        await asyncio.wait([task])
        return [(cell.read(), cell.deliveries) async for cell in consumer]

    queue_of(pool, b"a").close()
    assert asyncio.run(main()) == [(b"a", 2)]


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("for cell in consumer: 1 / 0", [(b"a", 2), (b"b", 1)]),
        ("for cell in consumer: raise SystemExit", [(b"a", 2), (b"b", 1)]),
        ("cell = consumer.receive(); 1 / 0", [(b"a", 2), (b"b", 1)]),
        ("with consumer: batch = list(consumer); raise SystemExit", [(b"a", 2), (b"b", 2)]),
        ("cell = consumer.receive()", [(b"a", 2), (b"b", 1)]),
        ("with consumer: cell = consumer.receive()", [(b"b", 1)]),
        ("cell = consumer.receive(); raise SystemExit(143)", [(b"a", 2), (b"b", 1)]),
        ("for cell in consumer: view = cell.view('uint8'); pool.trim(); cell.sequence and os._exit(1)", [(b"b", 2)]),
        ("for cell in consumer: view = cell.__dlpack__(max_version=(1, 0))", []),
        (
            "Thread(target=lambda: [got.set() or Event().wait() for _ in consumer], daemon=True).start(); got.wait()",
            [(b"a", 2), (b"b", 1)],
        ),
        ("cell = consumer.receive(); view = cell.__dlpack__(max_version=(1, 0)); cell.close(); 1 / 0", [(b"b", 1)]),
    ],
)
def test_a_worker_that_ends_leaves_the_jobs_that_it_has_not_done(pool, device, body, left):
    queue_of(pool, b"ab", device).close()
    successor = pool.consumer("c")
    start_python(f"""
        import os
        from threading import Event, Thread
        got = Event()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        pool = gpupool.connect()
        consumer = pool.consumer("c")
        {body}
        """).communicate()
    assert sorted(rest_of(successor)) == left


def test_workers_whose_loops_have_ended_do_not_wait_for_each_others_last_cells(pool):
    queue_of(pool, b"a").close()
    busy, idle = pool.consumer("c"), pool.consumer("c")
    cell = next(busy)
    with pytest.raises(gpupool.TimedOutError, match="may come back"):
        idle.receive(timeout=0.01)
    assert list(busy) == []
    with pytest.raises(gpupool.ClosedError):
        idle.receive(timeout=0)
    assert cell.read() == b"a"


def test_gpupoolctl_shows_a_queue_that_nobody_has_open_and_removes_it(pool):
    producer, consumer = queue_of(pool, b"abc"), pool.consumer("c")
    for _ in range(4):
        consumer.receive().requeue()
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        ctl("rm", "c")
    assert b"is open in" in refusal.value.stderr
    producer.close()
    consumer.close()
    wait_until(lambda: json.loads(ctl("ls", "--json"))["channels"][0]["consumers"] == [])

    (channel,) = json.loads(ctl("ls", "--json"))["channels"]
    for counts in (channel, channel["producers"][0]):
        assert [counts[key] for key in ("waiting", "deliveries", "requeued", "dropped")] == [2, 1, 3, 1]
    assert b"c 2 1 3 1 no consumer".split() in [line.split() for line in ctl("ls").splitlines()]
    assert ctl("rm", "c") == b"removed channel c and its waiting cells\n"
    assert ctl("ls") == b"No bundles or channels.\n"


def test_rm_can_remove_a_queue_that_has_the_name_of_a_bundle(pool):
    queue_of(pool, b"a").close()
    pool.publish("c", {"weights": np.zeros(1)})
    wait_until(lambda: json.loads(ctl("ls", "--json"))["channels"][0]["producers"][0]["state"] == "left")
    ctl("rm", "--channel", "c")
    assert json.loads(ctl("ls", "--json"))["channels"] == []
    assert ctl("rm", "c").startswith(b"removed c\n")
