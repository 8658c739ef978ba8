"""The example, with the real model, seen from outside."""

import json
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import sys
import urllib.request
from pathlib import Path

import gpupool
import pytest
import torch
from pretrained import FILES, gpt2_file
from support import MIB, ROOT, wait_until
from transformers import AutoTokenizer, GPT2LMHeadModel

PROMPT = "Shared memory is"
WEIGHTS = 124_439_808 * 4  # with the tied embedding once
PATIENCE_S = 300


class Server:
    def __init__(self, folder, *options):
        command = [sys.executable, ROOT / "examples/python/serve_gpt2.py", "--model", folder, "--port", "0"]
        self.process = subprocess.Popen([*command, *options], stdout=subprocess.PIPE)

    def events(self, count):
        return [json.loads(self.process.stdout.readline()) for _ in range(count)]

    def ask(self, port):
        body = json.dumps({"prompt": PROMPT, "tokens": 1, "logits": True}).encode()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{port}", body, PATIENCE_S) as response:
            return json.load(response)

    def assert_each_answers(self, port, workers, logits):
        """The kernel picks who gets a request, so all workers but one are stopped."""
        for worker in workers:
            others = [each for each in workers if each != worker]
            for other in others:
                os.kill(other, signal.SIGSTOP)
            try:
                reply = self.ask(port)
            finally:
                for other in others:
                    os.kill(other, signal.SIGCONT)
            assert reply["worker"] == worker
            assert torch.tensor(reply["logits"]).equal(logits)


@pytest.fixture
def folder(tmp_path):
    for name in FILES:
        (tmp_path / name).symlink_to(gpt2_file(name))
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.fixture
def server(folder):
    with gpupool.local_daemon(max_size="2GiB"):
        started = Server(folder)
        yield started
        started.process.terminate()
        assert started.process.wait(PATIENCE_S) == 0


@torch.inference_mode()
def normal_logits(folder):
    torch.set_num_threads(1)
    inputs = AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt")
    return GPT2LMHeadModel.from_pretrained(folder)(**inputs).logits[0, -1]


def memory(pids, *fields):
    """Summed over the processes, in bytes. Pss divides each page among those that map it."""
    text = "".join(Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return 1024 * sum(int(size) for field in fields for size in re.findall(rf"^{field}: +(\d+) kB", text, re.M))


def assert_one_copy(workers):
    shared, private = memory(workers, "Pss_Shmem"), memory(workers, "Private_Dirty", "Private_Clean")
    print(f"three workers: {shared / MIB:.0f} MiB of weights, and {private / MIB:.0f} MiB of their own")
    assert 0.98 * WEIGHTS < shared < 1.02 * WEIGHTS
    assert private < 0.6 * WEIGHTS
    assert not any("safetensors" in line and ".so" not in line for pid in workers for line in mappings(pid))


def mappings(pid):
    return Path(f"/proc/{pid}/maps").read_text().splitlines()


def write_changed_weights(path):
    shutil.copyfile(gpt2_file(path.name), path)
    with path.open("r+b") as file:
        (header_size,) = struct.unpack("<Q", file.read(8))
        file.seek(8 + header_size + json.loads(file.read(header_size))["ln_f.bias"]["data_offsets"][0])
        file.write(struct.pack("<f", 3))


def test_three_workers_share_one_copy_through_a_crash_and_new_weights(folder, server):
    logits = normal_logits(folder)
    *started, listening = server.events(4)
    port, workers = listening["port"], [event["worker"] for event in started]
    assert [(event["version"], event["loaded"]) for event in started] == [(1, True), (1, False), (1, False)]
    server.assert_each_answers(port, workers, logits)
    assert_one_copy(workers)

    # The loader is killed, and there is no file to read.
    (folder / "model.safetensors").unlink()
    os.kill(workers[0], signal.SIGKILL)
    (restarted,) = server.events(1)
    assert (restarted["version"], restarted["loaded"]) == (1, False)
    workers[0] = restarted["worker"]
    server.assert_each_answers(port, workers, logits)

    write_changed_weights(folder / "model.safetensors")
    new_logits = normal_logits(folder)
    assert not new_logits.equal(logits)
    server.process.send_signal(signal.SIGHUP)
    assert server.ask(port)["version"] in (1, 2)  # it serves throughout
    rolled = server.events(3)
    assert [(event["version"], event["loaded"]) for event in rolled] == [(2, True), (2, False), (2, False)]
    with gpupool.connect() as pool:
        wait_until(lambda: [info.version for info in pool.bundles()] == [2])
    workers = [event["worker"] for event in rolled]
    server.assert_each_answers(port, workers, new_logits)
    assert_one_copy(workers)

    # As when a pod of examples/kubernetes is replaced: every process ends, and a new one finds the weights.
    server.process.terminate()
    assert server.process.wait(PATIENCE_S) == 0
    server.process = Server(folder, "--workers", "1", "--address", "127.0.0.1").process
    attached, listening = server.events(2)
    assert (attached["version"], attached["loaded"]) == (2, False)
    with socket.create_connection(("127.0.0.1", listening["port"]), PATIENCE_S) as probe:
        probe.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert b" 200 " in probe.makefile("rb").read()
