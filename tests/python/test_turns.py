"""Bundles that take turns on a fake GPU with room for two of them."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import gc
import multiprocessing
import os
import random
import signal
import sys
import threading
from multiprocessing.reduction import ForkingPickler

import gpupool
import numpy as np
import pytest
from gpupool._residence import tasks
from gpupool._residence.wakes import Wake
from support import PATIENCE_S, TURN_SIZE, run_python, stand_in, start_python, wait_until

GPU = "cuda:0"


def publish(pool, name):
    """All its bytes are the name's letter."""
    return pool.publish(name, {"x": name.encode() * TURN_SIZE}, device=GPU, spillable=True)


def sleeping(pool, names):
    bundles = []
    for name in names:
        bundles.append(publish(pool, name))
        bundles[-1].sleep()
    return bundles


def is_right(bundle):
    return bundle["x"].view(offset=TURN_SIZE - 8).read() == bundle.name.encode() * 8


def loaded(pool):
    return "".join(info.name for info in pool.bundles() if info.state == "loaded")


def states(pool, name):
    return [holder.state for holder in pool.bundles(name)[0].holders]


def our_threads():
    return [each for each in threading.enumerate() if each.name == "gpupool-wake"]


@pytest.fixture
def crowded(small_gpu):
    """Two bundles that have never slept fill the GPU, so the third waits until one of them does."""
    pool = small_gpu()
    return pool, *(publish(pool, name) for name in "abc")


# ---- Blocks ----


def test_a_bundle_comes_back_at_its_addresses_and_the_least_recently_used_goes(small_gpu, fake):
    pool = small_gpu()
    a, b, c = sleeping(pool, "abc")
    addresses = {each: each["x"].address for each in (a, b, c)}
    for bundle, expected in (a, "ac"), (b, "ab"), (a, "ab"), (c, "ac"):
        with bundle.resident():
            assert fake.read(addresses[bundle], 4, fake.stream()) == bundle.name.encode() * 4
            assert not bundle.is_asleep and states(pool, bundle.name) == ["awake"]
        assert bundle.is_asleep and loaded(pool) == expected and states(pool, bundle.name) == ["asleep"]
    (info,) = pool.bundles("a")
    assert (info.spillable, info.switches, info.host_copy_bytes) == (True, 1, TURN_SIZE)
    assert 0 < info.switch_time < PATIENCE_S and info.holders == ((os.getpid(), info.holders[0].label, "asleep", 0),)


def test_what_does_not_fit_yet_begins_asleep_if_the_caller_allows_it(crowded):
    pool, a, b, c = crowded
    opened = pool.open_bundle("c", spillable=True)
    options = {"device": GPU, "spillable": True}
    made, found = (pool.open_or_publish("d", lambda: {"x": b"d" * TURN_SIZE}, **options) for _ in range(2))
    assert [each.is_asleep for each in (a, b, c, opened, made, found)] == [False, False, True, True, True, True]
    with pytest.raises(gpupool.NoMemoryError):
        pool.open_bundle("c")
    with pytest.raises(gpupool.NoMemoryError):
        pool.draft("e", {"x": (TURN_SIZE, "uint8")}, **options)
    a.sleep()
    for bundle in c, opened, made, found:
        with bundle.resident(timeout=0):
            assert bundle["x"].device == GPU and is_right(bundle)
    assert is_right(b)


def test_blocks_nest_and_sleep_ends_none_of_them(small_gpu):
    bundle = publish(small_gpu(), "a")
    block = bundle.resident()
    for _ in range(2):
        with block:
            with block, gpupool.resident(bundle, bundle):
                bundle.sleep()
            assert is_right(bundle)
        assert bundle.is_asleep
    with pytest.raises(KeyError), block:
        raise KeyError
    assert bundle.is_asleep


def test_a_block_may_end_in_another_context(small_gpu):
    (bundle,) = sleeping(small_gpu(), "a")
    block = bundle.resident()
    contextvars.Context().run(block.__enter__)
    assert is_right(bundle)
    contextvars.Context().run(block.__exit__, None, None, None)
    assert bundle.is_asleep


def test_generators_whose_blocks_overlap_leave_nothing_behind(small_gpu):
    (bundle,) = sleeping(small_gpu(), "a")

    def answer():
        with bundle.resident():
            yield

    running = []
    for _ in range(200):
        running = [*running[-1:], answer()]
        next(running[-1])
    running.clear()
    assert bundle.is_asleep and sum(issubclass(type(each), Wake) for each in gc.get_objects()) < 50


@pytest.mark.parametrize("through", ["the same context", "another"])
def test_buffers_that_the_process_has_dropped_are_not_in_its_way(small_gpu, through):
    pool = small_gpu()
    (a,) = sleeping(pool, "a")
    other = gpupool.connect() if through == "another" else pool
    other.empty(2 * TURN_SIZE, device=GPU)
    with a.resident(timeout=0):
        assert is_right(a)
    other.empty(2 * TURN_SIZE, device=GPU).close()
    assert not publish(pool, "b").is_asleep


def test_several_wake_together_or_not_at_all(crowded):
    pool, a, b, c = crowded
    b.sleep()
    with pytest.raises(gpupool.TimedOutError, match=str(os.getpid())), gpupool.resident(b, c, timeout=0.02):
        pass
    assert b.is_asleep and c.is_asleep
    a.sleep()
    with gpupool.resident(b, c, pool.publish("host", {"x": b"h"})):
        assert is_right(b) and is_right(c)
    with pytest.raises(gpupool.NoMemoryError), gpupool.resident(a, b, c):
        pass


def test_mistakes_are_named(small_gpu):
    pool = small_gpu()
    ours, theirs = publish(pool, "a"), publish(gpupool.connect(), "b")
    with pytest.raises(gpupool.InvalidError, match="the same pool"), gpupool.resident(ours, theirs):
        pass
    with pytest.raises(TypeError, match=r"not str; gpupool\.torch"):
        gpupool.resident("a")
    with pytest.raises(gpupool.InvalidError, match="no length of time"):
        ours.resident(timeout=-1)
    block = ours.resident()
    ours.close()
    with pytest.raises(gpupool.ClosedError), block:
        pass


def test_ipc_is_refused_before_the_block_runs(daemon, fake):
    bundle = publish(gpupool.connect(sharing="ipc"), "a")
    with pytest.raises(gpupool.InvalidError, match="vmm"), bundle.resident():
        pytest.fail("it ran")
    with pytest.raises(gpupool.InvalidError, match="vmm"):
        bundle.sleep()
    assert is_right(bundle)


def test_on_the_host_it_does_nothing_even_in_a_forked_child(daemon):
    run_python("""
        import os
        bundle = gpupool.connect().publish("a", {"x": b"abc"}, spillable=True)
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        bundle.sleep()
        with bundle.resident(timeout=0):
            pass
        assert not bundle.is_asleep and bundle["x"].read() == b"abc"
    """)


def test_a_child_forked_in_a_block_leaves_the_parents_wake_alone(small_gpu):
    publish(small_gpu(), "a").close()
    run_python("""
        import os
        bundle = gpupool.connect().open_bundle("a")
        with bundle.resident():
            if child := os.fork():
                assert os.waitpid(child, 0)[1] == 0 and bundle["x"].read()[0] == 97
        if not child:
            try:
                bundle.resident().__enter__()
            except gpupool.ForkedError:
                os._exit(0)
            os._exit(1)
        assert bundle.is_asleep
    """)


def test_ctrl_c_ends_a_wait_and_leaves_no_wake(crowded):
    pool, a, _, c = crowded
    c.close()
    child = start_python("""
        bundle = gpupool.connect().open_bundle("c", spillable=True)
        try:
            with bundle.resident():
                pass
        except KeyboardInterrupt:
            print(bundle.is_asleep, flush=True)
        input()
        with bundle.resident():
            pass
        print(bundle.is_asleep)
    """)
    wait_until(lambda: states(pool, "c") == ["waiting"])
    child.send_signal(signal.SIGINT)
    assert child.stdout.readline() == "True\n"
    wait_until(lambda: states(pool, "c") == ["asleep"])
    a.sleep()
    assert child.communicate("\n", PATIENCE_S)[0] == "True\n"


def test_signals_at_any_point_of_an_entry_leave_no_wake(small_gpu):
    small_gpu()
    run_python("""
        import random, signal
        bundle = gpupool.connect().publish("a", {"x": b"a"}, device="cuda:0")
        bundle.sleep()
        block, delays, interrupted = bundle.resident(), random.Random(14), 0

        def interrupt(_, frame):
            while frame and frame.f_code.co_name != "__enter__":
                frame = frame.f_back
            if frame:
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        while interrupted < 300:
            try:
                signal.setitimer(signal.ITIMER_REAL, delays.uniform(1e-6, 5e-5))
                for _ in range(5):
                    with block:
                        pass
            except KeyboardInterrupt:
                interrupted += 1
            assert bundle.is_asleep
    """)


def test_three_processes_serve_three_bundles(small_gpu):
    pool = small_gpu("5ms")
    server = """
        bundle = gpupool.connect().publish(name, {"x": name.encode() * size}, device="cuda:0", spillable=True)
        bundle.sleep()
        block = bundle["x"]
        print(flush=True)
        for _ in sys.stdin:
            with bundle.resident():
                print(block.read() == name.encode() * size, flush=True)
    """
    servers = [start_python(server, f"import gpupool, sys\nname, size = {name!r}, {TURN_SIZE}\n") for name in "abc"]
    assert [each.stdout.readline() for each in servers] == ["\n"] * 3
    choices = random.Random(14)
    for _ in range(30):
        asked = choices.sample(servers, choices.randint(1, 3))
        for each in asked:
            print(file=each.stdin, flush=True)
        assert [each.stdout.readline() for each in asked] == ["True\n"] * len(asked)
    assert all(info.switches > 0 for info in pool.bundles())
    assert [(each.communicate(timeout=PATIENCE_S)[0], each.returncode) for each in servers] == [("", 0)] * 3


def test_threads_share_blocks(small_gpu):
    bundles = sleeping(small_gpu("2ms"), "abc")
    blocks = {each: each.resident(timeout=PATIENCE_S) for each in bundles}

    def serve(seed):
        for bundle in random.Random(seed).choices(bundles, k=25):
            with blocks[bundle], blocks[bundle]:
                assert is_right(bundle)

    with concurrent.futures.ThreadPoolExecutor(6) as threads:
        list(threads.map(serve, range(6)))
    assert all(each.is_asleep for each in bundles)


# ---- asyncio ----


async def use(bundle, timeout=None):
    async with bundle.resident(timeout=timeout):
        return is_right(bundle)


async def until(condition):
    async with asyncio.timeout(PATIENCE_S):
        while not condition():
            await asyncio.sleep(0.002)


def test_a_thousand_tasks_wait_on_one_thread(crowded):
    pool, a, _, c = crowded

    async def main():
        asyncio.get_running_loop().set_default_executor(concurrent.futures.ThreadPoolExecutor(1))
        tasks = [asyncio.create_task(use(c)) for _ in range(1000)]
        await until(lambda: states(pool, "c") == ["waiting"])
        assert len(our_threads()) == 1
        async with a.resident():
            assert await asyncio.to_thread(is_right, a)
        return await asyncio.gather(*tasks)

    assert asyncio.run(main()) == [True] * 1000
    assert a.is_asleep and c.is_asleep


def test_each_task_has_its_own_timeout_which_does_not_count_the_copy(crowded):
    pool, a, b, c = crowded

    async def main():
        patient = asyncio.create_task(use(c))
        for timeout, ending in (0, "max_size"), (0.02, r"max_size \(waited 20 ms\)"):
            with pytest.raises(gpupool.TimedOutError, match=f"{os.getpid()}.*{ending}$"):
                await use(c, timeout)
        a.sleep()
        assert await patient and loaded(pool) == "bc"
        assert await use(a, 0)
        pool.spill_bundle("a")
        assert await use(c, 1e-6)
        with pytest.raises(gpupool.NoMemoryError):
            async with gpupool.resident(a, b, c):
                pass

    asyncio.run(main())


@pytest.mark.parametrize("error", [gpupool.TimedOutError, gpupool.NoMemoryError])
def test_a_failed_wait_does_not_keep_the_bundle_open(crowded, error):
    pool, a, b, c = crowded

    async def fail(*bundles):
        with contextlib.suppress(error):
            async with gpupool.resident(*bundles, timeout=0):
                pytest.fail("it ran")

    gc.disable()
    try:
        asyncio.run(fail(c) if error is gpupool.TimedOutError else fail(a, b, c))
        wait_until(lambda: not our_threads())
        c.close()
        wait_until(lambda: not states(pool, "c"))
    finally:
        gc.enable()


def test_a_cancelled_task_gives_up_its_place(crowded):
    pool, _, _, c = crowded

    async def main():
        task = asyncio.create_task(use(c))
        await until(lambda: states(pool, "c") == ["waiting"])
        task.cancel()
        await until(lambda: states(pool, "c") == ["asleep"] and not our_threads())

    asyncio.run(main())


def test_a_task_that_is_cancelled_as_its_turn_comes_leaves_no_wake(crowded):
    pool, a, _, c = crowded

    async def main():
        task = asyncio.create_task(use(c))
        await until(lambda: states(pool, "c") == ["waiting"])
        a.sleep()
        wait_until(lambda: not our_threads())
        assert not c.is_asleep
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() and c.is_asleep

    asyncio.run(main())


def test_tasks_that_are_cancelled_at_any_point_leave_no_wake(small_gpu):
    pool, choices = small_gpu("1ms"), random.Random(14)
    bundles = sleeping(pool, "abc")

    async def serve(bundle):
        async with bundle.resident():
            await asyncio.sleep(0)
            assert is_right(bundle)

    async def main():
        for _ in range(40):
            tasks = [asyncio.create_task(serve(choices.choice(bundles))) for _ in range(6)]
            for task in choices.sample(tasks, 4):
                await asyncio.sleep(choices.choice([0, 0, 0.001, 0.003]))
                task.cancel()
            await asyncio.wait(tasks)
            assert all(each.cancelled() or each.result() is None for each in tasks)

    asyncio.run(main())
    wait_until(lambda: not our_threads() and all(each.is_asleep for each in bundles))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_task_whose_loop_has_closed_leaves_no_wake(crowded):
    pool, a, _, c = crowded
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        task = loop.create_task(use(c))
        task._log_destroy_pending = False
        loop.run_until_complete(until(lambda: states(pool, "c") == ["waiting"]))
    a.sleep()
    wait_until(lambda: not our_threads())
    assert c.is_asleep and loaded(pool) == "bc"


def test_the_first_sleep_does_not_block_the_loop(small_gpu):
    bundle = publish(small_gpu(), "a")

    async def main():
        task = asyncio.create_task(use(bundle))
        await asyncio.sleep(0)
        assert not task.done()
        task.cancel()

    os.kill(small_gpu.daemon.pid, signal.SIGSTOP)
    try:
        asyncio.run(main())
    finally:
        os.kill(small_gpu.daemon.pid, signal.SIGCONT)
    wait_until(lambda: bundle.is_asleep)


def test_only_code_inside_a_block_passes_those_who_wait_for_it(small_gpu):
    pool = small_gpu("1ms")
    a, c = sleeping(pool, "ac")
    _never_sleeps = publish(pool, "b")

    def use_at_once():
        with a.resident(timeout=0):
            return is_right(a)

    def must_queue():
        with contextlib.suppress(gpupool.TimedOutError):
            return not contextvars.Context().run(use_at_once)
        return True

    async def main():
        async with a.resident():
            waiter = asyncio.create_task(use(c), context=contextvars.Context())
            await until(must_queue)
            with pytest.raises(gpupool.TimedOutError):
                await asyncio.create_task(use(a, 0), context=contextvars.Context())
            assert await use(a, 0) and await asyncio.create_task(use(a, 0)) and await asyncio.to_thread(use_at_once)
        assert await waiter

    asyncio.run(main())


def test_a_task_may_be_collected_in_a_thread_that_is_starting(small_gpu, monkeypatch):
    pool = small_gpu()
    a, c = sleeping(pool, "ac")
    _never_sleep = publish(pool, "b"), publish(pool, "d")
    start = threading.Thread.start

    async def main():
        abandoned = use(a)
        abandoned.send(None)

        # Thread.start() waits for the new thread, and the collector can run there.
        def start_after_a_collection(thread):
            collector = threading.Thread(target=context.run, args=[abandoned.close], daemon=True)
            start(collector)
            collector.join(PATIENCE_S)
            assert not collector.is_alive()
            start(thread)

        context = contextvars.copy_context()
        monkeypatch.setattr(threading.Thread, "start", start_after_a_collection)
        with pytest.raises(gpupool.TimedOutError):
            await use(c, 0.01)

    asyncio.run(main())


def test_a_thread_that_cannot_start_fails_one_task_and_leaves_no_line(small_gpu, monkeypatch):
    (a,) = sleeping(pool := small_gpu(), "a")
    others = publish(pool, "b"), publish(pool, "d")

    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="new thread"):
        patch.setattr(threading.Thread, "start", refuse)
        asyncio.run(use(a))
    assert not tasks._lines
    others[0].sleep()
    assert asyncio.run(use(a))


# ---- Graph captures ----


@pytest.mark.parametrize("framework", ["torch", "torch, on another thread", "cupy"])
def test_a_block_that_ends_in_a_capture_sleeps_after_it(small_gpu, fake, monkeypatch, framework):
    (bundle,) = sleeping(small_gpu(), "a")
    stream = fake.stream()
    monkeypatch.setitem(sys.modules, framework.partition(",")[0], stand_in(framework, stream, lambda: True))
    with fake.capture(stream):
        with bundle.resident():
            pass
        asked = fake.calls("cuStreamIsCapturing")
        wait_until(lambda: fake.calls("cuStreamIsCapturing") >= asked + 3)
        assert not bundle.is_asleep
    wait_until(lambda: bundle.is_asleep)


# ---- Using a sleeping bundle ----


def test_gpupools_own_calls_refuse_a_sleeping_bundle(small_gpu):
    pool = small_gpu()
    (bundle,) = sleeping(pool, "a")
    block, queue = bundle["x"].view(shape=8), multiprocessing.Queue()
    uses = [
        block.read,
        lambda: pool.array(block),
        lambda: pool.array(block, device="cuda:1"),
        lambda: pool.publish("copy", {"x": block}, replace=True),
        lambda: pool.producer("frames", 8).send(block),
        lambda: np.from_dlpack(block, device="cpu"),
        lambda: block.__cuda_array_interface__,
        lambda: ForkingPickler.dumps(block),
        lambda: queue.put({"x": [block]}),
    ]
    for is_spilled in False, True:
        if is_spilled:
            pool.spill_bundle("a")
        for each in uses:
            with pytest.raises(gpupool.AsleepError, match="asleep"):
                each()
    block.__dlpack__()
    with bundle.resident():
        assert pool.array(block).read() == b"a" * 8


class Parcel:
    def __init__(self, contents=None, gate=None):
        self.contents, self.gate = contents, gate

    def __reduce__(self):
        assert self.gate is None or self.gate.wait(PATIENCE_S)
        return Parcel, (self.contents,)


def test_what_is_put_on_a_queue_in_a_block_arrives_after_the_block(crowded):
    pool, a, _, c = crowded
    a.sleep()
    queue, gate = multiprocessing.Queue(), threading.Event()
    with c.resident():
        queue.put([Parcel(gate=gate), c["x"]])
        queue.put(Parcel(c["x"]))
    gate.set()
    with queue.get(timeout=PATIENCE_S)[1] as arrived:
        assert arrived.tag == "x" and arrived.read() == b"c" * TURN_SIZE
    with pytest.raises(gpupool.AsleepError, match="the sender"):
        queue.get(timeout=PATIENCE_S)
    with a.resident(timeout=PATIENCE_S):
        assert loaded(pool) == "ab"


def test_the_items_of_one_bundle_share_a_mapping_that_the_senders_sleep_does_not_end(small_gpu, fake):
    bundle = publish(small_gpu(), "a")
    first = ForkingPickler.loads(ForkingPickler.dumps(bundle["x"]))
    maps = fake.calls("cuMemMap")
    others = [ForkingPickler.loads(ForkingPickler.dumps(bundle["x"])) for _ in range(3)]
    assert {each.address for each in others} == {first.address} and fake.calls("cuMemMap") == maps
    bundle.sleep()
    assert first.read() == b"a" * TURN_SIZE
