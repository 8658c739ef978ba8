"""As much of a GPU as PyTorch for the CPU can be made to have.

A tensor on the fake GPU's memory calls itself a CPU tensor. Under `Kernels`, operators read such a tensor through the
fake driver, which refuses unless the bundle is there. The CPU itself faults on that memory.
"""

import contextlib
import types

import gpupool.torch
import torch
from gpupool import _arguments, _core, _mappings, _sources
from gpupool._queues import places
from gpupool.torch import _memory, _reading, _shared
from torch.utils._python_dispatch import TorchDispatchMode


def install(monkeypatch):
    dlpack, locate, host_address = _core.dlpack, _mappings.locate, _sources._TorchSource.host_address
    monkeypatch.setattr(_core, "dlpack", lambda owner, address, _, *rest: dlpack(owner, address, -1, *rest))
    monkeypatch.setattr(gpupool.Array, "__dlpack_device__", lambda _: (1, 0))
    monkeypatch.setattr(_mappings, "locate", lambda device, address: locate(device, address) or locate(0, address))
    monkeypatch.setattr(
        _sources._TorchSource, "host_address", lambda it: None if locate(0, it.value.data_ptr()) else host_address(it)
    )
    monkeypatch.setattr(_shared, "device_for_torch", _arguments.device_ordinal)
    answers = {
        "synchronize": None,
        "mem_get_info": (0, 0),
        "device": contextlib.nullcontext(),
        "current_stream": types.SimpleNamespace(synchronize=lambda: None, query=lambda: True),
        "get_device_properties": types.SimpleNamespace(uuid="fake"),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)


class Kernels(_reading._FromElsewhere):
    def __init__(self, fake):
        TorchDispatchMode.__init__(self)
        self._fake, self._source = fake, None

    def _extent_if_asleep(self, tensor):
        extent = _memory.extent_of(tensor)
        place = extent and places.locate(0, extent.address)
        return extent if place and place.device == 0 else None

    def _bytes(self, address, size):
        return torch.frombuffer(bytearray(self._fake.read(address, size, 0)), dtype=torch.uint8)
