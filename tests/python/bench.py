"""Compares gpupool with its peers in one run, on the host. Run it with `tests/python/run --bench`, on a quiet machine.

hand-off: a 4 MiB tensor goes to another process and one comes back; half of the median round trip. Each sender writes
    an element and each receiver reads it. The peer is torch.multiprocessing.Queue, with tensors already shared.
attach: from a name to GPT-2's state dict. The peer is safetensors, from the page cache into private memory.
"""

import argparse
import statistics
import time

import gpupool
import safetensors.torch
import torch
import torch.multiprocessing
from pretrained import gpt2_file

SHAPE = (1024, 1024)
TARGET = 10
FORK = torch.multiprocessing.get_context("fork")


class QueueLink:
    def __init__(self, outbound, inbound):
        self.outbound, self.inbound = outbound, inbound
        self.tensor = torch.zeros(SHAPE).share_memory_()

    def send(self, value):
        self.tensor[0, 0] = value
        self.outbound.put(self.tensor)

    def receive(self):
        return self.inbound.get()[0, 0].item()


class ChannelLink:
    def __init__(self, outbound, inbound):
        pool = gpupool.connect()
        self.consumer = pool.consumer(inbound)
        self.producer = pool.producer(outbound, SHAPE, "float32", min_consumers=1)

    def send(self, value):
        with self.producer.acquire() as cell:
            cell.torch()[0, 0] = value

    def receive(self):
        return self.consumer.receive().torch()[0, 0].item()


def echo(kind, there, back):
    link = kind(back, there)
    while (value := link.receive()) >= 0:
        link.send(value)


def seconds(action):
    began = time.perf_counter()
    result = action()
    elapsed = time.perf_counter() - began
    del result
    return elapsed


def hand_off(kind, there, back, rounds):
    peer = FORK.Process(target=echo, args=(kind, there, back))
    peer.start()
    link = kind(there, back)

    def round_trip(value):
        link.send(value)
        assert link.receive() == value

    times = [seconds(lambda value=value: round_trip(value)) for value in range(rounds)]
    link.send(-1)
    peer.join()
    return statistics.median(times[rounds // 10 :]) / 2


def touched(state):
    for tensor in state.values():
        tensor.view(-1)[::1024].sum()
    return state


def report(name, ours, peer_name, peer):
    verdict = "met" if peer / ours >= TARGET else "MISSED"
    print(
        f"{name}: gpupool {ours * 1e6:.1f} us, {peer_name} {peer * 1e6:.1f} us: "
        f"{peer / ours:.1f} times faster (target {TARGET}: {verdict})"
    )


def attach(pool, rounds):
    path = gpt2_file("model.safetensors")
    pool.publish("gpt2", safetensors.torch.load_file(path)).close()

    def median(action):
        return statistics.median(seconds(action) for _ in range(rounds))

    def ours():
        return gpupool.torch.state_dict(pool.open_bundle("gpt2"))

    def mapped():
        return safetensors.torch.load_file(path)

    # load_file() only maps the file, so it is the copy that reads it.
    report("attach", median(ours), "safetensors", median(lambda: {tag: t.clone() for tag, t in mapped().items()}))
    print(f"  attach, and touch every page: {median(lambda: touched(ours())) * 1e6:.1f} us")
    print(f"  safetensors' load_file() alone: {median(mapped) * 1e6:.1f} us")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="few rounds, to see that it runs")
    quick = parser.parse_args().quick
    torch.set_num_threads(1)
    with gpupool.local_daemon(), gpupool.connect() as pool:
        rounds = 20 if quick else 3000
        queue = hand_off(QueueLink, FORK.Queue(), FORK.Queue(), rounds)
        report("hand-off", hand_off(ChannelLink, "there", "back", rounds), "torch.multiprocessing.Queue", queue)
        attach(pool, 1 if quick else 9)


if __name__ == "__main__":
    main()
