"""Downloads the tests' pretrained models, unless the Hugging Face cache has them."""

from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache

GPT2 = "openai-community/gpt2"
FLAN_T5 = "google/flan-t5-small"
SMOL_LM = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER = "openai/whisper-tiny"
MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
RESNET = "timm/resnet18.a1_in1k"
FILES = ("config.json", "model.safetensors", "tokenizer.json")  # that GPT-2 needs


def gpt2_file(name):
    cached = try_to_load_from_cache(GPT2, name)
    return Path(cached if isinstance(cached, str) else hf_hub_download(GPT2, name))


if __name__ == "__main__":
    for model in GPT2, FLAN_T5, SMOL_LM, WHISPER, MINI_LM, RESNET:
        print(snapshot_download(model, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="onnx/*"))
