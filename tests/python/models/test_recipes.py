"""The server of docs/models.md, as it stands there, under gunicorn."""

import concurrent.futures
import json
import os
import signal
import socket
import subprocess
import sys

import torch
import transformers
from pages import example
from pretrained import GPT2
from support import PATIENCE_S, ctl, wait_until


def ask(listener, text):
    with socket.socket(socket.AF_UNIX) as client:
        client.settimeout(PATIENCE_S)
        client.connect(listener.getsockname())
        client.sendall(f"POST / HTTP/1.0\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())
        return client.makefile("rb").read().partition(b"\r\n\r\n")[2].decode()


def test_gunicorn(daemon, tmp_path):
    def bundles():
        return json.loads(ctl("ls", "--json"))["bundles"]

    def workers():
        return {holder["pid"] for bundle in bundles() if bundle["version"] for holder in bundle["holders"]}

    torch.manual_seed(1)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=48, initializer_range=1.0)).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    for part in model, tokenizer:
        part.save_pretrained(tmp_path / "model")
    expected = tokenizer.decode(model.generate(**tokenizer("Hello", return_tensors="pt"), max_new_tokens=8)[0])
    (tmp_path / "app.py").write_text(example("docs/models.md", "# app.py"))

    with socket.create_server(str(tmp_path / "http"), family=socket.AF_UNIX) as listener:
        server = subprocess.Popen(
            [sys.executable, "-m", "gunicorn", "--workers=2", f"--bind=fd://{listener.fileno()}", "app:app"],
            cwd=tmp_path,
            env=os.environ | {"MODEL": "model", "HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)},
            pass_fds=[listener.fileno()],
        )
        try:
            wait_until(lambda: len(workers()) == 2)
            victim = min(workers())
            os.kill(victim, signal.SIGKILL)
            wait_until(lambda: len(workers() - {victim}) == 2)
            with concurrent.futures.ThreadPoolExecutor(4) as clients:
                assert set(clients.map(ask, [listener] * 8, ["Hello"] * 8)) == {expected}
            assert [bundle["version"] for bundle in bundles()] == [1]
        finally:
            server.terminate()
            server.wait()
