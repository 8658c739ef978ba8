"""Other people's models give the same bits from shared weights, in a second worker, as when loaded plainly."""

import gpupool
import pytest
import torch
import transformers
from gpupool.torch import attach, attach_or_load, bundle_of, is_shared, shared, unshared
from pretrained import FLAN_T5, GPT2, MINI_LM, RESNET, SMOL_LM, WHISPER, gpt2_file
from support import ctl
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoModelForSpeechSeq2Seq
from workers import in_a_new_worker, must_not_load

TOKENS = torch.tensor([[1533, 12, 1256, 10, 27, 333, 25, 1]])


@pytest.fixture
def daemon():
    with gpupool.local_daemon(max_size="2GiB") as started:
        yield started


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def as_lists(*tensors):
    return [tensor.float().numpy().tobytes() for tensor in tensors]


@torch.no_grad()
def generated(model):
    is_whisper = model.main_input_name == "input_features"
    inputs = {"input_features": noise(1, 80, 3000)} if is_whisper else {"input_ids": TOKENS}
    options = {"language": "fr"} if is_whisper else {}  # only its generation config knows the languages
    output = model.generate(**inputs, **options, max_new_tokens=3, return_dict_in_generate=True, output_logits=True)
    return as_lists(output.sequences, *output.logits)


def quantisation(name):
    if name == "torchao":
        from torchao.quantization import Int8WeightOnlyConfig

        return {"quantization_config": transformers.TorchAoConfig(Int8WeightOnlyConfig())}
    return {"quantization_config": transformers.BitsAndBytesConfig(**{name: True})} if name else {}


def second_pretrained(socket, auto, name, quantised, options):
    pool = gpupool.connect(socket)
    model = gpupool.transformers.from_pretrained(auto, name, pool=pool, **quantisation(quantised), **options)
    return unshared(model), bundle_of(model).created, generated(model)


@pytest.mark.parametrize(
    ("auto", "name", "quantised", "options"),
    [
        (AutoModelForSeq2SeqLM, FLAN_T5, None, {}),
        (AutoModelForCausalLM, GPT2, None, {}),
        (AutoModelForCausalLM, SMOL_LM, None, {"dtype": torch.float32}),
        (AutoModelForSpeechSeq2Seq, WHISPER, None, {}),
        (AutoModelForSpeechSeq2Seq, WHISPER, "torchao", {}),
        (AutoModelForSeq2SeqLM, FLAN_T5, "load_in_4bit", {}),
        (AutoModelForSeq2SeqLM, FLAN_T5, "load_in_8bit", {}),
    ],
)
def test_from_pretrained(daemon, auto, name, quantised, options):
    expected = generated(auto.from_pretrained(name, device_map="cpu", **quantisation(quantised), **options))
    gpupool.transformers.from_pretrained(auto, name, **quantisation(quantised), **options)
    assert in_a_new_worker(second_pretrained, daemon.socket, auto, name, quantised, options) == ([], False, expected)


def load_sentence_transformer():
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MINI_LM, device="cpu")


def encoded(model):
    return as_lists(model.encode(["Shared memory is fast.", "Zwei Prozesse, eine Kopie."], convert_to_tensor=True))


def load_resnet():
    import timm

    return timm.create_model(RESNET.removeprefix("timm/"), pretrained=True).eval().to(memory_format=torch.channels_last)


@torch.no_grad()
def classified(model):
    return as_lists(model(noise(1, 3, 64, 64)))


def load_diffusion_pipeline():
    import diffusers

    torch.manual_seed(1)
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=16,
    )
    text = transformers.CLIPTextConfig(hidden_size=16, intermediate_size=16, num_attention_heads=2, num_hidden_layers=1)
    words = {"<|startoftext|>": 0, "<|endoftext|>": 1, "a</w>": 2, "b</w>": 3}
    return diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=(32,)).eval(),
        text_encoder=transformers.CLIPTextModel(text).eval(),
        tokenizer=transformers.CLIPTokenizer(vocab=words, merges=[], model_max_length=77),
        unet=unet.eval(),
        scheduler=diffusers.EulerDiscreteScheduler(steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def painted(pipeline):
    seeded = torch.Generator().manual_seed(2)
    return as_lists(pipeline("a b", num_inference_steps=2, generator=seeded, output_type="pt").images)


def load_text_pipeline():
    return transformers.pipeline("feature-extraction", MINI_LM, device="cpu")


def extracted(pipeline):
    return pipeline("One copy.")


def second_shared(socket, use):
    model = shared("m", must_not_load, pool=gpupool.connect(socket))
    return use(model), unshared(model)


@pytest.mark.parametrize(
    ("load", "use"),
    [
        (load_sentence_transformer, encoded),
        (load_resnet, classified),
        (load_diffusion_pipeline, painted),
        (load_text_pipeline, extracted),
    ],
)
def test_shared(daemon, load, use):
    expected = use(load())
    shared("m", load)
    assert in_a_new_worker(second_shared, daemon.socket, use) == (expected, [])


@pytest.mark.parametrize(("auto", "name"), [(AutoModelForSeq2SeqLM, FLAN_T5), (AutoModelForSpeechSeq2Seq, WHISPER)])
def test_attach_or_load(pool, auto, name):
    plain = auto.from_pretrained(name)
    with torch.device("meta"):
        model = auto.from_config(transformers.AutoConfig.from_pretrained(name))
    attach_or_load(pool, "m", model, lambda: plain)
    assert generated(model) == generated(plain) and is_shared(model)


@pytest.mark.parametrize(("auto", "name"), [(AutoModelForCausalLM, GPT2), (AutoModelForSeq2SeqLM, FLAN_T5)])
def test_attach_to_what_the_shell_loaded(pool, auto, name):
    ctl("load", gpt2_file("config.json").parents[3] / f"models--{name.replace('/', '--')}", "--name", "m")
    with torch.device("meta"):
        model = auto.from_config(transformers.AutoConfig.from_pretrained(name))
    attach(model, pool.open_bundle("m"))
    assert generated(model) == generated(auto.from_pretrained(name)) and is_shared(model)
