"""Running a function in a new worker."""

import concurrent.futures
import multiprocessing

import torch
from support import PATIENCE_S

# The server imports the libraries once, and builds no model. So its children start quickly, and as new workers do.
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["gpupool.transformers", "transformers.modeling_utils", "pytest"])


def in_a_new_worker(function, *arguments):
    """It gets this process's number of threads, on which the last bits of a sum can depend."""
    with concurrent.futures.ProcessPoolExecutor(
        1, _SERVER, torch.set_num_threads, (torch.get_num_threads(),)
    ) as worker:
        return worker.submit(function, *arguments).result(PATIENCE_S)


def must_not_load():
    raise AssertionError("a second worker ran the loader")
