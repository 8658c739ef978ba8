"""Serves several models over HTTP, one process each, on a GPU that need not hold them all.

    python serve_models.py --device cuda:0 --gpu-size 1GiB [MODEL...]
    curl -d '{"prompt": "Shared memory is"}' localhost:8000    # the second model is at port 8001, and so on

The processes know nothing of each other. Each model is on the GPU while it answers, and stays there until another
needs the room. `gpupoolctl top` shows the turns.
"""

import argparse
import contextlib
import json
import multiprocessing.connection
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from typing import Any

import gpupool.transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

# 475, 294 and 257 MiB of weights: any two fit in 1 GiB, but not all three.
MODELS = ["openai-community/gpt2", "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"]
MAX_TOKENS = 200  # in a prompt, and in an answer
PATIENCE_S = 30


class Server(HTTPServer):
    def __init__(self, name: str, device: str, port: int) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        kind = AutoModelForSeq2SeqLM if AutoConfig.from_pretrained(name).is_encoder_decoder else AutoModelForCausalLM
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = gpupool.transformers.from_pretrained(kind, name, device=device, spillable=True)
        gpupool.torch.sleep(self.model)  # or it would keep its place until its first request

    def complete(self, prompt: str, tokens: int = 20) -> str:
        inputs = self.tokenizer(prompt, return_tensors="pt").to(self.model.device)
        if not 0 < tokens <= MAX_TOKENS or not 0 < inputs.input_ids.numel() <= MAX_TOKENS:
            raise ValueError(f"give a prompt of 1 to {MAX_TOKENS} tokens, and ask for 1 to {MAX_TOKENS}")
        with gpupool.torch.resident(self.model, timeout=PATIENCE_S):
            output = self.model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
        return str(self.tokenizer.decode(output[0], skip_special_tokens=True))


class Handler(BaseHTTPRequestHandler):
    """POST {"prompt": TEXT, "tokens": 20} gives the model's text."""

    timeout = 10
    server: Any

    def do_POST(self) -> None:
        try:
            text = self.server.complete(**json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        except (TypeError, ValueError) as error:
            self.send_error(HTTPStatus.BAD_REQUEST, explain=str(error))
        except gpupool.Error as error:  # after a timeout, it says who was in the way
            self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, explain=str(error))
        else:
            self.send_response(HTTPStatus.OK)
            self.end_headers()
            self.wfile.write(text.encode() + b"\n")


def serve(name: str, device: str, port: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    server = Server(name, device, port)
    ready = {"model": name, "pid": os.getpid(), "port": server.server_port}
    os.write(sys.stdout.fileno(), json.dumps(ready).encode() + b"\n")
    server.serve_forever()


@contextlib.contextmanager
def private_daemon(gpu_size: str) -> Iterator[None]:
    with tempfile.NamedTemporaryFile("w") as config:
        print(f"[device gpus]\nmax_size = {gpu_size}", file=config, flush=True)
        with gpupool.local_daemon(config=config.name) as daemon:
            print(f"for gpupoolctl: GPUPOOL_SOCKET={daemon.socket}", file=sys.stderr)
            yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, help="folders, or names on Hugging Face")
    parser.add_argument("--device", default="host")
    parser.add_argument("--port", type=int, default=8000, help="of the first model; with 0, each takes a free one")
    parser.add_argument("--gpu-size", help="start a private daemon that keeps the weights within this much of a GPU")
    options = parser.parse_args()

    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with private_daemon(options.gpu_size) if options.gpu_size else contextlib.nullcontext():
        # Forking spares each server the imports. This process has not used CUDA, so they can.
        fork, servers = multiprocessing.get_context("fork"), []
        for index, name in enumerate(options.models):
            port = options.port and options.port + index
            servers.append(fork.Process(target=serve, args=(name, options.device, port), daemon=True))
            servers[-1].start()
        with contextlib.suppress(KeyboardInterrupt):
            multiprocessing.connection.wait([each.sentinel for each in servers])
            sys.exit("a server has ended")


if __name__ == "__main__":
    main()
