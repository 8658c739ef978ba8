"""The example of models that take turns, with tiny models on the host, seen from outside."""

import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import torch
from pretrained import gpt2_file
from support import PATIENCE_S, ROOT
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, GPT2Config, LlamaConfig, T5Config

PROMPT, TOKENS = "The capital of France is", 2
SIZES = {"vocab_size": 50257, "hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
MODELS = [
    (AutoModelForCausalLM, GPT2Config(**SIZES, tie_word_embeddings=False)),
    (AutoModelForSeq2SeqLM, T5Config(vocab_size=50257, d_model=16, d_ff=16, num_layers=1, decoder_start_token_id=0)),
    (AutoModelForCausalLM, LlamaConfig(**SIZES, intermediate_size=16)),
]


def save_models(parent):
    """Gives the class for each folder."""
    tokenizer, folders = AutoTokenizer.from_pretrained(gpt2_file("tokenizer.json").parent), {}
    torch.manual_seed(14)
    for kind, config in MODELS:
        folder = str(parent / config.model_type)
        kind.from_config(config).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        folders[folder] = kind
    return folders


def plain_answer(kind, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    output = kind.from_pretrained(folder).generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=TOKENS)
    return tokenizer.decode(output[0], skip_special_tokens=True) + "\n"


def ask(port, prompt):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    body = json.dumps({"prompt": prompt, "tokens": TOKENS}).encode()
    with direct.open(f"http://127.0.0.1:{port}", body, PATIENCE_S) as response:
        return response.read().decode()


def test_each_model_answers_from_its_own_process(tmp_path):
    folders = save_models(tmp_path)
    command = [sys.executable, ROOT / "examples/python/serve_models.py", "--port=0", "--gpu-size=1GiB", *folders]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"OMP_NUM_THREADS": "1"}) as example:
        try:
            expected = {folder: plain_answer(kind, folder) for folder, kind in folders.items()}
            assert len(set(expected.values())) == 3
            servers = [json.loads(example.stdout.readline()) for _ in folders]
            assert {each["model"]: ask(each["port"], PROMPT) for each in servers} == expected
            with pytest.raises(urllib.error.HTTPError, match="400"):
                ask(servers[0]["port"], "word " * 300)
        finally:
            example.terminate()
    pids = {each["pid"] for each in servers}
    assert example.returncode == 0 and len(pids) == 3 and not any(Path(f"/proc/{pid}").exists() for pid in pids)
