"""What a resident() block costs when it moves nothing. Run it with `tests/python/run --bench`.

The bundles are on the fake GPU, so the times include the fake's calls and not a driver's. The floor is a block of
contextlib.nullcontext(), and for a model the walk through its tensors that a block saves.
"""

import argparse
import asyncio
import contextlib
import ctypes
import os
import sys
import tempfile
import time
import timeit
from pathlib import Path

import gpupool.torch
import pytest
import transformers
from support import BUILD, Driver

sys.path.append(str(Path(__file__).parent / "models"))
import fake_torch_gpu


def microseconds(action, rounds):
    return min(timeit.repeat(action, number=rounds, repeat=5)) / rounds * 1e6


def block_of(make, rounds):
    def run():
        with make():
            pass

    run()
    return microseconds(run, rounds)


async def async_block_of(make, rounds):
    began = time.perf_counter()
    for _ in range(rounds):
        async with make():
            pass
    return (time.perf_counter() - began) / rounds * 1e6


def build():
    """It has the 273 tensors of SmolLM2-135M."""
    config = transformers.LlamaConfig(vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=30)
    return transformers.LlamaForCausalLM(config).eval()


def measure(pool, fake, rounds):
    def report(what, cost, floor):
        print(f"{what}: {cost:.1f} us, {cost / floor:.3g} times its floor of {floor:.2f} us")

    empty = block_of(contextlib.nullcontext, rounds)
    with pool.publish("bundle", {"x": b"x"}, device="cuda:0") as bundle:
        report("a bundle's block", block_of(bundle.resident, rounds), empty)
        report("  with asyncio", asyncio.run(async_block_of(bundle.resident, rounds)), empty)
    del bundle

    with fake_torch_gpu.Kernels(fake):
        model = gpupool.torch.shared("model", build, pool=pool, device="cuda:0", spillable=True)
    walk = microseconds(lambda: gpupool.torch.unshared(model), 1)
    report("a model's block", block_of(lambda: gpupool.torch.resident(model), rounds), walk)
    with pool.open_bundle("bundle"):
        report("  beside another bundle", block_of(lambda: gpupool.torch.resident(model), rounds // 10), walk)
    with gpupool.torch.resident(model):
        hooked = [each for each in model.modules() if each._forward_pre_hooks]
        cost = microseconds(
            lambda: [hook(each, ()) for each in hooked for hook in each._forward_pre_hooks.values()], rounds
        )
    print(f"  its {len(hooked)} hooks: {cost:.1f} us a call")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="few rounds, to see that it runs")
    rounds = 10 if parser.parse_args().quick else 5000
    if not (library := BUILD / "fakecuda/libcuda.so.1").exists():
        print(f"resident() is not timed: {BUILD} has no fake driver")
        return
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patches:
        os.environ |= {"LD_LIBRARY_PATH": str(library.parent), "FAKECUDA_DIR": folder}
        fake = Driver(ctypes.CDLL(str(library)))
        fake_torch_gpu.install(patches)
        with gpupool.local_daemon(), gpupool.connect() as pool:
            measure(pool, fake, rounds)


if __name__ == "__main__":
    main()
