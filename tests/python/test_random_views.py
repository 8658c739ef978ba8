"""A random NumPy view of gpupool's memory arrives just as the same view of plain memory does."""

import random

import numpy as np
import pytest
from random_views import SEED, SIZE, SOURCES, Queue, fits, memory_of, random_index, random_shape
from support import held_tickets, wait_until

ROUNDS = 250
NUMBERS = ("u1", "i2", "u4", "i8", "f2", "f4", "f8", "c8", "c16", "M8[s]", "m8[ns]", "S5", "V6")
RECORDS = (
    [("id", "<i4"), ("score", ">f4")],
    [("tag", "S3"), ("when", "<M8[D]"), ("point", "<f2", (2,))],
    {"names": ["a", "b"], "formats": ["u1", ">i2"], "offsets": [0, 4], "itemsize": 8},
)


class Tagged(np.ndarray):
    def __reduce__(self):
        rebuild, arguments, state = super().__reduce__()
        return rebuild, arguments, (state, vars(self))

    def __setstate__(self, state):
        super().__setstate__(state[0])
        vars(self).update(state[1])


def random_view(rng, raw):
    dtype = np.dtype(rng.choice(RECORDS) if rng.random() < 0.2 else rng.choice("<<>") + rng.choice(NUMBERS))
    start = rng.choice([0, 0, 16, 3])
    count = (SIZE - start) // dtype.itemsize // 12 * 12
    view = raw[start : start + count * dtype.itemsize].view(dtype).reshape(random_shape(rng, count))
    for step in rng.choices(["index", "index", "transpose", "broadcast", "windows", "field", "protect"], k=3):
        if step == "index":
            view = view[random_index(rng, view.shape, [1, 1, 2, 3, -1, -2])]
        elif step == "transpose":
            view = view.transpose(rng.sample(range(view.ndim), view.ndim))
        elif step == "broadcast" and fits((3, *view.shape)) and rng.random() < 0.5:
            view = np.lib.stride_tricks.as_strided(view, (3, *view.shape), (0, *view.strides))
        elif step == "windows" and view.ndim and view.shape[0] > 2 and fits((2, *view.shape)) and rng.random() < 0.5:
            view = np.lib.stride_tricks.sliding_window_view(view, 2, axis=0)
        elif step == "field" and view.dtype.names:
            view = view[rng.choice(view.dtype.names)]
        elif step == "protect" and rng.random() < 0.5:
            view = view.view()
            view.flags.writeable = False
    return random_subclass(rng, view) if rng.random() < 0.25 else view


def random_subclass(rng, view):
    if view.dtype.names:
        return view.view(np.recarray)
    if view.ndim == 2 and rng.random() < 0.5:
        return view.view(np.matrix)
    if view.dtype.kind in "iu":
        return np.ma.masked_array(view, view % 3 == 0, fill_value=7)
    tagged = view.view(Tagged)
    tagged.tag = rng.random()
    return tagged


def contents(array):
    """Field by field, as the gaps between fields are no part of the values."""
    plain = np.asarray(array)
    return [contents(plain[name]) for name in plain.dtype.names] if plain.dtype.names else plain.tobytes()


def facts(array):
    extras = (array.mask.tolist(), array.fill_value) if np.ma.isMA(array) else getattr(array, "tag", None)
    extras = None if isinstance(array, np.recarray) else extras
    return type(array), array.dtype, array.shape, array.flags.writeable, contents(array), extras


def overwrite_one_element(array):
    plain = np.asarray(array)
    if plain.size and plain.flags.writeable:
        plain[(0,) * plain.ndim + (...,)] = np.frombuffer(b"\1" * plain.itemsize, plain.dtype)[0]


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
@pytest.mark.parametrize("source", SOURCES)
def test_random_views_arrive_as_those_of_plain_memory_do(pool, source):
    queue, data, n_shared = Queue(), random.Random(SEED).randbytes(SIZE), 0
    with memory_of(pool, source, data) as memory:
        for turn in range(ROUNDS):
            seed = f"{SEED} {source} {turn}"
            plain = np.frombuffer(data if memory.readonly else bytearray(data), "uint8")
            view, plain_view = (random_view(random.Random(seed), raw) for raw in (memory.numpy(), plain))
            before = view.ctypes.data, view.strides, facts(view)

            arrived, expected = queue.cross(view), queue.cross(plain_view)
            assert facts(arrived) == facts(expected), seed
            assert (view.ctypes.data, view.strides, facts(view)) == before, seed

            for each in arrived, expected:
                overwrite_one_element(each)
            assert facts(arrived) == facts(expected), seed
            if memory.read() != data:  # only a buffer arrives as the same memory, and never against its sender's will
                assert source in ("buffer", "opened ticket") and view.flags.writeable, seed
                memory.write(data)
                n_shared += 1
    assert n_shared > ROUNDS / 10 or source not in ("buffer", "opened ticket")
    wait_until(lambda: not held_tickets())
