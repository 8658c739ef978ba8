"""PyTorch models that take turns on a GPU with room for one of them. See test_frameworks.py.

In a rehearsal the models are small and on the host, where nothing moves or sleeps, and a call stands in for the graph.
"""

import importlib.util
import statistics
import subprocess
import sys
import tempfile
import time
import unittest
from pathlib import Path

import gpupool
import torch
from test_frameworks import DEVICE, MIB, REHEARSAL, be_slow, needs_gpu, new_stream

ON_GPU = not REHEARSAL
WIDTH, LAYERS = (2048 if ON_GPU else 16), 16  # 256 MiB
ROOM = 384 * MIB
TARGET = 10


def make_model(seed=0):
    torch.manual_seed(seed)
    return torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))).requires_grad_(
        False
    )


def load_again(path):
    with torch.device("meta"):
        model = make_model()
    model.load_state_dict(torch.load(path, map_location=DEVICE), assign=True)
    return model


def finish():
    if ON_GPU:
        torch.cuda.synchronize()


def seconds(action):
    began = time.perf_counter()
    action()
    finish()
    return time.perf_counter() - began


def captured(function):
    """Gives a function that replays it, and returns the result."""
    if REHEARSAL:
        return function
    graph, stream = torch.cuda.CUDAGraph(), new_stream()
    finish()
    with torch.cuda.stream(stream):
        function()  # cuBLAS sets itself up outside a capture
    finish()
    with torch.cuda.graph(graph):
        result = function()
    return lambda: (graph.replay(), result.clone())[1]


class Turns(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (self.folder / "config").write_text(f"[device gpus]\nmax_size = {ROOM}\n")
        self.enterContext(gpupool.local_daemon(config=self.folder / "config"))
        self.pool = self.enterContext(gpupool.connect())
        self.inputs = torch.rand(8, WIDTH, device=DEVICE)

    def share(self, seed, **options):
        options |= {"pool": self.pool, "device": DEVICE, "spillable": True}
        return gpupool.torch.shared(str(seed), lambda: make_model(seed), **options)

    def share_two(self):
        models = self.share(1), self.share(2)
        gpupool.torch.sleep(models)
        return models

    def expected(self, seed):
        return make_model(seed).to(DEVICE)(self.inputs)

    def switch_to(self, model, other):
        with gpupool.torch.resident(model):
            (info,) = self.pool.bundles(gpupool.torch.bundle_of(other).name)
            self.assertEqual(info.state, "ready" if ON_GPU else "loaded")

    def test_a_captured_graph_is_replayed_across_a_switch(self):
        first, second = self.share_two()
        with gpupool.torch.resident(first):
            replay = captured(lambda: first(self.inputs))
            before = replay()
        torch.testing.assert_close(before, self.expected(1), rtol=1e-3, atol=before.abs().max().item() * 1e-3)
        for _ in range(2):
            self.switch_to(second, first)
            with gpupool.torch.resident(first):
                after = replay()
            self.assertTrue(after.equal(before) and after.any())

    def test_work_that_a_block_has_queued_finishes_before_the_memory_goes(self):
        (first, second), stream, expected = self.share_two(), new_stream(), self.expected(1)
        finish()
        with gpupool.torch.resident(first), torch.cuda.stream(stream):
            be_slow(stream)
            result = first(self.inputs)
        self.switch_to(second, first)
        finish()
        self.assertTrue(result.equal(expected))

    @needs_gpu
    def test_a_block_may_end_during_a_capture(self):
        first, second = self.share_two()

        def run():
            with gpupool.torch.resident(first):
                return first(self.inputs)

        replay = captured(run)
        with gpupool.torch.resident(first):
            before = replay()
        self.switch_to(second, first)
        with gpupool.torch.resident(first):
            self.assertTrue(replay().equal(before))

    def test_a_model_that_does_not_fit_is_attached_asleep(self):
        first = self.share(1)
        if ON_GPU:
            torch.cuda.reset_peak_memory_stats()
        loader, worker = self.share(2), self.share(2, private="0.*")
        with torch.device("meta"):
            attached = make_model()
        options = {"device": DEVICE, "spillable": True, "private": "1.*"}
        gpupool.torch.attach_or_load(self.pool, "plain", attached, lambda: make_model(2), **options)
        models = loader, worker, attached
        asleep = [gpupool.torch.bundle_of(each[-1]).is_asleep for each in (first, *models)]
        self.assertEqual(asleep, [False, ON_GPU, ON_GPU, ON_GPU])
        if ON_GPU:
            self.assertLess(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated(), 128 * MIB)
            for model in models:
                self.assertRaises(gpupool.AsleepError, model, self.inputs)
        gpupool.torch.sleep(first)
        expected = self.expected(2)
        for model in models:
            with gpupool.torch.resident(model):
                self.assertTrue(model(self.inputs).equal(expected))

    @unittest.skipUnless(importlib.util.find_spec("transformers"), "needs Transformers")
    def test_from_pretrained_needs_no_room(self):
        from transformers import GPT2Config, GPT2LMHeadModel

        GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=48)).save_pretrained(folder := self.folder / "gpt2")
        plain, tokens = GPT2LMHeadModel.from_pretrained(folder).to(DEVICE), torch.arange(8, device=DEVICE)[None]
        with self.pool.empty(ROOM if ON_GPU else 1, device=DEVICE):
            model = gpupool.transformers.from_pretrained(GPT2LMHeadModel, folder, device=DEVICE, spillable=True)
            self.assertEqual(gpupool.torch.bundle_of(model).is_asleep, ON_GPU)
        self.pool.trim()
        with gpupool.torch.resident(model, timeout=10):
            self.assertTrue(model(tokens).logits.equal(plain(tokens).logits) and gpupool.torch.is_shared(model))

    def test_the_time_of_a_switch_is_reported(self):
        models, path = self.share_two(), self.folder / "weights.pt"
        torch.save(make_model(1).state_dict(), path)

        def use(model):
            with gpupool.torch.resident(model):
                return model(self.inputs)

        for model in models * 2:  # the first switches make the host copies, and pin them
            use(model)
        before = sum(info.switches for info in self.pool.bundles())
        switch = statistics.median(seconds(lambda each=each: use(each)) for each in models * 5)
        self.assertEqual(sum(info.switches for info in self.pool.bundles()) - before, 10 * ON_GPU)
        self.assertTrue(use(models[0]).equal(load_again(path)(self.inputs)))

        code = f"from test_turns import *; load_again({str(path)!r})(torch.rand(8, WIDTH, device=DEVICE)).sum().item()"
        restart = [sys.executable, "-c", code]
        peers = {
            "in this process": statistics.median(seconds(lambda: load_again(path)(self.inputs)) for _ in range(3)),
            "in a new process": seconds(lambda: subprocess.run(restart, cwd=Path(__file__).parent, check=True)),
        }
        print(f"\na switch to {LAYERS * WIDTH * WIDTH * 4 / MIB:g} MiB, and one result: {switch * 1e3:.1f} ms")
        for where, peer in peers.items():
            verdict = "a rehearsal" if REHEARSAL else "met" if peer >= TARGET * switch else "MISSED"
            print(f"  {peer / switch:.1f} times faster than loading it again {where} (target {TARGET}: {verdict})")


if __name__ == "__main__":
    unittest.main()
