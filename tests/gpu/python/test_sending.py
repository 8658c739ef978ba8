"""PyTorch's and CuPy's arrays in GPU memory on multiprocessing's queues. See test_frameworks.py."""

import importlib.util
import multiprocessing
import unittest
from multiprocessing.reduction import ForkingPickler

import gpupool
import torch
from test_frameworks import DEVICE, PATIENCE_S, WithPool, be_slow, make_model, needs_gpu, new_stream


class Picture(torch.Tensor):
    pass


def cross(value):
    return ForkingPickler.loads(ForkingPickler.dumps(value))


def run_model(model, answers):
    output = model(torch.arange(8, device=DEVICE))
    answers.put((gpupool.torch.is_shared(model), model[2].weight is model[0].weight, output.tolist()))


class Tensors(WithPool):
    def test_views_of_a_buffer_arrive_as_the_same_memory_after_its_streams_work(self):
        tensor, stream = self.pool.empty(6, "float32", device=DEVICE).torch(), new_stream()
        be_slow(stream)
        with torch.cuda.stream(stream):
            tensor.fill_(1)
        sparse = torch.sparse_coo_tensor(self.pool.array([[0, 2]], device=DEVICE).torch(), tensor[:2], (3,))
        whole, picture, sparse = cross([tensor, tensor[4:].as_subclass(Picture), sparse])
        whole += 1
        self.assertEqual((type(picture), picture.tolist(), tensor[0].item()), (Picture, [2, 2], 2))
        self.assertEqual(sparse.to_dense().tolist(), [2, 0, 2])

    def test_a_view_of_a_cell_arrives_as_a_copy(self):
        with self.pool.producer("c", (2, 3), "int32", device=DEVICE) as producer, producer.acquire() as cell:
            arrived = cross(cell.torch().fill_(7).T)
            cell.torch().zero_()
        self.assertEqual((arrived.device, arrived.tolist()), (torch.device(DEVICE), [[7, 7]] * 3))

    def test_a_spawned_worker_gets_a_model_that_has_been_removed(self):
        model = make_model().to(DEVICE).eval()
        gpupool.torch.attach(model, self.pool.publish("model", model, device=DEVICE))
        self.pool.remove_bundle("model")
        spawn = multiprocessing.get_context("spawn")
        answers = spawn.Queue()
        worker = spawn.Process(target=run_model, args=(model, answers), daemon=True)
        worker.start()
        expected = model(torch.arange(8, device=DEVICE)).tolist()
        del model
        self.assertEqual(answers.get(timeout=PATIENCE_S), (True, True, expected))
        worker.join()


@needs_gpu
@unittest.skipUnless(importlib.util.find_spec("cupy"), "needs CuPy")
class CuPyArrays(WithPool):
    def test_reversed_and_broadcast_views_of_a_buffer_and_a_block(self):
        import cupy

        data = cupy.arange(6, dtype="int32").reshape(2, 3)
        for array in self.pool.array(data, device=DEVICE), self.pool.publish("b", {"x": data}, device=DEVICE)["x"]:
            for view in array.cupy()[::-1, ::2], cupy.broadcast_to(array.cupy(), (2, 2, 3)):
                self.assertEqual(cross(view).tolist(), view.tolist())
