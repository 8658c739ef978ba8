"""PyTorch and CuPy on a real GPU, with a private daemon.

Neither runs on the fake driver. With GPUPOOL_REHEARSAL=1, the tests that can do so use host memory instead.
"""

import importlib.util
import multiprocessing
import os
import signal
import tempfile
import unittest
import unittest.mock
from multiprocessing.reduction import ForkingPickler

import gpupool
import torch

REHEARSAL = os.environ.get("GPUPOOL_REHEARSAL") == "1"
DEVICE = "cpu" if REHEARSAL else "cuda:0"
MIB = 1 << 20
MAX_SIZE = 1024 * MIB
PATIENCE_S = 40

needs_gpu = unittest.skipIf(REHEARSAL, "needs a GPU")


def make_model():
    model = torch.nn.Sequential(torch.nn.Embedding(64, 32), torch.nn.LayerNorm(32), torch.nn.Linear(32, 64))
    model[2].weight = model[0].weight
    return model.to(torch.bfloat16)


def make_trainee():
    """In training mode, its batch norm writes to its buffers."""
    torch.manual_seed(1)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.LSTM(8, 8))
    model.scale = torch.ones(1)
    return model


def be_slow(stream):
    """Keeps the stream busy for some tens of milliseconds, so that whoever fails to wait for it comes too early."""
    if stream is not None:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)


def new_stream():
    return None if REHEARSAL else torch.cuda.Stream()


def other_process(pool, queue):
    with torch.device("meta"):
        model = make_model()
    gpupool.torch.attach(model, pool.open_bundle("model"))
    queue.put(pool.array(model(torch.arange(8, device=DEVICE)), device=DEVICE).torch().T)

    stream = new_stream()
    with pool.producer("frames", MIB, "int32", device=DEVICE, cells=2, min_consumers=1) as producer:
        for value in range(6):
            cell = producer.acquire()
            be_slow(stream)
            with torch.cuda.stream(stream):
                cell.torch().fill_(value)
            cell.send(stream=stream if value % 2 else None)


class WithPool(unittest.TestCase):
    def setUp(self):
        self.enterContext(gpupool.local_daemon(max_size=MAX_SIZE))
        self.pool = self.enterContext(gpupool.connect())

    def used(self):
        return MAX_SIZE - self.pool.mem_info(DEVICE).available


class PyTorch(WithPool):
    def test_weights_tensors_and_frames_cross_processes(self):
        model = make_model().to(DEVICE).eval()
        self.pool.publish("model", model, device=DEVICE)
        spawn = multiprocessing.get_context("spawn")
        queue = spawn.Queue()
        process = spawn.Process(target=other_process, args=(self.pool, queue), daemon=True)
        process.start()

        stream, sums = new_stream(), []
        with self.pool.consumer("frames", stream=stream) as consumer:
            for _ in range(6):
                with consumer.receive(timeout=PATIENCE_S) as cell, torch.cuda.stream(stream):
                    be_slow(stream)
                    sums.append(cell.torch().sum())
            process.join(PATIENCE_S)
        self.assertEqual(process.exitcode, 0)
        if stream is not None:
            stream.synchronize()
        self.assertEqual([each.item() for each in sums], [value * MIB for value in range(6)])
        self.assertTrue(queue.get(timeout=PATIENCE_S).T.equal(model(torch.arange(8, device=DEVICE))))

    def test_records_and_tuples_of_tensors_wait_for_the_work_that_fills_them(self):
        consumer, producer = self.pool.consumer("c"), self.pool.producer("c", cell_size=2 * MIB, device=DEVICE)
        stream = new_stream()
        with producer.acquire({"image": (MIB, "uint8")}) as cell, torch.cuda.stream(stream):
            be_slow(stream)
            cell["image"].torch().fill_(7)
            cell["boxes"] = torch.arange(8, dtype=torch.bfloat16, device=DEVICE).view(4, 2).T
            cell["id"] = 17
        producer.send((torch.ones(3, device=DEVICE), torch.zeros(3, device=DEVICE)))

        cell = consumer.receive(timeout=0)
        self.assertEqual((cell["image"].torch().sum().item(), cell["id"]), (7 * MIB, 17))
        self.assertEqual(cell["boxes"].torch().tolist(), [[0, 2, 4, 6], [1, 3, 5, 7]])
        self.assertEqual(cell["boxes"].torch().device, torch.device(DEVICE))
        self.assertEqual([each.torch().tolist() for each in consumer.receive(timeout=0)], [[1] * 3, [0] * 3])

    @needs_gpu
    def test_a_signal_ends_a_wait(self):
        """On the default stream, which an older driver allows too."""
        buffer = self.pool.array(b"x", device=DEVICE)
        self.addCleanup(signal.signal, signal.SIGALRM, signal.signal(signal.SIGALRM, signal.default_int_handler))
        torch.cuda._sleep(4_000_000_000)
        with self.assertRaises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            buffer.write(b"y")
        self.assertFalse(torch.cuda.current_stream().query())
        self.assertEqual(buffer.read(), b"x")

    def test_sharing_is_checked_and_private_weights_can_be_written(self):
        model = make_model()
        gpupool.torch.attach_or_load(self.pool, "model", model, make_model, device=DEVICE, private="1.*")
        self.assertEqual({each.device for each in model.parameters()}, {torch.device(DEVICE)})
        model[1].weight.data.add_(1)
        self.assertEqual(model[1].weight[0].item(), 2)
        self.assertTrue(gpupool.torch.is_shared(model, private="1.*"))
        self.assertFalse(gpupool.torch.is_shared(model.half(), private="1.*"))

    def test_a_whole_object_is_shared_from_the_host_or_the_device(self):
        for name, its_device in ("moved", "cpu"), ("placed", DEVICE):
            for _ in range(2):
                model = gpupool.torch.shared(name, lambda on=its_device: make_trainee().to(on), device=DEVICE)
                plain, inputs = make_trainee().to(DEVICE), torch.rand(4, 8, device=DEVICE)
                self.assertEqual((model.scale.device.type, model[0].weight.device), ("cpu", torch.device(DEVICE)))
                self.assertTrue(model(inputs)[0].equal(plain(inputs)[0]))
                self.assertTrue(model[1].running_mean.equal(plain[1].running_mean))
                self.assertTrue(gpupool.torch.is_shared(model, private=["1.running_*", "1.num_*"]))

    @needs_gpu
    def test_the_loader_keeps_no_gpu_memory_even_if_the_model_does_not_fit_twice(self):
        before = torch.cuda.memory_allocated()
        with unittest.mock.patch("torch.cuda.mem_get_info", return_value=(0, 0)):
            ones = gpupool.torch.shared("tight", lambda: torch.ones(16 * MIB, device=DEVICE), device=DEVICE)
        self.assertEqual(torch.cuda.memory_allocated(), before)
        self.assertEqual(ones.sum().item(), 16 * MIB)
        with self.assertRaisesRegex(gpupool.InvalidError, "give that as device="):
            gpupool.torch.shared("on the host", lambda: torch.ones(1, device=DEVICE))

    @unittest.skipUnless(importlib.util.find_spec("transformers"), "needs Transformers")
    def test_from_pretrained(self):
        from transformers import GPT2Config, GPT2LMHeadModel

        folder, tokens = self.enterContext(tempfile.TemporaryDirectory()), torch.arange(8, device=DEVICE)[None]
        GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=48)).save_pretrained(folder)
        plain = GPT2LMHeadModel.from_pretrained(folder, dtype=torch.bfloat16).to(DEVICE)
        for created in True, False:
            model = gpupool.transformers.from_pretrained(GPT2LMHeadModel, folder, dtype=torch.bfloat16, device=DEVICE)
            self.assertEqual(gpupool.torch.bundle_of(model).created, created)
            self.assertTrue(model(tokens).logits.equal(plain(tokens).logits) and gpupool.torch.is_shared(model))

    @needs_gpu
    def test_both_interfaces_give_views_behind_the_default_stream(self):
        buffer = self.pool.array(torch.zeros(MIB), device=DEVICE)
        first = torch.as_tensor(buffer, device=DEVICE)
        be_slow(torch.cuda.default_stream())
        first.fill_(1)
        with torch.cuda.stream(new_stream()):
            second = torch.from_dlpack(buffer)
            self.assertEqual(second.sum().item(), MIB)
        self.assertEqual((first.data_ptr(), second.data_ptr()), (buffer.address, buffer.address))

    @needs_gpu
    def test_mem_pool(self):
        with torch.cuda.use_mem_pool(gpupool.torch.mem_pool(self.pool)):
            ones = torch.ones(64 * MIB, device=DEVICE)
            self.assertGreaterEqual(self.used(), ones.nbytes)
            with self.assertRaises(torch.cuda.OutOfMemoryError):
                torch.empty(2 * MAX_SIZE, dtype=torch.uint8, device=DEVICE)
            self.assertEqual((ones + ones)[-1].item(), 2)
        self.assertEqual(ForkingPickler.loads(ForkingPickler.dumps(ones[5:8])).tolist(), [1, 1, 1])

    @needs_gpu
    def test_mem_pool_is_reused_and_nests(self):
        first = gpupool.torch.mem_pool(self.pool)
        with torch.cuda.use_mem_pool(first), torch.cuda.use_mem_pool(gpupool.torch.mem_pool(self.pool)):
            self.assertEqual(torch.ones(1, device=DEVICE).item(), 1)
        self.assertIs(gpupool.torch.mem_pool(self.pool), first)

    @needs_gpu
    def test_a_capture_survives_finalisers_and_allocations(self):
        total, graph = torch.zeros(1, device=DEVICE), torch.cuda.CUDAGraph()
        held = [self.pool.empty(64 * MIB, device=DEVICE).torch(), self.pool.producer("c", 64 * MIB, device=DEVICE)]
        with torch.cuda.graph(graph):
            held.clear()
            self.pool.empty(MIB, device=DEVICE).close()
            total += 1
        graph.replay()
        self.assertEqual(total.item(), 1)
        self.pool.trim()
        self.assertLess(self.used(), 64 * MIB)


@needs_gpu
@unittest.skipUnless(importlib.util.find_spec("cupy"), "needs CuPy")
class CuPy(WithPool):
    def test_views(self):
        import cupy

        buffer = self.pool.array(cupy.arange(6, dtype="float32").reshape(2, 3).T, device=DEVICE)
        arrived = ForkingPickler.loads(ForkingPickler.dumps(buffer.cupy()[1:]))
        for view in (cupy.asarray(buffer), cupy.from_dlpack(buffer)):
            self.assertEqual(view.data.ptr, buffer.address)
            view[...] += 1
        self.assertEqual(arrived.tolist(), [[3, 6], [4, 7]])
        self.assertEqual(self.pool.publish("b", {"x": arrived}, device=DEVICE)["x"].cupy().sum().item(), 20)

    def test_memory_pool_drops_its_cache_when_gpupool_is_full(self):
        import cupy

        with cupy.cuda.using_allocator(gpupool.cupy.memory_pool(self.pool).malloc):
            for size in (600 * MIB, 700 * MIB):
                array = cupy.ones(size, "uint8")
                self.assertGreaterEqual(self.used(), size)
                self.assertEqual(array[-1].item(), 1)
                del array
            with self.assertRaises(cupy.cuda.memory.OutOfMemoryError):
                cupy.empty(2 * MAX_SIZE, "uint8")


if __name__ == "__main__":
    unittest.main()
