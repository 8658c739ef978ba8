import os

import gpupool
import pytest
from support import wait_until


def test_a_broadcast_and_its_parties(pool, device):
    assert pool.channels() == pool.channels("c") == []
    other = gpupool.connect(label="viewer")
    consumer, unused = other.consumer("c", mode=0o640), pool.consumer("a", latest=True)
    assert [(info.name, info.delivery) for info in pool.channels()] == [("a", "broadcast"), ("c", None)]
    assert pool.channels("a")[0].consumers[0].latest
    unused.close()

    producer = pool.producer("c", 5, device=device, cells=3)
    for _ in range(2):
        producer.send(b"12345")
    with consumer.receive() as cell:
        producer_id = cell.producer_id
    (info,) = pool.channels("c")
    assert info == gpupool.ChannelInfo(
        "c", os.getuid(), os.getgid(), 0o640, "broadcast", info.nbytes, 3, 1, 2, 0, info.producers, info.consumers, None
    )
    (sender,), (receiver,) = info.producers, info.consumers
    here = os.getpid(), os.getuid()
    assert sender == (producer_id, sender.label, *here, "joined", 1, device, 5, info.nbytes, 3, 2, False, 0, 0, None)
    assert receiver == (receiver.id, "viewer", *here, "joined", 1, None, 0, 0, 0, 0, False, 1, 0, None)
    assert info.nbytes >= 15


def test_a_queue_is_counted_and_removed(pool):
    with pool.producer("jobs", 1, delivery="queue") as producer, pool.consumer("jobs") as consumer:
        for _ in range(3):
            producer.send(b"x")
        consumer.receive().requeue()
        wait_until(lambda: pool.channels()[0].queue.waiting == 3)
        with pytest.raises(gpupool.DeniedError):
            pool.remove_channel("jobs")
    wait_until(lambda: pool.channels()[0].consumers == ())
    (info,) = pool.channels()
    assert info.queue == info.producers[0].queue == gpupool.QueueCounts(waiting=3, deliveries=1, requeued=1, dropped=0)
    assert (info.delivery, info.producers[0].state) == ("queue", "left")
    pool.remove_channel("jobs")
    assert pool.channels() == []
    with pytest.raises(gpupool.NotFoundError):
        pool.remove_channel("jobs")
    with pytest.raises(TypeError, match="a name must be a str"):
        pool.channels(5)
