"""Discarding a cell, aborting a stream, and how parties wait."""

import asyncio
import os
import pickle
import resource
import signal
import threading

import gpupool
import numpy as np
import pytest
from support import PATIENCE_S, is_asleep, run_python, start_python, wait_until

# ---- Discarding ----


def test_a_discarded_cell_is_free_at_once_whatever_views_it_has(pool, device):
    consumer, producer = pool.consumer("c"), pool.producer("c", 1, cells=1, device=device)
    with producer.acquire() as cell:
        view = cell.view()
        cell["stale"] = True
        cell.discard()
        cell.discard()
    with pytest.raises(gpupool.ClosedError):
        cell.send()
    producer.send(b"x", timeout=0)
    cell = consumer.receive()
    assert (cell.read(), cell.sequence, cell.keys(), view.nbytes) == (b"x", 0, [""], 1)
    with pytest.raises(gpupool.InvalidError, match="only an acquired"):
        cell.discard()


def test_late_work_on_a_discarded_cell_does_not_reach_its_next_use(pool, fake):
    consumer, producer = pool.consumer("c"), pool.producer("c", 4, cells=1, device="cuda:0")
    late, prompt = fake.stream(), fake.stream()
    cell = producer.acquire()
    fake.queue_fill(cell.address, 1, 4, late)
    cell.discard()
    cell = producer.acquire()
    fake.queue_fill(cell.address, 2, 4, prompt)
    cell.send(stream=prompt)
    fake.call("cuStreamSynchronize", prompt)
    fake.call("cuStreamSynchronize", late)
    assert consumer.receive().read() == b"\2" * 4


# ---- Aborting ----


def test_consumers_drain_and_then_fail_with_the_reason(pool, device):
    consumer, got = pool.consumer("c"), []
    run_python(f"""
        with gpupool.connect().producer("c", 1, device="{device}") as producer:
            producer.send(b"a")
            producer.send(b"b")
            producer.abort(OSError("no caméra\\n\\x1b[2J\\0"))
        """)
    with pytest.raises(gpupool.AbortedError, match="'c': OSError: no caméra") as raised:
        for cell in consumer:
            got.append(cell.read())
    assert (got, raised.value.reason) == ([b"a", b"b"], "OSError: no caméra\n\x1b[2J\\x00")
    assert str(raised.value).isprintable()
    assert pickle.loads(pickle.dumps(raised.value)).reason == raised.value.reason
    with pytest.raises(gpupool.AbortedError):
        consumer.receive(timeout=0)


def test_an_exception_without_a_text_gives_its_name_as_the_reason(pool):
    consumer = pool.consumer("c")
    pool.producer("c", 1).abort(KeyboardInterrupt())
    with pytest.raises(gpupool.AbortedError, match=r": KeyboardInterrupt$"):
        consumer.receive(timeout=0)


def test_an_abort_ends_the_waits_of_tasks_on_both_sides(pool):
    async def main():
        consumer, producer = pool.consumer("c"), pool.producer("c", 1, min_consumers=2)
        waits = [asyncio.ensure_future(each) for each in (anext(consumer), producer.acquire_async())]
        asyncio.get_running_loop().call_later(0.01, producer.abort, "enough")
        return await asyncio.wait_for(asyncio.gather(*waits, return_exceptions=True), PATIENCE_S)

    received, acquired = asyncio.run(main())
    assert (received.reason, type(acquired)) == ("enough", gpupool.ClosedError)


def test_an_abort_loses_no_job_that_was_gathered_for_a_batch(pool):
    producer, batch = pool.producer("c", 1, delivery="queue"), []
    producer.send(b"a")
    producer.abort("enough")
    with pytest.raises(gpupool.AbortedError), pool.consumer("c") as consumer:
        for cell in consumer:
            batch.append(cell)
    del batch, cell
    assert pool.consumer("c").receive(timeout=PATIENCE_S).deliveries == 2


def test_a_stream_that_has_finished_cannot_be_aborted(pool):
    consumer, producer = pool.consumer("c"), pool.producer("c", 1)
    producer.finish()
    with pytest.raises(gpupool.ClosedError):
        producer.abort("too late")
    assert list(consumer) == []


# ---- Waiting ----


def sleeps_in(wait):
    """It must time out."""
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    with pytest.raises(gpupool.TimedOutError):
        wait(timeout=0.6)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before


def test_spin_is_how_long_a_wait_polls_however_it_is_sliced(pool):
    """A wait goes in slices of 50 ms, and sleeps once in each that does not poll."""
    for wait in (
        lambda spin: pool.consumer("a", spin=spin).receive,
        lambda spin: pool.producer("b", 1, min_consumers=1, spin=spin).acquire,
    ):
        assert sleeps_in(wait(float("inf"))) < 4 < sleeps_in(wait(0.06))


@pytest.mark.parametrize("spin", [-1, float("nan"), "1", True])
def test_a_spin_that_is_no_time_is_refused(pool, spin):
    with pytest.raises((gpupool.InvalidError, TypeError), match="spin is"):
        pool.consumer("c", spin=spin)


def test_ctrl_c_ends_a_wait_that_polls(pool):
    child = start_python("""
        consumer = gpupool.connect().consumer("c", spin=1000)
        try:
            print(flush=True)
            consumer.receive()
        except KeyboardInterrupt:
            print("interrupted")
        """)
    child.stdout.readline()
    child.send_signal(signal.SIGINT)
    assert child.communicate(timeout=PATIENCE_S)[0] == "interrupted\n"


def test_an_asyncio_producer_sleeps_until_there_is_news(pool):
    async def main():
        consumer, producer, loop = pool.consumer("c"), pool.producer("c", 1, cells=1), asyncio.get_running_loop()
        producer.send(b"a")
        waits = [asyncio.ensure_future(each) for each in (producer.drain_async(), producer.acquire_async())]
        await asyncio.wait(waits, timeout=0.01)
        assert not any(each.done() for each in waits)
        assert [timer for timer in loop._scheduled if not timer.cancelled()] == []

        def release():
            wait_until(lambda: is_asleep(os.getpid()))
            consumer.receive().close()

        threading.Thread(target=release).start()
        _, cell = await asyncio.wait_for(asyncio.gather(*waits), PATIENCE_S)
        loop.call_later(0.01, producer.close)
        with pytest.raises(gpupool.ClosedError):
            await asyncio.wait_for(producer.acquire_async(), PATIENCE_S)
        cell.close()

    asyncio.run(main())


def test_a_job_that_a_task_drops_does_not_stall_an_asyncio_producer(pool):
    async def main():
        producer, consumer = pool.producer("c", 1, cells=1, delivery="queue"), pool.consumer("c")
        producer.send(b"a")
        held = [consumer.receive()]
        asyncio.get_running_loop().call_later(0.01, held.clear)
        await asyncio.wait_for(producer.send_async(np.zeros(1, "u1")), PATIENCE_S)
        return consumer.receive().sequence

    assert asyncio.run(main()) == 1


def test_a_producers_tasks_get_cells_in_turn_and_only_the_first_tries(pool, device, monkeypatch):
    consumer, producer = pool.consumer("c"), pool.producer("c", 1, cells=1, device=device)
    tries, acquire_for = [], producer._acquire_for
    monkeypatch.setattr(producer, "_acquire_for", lambda *given: (tries.append(None), acquire_for(*given))[1])

    async def main():
        sends = [asyncio.create_task(producer.send_async({"id": i}, timeout=PATIENCE_S)) for i in range(100)]
        await sends[0]
        with pytest.raises(gpupool.TimedOutError, match="holds or has yet to receive 1"):
            await producer.acquire_async(timeout=0.001)
        for cancelled in sends[1], sends[50]:
            cancelled.cancel()
        for expected in 0, *range(2, 50), *range(51, 100):
            with await consumer.receive_async(timeout=PATIENCE_S) as cell:
                assert cell["id"] == expected

    for _ in range(2):  # each in a loop of its own
        tries.clear()
        asyncio.run(main())
        assert device != "host" or len(tries) < 1000  # on a GPU, a timer has the first try again
