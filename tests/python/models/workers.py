"""Running a function in a new worker."""

import concurrent.futures
import multiprocessing

from support import PATIENCE_S

# The server imports the libraries once, and builds no model. So its children start quickly, and as new workers do.
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["gpupool.transformers", "transformers.modeling_utils", "pytest"])


def in_a_new_worker(function, *arguments):
    with concurrent.futures.ProcessPoolExecutor(1, _SERVER) as worker:
        return worker.submit(function, *arguments).result(PATIENCE_S)


def must_not_load():
    raise AssertionError("a second worker ran the loader")
