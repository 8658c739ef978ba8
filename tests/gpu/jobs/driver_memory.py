"""The driver through ctypes: a workload's view of its memory, and a framework for rehearsals."""

import ctypes

MIB = 1 << 20
OUT_OF_MEMORY = 2


class DriverMemory:
    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")
        self.context = ctypes.c_void_p()
        self.held = []
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(self.context), 0)

    def call(self, name, *arguments):
        result = getattr(self.library, name)(*arguments)
        if result:
            raise (MemoryError if result == OUT_OF_MEMORY else RuntimeError)(f"{name} gave {result}")

    def call_in_context(self, name, *arguments):
        """Leaves the thread's context as the framework had it."""
        self.call("cuCtxPushCurrent_v2", self.context)
        try:
            self.call(name, *arguments)
        finally:
            self.call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))

    def used_and_total(self):
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        self.call_in_context("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return total.value - free.value, total.value

    def allocate(self, size):
        address = ctypes.c_uint64()
        self.call_in_context("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
        return address

    def total(self):
        return self.used_and_total()[1]

    def take(self, size):
        self.held.append(self.allocate(size))

    def give_back(self):
        while self.held:
            self.call_in_context("cuMemFree_v2", self.held.pop())

    def is_refusal(self, error):
        return isinstance(error, MemoryError)

    def compute(self):
        address, text = self.allocate(MIB), ctypes.create_string_buffer(8)
        self.call_in_context("cuMemsetD8_v2", address, ord("x"), ctypes.c_size_t(MIB))
        self.call_in_context("cuMemcpyDtoH_v2", text, address, ctypes.c_size_t(7))
        self.call_in_context("cuMemFree_v2", address)
        return text.value
