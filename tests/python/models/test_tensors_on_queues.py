"""PyTorch's views of gpupool's memory on multiprocessing's queues, against the same views of plain memory."""

import random
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import gpupool
import pytest
import torch
from pages import example
from random_views import SEED, SIZE, SOURCES, Queue, fits, memory_of, random_index, random_shape
from support import MIB, PATIENCE_S, held_tickets, leased_bytes, senders, stats, wait_until
from torch import nn
from workers import in_a_new_worker

ROUNDS = 120
TYPES = ("uint8", "int16", "int64", "bfloat16", "float32", "float64", "complex64", "float8_e4m3fn", "uint16")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # sparse, nested and typed storages each have one


class Picture(torch.Tensor):
    pass


class Weight(nn.Parameter):
    pass


def cross(value):
    return ForkingPickler.loads(ForkingPickler.dumps(value))


def random_tensor(rng, raw):
    dtype = getattr(torch, rng.choice(TYPES))
    elements = raw[rng.choice([0, 0, 96]) :].view(dtype)
    view = elements.reshape(random_shape(rng, len(elements)))
    for step in rng.choices(["index", "index", "permute", "expand", "windows", "conjugate"], k=3):
        if step == "index":
            view = view[random_index(rng, view.shape, [1, 1, 2, 3])]
        elif step == "permute":
            view = view.permute(rng.sample(range(view.ndim), view.ndim))
        elif step == "expand" and fits((3, *view.shape)):
            view = view.expand(3, *view.shape)
        elif step == "windows" and view.ndim and view.shape[0] > 2 and fits((2, *view.shape)):
            view = view.unfold(0, 2, 1)
        elif step == "conjugate" and view.is_complex():
            view = view.conj().imag if rng.random() < 0.5 else view.conj()
    return random_kind(rng, view, elements)


def random_kind(rng, view, elements):
    kind = rng.choice(["tensor"] * 3 + ["leaf", "inner node", "parameter", "subclass", "storage", "sparse", "nested"])
    can_train = view.dtype in (torch.bfloat16, torch.float32, torch.float64, torch.complex64)
    if kind in ("leaf", "inner node") and can_train:
        leaf = view.detach().requires_grad_()
        return leaf if kind == "leaf" else leaf[...]
    if kind in ("parameter", "subclass"):
        trains = can_train and rng.random() < 0.5
        made = rng.choice([nn.Parameter, Weight])(view, trains) if kind == "parameter" else view.as_subclass(Picture)
        made.label = rng.random()
        return made
    if kind == "storage":
        return rng.choice([view.untyped_storage, view.storage])()
    if kind == "sparse" and can_train:
        layout = rng.choice([torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
        starts, others = torch.tensor([0, 1, 3]), torch.tensor([1, 0, 1])
        if layout is torch.sparse_coo:
            return torch.sparse_coo_tensor(others[None], elements[:3], (2,))
        return torch.sparse_compressed_tensor(starts, others, elements[:3], (2, 2), layout=layout)
    if kind == "nested" and can_train:
        if rng.random() < 0.5:
            return torch.nested.nested_tensor_from_jagged(elements[:6].view(3, 2), torch.tensor([0, 1, 3]))
        sizes, strides, offsets = torch.tensor([[2], [3]]), torch.tensor([[1], [1]]), torch.tensor([0, 2])
        return torch._nested_view_from_buffer(elements[:5], sizes, strides, offsets)
    return view


def storage_bytes(storage):
    return torch.empty(0, dtype=torch.uint8).set_(storage).numpy().tobytes()


def facts(value):
    if isinstance(value, type):  # of an exception
        return value
    if isinstance(value, torch.storage.TypedStorage | torch.UntypedStorage):
        return type(value), getattr(value, "dtype", None), storage_bytes(value.untyped())
    kind = type(value), value.dtype, value.layout, value.requires_grad, value.is_leaf, getattr(value, "label", None)
    if value.is_nested:
        return kind, facts(value.values())
    if value.layout is not torch.strided:
        return kind, value.shape, facts(value._values() if value.is_sparse else value.values())
    return kind, value.shape, value.stride(), value.storage_offset(), storage_bytes(value.untyped_storage())


def signs(value):
    return (value.is_conj(), value.is_neg()) if isinstance(value, torch.Tensor) else None


@pytest.mark.parametrize("source", SOURCES)
def test_random_tensors_arrive_as_those_of_plain_memory_do(pool, source):
    queue, data = Queue(), random.Random(SEED).randbytes(SIZE)
    with memory_of(pool, source, data) as memory:
        for turn in range(ROUNDS):
            seed = f"{SEED} {source} {turn}"
            raw, plain = memory.torch(), torch.tensor(list(data), dtype=torch.uint8)
            sent, plain_sent = (random_tensor(random.Random(seed), each) for each in (raw, plain))

            arrived, expected = queue.cross([sent, raw]), queue.cross([plain_sent, plain])
            assert (raw.data_ptr(), memory.read()) == (memory.address, data), seed
            if isinstance(expected, type) or isinstance(arrived, type):
                assert arrived is expected, seed
                continue
            assert facts(arrived[0]) == facts(expected[0]), seed
            # PyTorch's own reducer forgets these two bits, and so changes the values.
            assert signs(arrived[0]) == signs(sent), seed

            for _, whole in arrived, expected:
                whole.bitwise_xor_(1)
            assert facts(arrived[0]) == facts(expected[0]), seed
            assert (memory.read() != data) == (source in ("buffer", "opened ticket")), seed
            if memory.read() != data:
                memory.write(data)
    wait_until(lambda: not held_tickets())


def test_a_quantised_tensor_on_pooled_storage_fares_as_any_other(pool):
    def outcome(storage):
        tensor = torch.quantize_per_tensor(torch.zeros(4), 0.5, 0, torch.qint8).set_(storage, 0, (4,), (1,))
        try:
            return storage_bytes(cross(tensor).untyped_storage())
        except Exception as error:
            return type(error)

    buffer = pool.array(b"abcd")
    pooled = buffer.torch()
    assert outcome(pooled.untyped_storage()) == outcome(torch.tensor(list(b"abcd")).byte().untyped_storage())
    assert pooled.data_ptr() == buffer.address


def test_tensors_go_by_value_when_the_daemon_has_gone():
    with gpupool.local_daemon():
        pool = gpupool.connect()
        buffer, block = pool.array(torch.arange(6.0)), pool.publish("b", {"x": torch.arange(6.0)})["x"]
    for array in buffer, block:
        tensor = array.torch()
        whole, part = cross([tensor, tensor[4:].as_subclass(Picture)])
        whole += 1
        assert (type(part), part.tolist(), tensor[4].item(), tensor.data_ptr()) == (Picture, [5, 6], 4, array.address)


def test_a_row_of_a_large_cell_is_copied_without_the_rest(pool):
    with pool.producer("c", (64, MIB // 4), "int16", cells=1) as producer:
        cell = producer.acquire()
        rows = cell.torch().fill_(1).cumsum_(0)
        pickled = ForkingPickler.dumps([rows[40, 1::2], rows[3:3]])
        assert senders()[0]["bytes"] < MIB
        row, nothing = ForkingPickler.loads(pickled)
        assert row.equal(rows[40, 1::2]) and nothing.shape == (0, MIB // 4)
        whole, row = cross([rows, rows[40]])
        assert row.data_ptr() == whole[40].data_ptr()
        cell.close()


class Inherited(torch.utils.data.Dataset):
    def __init__(self, buffer):
        self.buffer, self.rows = buffer, buffer.torch()

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index], self.rows.data_ptr() == self.buffer.address


def test_a_forked_worker_that_sends_inherited_memory_goes_on_sharing_it(pool):
    dataset = Inherited(pool.array(torch.arange(40.0).view(20, 2)))
    loader = torch.utils.data.DataLoader(dataset, batch_size=None, num_workers=1, multiprocessing_context="fork")
    rows, still_pooled = zip(*loader, strict=True)
    assert torch.stack(rows).equal(dataset.rows) and all(still_pooled)


# ---- Models ----


def tied():
    model = nn.Sequential(nn.Embedding(64, 64), nn.LayerNorm(64), nn.Linear(64, 64))
    model[2].weight = model[0].weight
    return model.eval()


def by_torchao():
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = nn.Sequential(nn.Embedding(64, 64), nn.Linear(64, 64))
    quantize_(model, Int8WeightOnlyConfig())
    return model.eval()


def by_bitsandbytes():
    import bitsandbytes

    layers = bitsandbytes.nn.Linear4bit(64, 64, quant_type="nf4"), bitsandbytes.nn.Linear8bitLt(64, 64, True, False)
    return nn.Sequential(nn.Embedding(64, 64), *layers).to("cpu").eval()


def mappings_of_bundles():
    with open("/proc/self/maps") as maps:
        return sum(" rw-p " in line and "memfd" in line for line in maps)


def describe(model):
    ties = len(list(model.parameters())), model[-1].weight is model[0].weight
    with torch.no_grad():
        return gpupool.torch.unshared(model), ties, repr(model), model(torch.arange(5)).tolist()


def unpickle_and_describe(pickled):
    model = ForkingPickler.loads(pickled)
    return mappings_of_bundles(), describe(model)


@pytest.mark.parametrize("build", [tied, by_torchao, by_bitsandbytes])
def test_a_shared_model_reaches_a_worker_without_a_copy(pool, build):
    model = gpupool.torch.shared("model", build, pool=pool)
    pickled = bytes(ForkingPickler.dumps(model))
    assert (held_tickets(), leased_bytes()) == (1, 0)
    expected = describe(model)
    del model
    pool.publish("model", {"other": b"weights"}, replace=True)
    assert in_a_new_worker(unpickle_and_describe, pickled) == (1, expected) and expected[0] == []


def test_what_the_sender_has_written_to_a_model_arrives_and_the_rest_stays_shared(pool):
    model = tied()
    gpupool.torch.attach(model, pool.publish("model", model))
    model[1].bias += 1
    arrived = in_a_new_worker(describe, model)
    assert arrived == describe(model) and arrived[0] == ["1.bias"]


# ---- DataLoader ----

AFTER_THE_RECIPE = """
    assert torch.stack(means).allclose(torch.stack([each.mean() for each in dataset.tensors[0].split(32)]))
    assert all(images.equal(dataset[labels][0]) for images, labels in loader), "wrong batches"
    images, labels = next(iter(loader))
    assert images.equal(torch.stack([dataset[index][0] for index in range(len(images))])), "wrong images"
    assert labels.tolist() == list(range(len(images))), "wrong labels"
    assert not images.is_shared(), "PyTorch has moved the batch into memory of its own"
    for _ in range(8):
        next(iter(loader))
    del images
    print("abandoned", flush=True)
    input()
"""


def test_the_data_loader_recipe_leaves_nothing_behind_while_its_job_runs(daemon, tmp_path):
    recipe = example("docs/python.md", "DataLoader(")
    (tmp_path / "job.py").write_text(recipe + AFTER_THE_RECIPE)
    command = [sys.executable, "-W", "ignore", tmp_path / "job.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline() == "abandoned\n"
        wait_until(lambda: not held_tickets())
        assert stats()["devices"][0]["driver_allocations"] > 10
        job.communicate("\n", timeout=PATIENCE_S)
    assert job.returncode == 0
    wait_until(lambda: leased_bytes() == 0)
