"""Compares channels with their peers in one run. Run it with `tests/python/run --bench`, on a quiet machine.

A 4 MiB frame goes to another process and one comes back. Each sender makes a view of its frame and writes an element,
and each receiver makes a view and reads it. The same two processes take the transports in turns, in short batches. A
figure is half a round trip in the median batch. The peers are iceoryx2, and torch.multiprocessing.Queue with tensors
that are already shared.
"""

import argparse
import ctypes
import os
import statistics
import tempfile
import time

import gpupool
import iceoryx2
import numpy as np
import torch
import torch.multiprocessing

SHAPE = (1024, 1024)
FLOAT = np.dtype("float32")
SPAWN = torch.multiprocessing.get_context("spawn")


class Channel:
    def __init__(self, outbound, inbound, spin=None):
        pool = gpupool.connect()
        self.consumer = pool.consumer(inbound, spin=spin)
        self.producer = pool.producer(outbound, SHAPE, FLOAT, cell_size=(4 << 20) + 4096, min_consumers=1, spin=spin)

    def send(self, value):
        with self.producer.acquire() as cell:
            cell.numpy()[0, 0] = value

    def receive(self):
        return self.consumer.receive().numpy()[0, 0]


class TorchChannel(Channel):
    def send(self, value):
        with self.producer.acquire() as cell:
            cell.torch()[0, 0] = value

    def receive(self):
        return self.consumer.receive().torch()[0, 0].item()


class RecordChannel(Channel):
    boxes = np.zeros((8, 4), FLOAT)

    def send(self, value):
        with self.producer.acquire({"image": (SHAPE, FLOAT)}) as cell:
            cell["image"].numpy()[0, 0] = value
            cell["boxes"] = self.boxes
            cell["id"] = value

    def receive(self):
        cell = self.consumer.receive()
        return cell["image"].numpy()[0, 0] if cell["id"] > cell["boxes"].numpy()[0, 0] else None


class Frame(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_uint8 * (FLOAT.itemsize * SHAPE[0] * SHAPE[1])),)


class Iceoryx:
    """Its views are made from the bare address, which is quicker than through payload(), and keeps no sample alive."""

    def __init__(self, outbound, inbound, folder):
        iceoryx2.set_log_level(iceoryx2.LogLevel.Error)
        config = iceoryx2.config.default()
        config.global_cfg.root_path = iceoryx2.Path.new(folder)
        config.global_cfg.prefix = iceoryx2.FileName.new(os.path.basename(folder))
        self.node = iceoryx2.NodeBuilder.new().config(config).create(iceoryx2.ServiceType.Ipc)
        self.publisher = self.frames(outbound).publisher_builder().create()
        self.subscriber = self.frames(inbound).subscriber_builder().create()

    def service(self, name):
        return self.node.service_builder(iceoryx2.ServiceName.new(name))

    def frames(self, name):
        return self.service(name).publish_subscribe(Frame).max_publishers(1).max_subscribers(1).open_or_create()

    def send(self, value):
        sample = self.publisher.loan_uninit()
        np.ndarray(SHAPE, FLOAT, Frame.from_address(sample.payload_ptr))[0, 0] = value
        sample.assume_init().send()

    def receive(self):
        receive = self.subscriber.receive
        while (sample := receive()) is None:
            pass
        return np.ndarray(SHAPE, FLOAT, Frame.from_address(sample.payload_ptr))[0, 0]


class BlockingIceoryx(Iceoryx):
    def __init__(self, outbound, inbound, folder):
        super().__init__(outbound, inbound, folder)
        self.notifier = self.service(outbound).event().open_or_create().notifier_builder().create()
        self.listener = self.service(inbound).event().open_or_create().listener_builder().create()

    def send(self, value):
        sample = self.publisher.loan_uninit()
        np.ndarray(SHAPE, FLOAT, Frame.from_address(sample.payload_ptr))[0, 0] = value
        sample.assume_init().send()
        self.notifier.notify()

    def receive(self):
        while (sample := self.subscriber.receive()) is None:
            self.listener.blocking_wait()
        return np.ndarray(SHAPE, FLOAT, Frame.from_address(sample.payload_ptr))[0, 0]


class TorchQueue:
    def __init__(self, outbound, inbound):
        self.outbound, self.inbound = outbound, inbound
        self.tensor = torch.zeros(SHAPE).share_memory_()

    def send(self, value):
        self.tensor[0, 0] = value
        self.outbound.put(self.tensor)

    def receive(self):
        return self.inbound.get()[0, 0].item()


def open_links(side, folder, queues):
    def names(kind):
        return f"{kind}-{side}", f"{kind}-{1 - side}"

    return {
        "polling": Channel(*names("polling"), spin=1),
        "iceoryx2 polling": Iceoryx(*names("polling"), folder),
        "default": Channel(*names("default")),
        "iceoryx2 blocking": BlockingIceoryx(*names("blocking"), folder),
        "sleeping": Channel(*names("sleeping"), spin=0),
        "record": RecordChannel(*names("record")),
        "torch": TorchChannel(*names("torch")),
        "queue": TorchQueue(queues[side], queues[1 - side]),
    }


def serve(link, trips):
    """The first trip only brings the two sides together."""
    send, receive = link.send, link.receive
    send(1)
    receive()
    began = time.perf_counter()
    for value in range(1, trips + 1):
        send(value)
        if receive() != value:
            raise AssertionError("a frame was lost or repeated")
    return (time.perf_counter() - began) / trips / 2


def answer(link, trips):
    send, receive = link.send, link.receive
    for value in (1, *range(1, trips + 1)):
        if receive() != value:
            raise AssertionError("a frame was lost or repeated")
        send(value)


def play(side, folder, queues, together, batches, trips):
    torch.set_num_threads(1)
    links = open_links(side, folder, queues)
    together.wait()
    times = {name: [] for name in links}
    for _ in range(batches):
        for name, link in links.items():
            times[name].append((answer if side else serve)(link, trips // 10 if name == "queue" else trips))
    together.wait()
    return times


def alone(folder, batches, trips):
    """The time of a send and a receive on one thread."""
    links = {"ours": Channel("alone", "alone"), "peer": Iceoryx("alone", "alone", folder)}
    times = [[2 * serve(link, trips) for link in links.values()] for _ in range(batches)]
    return [statistics.median(each) for each in zip(*times, strict=True)]


def idle(seconds):
    """The share of a core that a consumer takes while it waits."""
    with gpupool.connect() as pool:
        consumer, began, used = pool.consumer("idle"), time.perf_counter(), time.process_time()
        try:
            consumer.receive(timeout=seconds)
        except gpupool.TimedOutError:
            return (time.process_time() - used) / (time.perf_counter() - began)


def report(work, ours, peer_name, peer, at_most=None, times_faster=None):
    line = f"{work}: gpupool {ours * 1e6:.2f} us, {peer_name} {peer * 1e6:.2f} us: "
    line += f"{peer / ours:.1f} times faster" if times_faster else f"ratio {ours / peer:.3f}"
    if target := at_most or times_faster:
        is_met = ours / peer <= at_most if at_most else peer / ours >= times_faster
        line += f" (target {target}: {'met' if is_met else 'MISSED'})"
    print(line)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="few rounds, to see that it runs")
    quick = parser.parse_args().quick
    rounds = (2, 10) if quick else (101, 300)
    with gpupool.local_daemon(), tempfile.TemporaryDirectory(prefix="iox") as folder:
        shared = folder, (SPAWN.Queue(), SPAWN.Queue()), SPAWN.Barrier(2), *rounds
        peer = SPAWN.Process(target=play, args=(1, *shared), daemon=True)
        peer.start()
        one_way = {name: statistics.median(times) for name, times in play(0, *shared).items()}
        peer.join()

        polling, blocking = one_way["iceoryx2 polling"], one_way["iceoryx2 blocking"]
        report("one way, polling", one_way["polling"], "iceoryx2", polling, at_most=0.5)
        report("one way, default settings", one_way["default"], "iceoryx2's blocking wait", blocking, at_most=1)
        report("one way, spin=0", one_way["sleeping"], "iceoryx2's blocking wait", blocking)
        report("one way, PyTorch", one_way["torch"], "torch.multiprocessing.Queue", one_way["queue"], times_faster=50)
        report("one way, a record of three fields", one_way["record"], "one array", one_way["default"])
        ours, theirs = alone(folder, *rounds)
        report("send and receive on one thread", ours, "iceoryx2", theirs)
        print(f"a consumer that waits: {idle(0.1 if quick else 5):.3%} of a core (target under 1%)")


if __name__ == "__main__":
    main()
