"""A forked child keeps the host bytes that it inherited, and the memory comes back when the child has gone."""

import multiprocessing

import gpupool
import numpy as np
import pytest
from support import MIB, PATIENCE_S, is_all_returned, run_python, wait_until

FORK = multiprocessing.get_context("fork")


class Worker:
    """Reads its array only when asked. Process.start() lets go of the arguments, so the parent frees them at once."""

    def __init__(self, array):
        self._pipe, theirs = FORK.Pipe()
        self._process = FORK.Process(target=self._answer, args=(array, theirs), daemon=True)
        self._process.start()

    @staticmethod
    def _answer(array, pipe):
        pipe.recv()
        pipe.send((int(array.min()), int(array.max())))

    def extremes(self):
        self._pipe.send(None)
        assert self._pipe.poll(PATIENCE_S)
        answer = self._pipe.recv()
        self._process.join()
        return answer


def filled(pool, size, value):
    array = pool.empty(size).numpy()
    array[:] = value
    return array


def received(pool, size, value):
    code = f"print(gpupool.connect().array(bytes([{value}]) * {size}).share(hold=None))"
    return pool.open(run_python(code), size).numpy()


@pytest.mark.parametrize("make", [filled, received], ids=["allocation", "opened ticket"])
@pytest.mark.parametrize("size", [100, 3 * MIB])
def test_each_worker_reads_its_own_argument(pool, make, size):
    workers = [Worker(make(pool, size, value)) for value in range(1, 4)]
    pool.trim()
    filled(pool, size, 9)
    assert [worker.extremes() for worker in workers] == [(1, 1), (2, 2), (3, 3)]
    wait_until(lambda: is_all_returned(pool))


def test_a_worker_keeps_its_argument_after_the_parent_has_disconnected(pool):
    with gpupool.connect() as other:
        worker = Worker(filled(other, 3 * MIB, 1))
    filled(pool, 3 * MIB, 9)
    assert worker.extremes() == (1, 1)
    wait_until(lambda: is_all_returned(pool))


@pytest.mark.parametrize("with_resident", [False, True], ids=["alone", "beside a long-lived child"])
def test_a_worker_for_each_task_fits_under_a_small_cap(with_resident):
    with gpupool.local_daemon(max_size="32MiB"), gpupool.connect() as pool:
        resident = Worker(filled(pool, 4 * MIB, 255)) if with_resident else None
        for value in range(12):
            assert Worker(filled(pool, 8 * MIB, value)).extremes() == (value, value)
        assert resident is None or resident.extremes() == (255, 255)
        wait_until(lambda: is_all_returned(pool))


def total_of_the_task():
    return int(total_of_the_task.array.sum(dtype=np.int64))


def test_a_process_pool_for_each_task_fits_under_a_small_cap():
    with gpupool.local_daemon(max_size="32MiB"), gpupool.connect() as pool:
        for value in range(8):
            total_of_the_task.array = filled(pool, 12 * MIB, value)
            with FORK.Pool(2) as workers:
                del total_of_the_task.array
                filled(pool, 12 * MIB, 255)
                assert workers.apply(total_of_the_task) == value * 12 * MIB
