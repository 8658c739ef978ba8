import concurrent.futures
import ctypes
import multiprocessing
import os
import threading
from pathlib import Path

import gpupool
import numpy as np
import pytest
from support import MIB, PATIENCE_S, ctl, run_python, start_python, wait_until


def test_what_is_published_is_read_back(pool, device):
    matrix = np.arange(MIB, dtype="f4").reshape(1024, 1024)
    arrays = {"w": matrix, "scalar": np.int8(3), "tied": matrix.reshape(-1), "wT": matrix.T, "none": np.zeros((0, 4))}
    pool.publish("b", arrays | {"größe": matrix[:1]}, device=device, metadata={"format": "pt"}).close()

    with pool.open_bundle("b") as bundle:
        assert list(bundle) == [*arrays, "größe"]
        assert (bundle.version, bundle.created, bundle.metadata) == (1, False, {"format": "pt"})
        for tag, array in arrays.items():
            assert (bundle[tag].shape, bundle[tag].dtype, bundle[tag].device) == (array.shape, array.dtype, device)
            assert bundle[tag].read() == array.tobytes()
        assert [block.alias_of for block in bundle.values()] == [None, None, "w", None, None, None]
        assert 8 * MIB < bundle.nbytes < 9 * MIB
        assert "absent" not in bundle
    assert ctl("cat", "b", "scalar") == b"\3"


def test_a_view_outlives_its_bundles_name_and_handle(pool):
    with pool.publish("b", {"x": [1]}) as old:
        view = old["x"].numpy()
        with pytest.raises(gpupool.ExistsError):
            pool.publish("b", {})
        assert old.is_current
        pool.publish("b", {"x": [2]}, replace=True)
        wait_until(lambda: not old.is_current)
    assert [(info.version, info.current) for info in pool.bundles("b")] == [(1, False), (2, True)]
    pool.remove_bundle("b")
    with pytest.raises(gpupool.NotFoundError):
        pool.open_bundle("b")
    assert view == 1
    del view
    wait_until(lambda: pool.bundles() == [])


def test_a_draft_is_filled_in_place_or_discarded(pool):
    with pool.draft("b", {"x": (2, "int16")}):
        assert [info.state for info in pool.bundles()] == ["empty"]
    assert pool.bundles() == []
    with pool.draft("b", {"x": (2, "int16")}) as draft:
        block = draft["x"]
        block.numpy()[1] = 9
        draft.metadata["step"] = "7"
        bundle = draft.commit()
    assert (bundle["x"].numpy().tolist(), bundle.metadata["step"], block.readonly) == ([0, 9], "7", True)


def test_bad_contents_are_named_and_publish_nothing(pool):
    with pytest.raises(gpupool.InvalidError, match="'note' cannot be stored"):
        pool.publish("b", {"x": [1], "note": "text"})
    with pytest.raises(TypeError, match="not list"):
        pool.publish("b", [1])
    with pytest.raises(TypeError, match="no option 'devise'"):
        pool.publish("b", {}, devise="cuda")
    with pytest.raises(gpupool.LimitError, match="255"):
        pool.publish("b", {"x" * 256: [1]})
    assert pool.bundles() == []


def test_spilling(fake, pool):
    pool.publish("b", {"x": b"abc"}, device="cuda:0").close()
    pool.spill_bundle("b")
    assert pool.bundles()[0].state == "ready"
    assert pool.open_bundle("b")["x"].read() == b"abc"


def test_one_of_many_workers_loads(pool):
    fork = multiprocessing.get_context("fork")
    start, results = fork.Barrier(6), fork.SimpleQueue()

    def work():
        start.wait()
        bundle = pool.open_or_publish("b", lambda: {"loader": os.getpid()})
        results.put((bundle.created, int(bundle["loader"].numpy()) == os.getpid(), bundle.version))

    workers = [fork.Process(target=work) for _ in range(6)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
        assert worker.exitcode == 0
    assert sorted(results.get() for _ in workers) == [(False, False, 1)] * 5 + [(True, True, 1)]


@pytest.mark.parametrize("loader", [lambda: 1 / 0, lambda: {"x": bytes(1), "huge": np.zeros(2 << 30, "u1")}])
def test_a_loader_that_fails_makes_way_even_if_its_traceback_is_kept(pool, loader):
    with pytest.raises((ZeroDivisionError, MemoryError)) as kept:
        pool.open_or_publish("b", loader)
    assert gpupool.connect().open_or_publish("b", dict, timeout=5).created
    assert kept.tb


def test_a_loader_that_dies_makes_way(pool):
    loader = start_python('gpupool.connect().open_or_publish("b", lambda: print(flush=True) or input())')
    loader.stdout.readline()
    with pytest.raises(TimeoutError):
        pool.open_or_publish("b", dict, timeout=0.01)
    threading.Thread(target=loader.kill).start()
    assert pool.open_or_publish("b", dict, timeout=PATIENCE_S).created
    loader.communicate()


def test_a_changed_file_is_loaded_again(pool, tmp_path):
    file = tmp_path / "weights"

    def load():
        return pool.open_or_publish("b", lambda: {"x": file.read_bytes()}, source_key=gpupool.source_key(file))

    file.write_bytes(b"one")
    assert [load().created, load().created] == [True, False]
    file.write_bytes(b"two")
    assert (load()["x"].read(), load().version) == (b"two", 2)


def test_any_true_value_replaces(pool):
    pool.publish("b", {})
    assert pool.publish("b", {}, replace=2).version == 2


def test_waiting_for_a_newer_version(pool, device):
    old = pool.publish("b", {"x": [1]}, device=device)
    assert not old.wait_newer(0) and not old.wait_newer(0.01) and old.is_current
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(old.wait_newer, PATIENCE_S)
        pool.remove_bundle("b")
        assert not old.wait_newer(0.01)
        pool.publish("b", {"x": [2]}, device=device, ready=device != "host").close()
        assert waiting.result() and not old.is_current
    assert pool.bundles("b")[-1].state == ("loaded" if device == "host" else "ready")


def test_a_forked_worker_follows_the_versions_of_an_inherited_bundle(daemon):
    """The second version has the number of the first, as nothing was left of the name in between."""
    printed = run_python("""
        import multiprocessing
        fork, pool = multiprocessing.get_context("fork"), gpupool.connect()
        ours, theirs = fork.Pipe()

        def work():
            theirs.send((bundle.is_current, bundle.wait_newer(0)))
            theirs.recv()
            theirs.send((bundle.is_current, bundle.wait_newer(60), bytes(bundle["x"].read())))

        bundle = pool.publish("b", {"x": b"old"})
        fork.Process(target=work).start()
        print(ours.recv())
        del bundle
        pool.remove_bundle("b")
        print(pool.publish("b", {"x": b"new"}).version)
        ours.send(None)
        print(ours.recv())
        """)
    assert printed.splitlines() == ["(True, False)", "1", "(False, True, b'old')"]


def test_a_write_to_a_host_bundle_stays_in_its_own_mapping(pool):
    """ctypes stands for a framework that has no read-only arrays."""
    bundle = pool.publish("b", {"before": bytes(100), "x": bytes(100), "large": bytes(MIB)})
    earlier = bundle._map_again()
    mapping = gpupool._mappings.locate(-1, bundle["x"].address)

    def written():
        return [tag for tag, block in bundle.items() if mapping.is_written(block.address, block.nbytes)]

    assert not any(bundle["large"].read()) and written() == []
    ctypes.memset(bundle["x"].address, 7, 1)
    assert written() == ["x"]
    ctypes.memset(bundle["large"].address + MIB // 2, 0, 1)
    assert written() == ["x", "large"]
    assert bundle["x"].read()[0] == 7
    assert [each["x"].read()[0] for each in (earlier, bundle._map_again(), pool.open_bundle("b"))] == [0, 0, 0]


def test_so_does_a_write_to_a_view_of_a_draft_after_its_commit(pool):
    with pool.draft("b", {"x": (4, "uint8")}) as draft:
        view = draft["x"].numpy()
        bundle = draft.commit()
    mapping = gpupool._mappings.locate(-1, view.ctypes.data)
    assert not mapping.is_written(view.ctypes.data, 4)
    view += 1
    assert mapping.is_written(view.ctypes.data, 4)
    assert bundle["x"].read() == pool.open_bundle("b")["x"].read() == bytes(4)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to change its user")
def test_writes_are_noticed_where_the_kernel_does_not_show_the_pages(daemon):
    printed = run_python("""
        import ctypes, os
        block = gpupool.connect().publish("b", {"x": bytes(100_000)})["x"]
        mapping = gpupool._mappings.locate(-1, block.address)
        os.setuid(4321)
        print(os.access("/proc/self/pagemap", os.R_OK), mapping.is_written(block.address, block.nbytes))
        ctypes.memset(block.address + 99_999, 1, 1)
        print(mapping.is_written(block.address, block.nbytes))
        """)
    assert printed == "False False\nTrue"


def test_a_child_that_has_given_the_descriptor_away_maps_nothing_else(daemon):
    printed = run_python("""
        import os
        bundle = gpupool.connect().publish("b", {"x": b"abc"})
        if os.fork() == 0:
            print(bytes(bundle._map_again()["x"].read()))
            os.closerange(3, 100)
            others = [os.open(os.devnull, os.O_RDONLY) for _ in range(97)]
            try:
                bundle._map_again()
            except gpupool.ClosedError:
                print("refused", flush=True)
            os._exit(0)
        os.wait()
        """)
    assert printed == "b'abc'\nrefused"


def test_closed_bundles_leave_no_descriptor_or_mapping(pool):
    def count():
        return len(os.listdir("/proc/self/fd")), Path("/proc/self/maps").read_text().count("memfd:gpupool")

    before = count()
    with pool.publish("b", {"x": b"abc"}) as made, pool.open_bundle("b") as opened:
        made._map_again(), opened._map_again()
        assert count() > before
    assert count() == before
