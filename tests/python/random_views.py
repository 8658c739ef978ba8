"""For the property tests of queues: the same random bytes in every kind of gpupool's memory, and in plain memory."""

import contextlib
import math
import multiprocessing
import os

import numpy as np
from support import PATIENCE_S

SEED = int(os.environ.get("GPUPOOL_TEST_SEED", "11"))
SIZE = 1920  # bytes, which many element sizes and shapes divide
SOURCES = ("buffer", "opened ticket", "block", "draft", "acquired cell", "received cell")


@contextlib.contextmanager
def memory_of(pool, source, data):
    """A gpupool.Array of these bytes."""
    array = np.frombuffer(data, "uint8")
    if source == "buffer":
        yield pool.array(array)
    elif source == "opened ticket":
        yield pool.open(pool.array(array).share(hold=None), SIZE)
    elif source == "block":
        yield pool.publish("b", {"before": array[:5], "x": array}, replace=True)["x"]
    elif source == "draft":
        with pool.draft("d", {"x": (SIZE, "uint8")}) as draft:
            draft["x"].write(array)
            yield draft["x"]
    else:
        with pool.consumer("c") as consumer, pool.producer("c", SIZE) as producer:
            cell = producer.acquire()
            cell.write(array)
            if source == "received cell":
                cell.send()
                cell = consumer.receive(timeout=PATIENCE_S)
            yield cell
            cell.close()
            producer.close()


def random_shape(rng, count):
    shape = []
    for _ in range(rng.randrange(3)):
        shape.append(rng.choice([n for n in range(1, 7) if count % n == 0]))
        count //= shape[-1]
    return (*shape, count)


def random_index(rng, shape, steps):
    def along(length):
        if length and rng.random() < 0.15:
            return rng.randrange(length)
        start, stop = sorted(rng.randrange(length + 1) for _ in range(2)) if rng.random() < 0.4 else (0, length)
        step = rng.choice(steps)
        return slice(start, stop, step) if step > 0 else slice(None, start - 1 if start else None, step)

    return (*(along(length) for length in shape), ...)


def fits(shape):
    return math.prod(shape) < 20 * SIZE


class Queue:
    """A real queue, with its feeder thread, that hands over what goes wrong there instead of printing it."""

    def __init__(self):
        self._queue = multiprocessing.Queue()
        self._queue._on_queue_feeder_error = lambda error, _: self._queue.put(type(error))

    def cross(self, item):
        """What arrives, or the type of the exception on either side."""
        self._queue.put(item)
        try:
            return self._queue.get(timeout=PATIENCE_S)
        except AttributeError as error:  # PyTorch cannot unpickle a subclass of one of its newer types
            return type(error)
