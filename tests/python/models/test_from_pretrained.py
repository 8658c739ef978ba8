"""gpupool.transformers.from_pretrained(): who shares with whom, and when it loads again."""

import json
import os
import subprocess
import sys

import gpupool
import pytest
import torch
import transformers
from gpupool.torch import bundle_of, is_shared, unshared
from gpupool.transformers import from_pretrained
from support import ROOT
from transformers import AutoModel, AutoModelForCausalLM
from workers import in_a_new_worker

pytestmark = pytest.mark.usefixtures("daemon")
TOKENS = torch.arange(4)[None]


def save(folder, seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=16, **sizes)).save_pretrained(folder)


@pytest.fixture
def folder(tmp_path):
    save(tmp_path / "a model", 1)
    return tmp_path / "a model"


def loads(*arguments, **options):
    return bundle_of(from_pretrained(*arguments, **options)).created


def is_as_plain(model, folder):
    return model(TOKENS).logits.equal(AutoModelForCausalLM.from_pretrained(folder)(TOKENS).logits)


def test_each_setting_has_its_own_weights(folder):
    def four_bits(kind):
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind)
        return {"quantization_config": config}

    def settings():
        return [
            *({}, {"dtype": torch.float16}, {"dtype": torch.bfloat16}, {"attn_implementation": "eager"}),
            *({"rms_norm_eps": 0.1}, {"config": transformers.AutoConfig.from_pretrained(folder, rms_norm_eps=0.2)}),
            *(four_bits("nf4"), four_bits("fp4")),
        ]

    assert all(loads(AutoModelForCausalLM, folder, **each) for each in settings())
    assert loads(AutoModel, folder)
    assert not any(loads(AutoModelForCausalLM, folder, **each) for each in settings())


def test_the_same_setting_in_other_words_is_shared(folder, monkeypatch):
    assert loads(AutoModelForCausalLM, folder, dtype=torch.float16)
    monkeypatch.chdir(folder.parent)
    for options in {"torch_dtype": "float16"}, {"dtype": "float16", "device_map": "auto", "local_files_only": True}:
        model = from_pretrained(AutoModelForCausalLM, "./a model/", **options)
        assert not bundle_of(model).created and model.name_or_path == model.config.name_or_path == "./a model/"


def test_another_uid_of_the_tenant_shares_with_the_trust_that_the_error_names(folder, tmp_path, monkeypatch):
    (tmp_path / "conf").write_text("[tenant vision]\n")
    with gpupool.local_daemon(config=tmp_path / "conf") as daemon:
        pool = gpupool.connect(f"{os.path.dirname(daemon.socket)}/vision/gpupool.sock")
        assert loads(AutoModelForCausalLM, folder, pool=pool)
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        with pytest.raises(gpupool.DeniedError, match="trust='vision'"):
            loads(AutoModelForCausalLM, folder, pool=pool)
        assert not loads(AutoModelForCausalLM, folder, pool=pool, trust="vision")


def test_changed_files_or_libraries_replace_the_bundle(pool, folder, monkeypatch):
    old = from_pretrained(AutoModelForCausalLM, folder)
    save(folder, 2)
    assert is_as_plain(from_pretrained(AutoModelForCausalLM, folder), folder) and bundle_of(old).wait_newer(0)
    monkeypatch.setattr(gpupool.transformers.transformers, "__version__", "99.0")
    assert loads(AutoModelForCausalLM, folder)
    assert [info.version for info in pool.bundles() if info.current] == [3]


def test_logs_checkpoints_and_a_stale_index_beside_the_model_do_not_matter(folder):
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"w": "gone.safetensors"}}')
    assert loads(AutoModelForCausalLM, folder)
    (folder / "server.log").write_text("started")
    save(folder / "checkpoint-500", 2)
    assert not loads(AutoModelForCausalLM, folder)
    assert loads(AutoModelForCausalLM, folder, subfolder="checkpoint-500")


def test_a_repository_is_known_by_its_commit(tmp_path):
    repository = tmp_path / "models--org--name"
    (repository / "refs").mkdir(parents=True)
    options = {"cache_dir": tmp_path, "local_files_only": True}
    for seed in 1, 2:
        commit = str(seed) * 40
        save(repository / "snapshots" / commit, seed)
        (repository / "refs/main").write_text(commit)
        model = from_pretrained(AutoModelForCausalLM, "org/name", **options)
        assert is_as_plain(model, repository / "snapshots" / commit)
        assert not loads(AutoModelForCausalLM, "org/name", **options)
    first = from_pretrained(AutoModelForCausalLM, "org/name", revision="1" * 40, **options)
    assert is_as_plain(first, repository / "snapshots" / ("1" * 40)) and bundle_of(model).is_current


def with_lora(model):
    import peft

    torch.manual_seed(3)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))


def test_an_adapter_follows_its_base_model(folder, tmp_path):
    with_lora(AutoModelForCausalLM.from_pretrained(folder)).save_pretrained(tmp_path / "adapter")
    for seed in 1, 2:
        save(folder, seed)
        assert is_as_plain(from_pretrained(AutoModelForCausalLM, tmp_path / "adapter"), tmp_path / "adapter")


def test_merging_a_lora_changes_only_that_model(folder):
    merged = with_lora(from_pretrained(AutoModelForCausalLM, folder)).merge_and_unload()
    expected = with_lora(AutoModelForCausalLM.from_pretrained(folder)).merge_and_unload()
    assert merged(TOKENS).logits.equal(expected(TOKENS).logits)
    assert unshared(merged) == ["model.layers.0.self_attn.q_proj.weight"]
    assert is_as_plain(from_pretrained(AutoModelForCausalLM, folder), folder)


def test_a_shared_model_trains_and_saves(folder, tmp_path):
    def after_a_step(model):
        model(TOKENS, labels=TOKENS).loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        return model

    after_a_step(from_pretrained(AutoModelForCausalLM, folder)).save_pretrained(tmp_path / "trained")
    assert is_as_plain(after_a_step(AutoModelForCausalLM.from_pretrained(folder)), tmp_path / "trained")


def with_own_code(socket, folder, modules):
    transformers.dynamic_module_utils.HF_MODULES_CACHE = modules
    model = from_pretrained(AutoModelForCausalLM, folder, pool=gpupool.connect(socket), trust_remote_code=True)
    hidden = model(TOKENS, output_hidden_states=True).hidden_states
    return type(model).__name__, len(hidden), is_shared(model), bundle_of(model).created


def test_a_model_with_code_of_its_own(daemon, folder, tmp_path):
    (folder / "own.py").write_text("import transformers\nclass Own(transformers.LlamaForCausalLM): pass\n")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoModelForCausalLM": "own.Own"}}))
    for created in True, False:
        arguments = daemon.socket, folder, str(tmp_path / "modules")
        assert in_a_new_worker(with_own_code, *arguments) == ("Own", 2, True, created)


def with_a_kernel(socket, folder, kernel):
    import kernels

    def load():
        model = AutoModelForCausalLM.from_pretrained(folder)
        with kernels.use_kernel_mapping({"RMSNorm": {"cpu": kernels.LocalLayerRepository(kernel, layer_name="Norm")}}):
            return kernels.kernelize(model, mode=kernels.Mode.INFERENCE, device="cpu")

    model = gpupool.torch.shared("m", load, pool=gpupool.connect(socket))
    return model.model.norm(torch.ones(1)).item(), bundle_of(model).created


def test_layers_from_a_kernel_repository(daemon, folder, tmp_path):
    """On a GPU, Transformers puts such layers into its models by default."""
    build = tmp_path / "kernel/build/torch-cpu"
    build.mkdir(parents=True)
    about = {"name": "norm", "id": "_norm_cpu_1", "version": 1, "license": "MIT", "python-depends": []}
    (build / "metadata.json").write_text(json.dumps(about | {"backend": {"type": "cpu"}}))
    (build / "__init__.py").write_text("from . import layers\n")
    (build / "layers.py").write_text(
        "import torch\nclass Norm(torch.nn.Module):\n  def forward(self, x): return x * 7\n"
    )
    results = [in_a_new_worker(with_a_kernel, daemon.socket, folder, tmp_path / "kernel") for _ in range(2)]
    assert results == [(7, True), (7, False)]


def as_received(model):
    return is_shared(model), bundle_of(model).is_current, model(TOKENS).logits.tolist()


def test_a_model_that_is_given_to_a_worker_stays_shared(folder):
    model = from_pretrained(AutoModelForCausalLM, folder)
    assert in_a_new_worker(as_received, model) == (True, True, model(TOKENS).logits.tolist())


def test_loading_info_comes_too(folder):
    _, info = from_pretrained(AutoModel, folder, output_loading_info=True)
    assert list(info["unexpected_keys"]) == ["lm_head.weight"]


def test_mistakes_are_named(folder, pool):
    with pytest.raises(TypeError, match="the first argument is a class"):
        from_pretrained(str(folder), AutoModel)
    with pytest.raises(OSError, match=r"org/absent|cached files"):
        from_pretrained(AutoModel, "org/absent", local_files_only=True)
    for options, cause in [
        ({"device_map": {"model": "cpu", "lm_head": "disk"}}, "on one device"),
        ({"state_dict": {}}, "has no files"),
        ({"hook": lambda: None}, "hook has a function in it"),
    ]:
        with pytest.raises(gpupool.InvalidError, match=cause):
            from_pretrained(AutoModelForCausalLM, folder, **options)
    assert pool.bundles() == []


def test_the_benchmark_runs():
    command = [sys.executable, ROOT / "tests/python/bench_models.py", "--quick"]
    assert subprocess.run(command, check=True, capture_output=True, text=True).stdout.count("times faster") == 2


def test_a_sample_of_the_census():
    subprocess.run([sys.executable, ROOT / "tests/python/census.py", "--sample", "10"], check=True)
