"""What a second worker pays for a model, against plain from_pretrained(). Run it with `tests/python/run --bench`.

Each worker is a new process that has imported the libraries and the model's class, and has built no model. The files
are local and in the page cache. The two sides take turns. Private memory is the growth of anonymous memory, after a
first forward pass of eight tokens.
"""

import argparse
import gc
import multiprocessing
import re
import statistics
import time
from pathlib import Path

import gpupool.transformers
import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from pretrained import GPT2, SMOL_LM
from transformers import AutoModelForCausalLM

FORK = multiprocessing.get_context("fork")
TARGET = 5
# The model, its class, its type as stored, and the type to convert it to.
MODELS = [(SMOL_LM, "LlamaForCausalLM", "bfloat16", "float32"), (GPT2, "GPT2LMHeadModel", "float32", "bfloat16")]


def private_mib():
    return int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def plain(folder, dtype):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def ours(folder, dtype):
    return gpupool.transformers.from_pretrained(AutoModelForCausalLM, folder, dtype=dtype)


def in_a_worker(load, *arguments):
    """Gives the seconds until it has the model, those until it has a first result, and its private memory."""

    @torch.no_grad()
    def work():
        before, began = private_mib(), time.perf_counter()
        model = load(*arguments)
        loaded = time.perf_counter()
        model(torch.arange(8)[None])
        theirs.send((loaded - began, time.perf_counter() - began, private_mib() - before))

    result, theirs = FORK.Pipe()
    worker = FORK.Process(target=work)
    worker.start()
    theirs.close()
    figures = result.recv()
    worker.join()
    return figures


def compare(name, dtype, is_converted, rounds):
    folder = Path(try_to_load_from_cache(name, "config.json")).parent
    first = in_a_worker(ours, folder, dtype)
    turns = [(in_a_worker(ours, folder, dtype), in_a_worker(plain, folder, dtype)) for _ in range(rounds)]
    second, peer = ([statistics.median(turn[side][i] for turn in turns) for i in range(3)] for side in (0, 1))
    ratio = peer[0] / second[0]
    verdict = f" (target {TARGET}: {'met' if ratio >= TARGET else 'MISSED'})" if is_converted else ""
    print(f"{name}, {'converted to' if is_converted else 'as stored in'} {dtype}: {ratio:.1f} times faster{verdict}")
    for side, (load, result, private) in ("plain", peer), ("second worker", second), ("first worker", first):
        print(f"  {side}: {load * 1e3:.1f} ms, first result after {result * 1e3:.0f} ms, {private:.0f} MiB private")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="one round of one model, to see that it runs")
    quick = parser.parse_args().quick
    transformers.logging.disable_progress_bar()
    for _, kind, _, _ in MODELS:
        getattr(transformers, kind)
    gc.freeze()  # or a worker's first collection would copy the pages that it has from this process
    for name, _, stored, converted in MODELS[:1] if quick else MODELS:
        for dtype in stored, converted:
            with gpupool.local_daemon(max_size="2GiB"):
                compare(name, dtype, dtype == converted, 1 if quick else 9)


if __name__ == "__main__":
    main()
