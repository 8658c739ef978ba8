"""connect(notify=...)"""

import asyncio
import contextlib
import gc
import os
import pickle
import queue
import subprocess
import threading
import weakref

import gpupool
import pytest
from support import PATIENCE_S, PROGRAMS, run_python, wait_until


class Inbox(queue.SimpleQueue):
    def next(self):
        return self.get(timeout=PATIENCE_S)


def is_delivering():
    return any(thread.name == "gpupool-events" for thread in threading.enumerate())


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    gc.collect()
    wait_until(lambda: not is_delivering())


def test_a_bundle_is_replaced_and_removed(pool):
    inbox = Inbox()
    with gpupool.connect(notify=inbox.put) as listener, listener.publish("b", {}):
        pool.publish("b", {}, replace=True)
        replaced = inbox.next()
        pool.remove_bundle("b")
        removed = inbox.next()
    assert replaced._replace(message="") == gpupool.Event("bundle_replaced", "", "b", 2, None, 0)
    assert "'b'" in replaced.message
    assert (removed.kind, removed.name) == ("bundle_removed", "b")


def test_the_daemon_restarts(tmp_path):
    socket, inbox = tmp_path / "s", Inbox()

    @contextlib.contextmanager
    def running():
        command = [PROGRAMS / "gpupoold", f"--socket={socket}", f"--config={os.devnull}"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
            try:
                assert any("is ready" in line for line in daemon.stderr)
                yield
            finally:
                daemon.terminate()

    with running():
        pool = gpupool.connect(socket, notify=inbox.put)
    gone = inbox.next()
    assert (gone.kind, gone.name, type(gone.error)) == ("disconnected", None, gpupool.NoDaemonError)
    with running(), pool:
        back = inbox.next()
        assert (back.kind, type(back.error), pool.bundles()) == ("reconnected", gpupool.NotFoundError, [])


def test_a_slow_callback_loses_the_oldest_events_and_holds_nothing_up(pool):
    inbox, go_on = Inbox(), threading.Event()
    with gpupool.connect(notify=lambda event: (inbox.put(event), go_on.wait(PATIENCE_S))) as listener:
        bundles = [listener.publish(name, {}) for name in ("first", "last", "b")]
        bundles += [listener.open_bundle("b") for _ in range(19)]
        pool.remove_bundle("first")
        inbox.next()
        for _ in range(55):  # each open is told
            newest = pool.publish("b", {}, replace=True).version
        pool.remove_bundle("last")
        wait_until(lambda: not bundles[1].is_current)
        go_on.set()
        events = list(iter(lambda: (event := inbox.next()).name == "b" and event, False))
    assert events[0].missed > 0
    assert len(events) <= 1024
    assert sum(1 + event.missed for event in events) == 1100
    assert events[-1].version == newest


def test_a_callback_may_raise_and_may_close_the_context(pool, monkeypatch):
    inbox = Inbox()
    monkeypatch.setattr(threading, "excepthook", lambda details: inbox.put(str(details.exc_value)))

    def notify(event):
        if event.kind == "bundle_replaced":
            raise ValueError("oops")
        bundle.close()
        listener.close()
        inbox.put("closed")

    listener = gpupool.connect(notify=notify)
    bundle = listener.publish("b", {})
    pool.publish("b", {}, replace=True).close()
    assert inbox.next() == "oops"
    pool.remove_bundle("b")
    assert inbox.next() == "closed"
    wait_until(lambda: not is_delivering() and pool.bundles() == [])


def test_a_callback_does_not_keep_its_context(pool):
    inbox = Inbox()

    class Server:
        def __init__(self):
            self.pool = gpupool.connect(notify=self.notify)
            self.bundle = self.pool.publish("b", {})

        def notify(self, event):
            inbox.put(event)

    server = Server()
    gone = weakref.ref(server)
    pool.remove_bundle("b")
    inbox.next()
    del server
    wait_until(lambda: gc.collect() >= 0 and gone() is None)
    wait_until(lambda: pool.bundles() == [])


def test_an_async_callback_runs_in_its_loop(pool):
    async def main():
        seen = asyncio.Queue()

        async def notify(event):
            await seen.put((event.version, threading.current_thread()))

        with gpupool.connect(notify=notify) as listener, listener.publish("b", {}):
            for _ in range(2):
                pool.publish("b", {}, replace=True)
            return [await asyncio.wait_for(seen.get(), PATIENCE_S) for _ in range(2)]

    assert asyncio.run(main()) == [(version, threading.current_thread()) for version in (2, 3)]


def test_delivery_ends_with_the_loop(pool):
    async def main():
        return gpupool.connect(notify=asyncio.Queue().put)

    with asyncio.run(main()) as listener, listener.publish("b", {}):
        pool.remove_bundle("b")
        wait_until(lambda: not is_delivering())


def test_a_wrong_callback_is_refused(daemon, tmp_path):
    with pytest.raises(TypeError, match="notify must be a function"):
        gpupool.connect(notify=[])
    with pytest.raises(gpupool.InvalidError, match="in the loop"):
        gpupool.connect(notify=asyncio.Queue().put)
    with pytest.raises(gpupool.NoDaemonError):
        gpupool.connect(tmp_path / "none", notify=print)


def test_a_pickled_context_leaves_its_callback_behind(pool):
    inbox = Inbox()
    with gpupool.connect(notify=lambda event: inbox.put(event.name)) as listener:
        bundles = pickle.loads(pickle.dumps(listener)).publish("copy", {}), listener.publish("own", {})
        for bundle in bundles:
            pool.remove_bundle(bundle.name)
            wait_until(lambda bundle=bundle: not bundle.is_current)
        assert inbox.next() == "own"


def test_a_forked_child_leaves_the_parents_events_alone(daemon):
    printed = run_python("""
        import os, queue, sys
        inbox = queue.SimpleQueue()
        pool = gpupool.connect(notify=inbox.put)
        bundle = pool.publish("b", {})
        if os.fork() == 0:
            pool.remove_bundle("b")
            pool.close()
            sys.exit(0 if inbox.empty() else 1)
        print(os.wait()[1], inbox.get().kind)
        """)
    assert printed == "0 bundle_removed"


@pytest.mark.parametrize(("work", "last"), [("time.sleep(0.1)", "done"), ("time.sleep(600)", "")])
def test_exit_waits_briefly_for_a_callback(daemon, work, last):
    printed = run_python(f"""
        import threading, time
        began = threading.Event()
        pool = gpupool.connect(notify=lambda event: (began.set(), {work}, print("done")))
        bundle = pool.publish("b", {{}})
        pool.remove_bundle("b")
        began.wait()
        """)
    assert printed == last
