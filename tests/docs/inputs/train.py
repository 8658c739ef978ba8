"""Stands for a CUDA program. It takes --gib of GPU memory, and with --stay keeps it until it is killed."""

import argparse
import ctypes
import signal

parser = argparse.ArgumentParser()
parser.add_argument("--rate", type=float)
parser.add_argument("--gib", type=int, default=1)
parser.add_argument("--stay", action="store_true")
options = parser.parse_args()

cuda = ctypes.CDLL("libcuda.so.1")
context, memory = ctypes.c_void_p(), ctypes.c_uint64()
assert cuda.cuInit(0) == 0
assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
assert cuda.cuCtxSetCurrent(context) == 0
assert cuda.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(options.gib << 30)) == 0
if options.stay:
    signal.pause()
assert cuda.cuMemFree_v2(memory) == 0
