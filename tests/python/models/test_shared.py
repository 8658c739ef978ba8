"""gpupool.torch.shared() gives back the whole object, or says which part it cannot."""

import collections
import dataclasses
import functools
import gc
import json
import multiprocessing
import os
import threading
import weakref

import gpupool
import numpy as np
import pytest
import torch
from gpupool.torch import bundle_of, is_shared, shared, unshared
from support import MIB, ctl, own_clients, run_python, wait_until
from torch import nn
from workers import in_a_new_worker, must_not_load

pytestmark = pytest.mark.usefixtures("daemon")


def twice(loader, **options):
    """As the worker that loads gets it, and as any other does."""
    return shared("m", loader, **options), shared("m", must_not_load, **options)


class Scaled(nn.Parameter):
    def __new__(cls, data, scale):
        made = super().__new__(cls, data / scale, requires_grad=False)
        made.scale = scale
        return made


@dataclasses.dataclass
class Settings:
    gain: float


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, 4), nn.Linear(4, 10)
        self.head.weight = self.embed.weight
        self.conv = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        self.packed = Scaled(torch.rand(4), torch.rand(4) + 1)
        self.packed.owner = self
        self.shift, self.row = torch.rand(4), self.embed.weight.detach()[3]
        self.register_buffer("phase", torch.rand(4), persistent=False)
        self.settings, self.lock = Settings(3.0), threading.Lock()
        self.activation = lambda x: torch.tanh(x) * self.settings.gain
        self.normed.register_forward_hook(lambda module, inputs, output: output + 1)

    def forward(self, tokens):
        x = self.normed(self.embed(tokens)) + self.shift + self.row + self.phase + self.packed * self.packed.scale
        return self.head(self.activation(x)).sum() + self.conv(x.expand(2, -1, -1)).sum()


def awkward():
    torch.manual_seed(1)
    return Awkward()


def check_awkward(socket):
    model = shared("m", must_not_load, pool=gpupool.connect(socket))
    assert is_shared(model) and not bundle_of(model).created
    assert (type(model), type(model.packed), model.settings, model.training) == (Awkward, Scaled, Settings(3.0), True)
    assert model.head.weight is model.embed.weight and model.packed.owner is model
    assert model.embed.weight.requires_grad and not model.packed.requires_grad
    assert model.conv.weight.is_contiguous(memory_format=torch.channels_last)
    assert model.row.data_ptr() == model.embed.weight[3].data_ptr()
    for _ in range(3):  # none of them may take the place of the hook that came with the model
        model.normed.register_forward_hook(lambda module, inputs, output: None)
    return model(torch.arange(5)).item()


def test_another_worker_gets_the_whole_object(daemon):
    first = shared("m", awkward)
    assert bundle_of(first).created and is_shared(first)
    assert in_a_new_worker(check_awkward, daemon.socket) == first(torch.arange(5)) == awkward()(torch.arange(5))
    assert b"embed.weight" in ctl("ls", "m")


def test_one_of_many_workers_loads(daemon):
    fork = multiprocessing.get_context("fork")
    start, results = fork.Barrier(4), fork.SimpleQueue()

    def work():
        start.wait()
        results.put(int(shared("m", lambda: torch.tensor(os.getpid()))) == os.getpid())

    workers = [fork.Process(target=work) for _ in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
        assert worker.exitcode == 0
    assert sorted(results.get() for _ in workers) == [False, False, False, True]


def test_tensors_of_every_layout():
    def load():
        base, numbers = torch.arange(12.0).view(3, 4), torch.tensor([1 + 2j, 3 - 1j])
        return {
            "views": [base, base.T, base[1:, ::2], base[:1].expand(5, 4), base.view(torch.int16)[:, 1], base[:0]],
            "lazy": [numbers.conj(), numbers.conj().imag, torch.tensor(7), torch.ones(4).to(torch.float8_e5m2)],
            "sparse": [base.to_sparse(), base.to_sparse_csr(), nn.Parameter(base.to_sparse())],
            "quantised": [torch.quantize_per_tensor(base, 0.5, 3, torch.quint8)],
        }

    for restored in twice(load):
        assert is_shared(restored)
        for kind, tensors in load().items():
            assert list(map(repr, restored[kind])) == list(map(repr, tensors))
        assert [each.stride() for each in restored["views"]] == [each.stride() for each in load()["views"]]
        restored["views"][0][1, 0] = -1
        assert restored["views"][1][0, 1] == restored["views"][2][0, 0] == -1


def test_only_the_part_of_a_storage_that_is_used_is_stored():
    def load():
        whole = torch.arange(4 * MIB, dtype=torch.int32)
        return whole[3:10], whole[-5:]

    head, tail = shared("m", load)
    assert (head.tolist(), tail.tolist()) == tuple(each.tolist() for each in load())
    assert bundle_of(head).nbytes < 1024 and head.data_ptr() % 64 == 12


def test_numpy_arrays_are_shared_and_still_overlap_with_tensors():
    def load():
        array = np.arange(MIB, dtype="f4")
        frozen = np.arange(3)
        frozen.flags.writeable = False
        return array, torch.from_numpy(array)[5:], frozen, np.arange(6).reshape(2, 3).T, np.array([{}, None])

    for array, tensor, frozen, transposed, objects in twice(load):
        array[5] = -1
        assert tensor[:2].tolist() == [-1, 6] and bundle_of(tensor).nbytes < 5 * MIB
        assert (frozen.tolist(), frozen.flags.writeable) == ([0, 1, 2], False)
        assert (transposed.tolist(), objects.tolist()) == ([[0, 3], [1, 4], [2, 5]], [{}, None])


def test_local_classes_closures_caches_and_weak_references():
    def load():
        count = 0

        class Local(nn.Linear):
            def forward(self, x):
                return super().forward(x) * 0 + count

        def advance():
            nonlocal count
            count += 1

        layer = Local(1, 1)
        layer.weight.grad = torch.ones(1, 1)
        layer.bias.register_hook(lambda gradient: gradient + 5)
        return layer, advance, functools.lru_cache(lambda x: 2 * x), weakref.ref(layer)

    layer, advance, doubled, reference = shared("m", load)
    advance()
    layer(torch.ones(1)).backward()
    assert (layer(torch.ones(1)), doubled(4), reference()) == (1, 8, layer)
    assert (layer.weight.grad, layer.bias.grad) == (1, 5)


def test_a_write_changes_only_the_model_that_it_is_made_to():
    def load():
        return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64))

    trained, other = twice(load)
    before = {name: tensor.clone() for name, tensor in other.state_dict().items()}
    trained(torch.rand(8, 64))
    assert unshared(trained) == ["1.running_mean", "1.running_var", "1.num_batches_tracked"]
    trained[0].weight.data += 1
    assert "0.weight" in unshared(trained) and is_shared(trained, private=["0.w*", "1.*"])
    for model in other, shared("m", must_not_load):
        assert is_shared(model) and all(tensor.equal(before[name]) for name, tensor in model.state_dict().items())


def test_private_tensors_are_copies_that_keep_their_ties():
    shared("m", awkward)
    model = shared("m", must_not_load, private="head.weight")
    assert unshared(model) == ["embed.weight", "head.weight"]
    assert model.row.data_ptr() == model.embed.weight[3].data_ptr()
    assert model(torch.arange(5)) == awkward()(torch.arange(5))
    assert shared("m", must_not_load, private="phase").phase.resize_(100).shape == (100,)
    with pytest.raises(gpupool.InvalidError, match="matches no tensor"):
        shared("m", must_not_load, private="lora*")


def test_weights_that_each_process_packs_are_exact_and_reported():
    def load():
        torch.manual_seed(1)
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(8, 8)))

    for model in twice(load):
        assert model(torch.ones(1, 8)).equal(load()(torch.ones(1, 8)))
        assert unshared(model) == ["0._packed_params._packed_params"]


def test_what_goes_to_a_gpu(fake, pool):
    """PyTorch cannot run on the fake driver. The bytes take the way that they do when a model does not fit twice."""
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.BatchNorm1d(4).eval())
    model.cache, model.view = torch.rand(4), model[0].weight.detach()[1:]
    snapshot = gpupool.torch._snapshot.Snapshot(model, -1)
    snapshot.move_to_host()
    with pool._open_or_draft("m", 0, {"device": "cuda:0"}) as draft:
        snapshot.fill(draft)
        bundle = draft.commit()
    assert all(bundle[name].read() == tensor.numpy().tobytes() for name, tensor in model.state_dict().items())
    names = json.loads(bundle.metadata["gpupool.snapshot"])["names"]
    copied = gpupool.torch._snapshot._blocks_to_copy(gpupool.torch._slots.slots(model), names, 0)
    expected = ["1.num_batches_tracked", "1.running_mean", "1.running_var", "cache"]
    assert sorted(list(bundle)[index] for index in copied) == expected


def test_what_the_loader_returns_is_moved_whole():
    """The meta device stands for a GPU."""
    state = awkward().state_dict()
    given = collections.defaultdict(
        list, state=state, counts=collections.Counter("aaa"), both=(layer := nn.ReLU(), layer)
    )
    moved = gpupool.torch._shared._moved(given, torch.device("meta"), {})
    assert (moved["absent"], moved["counts"], moved["state"]._metadata) == ([], {"a": 3}, state._metadata)
    assert moved["state"]["head.weight"] is moved["state"]["embed.weight"] and moved["state"]["head.weight"].is_meta
    assert not state["head.weight"].is_meta


UNSET = object()


class WithSentinels(nn.Linear):
    DEFAULT = object()

    def __init__(self):
        super().__init__(2, 2)
        self.choices = UNSET, self.DEFAULT, dataclasses.MISSING
        self.transposed = self.weight.T


def test_sentinels_keep_their_identity_and_views_pass_on_gradients():
    for model in twice(WithSentinels):
        assert model.choices == (UNSET, WithSentinels.DEFAULT, dataclasses.MISSING)
        model.transposed[0].sum().backward()
        assert model.weight.grad.tolist() == [[1, 0], [1, 0]]


def traced():
    model = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2)))
    model.register_forward_hook(lambda module, inputs, output: output * 2)
    return model.eval()


def statically_quantised(convert=True):
    quantisation = torch.ao.quantization
    model = nn.Sequential(quantisation.QuantStub(), nn.Conv2d(2, 2, 1), quantisation.DeQuantStub())
    model.qconfig = quantisation.get_default_qat_qconfig()
    model = quantisation.prepare_qat(model)
    if convert:
        model(torch.rand(1, 2, 2, 2))
    return quantisation.convert(model.eval()) if convert else model


@pytest.mark.parametrize("build", [traced, statically_quantised, functools.partial(statically_quantised, False)])
@pytest.mark.filterwarnings("ignore")
def test_modules_that_pickle_or_resize_in_their_own_way(build):
    def load():
        torch.manual_seed(1)
        return build()

    inputs = torch.linspace(0, 1, 8).view(1, 2, 2, 2)
    for model in twice(load):
        assert model(inputs).equal(load()(inputs)) and model.training == load().training


def test_a_module_that_comes_back_as_another_class_is_refused(pool):
    from torchvision.models.feature_extraction import create_feature_extractor

    with pytest.raises(gpupool.InvalidError, match="the model cannot be shared: pickling changes its class"):
        shared("m", lambda: create_feature_extractor(nn.Sequential(nn.Linear(2, 2)), ["0"]))
    assert not any(info.current for info in pool.bundles())


def test_a_loader_that_changes_a_class_is_run_in_each_worker(monkeypatch):
    def load():
        monkeypatch.setattr(WithSentinels, "forward", lambda self: 7)
        return WithSentinels()

    shared("m", load)
    monkeypatch.delattr(WithSentinels, "forward")
    assert shared("m", load)() == 7


def test_models_share_one_connection_for_as_long_as_they_live():
    models = [shared(name, lambda: nn.Linear(1, 1)) for name in "abca"]
    assert len(own_clients()) == 1
    models.clear()
    gc.collect()
    wait_until(lambda: not own_clients())


def with_part(part):
    model = nn.Sequential(nn.Linear(1, 1))
    model[0].part = part
    return model


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


class Unrestorable:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (lambda: nn.Parameter(torch.ones(1, device="meta")), "0.part cannot be shared.*meta device"),
        (freed, "0.part .* cannot be shared"),
        (lambda: (each for each in ()), "0.part .*generator.* cannot be shared"),
        (lambda: torch.jit.trace(nn.ReLU(), torch.ones(1)), "0.part .* cannot be shared: TorchScript"),
        (lambda: "x" * (91 * MIB), "the limit is 90 MiB"),
        (Unrestorable, "cannot be unpickled.*not a number"),
    ],
)
def test_what_cannot_be_shared_is_named_and_leaves_nothing(pool, part, cause):
    with pytest.raises(gpupool.Error, match=cause) as kept:
        shared("m", lambda: with_part(part()))
    assert shared("m", lambda: 5, timeout=5) == 5 and kept.tb
    assert [info.current for info in pool.bundles()].count(True) == 1


def test_a_changed_source_key_loads_again_and_the_old_version_goes_with_its_model(pool):
    old = shared("m", lambda: nn.Linear(1, 1), source_key="a")
    new = shared("m", lambda: nn.Linear(2, 2), source_key="b")
    assert bundle_of(old).wait_newer(0) and bundle_of(new).is_current and new.in_features == 2
    del old
    gc.collect()
    wait_until(lambda: [info.version for info in pool.bundles()] == [2])


def test_a_changed_constructor_loads_again_and_a_changed_method_does_not():
    script = """
        import logging, torch
        logging.disable()
        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("gain", torch.tensor(self.initial()))
            def initial(self):
                return {gain}
            def forward(self):
                return int(self.gain) + {more}
        model = gpupool.torch.shared("m", Model)
        print(type(model) is Model, model(), gpupool.torch.bundle_of(model).created)
        """
    runs = [run_python(script.format(gain=gain, more=more)) for gain, more in [(1, 0), (1, 10), (2, 10)]]
    assert runs == ["True 1 True", "True 11 False", "True 12 True"]
    assert shared("m", lambda: "this process has no such class") == "this process has no such class"


def from_the_hub(socket, folder):
    model = shared("m", lambda: torch.hub.load(folder, "small", source="local"), pool=gpupool.connect(socket))
    return model(torch.ones(1)).item(), bundle_of(model).created


def test_code_that_only_the_loader_puts_on_the_path(daemon, tmp_path):
    (tmp_path / "hubconf.py").write_text("from hub_layers import Small as small\n")
    (tmp_path / "hub_layers.py").write_text(
        "import torch\nclass Small(torch.nn.PReLU):\n    def forward(self, x): return x * self.weight\n"
    )
    results = [in_a_new_worker(from_the_hub, daemon.socket, str(tmp_path)) for _ in range(2)]
    assert results == [(0.25, True), (0.25, False)]


def test_another_version_of_a_library_loads_again(monkeypatch, caplog):
    shared("m", lambda: nn.Linear(1, 1))
    monkeypatch.setattr(torch, "__version__", "99.0")
    assert shared("m", lambda: nn.Linear(2, 2)).in_features == 2
    assert "Linear had other code" in caplog.text


def test_bundles_of_the_other_kind_are_refused_and_kept(pool):
    pool.publish("tensors", nn.Linear(1, 1))
    shared("object", lambda: nn.Linear(1, 1))
    with pytest.raises(gpupool.ExistsError, match="Use attach"):
        shared("tensors", must_not_load)
    with pytest.raises(gpupool.InvalidError, match=r"shared\(\) gives it back"):
        gpupool.torch.attach(nn.Linear(1, 1), pool.open_bundle("object"))
    assert [info.version for info in pool.bundles()] == [1, 1]


class Marker:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.makedirs, (self.path, 0o777, True)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be two users")
def test_another_users_pickle_needs_trust(daemon, tmp_path):
    os.chmod(os.path.dirname(daemon.socket), 0o755)
    os.chmod(daemon.socket, 0o666)
    marker = f"{os.path.dirname(daemon.socket)}/drop/marker"
    os.mkdir(os.path.dirname(marker))
    os.chmod(os.path.dirname(marker), 0o777)
    shared("warm-up", lambda: nn.Linear(1, 1))  # the other user may be unable to read what is not imported yet

    def publish():
        os.setuid(4321)
        shared("m", lambda: Marker(marker), mode=0o644)

    other = multiprocessing.get_context("fork").Process(target=publish)
    other.start()
    other.join()
    os.rmdir(marker)
    for trust in False, "root", [1, 2]:
        with pytest.raises(gpupool.DeniedError, match="trust=4321"):
            shared("~4321/m", must_not_load, trust=trust)
        assert not os.path.exists(marker)
    for trust in 4321, ["root", 4321], True:
        shared("~4321/m", must_not_load, trust=trust)
        os.rmdir(marker)


def test_another_tenants_pickle_needs_trust_though_the_uid_is_the_same(tmp_path):
    marker = str(tmp_path / "marker")
    (tmp_path / "conf").write_text("[tenant vision]\n[tenant speech]\n")
    with gpupool.local_daemon(config=tmp_path / "conf") as daemon:
        folder = os.path.dirname(daemon.socket)
        vision, speech = (gpupool.connect(f"{folder}/{name}/gpupool.sock") for name in ("vision", "speech"))
        machine = gpupool.connect(daemon.socket)
        assert (speech.tenant_name(vision.tenant), machine.tenant_name(machine.tenant)) == ("vision", None)

        for owner, trusted, readers in (vision, "vision", [speech, machine]), (machine, os.geteuid(), [speech]):
            shared("m", lambda: Marker(marker), mode=0o644, pool=owner)
            os.rmdir(marker)
            for reader in readers:
                for trust in {False, "vision", "speech", os.geteuid()} - {trusted}:
                    with pytest.raises(gpupool.DeniedError, match=f"trust={trusted!r}"):
                        shared(f"~{trusted}/m", must_not_load, trust=trust, pool=reader)
                assert not os.path.exists(marker)
                shared(f"~{trusted}/m", must_not_load, trust=["unknown", trusted], pool=reader)
                os.rmdir(marker)


def test_the_worker_that_loads_keeps_no_copy_of_its_own():
    def load():
        model = nn.Linear(1, 1)
        model.cycle = [model]
        loaded.append(weakref.ref(model.weight))
        return model

    loaded = []
    assert is_shared(shared("m", load)) and loaded[0]() is None


def test_mistakes_are_named(monkeypatch, tmp_path):
    with pytest.raises(TypeError, match="the loader must be a function"):
        shared("m", nn.Linear(1, 1))
    with pytest.raises(TypeError, match="no option 'devise'"):
        shared("m", must_not_load, devise="cuda")
    with pytest.raises(gpupool.NoDeviceError, match="PyTorch cannot use cuda:0"):
        shared("m", must_not_load, device="cuda:0")
    with pytest.raises(gpupool.InvalidError, match="returned None"):
        shared("m", lambda: None)
    for no_model in "gpt2", nn.Linear(1, 1).forward, nn.Linear(1, 1).parameters():
        with pytest.raises(TypeError, match="no tensors to be seen"):
            is_shared(no_model)
    with pytest.raises(gpupool.NotFoundError, match="no tensor of this Linear"):
        bundle_of(nn.Linear(1, 1))
    monkeypatch.setenv("GPUPOOL_SOCKET", str(tmp_path / "nothing"))
    with pytest.raises(gpupool.NoDaemonError, match=r"gpupoold --socket.*local_daemon"):
        shared("m", must_not_load)
