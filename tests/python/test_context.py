import contextlib
import multiprocessing
import os
import pickle
import select
import signal
import subprocess
import threading
from pathlib import Path

import gpupool
import pytest
from support import MIB, PATIENCE_S, ctl, is_asleep, run_python, start_python, state_of, stats, wait_until

HELLO_TIMEOUT_S = 30  # connecting gives up by itself after this


def test_errors_carry_the_librarys_sentence(pool, tmp_path):
    with pytest.raises(gpupool.NoDaemonError, match=str(tmp_path / "absent")):
        gpupool.connect(tmp_path / "absent")
    with pytest.raises(MemoryError, match="GiB") as caught:
        pool.empty(2 << 30)
    assert type(pickle.loads(pickle.dumps(caught.value))) is gpupool.NoMemoryError
    with pytest.raises(gpupool.NoDeviceError):
        pool.empty(1, device="cuda:9")


def test_bad_arguments_are_named(pool):
    for call, cause in [
        (lambda: pool.empty(1, device="tpu"), "'tpu' is no device"),
        (lambda: pool.empty(1, "float31"), "no element type 'float31'"),
        (lambda: pool.empty((2, -1)), "negative"),
        (lambda: pool.empty((1,) * 17), "17 dimensions"),
        (lambda: pool.empty((1 << 40, 1 << 40)), "too large"),
        (lambda: pool.empty(3, "float4_e2m1fn"), "whole bytes"),
        (lambda: pool.open("xyz"), "ticket"),
        (lambda: pool.open_bundle("x", timeout=-1), "no length of time"),
        (lambda: pool.open_bundle("x", timeout=float("nan")), "no length of time"),
        (lambda: pool.producer("x", 1, cells=-1), "cells is -1"),
        (lambda: pool.consumer("x", delivery="post"), "broadcast, queue"),
        (lambda: pool.publish("x", {}, ttl=0), "ttl is 0"),
        (lambda: gpupool.connect(sharing="pipe"), "auto, ipc, vmm"),
    ]:
        with pytest.raises(gpupool.InvalidError, match=cause):
            call()
    assert pool.empty(1, " Float32 ", device=" CPU ").dtype == "float32"


def test_devices_and_room(fake, pool):
    assert [each.device for each in pool.devices()] == ["host", "cuda:0", "cuda:1"]
    assert pool.mem_info("cuda:1").limit == 1 << 30
    with pool.empty(64 * MIB, device=1):
        assert pool.mem_info("cuda:1").available <= (1 << 30) - 64 * MIB


def test_the_connection_ends_with_its_last_view(daemon):
    alone = stats()["clients"]
    with gpupool.connect(label="lingering") as pool:
        view = pool.array(b"abc").numpy()
    with pytest.raises(gpupool.ClosedError):
        pool.empty(1)
    assert b"lingering" in ctl("clients")
    assert bytes(view) == b"abc"
    del view
    wait_until(lambda: stats()["clients"] == alone)


def publish_from_a_child(pool, inherited=None):
    pool.publish("child", {"pid": os.getpid(), "inherited": inherited.numpy() if inherited else 0})


def test_a_forked_child_gets_its_own_connection(pool):
    buffer = pool.array([7])
    child = multiprocessing.get_context("fork").Process(target=publish_from_a_child, args=(pool, buffer))
    child.start()
    child.join()
    bundle = pool.open_bundle("child")
    assert (bundle["pid"].numpy(), bundle["inherited"].numpy()) == (child.pid, 7)
    assert pool.open(buffer.share(), 1, "int64").numpy() == 7


def test_a_context_can_be_sent_to_a_spawned_child(pool):
    child = multiprocessing.get_context("spawn").Process(target=publish_from_a_child, args=(pool,))
    child.start()
    child.join()
    assert pool.open_bundle("child")["pid"].numpy() == child.pid


def test_a_childs_exit_leaves_the_parents_things_alone():
    assert (
        run_python("""
        import os, sys
        with gpupool.local_daemon(), gpupool.connect() as pool, pool.consumer("c") as consumer:
            with pool.producer("c", 1) as producer, producer.acquire() as cell:
                cell.write(b"x")
                if os.fork() == 0:
                    try:
                        cell.read()
                    except gpupool.ForkedError:
                        sys.exit(7)
                assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
            print(bytes(consumer.receive()))
        """)
        == "b'x'"
    )


WAITS = {
    "receive": 'wait = pool.consumer("c").receive',
    "acquire": 'wait = pool.producer("c", 1, min_consumers=1).acquire',
    "finish": 'wait = pool.producer("c", 1, min_consumers=1).finish',
    "open": 'wait = lambda: pool.open_bundle("b", timeout=None)',
    "alloc": "held = pool.empty(6 << 20); wait = lambda: pool.empty(6 << 20)",
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_ctrl_c_ends_a_wait_and_the_context_goes_on(wait):
    with gpupool.local_daemon(max_size="8M"):
        child = start_python(f"""
            import signal
            signal.signal(signal.SIGINT, signal.default_int_handler)
            pool = gpupool.connect(alloc_timeout=None)
            {wait}
            try:
                print(flush=True)
                wait()
            except KeyboardInterrupt:
                print(pool.bundles())
            """)
        child.stdout.readline()
        wait_until(lambda: is_asleep(child.pid))
        child.send_signal(signal.SIGINT)
        assert child.communicate(timeout=PATIENCE_S)[0] == "[]\n"


CALLS = {
    "connect": "call = gpupool.connect",
    "alloc": "call = lambda: pool.empty(1)",
    "list": "call = pool.bundles",
    "publish": 'call = lambda: pool.publish("b", {"x": b"x"})',
    "join": 'call = lambda: pool.consumer("d")',
    "receive": "call = consumer.receive",
    "close": "call = consumer.close",
}


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: state_of(pid) == "T")
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_ctrl_c_ends_a_call_to_a_stopped_daemon(daemon, pool, call):
    child = start_python(f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pool = gpupool.connect()
        consumer = pool.consumer("c")
        {call}
        input("ready\\n")
        try:
            print(flush=True)
            call()
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        print(pool.bundles())
        """)
    child.stdout.readline()
    with contextlib.ExitStack() as stack:
        with stopped(child.pid):  # so that its consumer has a producer to ask the daemon about
            producer = pool.producer("c", 1)
            stack.enter_context(stopped(daemon.pid))
        print(file=child.stdin, flush=True)
        child.stdout.readline()
        wait_until(lambda: is_asleep(child.pid))
        child.send_signal(signal.SIGINT)
        assert select.select([child.stdout], [], [], HELLO_TIMEOUT_S / 2)[0]
        assert child.stdout.readline() == "interrupted\n"
    producer.close()
    assert child.communicate(timeout=PATIENCE_S)[0] == "[]\n"


def test_connecting_goes_on_after_a_handler_that_returns(daemon):
    with stopped(daemon.pid):
        child = start_python("""
            import signal
            signal.signal(signal.SIGTERM, lambda *_: print("handled", flush=True))
            print(flush=True)
            print(gpupool.connect().bundles())
            """)
        child.stdout.readline()
        wait_until(lambda: is_asleep(child.pid))
        child.terminate()
        assert child.stdout.readline() == "handled\n"
    assert child.communicate(timeout=PATIENCE_S)[0] == "[]\n"


def test_a_handler_that_returns_ends_no_threads_wait(pool):
    child = start_python("""
        import os, signal, threading
        signal.signal(signal.SIGTERM, lambda *_: os.write(1, b"handled\\n"))
        pool = gpupool.connect()
        wait = lambda: os.write(1, pool.open_bundle("b", timeout=None).name.encode())
        threading.Thread(target=wait).start()
        print(flush=True)
        wait()
        """)
    child.stdout.readline()
    wait_until(lambda: all(is_asleep(task) for task in os.listdir(f"/proc/{child.pid}/task")))
    child.terminate()
    assert child.stdout.readline() == "handled\n"
    pool.publish("b", {})
    assert child.communicate(timeout=PATIENCE_S)[0] == "bb"


def test_waits_let_other_threads_run(pool):
    opened = []
    thread = threading.Thread(target=lambda: opened.append(pool.open_bundle("b", timeout=PATIENCE_S)))
    thread.start()
    wait_until(lambda: is_asleep(thread.native_id))
    pool.publish("b", {})
    thread.join()
    assert opened[0].version == 1


def test_local_daemons_nest_and_leave_nothing():
    before = os.environ["GPUPOOL_SOCKET"]
    with gpupool.local_daemon() as outer:
        with gpupool.local_daemon(idle_timeout=0.5) as inner:
            assert gpupool.connect().socket == inner.socket
            assert Path(inner.socket).parent.stat().st_mode & 0o077 == 0
        assert gpupool.connect().socket == outer.socket
        assert "is ready" in outer.log()
    assert os.environ["GPUPOOL_SOCKET"] == before
    assert not Path(outer.socket).parent.exists()
    assert not Path(f"/proc/{outer.pid}").exists()


def test_a_local_daemon_that_cannot_start_says_why():
    with pytest.raises(gpupool.NoDaemonError, match="lots"):
        gpupool.local_daemon(max_size="lots")


def test_a_local_daemon_outlives_its_thread_but_not_its_process():
    child = start_python(
        """
        import threading
        threading.Thread(target=lambda: print(gpupool.local_daemon().socket, flush=True)).start()
        input()
        """,
        stderr=subprocess.DEVNULL,
    )
    socket = Path(child.stdout.readline().strip())
    wait_until(lambda: len(os.listdir(f"/proc/{child.pid}/task")) == 1)
    assert gpupool.connect(socket).bundles() == []
    child.kill()
    child.communicate()
    wait_until(lambda: not socket.parent.exists())


MISTAKES = {
    "a name must be a str, not int": lambda pool: pool.open_bundle(5),
    "a tag must be a str, not int": lambda pool: pool.publish("b", {1: b"x"}),
    "a ticket must be a str, not bytes": lambda pool: pool.open(b"0" * 32),
    "the metadata of 'epoch' must be a str": lambda pool: pool.publish("b", {}, metadata={"epoch": 3}),
    "source_key must be a str, not PosixPath": lambda pool: pool.publish("b", {}, source_key=Path("x")),
    "the loader must be a function": lambda pool: pool.open_or_publish("b", {"x": b"x"}),
    "a shape is an integer or a sequence of integers, not 1000.0": lambda pool: pool.empty(1e3),
    "give a number of seconds": lambda pool: pool.open_bundle("b", timeout="5s"),
    "meta must be bytes, not str": lambda pool: pool.producer("c", 1).send(b"x", meta="left"),
}


@pytest.mark.parametrize("said", MISTAKES)
def test_a_wrong_type_is_named(pool, said):
    with pytest.raises(TypeError, match=said):
        MISTAKES[said](pool)
    assert pool.bundles() == []


def test_a_local_daemon_has_made_its_tenants_sockets_when_it_is_returned(tmp_path):
    (tmp_path / "conf").write_text("".join(f"[tenant t{n}]\n" for n in range(200)))
    with gpupool.local_daemon(config=tmp_path / "conf") as daemon:
        folder = os.path.dirname(daemon.socket)
        assert all(os.path.exists(f"{folder}/t{n}/gpupool.sock") for n in reversed(range(200)))
