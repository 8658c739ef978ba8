import concurrent.futures
import multiprocessing
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import gpupool
import pytest
import safetensors.torch
import torch
from support import PATIENCE_S, ROOT, ctl, is_all_returned, run_python, wait_until
from torch import nn

TYPES = [
    *("bool", "uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e5m2", "float8_e4m3fn", "float8_e8m0fnu", "float8_e4m3fnuz", "float8_e5m2fnuz", "float4_e2m1fn_x2"),
]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(1000, 8)
        self.mix = nn.Linear(8, 8)
        self.mix.weight = nn.Parameter(self.mix.weight.detach().T)
        self.norm = nn.BatchNorm1d(8)
        self.head = nn.Linear(8, 1000, bias=False)
        self.head.weight = self.embed.weight
        self.scale = nn.Parameter(torch.rand((), dtype=torch.bfloat16))
        self.register_buffer("phase", torch.rand(8), persistent=False)

    def forward(self, tokens):
        return self.head(self.norm(self.embed(tokens) + self.phase)) * self.scale


def on_meta():
    with torch.device("meta"):
        return Model()


@pytest.fixture
def original():
    torch.manual_seed(1)
    return Model().eval()


def test_every_type_goes_there_and_back(pool):
    tensors = {name: (torch.arange(64, dtype=torch.uint8) % 2).view(2, 32).view(getattr(torch, name)) for name in TYPES}
    bundle = pool.publish("b", tensors)
    for name, tensor in gpupool.torch.state_dict(bundle).items():
        assert (tensor.dtype, tensor.shape) == (tensors[name].dtype, tensors[name].shape)
        assert tensor.view(torch.uint8).equal(tensors[name].view(torch.uint8))
        assert gpupool._mappings.locate(-1, tensor.data_ptr()).bundle is bundle._bundle_handle
    for name in TYPES[:-1]:
        assert torch.from_dlpack(bundle[name]).dtype == tensors[name].dtype


def test_lazy_and_odd_tensors_are_stored_by_value(pool):
    base = torch.tensor([1 + 2j, 3 - 1j])
    tensors = {"base": base, "conj": base.conj(), "neg": base.conj().imag, "wide": base.expand(3, 2), "no": base[:0]}
    for name, tensor in gpupool.torch.state_dict(pool.publish("b", tensors)).items():
        assert tensor.tolist() == tensors[name].tolist()
    for tensor, cause in [(base.to("meta"), "meta device"), (base.to_sparse(), "to_dense")]:
        with pytest.raises(gpupool.InvalidError, match=f"'x' cannot be stored.*{cause}"):
            pool.publish("bad", {"x": tensor})


def test_a_model_on_meta_becomes_the_original(pool, original):
    model = on_meta()
    with pool.publish("b", original) as bundle:
        assert bundle.nbytes < 1.2 * original.embed.weight.nbytes
        gpupool.torch.attach(model, bundle)
        state = gpupool.torch.state_dict(bundle)
    pool.close()
    assert model.head.weight is model.embed.weight
    assert model(torch.arange(5)).equal(original(torch.arange(5)))
    assert list(state) == list(model.state_dict()) == list(original.state_dict())
    assert all(tensor.equal(original.state_dict()[name]) for name, tensor in state.items())
    assert state["head.weight"] is state["embed.weight"]
    assert not any(parameter.requires_grad for parameter in model.parameters())

    assert gpupool.torch.is_shared(model)
    assert not gpupool.torch.is_shared(original)
    model.mix.half()
    assert gpupool.torch.unshared(model) == ["mix.weight", "mix.bias"]


def test_a_prefix_picks_one_model_and_private_tensors_can_be_written(pool, original):
    state = original.state_dict(prefix="student.") | nn.Linear(1, 1).state_dict(prefix="teacher.")
    bundle, model = pool.publish("b", state), Model()
    assert list(gpupool.torch.state_dict(bundle, prefix="teacher.")) == ["weight", "bias"]
    gpupool.torch.attach(model, bundle, prefix="student.", private=["mix.w*", "head.*"])
    assert gpupool.torch.unshared(model) == ["embed.weight", "head.weight", "mix.weight"]
    assert gpupool.torch.is_shared(model, private=["mix.w*", "head.*"])
    assert model.head.weight is model.embed.weight and model.mix.weight.requires_grad

    model.mix.weight.data += 1
    copies = gpupool.torch.state_dict(bundle, prefix="student.", private="head.weight")
    copies["head.weight"].zero_()
    assert copies["mix.weight"].equal(original.mix.weight) and not copies["embed.weight"].any()


def test_a_bundle_that_does_not_fit_leaves_the_model_alone(pool, original):
    model, state = on_meta(), original.state_dict()
    whole = pool.publish("whole", original)
    for bundle, options, cause in [
        (pool.publish("state", state), {}, "lacks phase"),
        (pool.publish("odd", state | {"norm.bias": torch.ones(9)}), {"strict": False}, r"norm.bias .* \[9\]"),
        (whole, {"prefix": "model."}, "starts with 'model.'"),
        (whole, {"private": "lora*"}, "matches no tensor"),
    ]:
        with pytest.raises(gpupool.InvalidError, match=cause):
            gpupool.torch.attach(model, bundle, **options)
        assert all(tensor.is_meta for tensor in model.state_dict().values())


def test_a_safetensors_file_that_names_tied_weights_once(pool, original, tmp_path):
    state = {name: tensor.contiguous() for name, tensor in original.state_dict().items() if name != "embed.weight"}
    safetensors.torch.save_file(state | {"phase": original.phase, "spare": torch.ones(1)}, tmp_path / "m.safetensors")
    ctl("load", tmp_path / "m.safetensors", "--name", "b", "--device", "host")
    model = on_meta()
    assert not gpupool.torch.attach_or_load(pool, "b", model, pytest.fail).created
    assert model(torch.arange(5)).equal(original(torch.arange(5)))


def test_a_tensor_holds_its_memory(pool):
    with pool.array(torch.ones(4)) as buffer:
        tensor = buffer.torch()[1:]
    assert not is_all_returned(pool)
    del tensor
    wait_until(lambda: is_all_returned(pool))


def put_and_exit(pool, queue):
    tensor = pool.array(torch.arange(6, dtype=torch.bfloat16).view(2, 3)).torch()
    queue.put([tensor, tensor.T[1:], nn.Parameter(tensor)])


def test_a_tensor_on_a_queue_survives_its_senders_exit(pool):
    fork = multiprocessing.get_context("fork")
    queue = fork.Queue()
    sender = fork.Process(target=put_and_exit, args=(pool, queue))
    sender.start()
    sender.join()
    whole, part, parameter = queue.get(timeout=PATIENCE_S)
    whole += 1
    assert (part.dtype, part.tolist()) == (torch.bfloat16, [[2, 5], [3, 6]])
    assert isinstance(parameter, nn.Parameter) and parameter.requires_grad and parameter.equal(whole)


def test_a_queue_leaves_other_tensors_as_they_were(pool, original):
    model = on_meta()
    gpupool.torch.attach(model, pool.publish("b", original))
    plain = torch.ones(2)
    arrived, weight = ForkingPickler.loads(ForkingPickler.dumps([plain, model.mix.weight]))
    assert plain.is_shared() and arrived.equal(plain)
    assert weight.equal(original.mix.weight) and gpupool.torch.is_shared(model)


def test_jax_uses_the_memory_without_a_copy(daemon):
    assert (
        run_python("""
        import jax.numpy
        pool, data = gpupool.connect(), jax.numpy.arange(4, dtype="bfloat16")
        for array in pool.array(data), pool.publish("b", {"x": data})["x"]:
            view = jax.numpy.from_dlpack(array)
            print(view.unsafe_buffer_pointer() == array.address, float(view.sum()))
        """)
        == "True 6.0\nTrue 6.0"
    )


@pytest.mark.parametrize(("name", "targets"), [("bench", 1), ("bench_channels", 4)])
def test_the_benchmark_runs(name, targets):
    command = [sys.executable, ROOT / f"tests/python/{name}.py", "--quick"]
    assert subprocess.run(command, check=True, capture_output=True, text=True).stdout.count("(target") == targets


def test_the_gpu_tests_pass_their_rehearsal(monkeypatch):
    monkeypatch.setenv("GPUPOOL_REHEARSAL", "1")
    monkeypatch.setenv("PYTHON", sys.executable)
    subprocess.run(ROOT / "tests/gpu/python/run", check=True)


def test_a_mem_pool_and_its_allocator_outlast_the_interpreter(daemon):
    """Only PyTorch's two C++ classes, which need a GPU, are stand-ins."""
    printed = run_python("""
        import ctypes, os, torch

        class Mortal:
            def __init__(self, *arguments, **options):
                self.arguments, self.options = arguments, options

            def __del__(self, write=os.write):
                write(1, b"died")

        torch._C._cuda_customAllocator = torch.cuda.MemPool = Mortal
        torch.backends.cuda.is_built, torch.cuda.current_device = lambda: True, lambda: 0
        made = gpupool.torch.mem_pool(gpupool.connect(), no_split=True)
        allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
        print(bool(allocate(made.arguments[0].arguments[0])(512, -1, None)), made.options)
        """)
    assert printed == "True {'no_split': True}"


def test_there_is_one_mem_pool_for_each_context_and_gpu_unless_it_is_in_use(pool, monkeypatch):
    class MemPool:
        uses = 1

        def __init__(self, allocator, **options):
            pass

        def use_count(self):
            return self.uses

    def on_a_thread():
        with concurrent.futures.ThreadPoolExecutor(1) as threads:
            return threads.submit(gpupool.torch.mem_pool, pool).result()

    gpu = 0
    monkeypatch.setattr(torch._C, "_cuda_customAllocator", lambda *_: None, raising=False)
    monkeypatch.setattr(torch.cuda, "MemPool", MemPool)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: gpu)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)

    first = gpupool.torch.mem_pool(pool)
    others = [gpupool.torch.mem_pool(gpupool.connect()), gpupool.torch.mem_pool(pool, no_split=True), on_a_thread()]
    assert (gpupool.torch.mem_pool(pool), on_a_thread()) == (first, others[2])
    gpu = 1
    others.append(gpupool.torch.mem_pool(pool))
    assert len({first, *others}) == 5
    gpu, first.uses = 0, 2
    assert gpupool.torch.mem_pool(pool) is not first


class Rows(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index].clone()


def test_a_data_loaders_workers_keep_the_dataset_that_they_were_forked_with(pool):
    dataset = Rows(pool.array(torch.arange(64.0).reshape(32, 2)).torch())
    batches = iter(torch.utils.data.DataLoader(dataset, num_workers=1, multiprocessing_context="fork"))
    dataset.rows = torch.empty(32, 2)
    pool.array(torch.zeros(32, 2))
    assert torch.cat(list(batches)).flatten().tolist() == list(range(64))


def test_mistakes_are_named(pool, monkeypatch):
    with pytest.raises(TypeError, match="give a Bundle"):
        gpupool.torch.attach(Model(), "model")
    with pytest.raises(TypeError, match="the loader must be a function"):
        gpupool.torch.attach_or_load(pool, "model", Model(), Model())
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    with pytest.raises(gpupool.NoDeviceError, match="without CUDA"):
        gpupool.torch.mem_pool(pool)


def test_asarray_is_refused_since_it_would_misread_the_bytes(pool):
    values = torch.arange(4).reshape(2, 2)
    consumer, buffer = pool.consumer("c"), pool.array(values)
    pool.producer("c", cell_size=32).send(values)
    for array in buffer, consumer.receive(), pool.publish("b", {"w": values})["w"]:
        with pytest.warns(RuntimeWarning, match=r"use its torch\(\)"), pytest.raises(RuntimeError, match="buffer"):
            torch.asarray(array)
        assert torch.equal(torch.asarray(array.torch()), values)
    assert torch.equal(torch.frombuffer(buffer, dtype=torch.int64), values.flatten())
    assert bytes(buffer) == b"".join([buffer]) == values.numpy().tobytes()
