"""Dropping a GPU object never waits for the GPU, and the program's next call finishes the job."""

import asyncio
import gc
import queue
import sys
import threading

import gpupool
import pytest
from support import (
    MIB,
    PATIENCE_S,
    deferred_bytes,
    is_asleep,
    leased_bytes,
    look_inside,
    own_clients,
    run_python,
    stand_in,
    start_python,
    stats,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("fake")

GPU = "cuda:0"
LIMIT = 1024 * MIB  # the daemon's
SIZE = 40 * MIB  # so much that the next call does not wait for more to gather


@pytest.fixture(params=["ipc", "vmm"])
def sharing(request):
    return request.param


@pytest.fixture
def pool(daemon, sharing):
    with gpupool.connect(sharing=sharing) as connected:
        yield connected


def in_thread(function):
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    return thread


def finish(thread):
    thread.join(PATIENCE_S)
    assert not thread.is_alive()


def used_bytes(pool):
    """Of the whole pool, but for what this context could use again."""
    info = pool.mem_info(GPU)
    return info.limit - info.available


# ---- Each kind of object. A maker gives the last reference to SIZE bytes of the GPU. ----


def a_buffer(pool, _):
    return pool.empty(SIZE, device=GPU)


def a_dlpack_capsule(pool, _):
    return pool.empty(SIZE, device=GPU).__dlpack__()


def an_opened_ticket(pool, sharing):
    code = f"print(gpupool.connect(sharing='{sharing}').empty({SIZE}, device='{GPU}').share(hold=None))"
    return pool.open(run_python(code))


def a_draft(pool, _):
    return pool.draft("b", {"x": (SIZE, "uint8")}, device=GPU)


def a_bundle(pool, _):
    bundle = a_draft(pool, _).commit()
    pool.remove_bundle("b")
    return bundle


def a_producer(pool, _):
    return pool.producer("c", SIZE, device=GPU, cells=1)


def an_unsent_cell(pool, _):
    return a_producer(pool, _).acquire()


def a_consumer(pool, _, **options):
    """It has mapped the cell of a producer that is gone, and has received nothing."""
    with a_producer(pool, _) as producer:
        consumer = pool.consumer("c", **options)
        producer.acquire().send()
    return consumer


def a_received_cell(pool, _):
    return a_consumer(pool, _).receive()


def a_context(_, sharing):
    context = gpupool.connect(sharing=sharing)
    context.empty(SIZE, device=GPU)
    return context


MAKERS = [
    a_buffer,
    a_dlpack_capsule,
    an_opened_ticket,
    a_draft,
    a_bundle,
    a_producer,
    an_unsent_cell,
    a_consumer,
    a_received_cell,
    a_context,
]


@pytest.mark.parametrize("make", MAKERS)
def test_a_capture_survives_a_finaliser_and_the_next_call_frees_the_memory(pool, fake, sharing, make):
    held = [make(pool, sharing)]
    with fake.capture():
        held.clear()
        if make is not a_consumer:  # its producer's cells are not its own
            wait_until(lambda: deferred_bytes() >= SIZE)
    with pool.empty(LIMIT - SIZE // 2, device=GPU):
        wait_until(lambda: deferred_bytes() == 0)
    assert len(own_clients()) == 1


def test_a_capture_survives_the_collector_and_a_dlpack_deleter_on_other_threads(pool, fake):
    cycle = [a_producer(pool, None)]
    cycle.append(cycle)
    capsule = a_bundle(pool, None)["x"].__dlpack__(max_version=(1, 0))
    tensor = look_inside(capsule, take=True)
    with fake.capture():
        del cycle
        finish(in_thread(gc.collect))
        finish(in_thread(tensor.delete))
        wait_until(lambda: deferred_bytes() == 2 * SIZE)
    pool.trim()
    wait_until(lambda: used_bytes(pool) == 0)


# An opened ticket's mapping is kept for the next ticket, and a capsule has no close().
@pytest.mark.parametrize("make", [each for each in MAKERS if each not in (an_opened_ticket, a_dlpack_capsule)])
def test_closing_frees_the_memory_at_once(pool, sharing, make):
    make(pool, sharing).close()
    wait_until(lambda: used_bytes(pool) < SIZE)
    assert len(own_clients()) == 1


def test_host_objects_end_at_once_and_host_calls_leave_a_capture_alone(pool, fake):
    bundle, other = a_bundle(pool, None), gpupool.connect()
    consumer, producer = other.consumer("h"), other.producer("h", 1, cells=1)
    with fake.capture():
        del bundle
        for _ in range(2):
            producer.send(b"x", timeout=0)
            consumer.receive(timeout=0)
        other.publish("h", {"x": other.empty(1)})
        del other, consumer, producer
        wait_until(lambda: len(own_clients()) == 1)
        wait_until(lambda: deferred_bytes() == SIZE)


# ---- Captures that Python can know of ----


def test_a_cell_dropped_while_its_consumers_stream_is_captured_goes_back_afterwards(pool, fake):
    stream = fake.stream()
    consumer, producer = pool.consumer("c", stream=stream), pool.producer("c", 1, device=GPU, cells=1)
    producer.send(b"x")
    cell = consumer.receive()
    with fake.capture(stream):
        del cell
        pool.empty(1, device=GPU).close()
        with pytest.raises(TimeoutError):
            producer.acquire(timeout=0)
    assert producer.acquire(timeout=0).read() == b"x"


@pytest.mark.parametrize("framework", ["torch", "torch, on another thread", "cupy"])
def test_calls_put_the_wait_off_during_a_frameworks_capture(pool, fake, monkeypatch, framework):
    held, stream, capturing = [a_buffer(pool, None), a_producer(pool, None)], fake.stream(), True
    bundle, name = a_bundle(pool, None), framework.partition(",")[0]
    ticket = pool.empty(1, device=GPU).share(hold=None)
    monkeypatch.setitem(sys.modules, name, stand_in(framework, stream, lambda: capturing))
    with fake.capture(stream):
        held.clear()
        bundle.close()
        pool.open(ticket).close()
        pool.empty(SIZE, device=GPU).close()
        pool.trim()
        gpupool.connect().close()
    capturing = False
    pool.trim()
    wait_until(lambda: used_bytes(pool) == 0)


# ---- Channels keep flowing ----

N_CELLS = 30


@pytest.fixture
def sender(pool, sharing):
    """Another process, with one cell."""
    process = start_python(f"""
        pool = gpupool.connect(sharing="{sharing}")
        with pool.producer("c", 1, device="{GPU}", cells=1, min_consumers=1) as producer:
            for value in range({N_CELLS}):
                producer.send(bytes([value]), timeout={PATIENCE_S})
        """)
    yield
    process.communicate(timeout=PATIENCE_S)
    assert process.returncode == 0


@pytest.mark.usefixtures("sender")
def test_a_loop_flows_with_one_cell(pool):
    sequences = []
    for cell in pool.consumer("c"):
        sequences.append(cell.sequence)
        del cell
    assert sequences == list(range(N_CELLS))


@pytest.mark.usefixtures("sender")
@pytest.mark.parametrize("with_asyncio", [False, True], ids=["for", "async for"])
def test_a_loop_flows_when_another_thread_drops_its_one_cell(pool, with_asyncio):
    cells, sequences, receiver = queue.SimpleQueue(), [], threading.get_native_id()

    def drop_each_while_the_receiver_waits():
        for _ in range(N_CELLS):
            cell = cells.get()
            sequences.append(cell.sequence)
            wait_until(lambda: is_asleep(receiver))
            del cell

    async def receive():
        async for cell in pool.consumer("c"):
            cells.put(cell)
            del cell

    worker = in_thread(drop_each_while_the_receiver_waits)
    if with_asyncio:
        asyncio.run(receive())
    else:
        for cell in pool.consumer("c"):
            cells.put(cell)
            del cell
    finish(worker)
    assert sequences == list(range(N_CELLS))


@pytest.mark.parametrize("with_asyncio", [False, True], ids=["acquire", "acquire_async"])
@pytest.mark.parametrize("sent", [False, True], ids=["unsent", "received"])
def test_a_waiting_producer_gets_the_cell_that_another_thread_drops(pool, sent, with_asyncio):
    consumer, producer, got = pool.consumer("c"), pool.producer("c", 1, device=GPU, cells=1), []
    cell = producer.acquire()
    if sent:
        cell.send()
        cell = consumer.receive()
    acquire = (lambda: asyncio.run(producer.acquire_async())) if with_asyncio else producer.acquire
    waiter = in_thread(lambda: got.append(acquire()))
    wait_until(lambda: is_asleep(waiter.native_id))
    del cell
    finish(waiter)
    assert not got[0].readonly


@pytest.mark.usefixtures("sender")
def test_a_dropped_consumer_holds_no_producer_back(pool, fake):
    consumer = pool.consumer("c")
    consumer.receive().close()
    with fake.capture():
        del consumer
        wait_until(lambda: stats()["clients"] == 1)  # only this process: the sender has finished


def test_a_cell_goes_back_before_its_thread_waits_on_another_channel(pool, sharing):
    replies, cells = pool.consumer("replies"), pool.consumer("c")
    process = start_python(f"""
        pool = gpupool.connect(sharing="{sharing}")
        producer = pool.producer("c", 1, device="{GPU}", cells=1)
        producer.send(b"1")
        producer.send(b"2", timeout={PATIENCE_S})
        pool.producer("replies", 1).send(b"!")
        """)
    cells.receive()
    assert replies.receive(timeout=PATIENCE_S).read() == b"!"
    process.communicate()


def test_a_dropped_cell_is_not_reused_before_its_work_has_run(pool, fake):
    producer, late = pool.producer("c", 1, device=GPU, cells=1), fake.stream()
    fake.queue_fill(producer.acquire().address, 1, 1, late)
    again, prompt = producer.acquire(timeout=0), fake.stream()
    fake.queue_fill(again.address, 2, 1, prompt)
    fake.call("cuStreamSynchronize", prompt)
    assert again.read() == b"\2"


def test_a_consumer_with_a_stream_never_waits_for_the_gpu(pool, fake):
    stream, bundle = fake.stream(), [a_bundle(pool, None)]
    consumer, producer = pool.consumer("c", stream=stream), pool.producer("c", 1, device=GPU, cells=1)
    finish(in_thread(bundle.clear))
    with fake.capture():
        for sequence in range(3):
            producer.acquire(timeout=PATIENCE_S).send(stream=stream)
            with consumer.receive(timeout=PATIENCE_S) as cell:
                assert cell.sequence == sequence


# ---- Loops stay bounded ----


@pytest.mark.parametrize(("size", "turns"), [(256, 20_000), (MIB, 300), (300 * MIB, 10)])
def test_a_loop_of_dropped_buffers_stays_bounded(pool, fake, size, turns):
    waits = fake.barriers()
    for _ in range(turns):
        pool.empty(size, device=GPU)
    assert leased_bytes() <= max(2 * size, min(64 * MIB, 16384 * size))
    assert fake.barriers() - waits <= 2 * max(turns // 1024, min(turns, turns * size // (32 * MIB))) + 2


@pytest.mark.parametrize(("size", "turns"), [(256, 1500), (100 * MIB, 15)])
def test_a_loop_of_dropped_tickets_stays_bounded(pool, sharing, size, turns):
    process = start_python(f"""
        pool = gpupool.connect(sharing="{sharing}")
        for _ in range({turns}):
            with pool.empty({size}, device="{GPU}") as buffer:
                input(buffer.share() + "\\n")
        input("done\\n")
        """)
    for _ in range(turns):
        pool.open(process.stdout.readline())
        print(file=process.stdin, flush=True)
    assert process.stdout.readline() == "done\n"
    assert deferred_bytes() <= max(size, 1024 * 512)
    assert leased_bytes() <= max(4 * size, 4 * MIB)
    process.communicate("\n")


def test_a_waiting_request_gets_the_buffer_that_another_thread_drops(daemon):
    with gpupool.connect(alloc_timeout=PATIENCE_S) as pool:
        buffer, got = pool.empty(800 * MIB, device=GPU), []
        waiter = in_thread(lambda: got.append(pool.empty(800 * MIB, device=GPU)))
        wait_until(lambda: any(device["waiting"] for device in stats()["devices"]))
        del buffer
        finish(waiter)
        assert got[0].nbytes == 800 * MIB


# ---- Fork and exit ----


def test_a_child_leaves_its_parents_dropped_objects_alone(pool, sharing):
    printed = run_python(f"""
        import os, sys
        pool = gpupool.connect(sharing="{sharing}")
        pool.draft("b", {{"x": (1, "uint8")}}, device="{GPU}")
        if os.fork() == 0:
            pool.trim()
            sys.exit(0)
        print(os.wait()[1], len(pool.bundles()))
        pool.trim()
        print(len(pool.bundles()))
        """)
    assert printed.split() == ["0", "1", "0"]


def test_exit_completes_the_sends_of_a_dropped_producer(pool, sharing):
    consumer = pool.consumer("c")
    run_python(f"gpupool.connect(sharing='{sharing}').producer('c', 1, device='{GPU}').acquire().send(stream=0)")
    assert consumer.receive(timeout=PATIENCE_S).sequence == 0
