"""Ordinary uses of PyTorch, CuPy and JAX, which know nothing of gpupool. Each class has DriverMemory's five methods."""

import os

REHEARSAL = os.environ.get("GPUPOOL_REHEARSAL") == "1"
PATIENCE_S = 60


class Torch:
    def __init__(self):
        import torch

        self.torch = torch
        self.device = "cpu" if REHEARSAL else "cuda:0"
        self.held = []

    def model_and_data(self):
        nn = self.torch.nn
        self.torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 1))
        return model.to(self.device), self.torch.randn(64, 256).to(self.device)

    def compute(self):
        model, data = self.model_and_data()
        for _ in range(5):
            model.zero_grad()
            loss = (model(data) - data[:, :1]).square().mean()
            loss.backward()
            with self.torch.no_grad():
                for weight in model.parameters():
                    weight.sub_(0.01 * weight.grad)
        return f"{loss.item():.5g}"

    def total(self):
        total = self.torch.cuda.mem_get_info()[1]
        in_properties = self.torch.cuda.get_device_properties(0).total_memory
        return total if in_properties == total else f"{total} or {in_properties}"

    def take(self, size):
        self.held.append(self.torch.ones(size, dtype=self.torch.uint8, device=self.device))
        self.torch.cuda.synchronize()

    def give_back(self):
        self.held.clear()
        self.torch.cuda.synchronize()
        self.torch.cuda.empty_cache()

    def is_refusal(self, error):
        return isinstance(error, self.torch.cuda.OutOfMemoryError)


class TorchExpandable(Torch):
    def __init__(self):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
        super().__init__()

    def take(self, size):
        super().take(size)
        assert any(segment["is_expandable"] for segment in self.torch.cuda.memory_snapshot())


class TorchAsync(Torch):
    def __init__(self):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "backend:cudaMallocAsync"
        super().__init__()
        assert REHEARSAL or self.torch.cuda.get_allocator_backend() == "cudaMallocAsync"


class TorchGraphs(Torch):
    """It allocates during captures, which a call at the wrong moment would spoil."""

    def replayed(self, function):
        if REHEARSAL:
            return None, function()
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            output = function()
        graph.replay()
        self.torch.cuda.synchronize()
        return graph, output

    def compute(self):
        model, data = self.model_and_data()
        with self.torch.no_grad():
            eager = model(data)  # cuBLAS has to start outside a capture
            _graph, output = self.replayed(lambda: model(data))
        self.torch.testing.assert_close(output, eager)
        return f"{output.sum().item():.5g}"

    def take(self, size):
        # A refusal is tried outside a capture, as PyTorch does not promise to recover from an error within one.
        if size > self.torch.cuda.mem_get_info()[0]:
            return super().take(size)
        self.held.append(self.replayed(lambda: self.torch.ones(size, dtype=self.torch.uint8, device=self.device)))


def serve_tensors(connection):
    """Doubles a tensor in place, takes a number of bytes, or, for None, gives them back."""
    torch = Torch()
    while True:
        try:
            request = connection.recv()
        except EOFError:
            return
        if request is None:
            torch.give_back()
        elif isinstance(request, int):
            torch.take(request)
        else:
            request.mul_(2).sum().item()
            # The first use of a kernel loads it, which has to happen before the first mark.
            torch.torch.ones(1, dtype=torch.torch.uint8, device=torch.device).item()
        del request
        connection.send("done")


class TorchProcesses(Torch):
    """A second process changes this one's tensors, and holds half of the memory."""

    def __init__(self):
        super().__init__()
        spawn = self.torch.multiprocessing.get_context("spawn")
        self.connection, theirs = spawn.Pipe()
        spawn.Process(target=serve_tensors, args=(theirs,), daemon=True).start()
        theirs.close()

    def ask(self, request):
        self.connection.send(request)
        assert self.connection.poll(PATIENCE_S) and self.connection.recv() == "done"

    def compute(self):
        tensor = self.torch.arange(1 << 20, device=self.device)
        self.ask(tensor)
        assert tensor[-1].item() == 2 * (len(tensor) - 1)
        return tensor.sum().item()

    def take(self, size):
        # The other half is refused here, where the error can be seen, if the limit covers both processes.
        self.ask(size // 2)
        super().take(size // 2)

    def give_back(self):
        self.ask(None)
        super().give_back()


class CuPy:
    def __init__(self):
        import cupy

        self.cupy = cupy
        self.held = []

    def compute(self):
        matrix = (self.cupy.arange(256 * 256, dtype="float64") % 7).reshape(256, 256)
        # cuFFT finds the driver's functions by dlsym.
        return f"{float((matrix @ matrix).sum()):.9g} {float(abs(self.cupy.fft.fft2(matrix)).sum()):.9g}"

    def total(self):
        return self.cupy.cuda.runtime.memGetInfo()[1]

    def take(self, size):
        self.held.append(self.cupy.zeros(size, dtype="uint8"))
        self.cupy.cuda.runtime.deviceSynchronize()

    def give_back(self):
        self.held.clear()
        self.cupy.get_default_memory_pool().free_all_blocks()

    def is_refusal(self, error):
        return isinstance(error, self.cupy.cuda.memory.OutOfMemoryError)


class Jax:
    """It takes a share of the GPU at its start, and never gives memory back to the driver."""

    SHARE = 0.75

    def __init__(self):
        os.environ["JAX_PLATFORMS"] = "cpu" if REHEARSAL else "cuda"
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = str(self.SHARE)
        import jax

        self.jax = jax
        self.held = []

    def compute(self):
        numpy = self.jax.numpy
        slope = self.jax.jit(self.jax.grad(lambda x: numpy.sum(x * x * x)))
        return f"{float(slope(numpy.arange(64.0)).sum()):.9g}"

    def total(self):
        """JAX only tells its share, and may have rounded that."""
        step = 16 << 20
        return round(self.jax.devices()[0].memory_stats()["bytes_limit"] / self.SHARE / step) * step

    def take(self, size):
        self.held.append(self.jax.numpy.ones(size // 4, dtype="float32").block_until_ready())

    def give_back(self):
        self.held.clear()

    def is_refusal(self, error):
        return "RESOURCE_EXHAUSTED" in str(error)


class JaxGrowing(Jax):
    def __init__(self):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        super().__init__()
