"""Which files load takes from a folder. tests/python/models/test_ctl_load.py checks the rules against the libraries."""

import json
import os

import pytest
from model_files import decode, tensor, write, write_shards
from private_daemon import private_daemon

TRANSFORMERS = {"config.json": {"model_type": "gpt2", "architectures": ["GPT2Model"]}}
DIFFUSERS = {"config.json": {"_class_name": "UNet2DModel"}}
TIMM = {"config.json": {"architecture": "resnet18", "pretrained_cfg": {}}}
ADAPTER = {"adapter_config.json": {"base_model_name_or_path": "org/base"}}
MODEL, DIFFUSION = "model.safetensors", "diffusion_pytorch_model.safetensors"
MODEL_INDEX, DIFFUSION_INDEX = f"{MODEL}.index.json", f"{DIFFUSION}.index.json"
UNET, CLIP = ["diffusers", "UNet2DModel"], ["transformers", "CLIPTextModel"]


def build(folder, *parts):
    """A part is a dictionary of JSON files, or the path of some weights, whose one tensor is named after the file."""
    for part in parts:
        if isinstance(part, dict):
            for name, contents in part.items():
                write(folder / name, json.dumps(contents))
            continue
        path = folder / part
        if path.suffix == ".json":
            shard = f"{path.name.split('.')[0]}-00001-of-00001.{len(path.name)}.safetensors"
            write(path.with_name(shard), {path.name: tensor(seed=part)})
            write(path, json.dumps({"weight_map": {path.name: shard}}))
        else:
            write(path, {path.name: tensor(seed=part)} if path.suffix == ".safetensors" else b"PK\x03\x04")
    return folder


def within(subfolder, files):
    return {f"{subfolder}/{name}": contents for name, contents in files.items()}


def pipeline(index="model_index.json", **components):
    return {index: {"_class_name": "Pipeline", **components}}


def modules(*pairs):
    return {"modules.json": [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in pairs]}


def named(file):
    return {"config.json": {"model_type": "gpt2", "transformers_weights": file}}


@pytest.fixture(scope="module")
def host():
    with private_daemon() as daemon:
        yield daemon


def load(host, path, *words):
    """Gives the tensors, and the notes."""
    notes = host.run("load", path, "--name", "model", "--replace", *words).stderr.decode()
    return decode(host.run("save", "model", "-").stdout)[0], notes


# What is taken, what else is there, and what the notes must say: nothing, if that is empty.
LAYOUTS = {
    "transformers prefers the single file": ([MODEL], [TRANSFORMERS, MODEL_INDEX], f"{MODEL_INDEX} is left out"),
    "diffusers prefers the index": ([DIFFUSION_INDEX], [DIFFUSERS, DIFFUSION], f"{DIFFUSION} is left out"),
    "diffusers without a config": ([DIFFUSION_INDEX], [DIFFUSION], f"{DIFFUSION} is left out"),
    "the config says transformers": ([MODEL], [TRANSFORMERS, DIFFUSION], ""),
    "the config says diffusers": ([DIFFUSION], [DIFFUSERS, MODEL], ""),
    "the config names a file": (["own.safetensors"], [named("own.safetensors"), MODEL], ""),
    "the config names an index": (["own.safetensors.index.json"], [named("own.safetensors.index.json"), MODEL], ""),
    "the config names null": ([MODEL], [named(None)], ""),
    "a stale pickle": ([MODEL_INDEX], [TRANSFORMERS, "pytorch_model.bin", "training_args.bin"], ""),
    "another variant": ([MODEL], [TRANSFORMERS, "model.fp16.safetensors"], ""),
    "mistral": ([MODEL_INDEX], [TRANSFORMERS, "consolidated.safetensors"], "left out: consolidated.safetensors\n"),
    "mistral's own format": (["consolidated.safetensors"], [{"params.json": {}}], ""),
    "files that a model's own code may load": (
        [MODEL],
        [TRANSFORMERS, "head.pt", "speech/codec/model.safetensors", "._model.safetensors", ".old/model.safetensors"],
        "left out: head.pt speech/\n",
    ),
    "a finished training run": (
        [MODEL],
        [TRANSFORMERS, f"checkpoint-20/{MODEL}", f"checkpoint-100/{MODEL}"],
        "left out: checkpoint-20/ checkpoint-100/\n",
    ),
    "a custom name beside checkpoints": (["lora.safetensors"], [f"checkpoint-1/{MODEL}"], "checkpoint-1/"),
    "timm": ([MODEL], [TIMM, "pytorch_model.bin", "open_clip_model.safetensors"], "open_clip_model"),
    "timm for open_clip": (["open_clip_model.safetensors"], [TIMM, "a.safetensors"], "a.safetensors"),
    "an adapter": (["adapter_model.safetensors"], [ADAPTER, MODEL], "the base model"),
    "an adapter with its base's config": (["adapter_model.safetensors"], [ADAPTER, TRANSFORMERS], "the base model"),
    "an adapter with its base": ([MODEL, "adapter_model.safetensors"], [ADAPTER, TRANSFORMERS], ""),
    "a merged adapter": ([MODEL], [ADAPTER, TRANSFORMERS], ""),
    "an adapter without its config": ([MODEL], [TRANSFORMERS, "adapter_model.safetensors"], "adapter_model"),
    "a pipeline": (
        [f"unet/{DIFFUSION_INDEX}", f"text/{MODEL}"],
        [
            pipeline(unet=UNET, text=CLIP, checker=[None, None], tokenizer=["transformers", "CLIPTokenizer"]),
            *(f"unet/{DIFFUSION}", f"unet/{MODEL}", f"text/{DIFFUSION}", f"tokenizer/{MODEL}"),
            *(f"checker/{MODEL}", f"stray/{DIFFUSION}", "v1-5.safetensors"),
        ],
        "left out: checker/ stray/ tokenizer/ v1-5.safetensors\n",
    ),
    "a pipeline's settings are no components": (
        [f"unet/{DIFFUSION}"],
        [pipeline(unet=UNET, names=["a", "b", "c"], range=[0, float("inf")], scheduler=["diffusers", "DDPMScheduler"])],
        "",
    ),
    "a component is not a sentence-transformers model": (
        [f"text/{MODEL}"],
        [pipeline(text=CLIP), within("text", modules(("", "Transformer"), ("2", "Dense"))), f"text/2/{MODEL}"],
        "text/2/",
    ),
    "a component with an empty folder": (
        [f"unet/{DIFFUSION}"],
        [pipeline(unet=UNET, text=CLIP), {"text/notes.json": {}}],
        "text, whose folder has no weights",
    ),
    "several controlnets": (
        [f"net/{DIFFUSION}", f"net_1/{DIFFUSION}", f"net_2/{DIFFUSION}"],
        [pipeline(net=["diffusers", "MultiControlNetModel"]), f"net_4/{DIFFUSION}"],
        "left out: net_4/\n",
    ),
    "a pipeline in a pipeline": (
        [f"prior/unet/{DIFFUSION}"],
        [pipeline(prior=["diffusers", "DDPMPipeline"]), within("prior", pipeline(unet=UNET))],
        "",
    ),
    "modules": (
        [MODEL, f"2_Dense/{MODEL}"],
        [
            modules(("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Dense", "Dense"), ("3_Normalize", "Normalize")),
            *({"1_Pooling/config.json": {}}, "onnx/model.onnx", "openvino/openvino_model.bin", f"3_Dense/{MODEL}"),
        ],
        "left out: 3_Dense/\n",
    ),
    "modules that share a folder": ([MODEL], [modules((".", "StaticEmbedding"), ("", "Normalize"))], ""),
    "modules in subfolders only": ([f"0_T/{MODEL}"], [modules(("./0_T/", "Transformer")), MODEL], f"out: {MODEL}\n"),
    "routers": (
        [f"query/{MODEL}", f"doc/left/{MODEL}"],
        [
            modules(("", "Router")),
            {"router_config.json": {"types": {"query": "x.Transformer", "doc": "x.Asym", "pool": "x.Pooling"}}},
            {"doc/config.json": {"types": {"left": "x.Dense"}}},
            MODEL,
        ],
        f"left out: {MODEL}\n",
    ),
    "subfolders that nothing lists": (
        [f"a/{MODEL}", f"b/{MODEL}", f"b/2/{MODEL}", f"c/unet/{DIFFUSION}"],
        [
            within("b", modules(("", "Transformer"), ("2", "Dense"))),
            within("c", pipeline(unet=UNET)),
            *("openvino/openvino_model.bin", f"d/deeper/{MODEL}"),
        ],
        "left out: d/\n",
    ),
}


@pytest.mark.parametrize("case", LAYOUTS)
def test_a_folder_gives_what_its_library_would_load(host, tmp_path, case):
    taken, others, note = LAYOUTS[case]
    tensors, notes = load(host, build(tmp_path, *taken, *others))
    assert tensors == {path: tensor(seed=path) for path in taken}
    assert note in notes if note else not notes


VARIANTS = {
    "transformers": ("model.fp16.safetensors", [TRANSFORMERS, MODEL, f"{MODEL}.index.fp16.json"]),
    "transformers' shards": (f"{MODEL}.index.fp16.json", [TRANSFORMERS, MODEL, "model.bf16.safetensors"]),
    "diffusers": (f"{DIFFUSION}.index.fp16.json", [DIFFUSERS, "diffusion_pytorch_model.fp16.safetensors"]),
    "older diffusers": (f"{DIFFUSION}.fp16.index.json", [DIFFUSERS, "diffusion_pytorch_model.fp16.safetensors"]),
    "the config names a file": ("own.safetensors", [named("own.safetensors"), "model.fp16.safetensors"]),
    "a custom name": ("own.fp16.safetensors", ["own.safetensors"]),
}


@pytest.mark.parametrize("case", VARIANTS)
def test_a_variant(host, tmp_path, case):
    taken, others = VARIANTS[case]
    assert list(load(host, build(tmp_path, taken, *others), "--variant", "fp16")[0]) == [taken]


def test_a_variant_that_is_only_a_pickle_does_not_give_the_plain_weights(host, tmp_path):
    build(tmp_path, pipeline(unet=UNET, text=CLIP), "unet/diffusion_pytorch_model.fp16.bin", f"unet/{DIFFUSION}")
    build(tmp_path, "text/model.fp16.safetensors")
    assert "diffusion_pytorch_model.fp16.bin" in host.error("load", tmp_path, "--name", "m", "--variant", "fp16")


def test_a_component_without_a_subfolder_is_beside_the_index(host, tmp_path):
    tensors, notes = load(host, build(tmp_path, pipeline(unet=UNET, text=CLIP), DIFFUSERS, DIFFUSION))
    assert tensors == {f"unet/{DIFFUSION}": tensor(seed=DIFFUSION)}
    assert "text, which has no folder" in notes


def test_a_modular_pipeline_gives_each_component_a_subfolder_and_a_variant(host, tmp_path):
    half = "diffusion_pytorch_model.fp16.safetensors"
    unet = [None, None, {"type_hint": UNET, "subfolder": "nets/a", "variant": "fp16"}]
    remote = [*CLIP, {"pretrained_model_name_or_path": "org/other", "subfolder": "text"}]
    build(
        tmp_path, pipeline("modular_model_index.json", unet=unet, text=remote), f"nets/a/{half}", f"nets/a/{DIFFUSION}"
    )
    tensors, notes = load(host, tmp_path)
    assert tensors == {f"unet/{half}": tensor(seed=f"nets/a/{half}")}
    assert "text, which has no folder" in notes


REFUSED = {
    "two libraries": ([MODEL, DIFFUSION], f"one of these: {MODEL} {DIFFUSION}"),
    "a variant and a custom name": (["model.fp16.safetensors", "x.safetensors"], "model.fp16.safetensors x.safet"),
    "only a variant": ([TRANSFORMERS, "model.fp16.safetensors"], "--variant"),
    "a custom name and subfolders": (["vae.safetensors", f"unet/{DIFFUSION}"], "one of these: unet/ vae.safetensors"),
    "only checkpoints": (
        [f"checkpoint-20/{MODEL}", f"checkpoint-100/{MODEL}", f"best/{MODEL}"],
        "no final model; give the path of one of these: best/ checkpoint-20/ checkpoint-100/",
    ),
    "weights too far down": ([f"a/b/{MODEL}"], "one of these: a/"),
    "the library would take the pickle": (
        [TRANSFORMERS, "pytorch_model.bin", "head.safetensors"],
        "pytorch_model.bin; convert it with save_pretrained(safe_serialization=True), or give the path of one of these",
    ),
    "shards of pickles": ([TRANSFORMERS, {"pytorch_model.bin.index.json": {}}, "x.safetensors"], "model.bin.index"),
    "timm would take the pickle": ([TIMM, "model.pth", "open_clip_model.safetensors"], "checkpoint, model.pth"),
    "an adapter that is a pickle": ([ADAPTER, TRANSFORMERS, MODEL, "adapter_model.bin"], "checkpoint, adapter_model"),
    "shards without their index": (
        [TRANSFORMERS, "model-00001-of-00002.safetensors", "consolidated.safetensors"],
        "is missing; download it, or give the path of one of these: consolidated.safetensors",
    ),
    "a distributed checkpoint": ([TRANSFORMERS, MODEL, "shard-00001-model-00001-of-00001.safetensors"], "slices"),
    "the named file is missing": ([named("own.safetensors"), MODEL], "config.json names it in transformers_weights"),
    "the named file is outside": ([named("../own.safetensors"), MODEL], "points outside"),
    "the named file is a number": ([named(1), MODEL], "not the name of a file"),
    "the named file is hidden": ([named(".own.safetensors"), ".own.safetensors"], "is hidden"),
    "no component has weights": (
        [pipeline(unet=[None, None]), f"unet/{DIFFUSION}", "all.safetensors"],
        "has weights; give the path of one of these: all.safetensors unet/",
    ),
    "a component lacks its weights": ([pipeline(unet=UNET), within("unet", DIFFUSERS)], "unet: has a config.json"),
    "a tokenizer that is a model lacks its weights": (
        [pipeline(unet=UNET, audio=["diffusers", "AudioTokenizer"]), f"unet/{DIFFUSION}", within("audio", DIFFUSERS)],
        "audio: has a config.json",
    ),
    "a component is outside": ([pipeline(**{"../unet": UNET})], "outside the folder"),
    "a pipeline that is its own component": ([pipeline(**{".": ["diffusers", "Pipeline"]})], "limit of 16"),
    "a module is missing": ([modules(("", "Transformer"), ("2_Dense", "Dense")), MODEL], "2_Dense: the weights of"),
    "a module is a pickle": (
        [modules(("", "Transformer"), ("2_Dense", "Dense")), MODEL, "2_Dense/pytorch_model.bin"],
        "2_Dense: has no safetensors file of the model, only a pickle",
    ),
    "a module is outside": ([modules(("/tmp", "Dense"))], "outside the folder"),
    "a module's path is too long": ([modules(("x" * 255, "Dense"))], "the limit for a tag is 255"),
    "a module has no path": ([{"modules.json": [{}]}, MODEL], 'modules.json: module 0 has no "path"'),
    "modules that are no list": ([{"modules.json": {}}, MODEL], "modules.json: is not a list"),
    "a router is missing": ([modules(("r", "Router")), MODEL], "r/router_config.json: is missing"),
    "a router lists nothing": ([modules(("", "Router")), {"router_config.json": {}}], "lists no modules"),
    "a cache without refs/main": ([f"snapshots/0a/{MODEL}", f"snapshots/1b/{MODEL}", "blobs/x"], "snapshots/: 0a/ 1b/"),
    "a cache without its snapshot": ([f"snapshots/0a/{MODEL}", {"refs/main": 12}], '"12", which is missing'),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_folder_that_is_refused(host, tmp_path, case):
    parts, cause = REFUSED[case]
    assert cause in host.error("load", build(tmp_path, *parts), "--name", "refused")
    assert "refused" not in host.text("ls")


def test_many_candidates_are_counted(host, tmp_path):
    message = host.error("load", build(tmp_path, *(f"checkpoint-{i}/{MODEL}" for i in range(100))), "--name", "m")
    assert message.endswith(f"/ and {100 - message.count('checkpoint-')} more\n")


def test_names_in_notes_stay_text(host, tmp_path):
    write(tmp_path / os.fsdecode(b"\x1b[2J\xff.safetensors"), {})
    assert r"left out: \x1b[2J\xff.safetensors" in load(host, build(tmp_path, MODEL))[1]


def test_an_index_and_the_libraries_must_agree_on_a_tensor_that_two_shards_have(host, tmp_path):
    tensors = {"a": tensor("U8", (100_000,)), "b": tensor(seed="b")}
    write_shards(tmp_path, tensors)
    first, second = sorted(tmp_path.glob("*.safetensors"))
    write(first, tensors | {"b": tensor(seed="stale")})
    write(second, tensors)
    assert load(host, tmp_path)[0] == tensors

    a = tensors["a"]
    for other in (a._replace(data=a.data[:-1] + bytes([a.data[-1] ^ 1])), a._replace(dtype="I8"), tensor("U8", (1,))):
        write(second, tensors | {"a": other})
        assert f'{second}: tensor "a" differs from its copy in {first}' in host.error("load", tmp_path, "--name", "m")


AWKWARD = {
    "python's numbers": b'"limit": [0.0, Infinity], "low": -Infinity, "nan": NaN, "seed": %d' % 2**70,
    "a key twice": b'"nested": {"a": 1, "a": 2}, "b": 1, "b": 2',
    "brackets in strings": rb'"a": ["]}", "\"", "\\"], "b": "}, \"transformers_weights\": \"x\""',
    "the same key further in": b'"text_config": {"transformers_weights": "x", "weight_map": {"a": "x"}}',
    "odd characters": rb'"a": "\u0000 \ud800", "b": "' + b'caf\xe9"',
    "a long value": b'"labels": %s' % json.dumps(dict.fromkeys(range(200_000), "label")).encode(),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_json_as_people_and_python_save_it(host, tmp_path, case):
    index = "own.safetensors.index.json"
    build(tmp_path, pipeline(text=CLIP), within("text", named(index)), f"text/{index}", f"text/{MODEL}")
    for path in tmp_path.rglob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf{\r\n\t" + AWKWARD[case] + b",\r\n" + path.read_bytes()[1:] + b"\r\n")
    assert list(load(host, tmp_path)[0]) == [f"text/{index}"]


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        ("{}".encode("utf-16"), "is UTF-16"),
        ('{"a": [1, "]', "ends too early"),
        ('{"a": "\\', "ends too early"),
        ('{"a": , "b": 1}', "a value expected"),
        ('{"a": 1 "b": 1}', "',' or '}' expected"),
        ("version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ],
)
def test_a_config_that_cannot_be_read_might_name_other_weights(host, tmp_path, contents, cause):
    path = write(build(tmp_path, MODEL) / "config.json", contents)
    message = host.error("load", tmp_path, "--name", "m")
    assert message.startswith(f"gpupoolctl: {path}: ")
    assert cause in message


def test_a_folder_without_a_source_key_loads_with_one_of_your_own(host, tmp_path):
    (build(tmp_path, MODEL) / "latest-run").symlink_to("gone")
    assert "--source-key" in host.error("load", tmp_path, "--name", "m")
    assert list(load(host, tmp_path, "--source-key", "v1")[0]) == [MODEL]
