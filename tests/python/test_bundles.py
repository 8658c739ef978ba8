import multiprocessing
import os
import threading

import gpupool
import numpy as np
import pytest
from support import MIB, PATIENCE_S, ctl, start_python, wait_until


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
