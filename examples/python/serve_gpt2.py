"""Serves GPT-2 over HTTP from several worker processes that share one copy of its weights.

    python serve_gpt2.py [--model FOLDER] [--device cuda:0] [--local-daemon]
    curl -d '{"prompt": "Shared memory is"}' localhost:8000

A worker that dies is replaced without a look at the model's files. After those have changed, SIGHUP replaces the
workers one by one: the first loads the new weights, and the others attach to them.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import signal
import socket
import sys
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

import gpupool
import torch
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, GPT2LMHeadModel

SIGNALS = {signal.SIGCHLD, signal.SIGHUP, signal.SIGINT, signal.SIGTERM}
MAX_TOKENS = 200


def log(**fields: object) -> None:
    os.write(sys.stdout.fileno(), json.dumps(fields).encode() + b"\n")


class Release:
    """One state of the model's files. Only the worker that loads it reads the weights."""

    def __init__(self, folder: str, device: str) -> None:
        self.folder = folder
        self.device = device
        self.key = gpupool.source_key(folder)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def model(self) -> GPT2LMHeadModel:
        """gpupool.transformers.from_pretrained() would take the files as they are now, and not wait for SIGHUP."""
        return gpupool.torch.shared(
            "gpt2", lambda: GPT2LMHeadModel.from_pretrained(self.folder), device=self.device, source_key=self.key
        )


class Handler(BaseHTTPRequestHandler):
    """POST {"prompt": TEXT, "tokens": 20, "logits": false} continues the text, and can give the next token's logits."""

    timeout = 10
    server: Any

    def do_GET(self) -> None:
        """For a readiness probe. Only a worker that has its model takes requests."""
        self.send_response(HTTPStatus.OK)
        self.end_headers()

    def do_POST(self) -> None:
        try:
            reply = self.server.complete(**json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        except (TypeError, ValueError) as error:
            self.send_error(HTTPStatus.BAD_REQUEST, explain=str(error))
            return
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode() + b"\n")


class Worker:
    def __init__(self, release: Release) -> None:
        self.tokenizer = release.tokenizer
        self.model = release.model()
        self.bundle = gpupool.torch.bundle_of(self.model)

    def complete(self, prompt: str, tokens: int = 20, logits: bool = False) -> dict[str, object]:
        inputs = self.tokenizer(prompt, return_tensors="pt").to(self.model.device)
        if not 0 < tokens <= MAX_TOKENS or not 0 < inputs.input_ids.numel() <= self.model.config.n_positions - tokens:
            raise ValueError(f"give a prompt that fits the model, and 1 to {MAX_TOKENS} tokens")
        output = self.model.generate(**inputs, max_new_tokens=tokens, pad_token_id=self.tokenizer.eos_token_id)
        reply = {"text": self.tokenizer.decode(output[0]), "worker": os.getpid(), "version": self.bundle.version}
        return reply | ({"logits": self.model(**inputs).logits[0, -1].tolist()} if logits else {})


def work(release: Release, listener: socket.socket, ready: socket.socket) -> None:
    supervisor = os.getppid()
    signal.set_wakeup_fd(-1)
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    worker = Worker(release)
    stopping = threading.Event()  # a request that has begun is finished first
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    log(worker=os.getpid(), version=worker.bundle.version, loaded=worker.bundle.created)
    ready.send(b"!")
    while not stopping.is_set() and os.getppid() == supervisor:
        with contextlib.suppress(OSError):
            connection, peer = listener.accept()
            with connection:
                Handler(connection, peer, worker)  # type: ignore[arg-type]


def start_worker(release: Release, listener: socket.socket) -> multiprocessing.process.BaseProcess:
    """Returns once it serves. Forking spares it the imports, which take far longer than attaching does."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        process = multiprocessing.get_context("fork").Process(target=work, args=(release, listener, theirs))
        process.start()
        theirs.close()
        if not ours.recv(1):
            sys.exit("a worker could not start")
    return process


def stop_worker(process: multiprocessing.process.BaseProcess) -> None:
    process.terminate()
    process.join()


def supervise(folder: str, device: str, count: int, listener: socket.socket) -> None:
    signals, wakeup = socket.socketpair()
    wakeup.setblocking(False)
    signal.set_wakeup_fd(wakeup.fileno())
    for number in SIGNALS:
        signal.signal(number, lambda *_: None)

    release = Release(folder, device)
    workers = []
    try:
        for _ in range(count):
            workers.append(start_worker(release, listener))
        log(port=listener.getsockname()[1])
        while (received := signals.recv(1)[0]) in (signal.SIGCHLD, signal.SIGHUP):
            if received == signal.SIGHUP:
                release = Release(folder, device)
            for index, old in enumerate(workers):
                if received == signal.SIGHUP or not old.is_alive():
                    workers[index] = start_worker(release, listener)
                    stop_worker(old)
    finally:
        signal.set_wakeup_fd(-1)
        for process in workers:
            stop_worker(process)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="openai-community/gpt2", help="a folder, or a name on Hugging Face")
    parser.add_argument("--device", default="host")
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--address", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--local-daemon", action="store_true", help="start a private daemon")
    options = parser.parse_args()

    folder = options.model
    if not os.path.isdir(folder):
        folder = snapshot_download(folder, allow_patterns=["config.json", "model.safetensors", "tokenizer.json"])
    with gpupool.local_daemon() if options.local_daemon else contextlib.nullcontext():
        with socket.create_server((options.address, options.port)) as listener:
            listener.settimeout(0.2)  # how soon an idle worker notices that it is to stop
            supervise(folder, options.device, options.workers, listener)


if __name__ == "__main__":
    main()
