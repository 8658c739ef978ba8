"""Models that take turns: on the host, and with their weights on a fake GPU that has room for two."""

import asyncio
import copy
import gc
import multiprocessing
import pickle
import types
import weakref
from multiprocessing.reduction import ForkingPickler

import bench_resident
import fake_torch_gpu
import gpupool
import pytest
import torch
import transformers
from fake_torch_gpu import Kernels
from gpupool import _sources
from gpupool.torch import _memory, _reading, _slots, _staging
from support import TURN_SIZE, wait_until
from test_gpu_waits import interrupted
from torch.utils._python_dispatch import _disable_current_modes
from workers import must_not_load

GPU = torch.device("cuda:0")
INPUTS = torch.linspace(-1, 1, 2 * 768).reshape(2, 768)


class Net(torch.nn.Module):
    """Its bundle takes TURN_SIZE."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.norm, self.tied = (
            torch.nn.Linear(768, 768),
            torch.nn.BatchNorm1d(768),
            torch.nn.Linear(768, 768),
        )
        self.tied.weight = self.first.weight
        self.register_buffer("table", torch.rand(768), persistent=False)
        self.on_host = torch.tensor(3.0)
        self.eval()

    def forward(self, inputs):
        return self.tied(self.norm(self.first(inputs))) * self.table * self.on_host


class Summed(Net):
    def __setstate__(self, state):
        super().__setstate__(state)
        self.total = self.first.weight.T[::2].to(torch.float64).sum()


def share(pool, name, loader=None, **options):
    return gpupool.torch.shared(
        name, loader or (lambda: Net(ord(name))), pool=pool, device=GPU, spillable=True, **options
    )


def is_asleep(model):
    return gpupool.torch.bundle_of(model).is_asleep


@pytest.fixture
def gpu_pool(small_gpu, fake, monkeypatch):
    fake_torch_gpu.install(monkeypatch)
    with Kernels(fake):
        yield small_gpu()


@pytest.fixture
def in_the_way(gpu_pool):
    return gpu_pool.publish("in the way", {"x": bytes(2 * TURN_SIZE)}, device=GPU, spillable=True)


# ---- On the host ----


def test_on_the_host_it_does_nothing_for_whatever_holds_a_model(pool):
    model = gpupool.torch.shared("a", Net, spillable=True)
    holders = [model, (model, "text"), {"a": [model]}, types.SimpleNamespace(model=model), model.first.weight]

    async def use_async():
        async with gpupool.torch.resident(*holders, gpupool.torch.bundle_of(model), timeout=0):
            return model(INPUTS)

    def use():
        gpupool.torch.sleep(*holders)
        with gpupool.torch.resident(*holders):
            assert gpupool.torch.is_shared(model) and not is_asleep(model)

    use()
    assert asyncio.run(use_async()).equal(Net()(INPUTS)) and not model._forward_pre_hooks
    child = multiprocessing.get_context("fork").Process(target=use)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_what_is_in_no_bundle_is_refused_until_it_is(pool):
    model = torch.nn.Linear(2, 2)
    for stranger in model, "text", (), None:
        with pytest.raises(gpupool.NotFoundError, match="no tensor of this"), gpupool.torch.resident(stranger):
            pass
    with pytest.raises(TypeError, match="one or more"):
        gpupool.torch.resident()
    gpupool.torch.attach_or_load(pool, "a", model, lambda: torch.nn.Linear(2, 2))
    with gpupool.torch.resident(model):
        model.double()
    with pytest.raises(gpupool.NotFoundError, match=r"half\(\) copy"):
        gpupool.torch.sleep(model)


# ---- Signals ----


def test_a_signal_ends_the_wait_before_a_kernel_of_pytorchs_is_queued(gpu_pool, fake, monkeypatch):
    bundle = gpu_pool.publish("a", {"x": torch.ones(2, dtype=torch.complex64)}, device=GPU)
    lazy, buffer, queued = bundle["x"].torch().conj(), gpu_pool.empty((2, 2), "float32", device=GPU), []
    busy_stream = types.SimpleNamespace(query=lambda: False, synchronize=lambda: queued.append("wait"))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: busy_stream)
    monkeypatch.setattr(_sources._TorchSource, "copy_on_gpu", lambda *_: queued.append("copy") or True)
    with interrupted(fake):
        gpu_pool.array(lazy)
    with interrupted(fake):
        buffer.write(torch.ones(2, 2).T)
    with interrupted(fake), _reading.readable(bundle):
        queued.append("set-up")
    assert not queued


# ---- The loader's copy ----


class Particular(Net):
    def to(self, device):
        super().to(device=device)
        self.place, self.doubled = self.first.weight.device, self.table * 2
        self.made, self.back = torch.ones(2, device=device), self.table.cpu()
        self.narrow = self.first.weight.detach()[:, :2].cpu().to(device, torch.float16)
        self.beside, self.cast = torch.ones(2).to(self.table), torch.ones(2).type_as(self.table)
        return self


def test_staging_finds_what_to_would_move_and_copies_none_of_it():
    model, plain = Particular(), Net()
    model.old_view, address = model.first.bias.detach()[:4], model.first.weight.data_ptr()
    with _staging.Staging(GPU) as staging:
        model.to(GPU)
    left = {slot.name for slot in _slots.slots(model) if slot.tensor.untyped_storage()._cdata not in staging.storages}
    assert left == {"on_host", "back", "old_view"}
    assert model.place == GPU and model.tied.weight is model.first.weight and model.first.weight.data_ptr() == address
    assert model(INPUTS).equal(plain(INPUTS)) and model.narrow.equal(plain.first.weight[:, :2].half())
    assert _staging.is_possible(model)
    assert not _staging.is_possible(torch.nn.LSTM(2, 2)) and not _staging.is_possible([torch.eye(2).to_sparse()])


def test_staged_weights_are_aligned_as_on_a_gpu(gpu_pool):
    whole = torch.arange(100.0)
    tensors = share(gpu_pool, "a", lambda: [whole[1:50], whole[3:], whole[7::2]])
    assert [each.data_ptr() % 256 for each in tensors] == [0, 0, 0]


# ---- On the fake GPU ----


def test_three_models_take_turns(gpu_pool):
    models = {name: share(gpu_pool, name) for name in "abc"}
    assert [is_asleep(each) for each in models.values()] == [False, False, True]
    assert all(gpupool.torch.is_shared(each) and each.on_host == 3 for each in models.values())
    gpupool.torch.sleep(models)
    for name in "cabca":
        expected = Net(ord(name))(INPUTS)
        with gpupool.torch.resident(models[name]):
            assert models[name](INPUTS).equal(expected)
    assert all(map(is_asleep, models.values())) and all(info.switches for info in gpu_pool.bundles())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_sleeping_model_gets_its_copies_from_host_memory(gpu_pool, in_the_way, mode):
    plain = Summed()
    for loader in Summed, must_not_load:
        with mode():
            model = share(gpu_pool, "a", loader, private="norm.*")
        assert is_asleep(model) and gpupool.torch.unshared(model) == [
            f"norm.{name}" for name in plain.norm.state_dict()
        ]
        assert model.norm.running_var.equal(plain.norm.running_var)
        assert model.total == plain.first.weight.T[::2].double().sum()
    wait_until(lambda: [each.state for each in gpu_pool.bundles("a")[0].holders] == ["asleep"])


def test_a_model_is_attached_asleep(gpu_pool, in_the_way, monkeypatch):
    monkeypatch.setattr(_memory, "torch_device", lambda _: torch.device("cpu"))

    def build():
        model = Net()
        torch.nn.utils.spectral_norm(model.tied)
        return model.eval()

    plain = build()
    with torch.device("meta"):
        model = build()
    options = {"device": GPU, "spillable": True, "private": "first.bias"}
    bundle = gpupool.torch.attach_or_load(gpu_pool, "a", model, lambda: plain, **options)
    assert bundle.is_asleep and model.first.bias.equal(plain.first.bias)
    assert gpupool.torch.state_dict(bundle, private="tied.bias")["tied.bias"].equal(plain.tied.bias)
    with pytest.raises(gpupool.AsleepError):
        model(INPUTS)
    in_the_way.sleep()
    with gpupool.torch.resident(model):
        assert model(INPUTS).equal(plain(INPUTS))


def test_from_pretrained_needs_no_room(gpu_pool, in_the_way, tmp_path):
    config = transformers.T5Config(vocab_size=64, d_model=32, d_ff=64, num_layers=2, decoder_start_token_id=0)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "t5")
    kind, tokens = transformers.AutoModelForSeq2SeqLM, torch.arange(2, 10)[None]
    expected = kind.from_pretrained(tmp_path / "t5").generate(
        tokens, max_new_tokens=4, output_logits=True, return_dict_in_generate=True
    )
    models = [
        gpupool.transformers.from_pretrained(kind, tmp_path / "t5", device_map="cuda:0", pool=gpu_pool, spillable=True)
        for _ in range(2)
    ]
    assert all(is_asleep(each) and gpupool.torch.is_shared(each) for each in models)
    in_the_way.sleep()
    for model in models:
        with pytest.raises(gpupool.AsleepError, match="resident"):
            model.generate(tokens, max_new_tokens=4)
        with gpupool.torch.resident(model):
            output = model.generate(tokens, max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
        assert torch.stack(output.logits).equal(torch.stack(expected.logits))


def test_only_a_quantised_model_is_loaded_onto_the_gpu(tmp_path):
    is_quantised, config = gpupool.transformers._is_quantised, transformers.GPT2Config()
    config.save_pretrained(tmp_path / "plain")
    config.quantization_config = {"quant_method": "bitsandbytes"}
    config.save_pretrained(tmp_path / "packed")
    for base in "plain", "packed":
        (adapter := tmp_path / f"adapter of {base}").mkdir()
        (adapter / "adapter_config.json").write_text(f'{{"base_model_name_or_path": "{tmp_path / base}"}}')
        assert is_quantised(str(tmp_path / base), {}) == is_quantised(str(adapter), {}) == (base == "packed")
    for arguments in {"config": config}, {"config": tmp_path / "packed/config.json"}, {"quantization_config": object()}:
        assert is_quantised(str(tmp_path / "plain"), arguments)


def test_a_block_notices_parts_from_other_bundles(gpu_pool):
    ours, theirs = share(gpu_pool, "a"), share(gpu_pool, "b")
    pipeline = type("Pipeline", (), {})()
    pipeline.parts = {"model": ours}
    gpupool.torch.sleep(ours, theirs)
    block = gpupool.torch.resident(pipeline)

    def awake():
        with block:
            return [holder.state == "awake" for info in gpu_pool.bundles() for holder in info.holders]

    for holder, key, value in (
        (ours._modules, "norm", theirs.norm),
        (ours.first._parameters, "bias", theirs.first.bias),
        (pipeline.parts, "model", torch.nn.Sequential(ours, theirs)),
    ):
        assert awake() == [True, False]
        before, holder[key] = holder[key], value
        assert awake() == [True, True]
        holder[key] = before
    assert awake() == [True, False]
    ours.first.bias.data = theirs.first.bias.data
    assert awake() == [True, True]


def test_a_block_takes_a_model_with_lazy_scripted_and_absent_parts(gpu_pool):
    ours, theirs, scripted = share(gpu_pool, "a"), share(gpu_pool, "b"), torch.jit.script(torch.nn.Linear(2, 2))
    model = torch.nn.Sequential(ours, torch.nn.LazyLinear(2), scripted)
    model.add_module("absent", None)
    gpupool.torch.sleep(model, theirs)
    with gpupool.torch.resident(model):
        assert not is_asleep(ours) and is_asleep(theirs)
    scripted.bias = theirs.first.bias
    with gpupool.torch.resident(model):
        assert not is_asleep(theirs)
    model.append(model)
    with pytest.raises(RecursionError):
        gpupool.torch.sleep(model)


def test_the_hooks_follow_a_model_to_another_bundle(gpu_pool, monkeypatch):
    monkeypatch.setattr(_memory, "torch_device", lambda _: torch.device("cpu"))
    model = Net()
    for name in "ab":
        bundle = gpupool.torch.attach_or_load(gpu_pool, name, model, Net, device=GPU, spillable=True)
        gpupool.torch.sleep(model)
        with pytest.raises(gpupool.AsleepError, match="this Linear"):
            model.first(INPUTS)
        bundle.close()


def test_a_block_walks_a_model_once_and_does_not_keep_it(gpu_pool, monkeypatch):
    models = [share(gpu_pool, name) for name in "ab"]
    gpupool.torch.sleep(models)
    with monkeypatch.context() as patch:
        patch.setattr(_slots, "Walk", must_not_load)
        for each in models[0], models, models[1]:
            with gpupool.torch.resident(each):
                pass
    gone = weakref.ref(models[0])
    del models, each
    gc.collect()
    gpu_pool.trim()
    assert gone() is None
    wait_until(lambda: not any(info.holders for info in gpu_pool.bundles()))


def test_a_sleeping_model_is_refused_and_its_copies_are_not(gpu_pool):
    model = share(gpu_pool, "a")
    assert not model._forward_pre_hooks
    with gpupool.torch.resident(model):
        copied = copy.deepcopy(
            model,
            {id(each): torch.nn.Parameter(each.clone()) for each in model.parameters()}
            | {id(each): each.clone() for each in model.buffers()},
        )
    for use in (
        lambda: model(INPUTS),
        lambda: model.forward(INPUTS),
        lambda: gpu_pool.array(model.first.bias),
        lambda: gpu_pool.publish("copy", model),
        lambda: gpupool.torch.shared("wrapped", lambda: torch.nn.Sequential(model), pool=gpu_pool),
        lambda: ForkingPickler.dumps(model),
        lambda: multiprocessing.Queue().put([model.first.weight]),
    ):
        with pytest.raises(gpupool.AsleepError):
            use()
    expected = Net(ord("a"))(INPUTS)
    assert copied._forward_pre_hooks and pickle.loads(pickle.dumps(copied))(INPUTS).equal(expected)
    with _disable_current_modes():
        assert torch.compile(copied, backend="eager", fullgraph=True)(INPUTS).equal(expected)


def test_the_benchmark_runs(gpu_pool, fake, capsys):
    bench_resident.measure(gpu_pool, fake, 10)
    assert capsys.readouterr().out.count("times its floor") == 4
