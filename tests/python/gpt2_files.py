"""Downloads GPT-2 unless the Hugging Face cache has it, and says where it is."""

from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache

MODEL = "openai-community/gpt2"
FILES = ("config.json", "model.safetensors", "tokenizer.json")


def gpt2_file(name):
    cached = try_to_load_from_cache(MODEL, name)
    return Path(cached if isinstance(cached, str) else hf_hub_download(MODEL, name))


if __name__ == "__main__":
    print(*map(gpt2_file, FILES), sep="\n")
