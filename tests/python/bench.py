"""Times opening a bundle against its peer, in one run. Run it with `tests/python/run --bench`, on a quiet machine.

attach: from a name to GPT-2's state dict. The peer is safetensors, from the page cache into private memory.
"""

import argparse
import statistics
import time

import gpupool
import safetensors.torch
import torch
from pretrained import gpt2_file

TARGET = 10


def seconds(action):
    began = time.perf_counter()
    result = action()
    elapsed = time.perf_counter() - began
    del result
    return elapsed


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
        attach(pool, 1 if quick else 9)


if __name__ == "__main__":
    main()
