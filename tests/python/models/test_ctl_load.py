"""`gpupoolctl load` against the libraries themselves: each saves tiny models into a folder, and both load it."""

import json
import shutil

import diffusers
import gpupool
import peft
import pytest
import safetensors.torch
import timm
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from support import ctl

SHARDED = {"max_shard_size": 1000}


@pytest.fixture(autouse=True)
def seed():
    """Every model that a test builds then has weights of its own, so a stale file shows."""
    torch.manual_seed(0)


def assert_loads(pool, folder, expected, variant=None):
    """`expected` has the library's modules or state dicts, by the prefix of their tags."""
    ctl("load", folder, "--name", "model", *(["--variant", variant] if variant else []))
    pool.open_bundle("model", source_key=gpupool.source_key(folder) + (f":{variant}" if variant else "")).close()
    tensors = {
        prefix + name: tensor
        for prefix, part in expected.items()
        for name, tensor in (part if isinstance(part, dict) else part.state_dict()).items()
    }
    torch.testing.assert_close(safetensors.torch.load(ctl("save", "model", "-")), tensors, rtol=0, atol=0)


def bert():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    return transformers.BertModel(transformers.BertConfig(vocab_size=8, max_position_embeddings=8, **sizes))


def unet():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [4]}
    return diffusers.UNet2DModel(layers_per_block=1, norm_num_groups=2, add_attention=False, **blocks)


def save_weights(model, path):
    safetensors.torch.save_file(model.state_dict(), path, {"format": "pt"})


def edit(path, **members):
    path.write_text(json.dumps(json.loads(path.read_text()) | members))


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("saves", [({}, SHARDED), (SHARDED, {}), (SHARDED, SHARDED)], ids=str)
@pytest.mark.parametrize("build", [bert, unet])
def test_a_model_that_was_saved_twice(pool, tmp_path, build, saves, variant):
    # Transformers deletes the shards of every variant when it saves the plain weights, so those are saved first.
    for each in (None, "fp16"):
        for options in saves:
            model = build()
            model.save_pretrained(tmp_path, variant=each, **options)
    assert_loads(pool, tmp_path, {"": type(model).from_pretrained(tmp_path, variant=variant)}, variant)


def test_a_training_run_with_other_files_beside_its_shards(pool, tmp_path):
    bert().save_pretrained(tmp_path, **SHARDED)
    bert().save_pretrained(tmp_path / "checkpoint-10")
    save_weights(bert(), tmp_path / "consolidated.safetensors")
    save_weights(unet(), tmp_path / "diffusion_pytorch_model.safetensors")
    torch.save(bert().state_dict(), tmp_path / "pytorch_model.bin")
    assert_loads(pool, tmp_path, {"": transformers.AutoModel.from_pretrained(tmp_path)})


def test_a_config_that_names_the_weights(pool, tmp_path):
    bert().save_pretrained(tmp_path)
    save_weights(bert(), tmp_path / "tuned.safetensors")
    edit(tmp_path / "config.json", limit=[0, float("inf")], transformers_weights="tuned.safetensors")
    assert_loads(pool, tmp_path, {"": transformers.AutoModel.from_pretrained(tmp_path)})


@pytest.mark.parametrize("with_base", [False, True])
def test_an_adapter(pool, tmp_path, with_base):
    folder = tmp_path / "adapter"
    bert().save_pretrained(tmp_path / "base")
    lora = peft.LoraConfig(r=2, target_modules=["query"], init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModel.from_pretrained(tmp_path / "base"), lora)
    model.add_adapter("second", lora)
    model.save_pretrained(folder)
    bert().save_pretrained(folder)
    if not with_base:
        (folder / "config.json").unlink()

    state = transformers.BertModel.from_pretrained(folder).state_dict()
    adapter = {name.replace(".default", ""): tensor for name, tensor in state.items() if "lora_" in name}
    base = {name.replace(".base_layer", ""): tensor for name, tensor in state.items() if "lora_" not in name}
    assert adapter
    assert torch.equal(base["pooler.dense.weight"], model.pooler.dense.weight) != with_base
    assert_loads(pool, folder, {"base_model.model.": adapter, "": base if with_base else {}})


class Pipeline(diffusers.DiffusionPipeline):
    _optional_components = ["extra"]  # noqa: RUF012 (diffusers wants a list)

    def __init__(self, unet, text_encoder, scheduler, extra=None):
        self.register_modules(unet=unet, text_encoder=text_encoder, scheduler=scheduler, extra=extra)


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_a_pipeline(pool, tmp_path, variant):
    Pipeline(unet(), bert(), diffusers.DDPMScheduler(), extra=unet()).save_pretrained(tmp_path)
    Pipeline(unet(), bert(), diffusers.DDPMScheduler()).save_pretrained(tmp_path, **SHARDED)
    unet().save_pretrained(tmp_path / "unet", variant="fp16")
    unet().save_pretrained(tmp_path / "unet_ema")
    save_weights(unet(), tmp_path / "all-in-one.safetensors")
    loaded = Pipeline.from_pretrained(tmp_path, variant=variant)
    assert loaded.extra is None
    assert_loads(pool, tmp_path, {"unet/": loaded.unet, "text_encoder/": loaded.text_encoder}, variant)


def test_a_pipeline_without_subfolders(pool, tmp_path):
    diffusers.DDPMPipeline(unet(), diffusers.DDPMScheduler()).save_pretrained(tmp_path)
    for file in list(tmp_path.glob("*/*")):
        file.rename(tmp_path / file.name)
    for name in ("unet", "scheduler"):
        shutil.rmtree(tmp_path / name)
    assert_loads(pool, tmp_path, {"unet/": diffusers.DiffusionPipeline.from_pretrained(tmp_path).unet})


def test_a_pipeline_with_several_controlnets(pool, tmp_path):
    blocks = {"down_block_types": ["DownBlock2D"], "block_out_channels": [4], "mid_block_type": "UNetMidBlock2D"}
    sizes = {"norm_num_groups": 2, "layers_per_block": 1, "conditioning_embedding_out_channels": [2]}
    nets = diffusers.MultiControlNetModel([diffusers.ControlNetModel(**blocks, **sizes) for _ in range(2)])
    Pipeline(unet(), bert(), diffusers.DDPMScheduler(), extra=nets).save_pretrained(tmp_path)
    loaded = Pipeline.from_pretrained(tmp_path)
    first, second = loaded.extra.nets
    expected = {"unet/": loaded.unet, "text_encoder/": loaded.text_encoder, "extra/": first, "extra_1/": second}
    assert_loads(pool, tmp_path, expected)


def encoder(folder):
    bert().save_pretrained(folder)
    vocabulary = {word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a"])}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return modules.Transformer(str(folder))


def test_a_sentence_transformer(pool, tmp_path):
    folder = tmp_path / "model"
    for count in (2, 1):
        layers = [modules.Pooling(8), *(modules.Dense(8, 8) for _ in range(count)), modules.Normalize()]
        model = SentenceTransformer(modules=[encoder(tmp_path / "encoder"), *layers], device="cpu")
        model.save(str(folder), create_model_card=False)
    assert (folder / "3_Dense/model.safetensors").exists()
    loaded = SentenceTransformer(str(folder), device="cpu")
    assert_loads(pool, folder, {"": loaded[0].auto_model, "2_Dense/": loaded[2]})


def test_a_sentence_transformer_with_a_router_in_a_router(pool, tmp_path):
    folder = tmp_path / "model"
    inner = modules.Router({"short": [modules.Dense(8, 2)], "long": [modules.Dense(8, 4)]}, default_route="long")
    routes = {"query": [encoder(tmp_path / "a"), modules.Pooling(8)], "document": [encoder(tmp_path / "b"), inner]}
    model = SentenceTransformer(modules=[modules.Router(routes, default_route="query")], device="cpu")
    model.save(str(folder), create_model_card=False)
    save_weights(bert(), folder / "model.safetensors")

    routes = SentenceTransformer(str(folder), device="cpu")[0].sub_modules
    expected = {f"{name}_0_Transformer/": route[0].auto_model for name, route in routes.items()}
    for name, route in routes["document"][1].sub_modules.items():
        expected[f"document_1_Router/{name}_0_Dense/"] = route[0]
    assert_loads(pool, folder, expected)


def test_a_timm_model(pool, tmp_path):
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), tmp_path, safe_serialization=False)
    timm.models._hub.save_for_hf(timm.create_model("test_resnet"), tmp_path, safe_serialization=True)
    save_weights(timm.create_model("test_resnet"), tmp_path / "averaged.safetensors")
    assert_loads(pool, tmp_path, {"": timm.create_model(f"local-dir:{tmp_path}", pretrained=True)})
