"""The example of models that take turns, with real models on the host, seen from outside."""

import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from huggingface_hub import try_to_load_from_cache
from pretrained import FLAN_T5, GPT2, SMOL_LM
from support import PATIENCE_S, ROOT
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

PROMPT, TOKENS = "The capital of France is", 2
KINDS = {GPT2: AutoModelForCausalLM, FLAN_T5: AutoModelForSeq2SeqLM, SMOL_LM: AutoModelForCausalLM}


def plain_answer(kind, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    output = kind.from_pretrained(folder).generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=TOKENS)
    return tokenizer.decode(output[0], skip_special_tokens=True) + "\n"


def ask(port, prompt):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    body = json.dumps({"prompt": prompt, "tokens": TOKENS}).encode()
    with direct.open(f"http://127.0.0.1:{port}", body, PATIENCE_S) as response:
        return response.read().decode()


def test_each_model_answers_from_its_own_process():
    folders = {str(Path(try_to_load_from_cache(name, "config.json")).parent): kind for name, kind in KINDS.items()}
    command = [sys.executable, ROOT / "examples/python/serve_models.py", "--port=0", "--gpu-size=1GiB", *folders]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"OMP_NUM_THREADS": "1"}) as example:
        try:
            expected = {folder: plain_answer(kind, folder) for folder, kind in folders.items()}
            servers = [json.loads(example.stdout.readline()) for _ in folders]
            assert {each["model"]: ask(each["port"], PROMPT) for each in servers} == expected
            with pytest.raises(urllib.error.HTTPError, match="400"):
                ask(servers[0]["port"], "word " * 300)
        finally:
            example.terminate()
    pids = {each["pid"] for each in servers}
    assert example.returncode == 0 and len(pids) == 3 and not any(Path(f"/proc/{pid}").exists() for pid in pids)
