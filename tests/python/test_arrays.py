import ctypes
import pickle
import threading

import gpupool
import ml_dtypes
import numpy as np
import pytest
from support import MIB, is_all_returned, look_inside, run_python, wait_until

NUMPY_TYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8", "c16"]


def test_numpy_uses_every_type_without_a_copy(pool):
    for dtype in map(np.dtype, NUMPY_TYPES):
        buffer = pool.empty((2, 3), dtype)
        for view in (np.asarray(buffer), np.from_dlpack(buffer), buffer.numpy()):
            assert (view.dtype, view.shape, view.ctypes.data) == (dtype, (2, 3), buffer.address)
            assert view.flags.writeable and view.flags.c_contiguous
    for dtype in (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn):
        view = np.asarray(pool.array(np.array([1.5, -2], dtype)))
        assert (view.dtype, view.tolist()) == (dtype, [1.5, -2])


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,) * 16])
def test_scalars_and_empty_arrays(pool, shape):
    buffer = pool.empty(shape, float)
    assert np.asarray(buffer).shape == np.from_dlpack(buffer).shape == memoryview(buffer).shape == shape


def test_any_layout_is_copied_in(pool, device):
    base = np.arange(24, dtype="i4").reshape(2, 3, 4)
    for data in (
        base,
        base.T,
        base[:, ::-1, ::2],
        base.astype(">i4"),
        np.int32(5),
        np.broadcast_to(base[0, 0], (2, 4)),
    ):
        buffer = pool.array(data, device=device)
        assert (buffer.shape, buffer.dtype, buffer.device) == (data.shape, "int32", device)
        assert pool.array(buffer).numpy().tolist() == data.tolist()
    with pytest.raises(gpupool.InvalidError, match=r"int64\[2, 4\] cannot be copied"):
        buffer.write(np.zeros((2, 4), "i8"))
    with pytest.raises(gpupool.InvalidError, match="cannot be copied"):
        buffer.write(b"short")


def test_a_view_stays_inside_its_array(pool):
    buffer = pool.array(np.arange(4, dtype="u2"))
    assert buffer.view("uint32", offset=4).numpy().tolist() == [2 + (3 << 16)]
    for arguments in ({"shape": 5}, {"offset": -2}, {"offset": 10}, {"offset": 1}):
        with pytest.raises(gpupool.InvalidError):
            buffer.view(**arguments)


VIEWS = {
    "numpy": lambda array: array.numpy(),
    "asarray": np.asarray,
    "dlpack": np.from_dlpack,
    "memoryview": memoryview,
    "holds only the array": lambda array: np.ndarray(array.shape, "u1", array),
}


@pytest.mark.parametrize("make_view", VIEWS.values(), ids=VIEWS)
def test_memory_lives_as_long_as_a_view(pool, make_view):
    with pool.array(bytes([7]) * MIB) as buffer:
        view = make_view(buffer)
    with pytest.raises(gpupool.ClosedError):
        make_view(buffer)
    pool.array(bytes(MIB))
    assert not is_all_returned(pool)
    assert bytes(view) == bytes([7]) * MIB
    del view, buffer
    wait_until(lambda: is_all_returned(pool))


def test_a_capsule_that_nobody_takes_frees_its_memory(pool):
    capsules = [pool.empty(1).__dlpack__(max_version=version) for version in (None, (1, 0))]
    while capsules:
        assert not is_all_returned(pool)
        capsules.pop()
    wait_until(lambda: is_all_returned(pool))


def test_the_deleter_runs_on_any_thread_without_the_gil(pool):
    capsule = pool.empty(1).__dlpack__(max_version=(1, 0))
    managed = look_inside(capsule)
    ctypes.pythonapi.PyCapsule_SetName(ctypes.py_object(capsule), b"used_dltensor_versioned")
    assert not is_all_returned(pool)
    thread = threading.Thread(target=managed.deleter, args=[ctypes.addressof(managed)])
    thread.start()
    thread.join()
    wait_until(lambda: is_all_returned(pool))


def test_views_outlast_everything_at_exit():
    assert (
        run_python("""
        import os, numpy, threading
        class Last:
            def __del__(self, write=os.write):
                write(1, str([view[0] for view in self.views]).encode())
        last = Last()
        daemon, pool = gpupool.local_daemon(), gpupool.connect()
        consumer, producer = pool.consumer("c"), pool.producer("c", 1)
        producer.send(b"\\1")
        arrays = pool.array(b"\\1"), pool.publish("b", {"x": b"\\1"})["x"], consumer.receive()
        last.views = [memoryview(numpy.from_dlpack(array)) for array in arrays]
        threading.Thread(target=pool.consumer("idle").receive, daemon=True).start()
        """)
        == "[1, 1, 1]"
    )


def test_read_only_memory_says_so_and_is_protected(pool):
    block = pool.publish("b", {"x": np.ones(3)})["x"]
    assert not any(view.flags.writeable for view in (block.numpy(), np.asarray(block), np.from_dlpack(block)))
    with pytest.raises(gpupool.InvalidError, match="read-only"):
        block.write(np.zeros(3))
    copy = np.from_dlpack(block, copy=True)
    copy += 1
    assert (copy.tolist(), block.numpy().tolist()) == ([2, 2, 2], [1, 1, 1])
    ctypes.memset(block.address, 0, block.nbytes)
    assert pool.open_bundle("b")["x"].numpy().tolist() == [1, 1, 1]


def test_plain_pickle_is_refused(pool):
    with pytest.raises(TypeError, match="multiprocessing queue"):
        pickle.dumps(pool.empty(1))
    assert pickle.loads(pickle.dumps(pool.array([1, 2]).numpy())).tolist() == [1, 2]


def test_tickets(pool, device):
    with pool.array(np.arange(6, dtype="u1"), device=device) as buffer:
        ticket = buffer.share()
        code = f"print(list(gpupool.connect().open(' {ticket.upper()} ', (2, 3)).read()))"
        assert run_python(code) == "[0, 1, 2, 3, 4, 5]"
        with pytest.raises(gpupool.InvalidError, match="does not fit"):
            pool.open(ticket, MIB)
    pool.trim()
    with pytest.raises(gpupool.NotFoundError):
        pool.open(ticket)

    ticket = run_python(f"print(gpupool.connect().array(b'kept', device='{device}').share(hold=None))")
    assert pool.open(ticket, 4).read() == b"kept"


@pytest.mark.parametrize("kept_size", [256, MIB])
def test_a_small_buffer_does_not_keep_a_large_ones_memory_from_others(device, kept_size):
    with gpupool.local_daemon(max_size="64MiB"), gpupool.connect() as ours, gpupool.connect() as theirs:
        ours.empty(48 * MIB, device=device).close()
        kept = ours.array(b"k" * kept_size, device=device)
        theirs.empty(48 * MIB, device=device).write(bytes(48 * MIB))
        assert kept.read() == b"k" * kept_size


class WithUnit(np.ndarray):
    def __array_finalize__(self, original):
        self.unit = "m"


class Labelled:
    coords = ("x",)

    def __array__(self, dtype=None, copy=None):
        return np.ones(1)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (np.ma.masked_equal([1, 2], 2), "its mask"),
        ([[1.0], [np.ma.masked]], "its mask"),
        (np.ones(2).view(WithUnit), "unit"),
        (Labelled(), "its labels"),
        ([2**53 + 1, 0.5], "rounded"),
        ([np.array([2**64 - 1], "u8"), np.array([-1])], "rounded"),
        ([[1], [2, 3]], "not one array"),
    ],
)
def test_what_would_lose_part_of_its_meaning_is_refused(pool, value, cause):
    with pytest.raises(gpupool.InvalidError, match=cause):
        pool.array(value)


def test_arrays_that_are_only_their_elements_are_taken(pool, tmp_path):
    mapped = np.memmap(tmp_path / "file", "i8", "w+", shape=2)
    for value in mapped, [2**53 + 1, 1], [2**53, 0.5], memoryview(b"ab"), range(2):
        assert pool.array(value).numpy().tolist() == list(value)


@pytest.mark.parametrize("version", ["numpy.__version__", "'3.0.0'"])
def test_numpy_views_are_the_same_through_its_c_interface_and_without(daemon, version):
    assert (
        run_python(f"""
        import numpy
        numpy.__version__ = {version}
        pool = gpupool.connect()
        view = pool.array(numpy.arange(6, dtype="i2").reshape(2, 3)).numpy()
        view.flags.writeable = False
        view.flags.writeable = True
        block = pool.publish("b", {{"a": view}})["a"].numpy()
        try:
            block.flags.writeable = True
        except ValueError:
            print(block.tolist(), block.dtype, view.flags.carray, view.flags.owndata, pool.empty((0, 2)).numpy().shape)
        """)
        == "[[0, 1, 2], [3, 4, 5]] int16 True False (0, 2)"
    )
