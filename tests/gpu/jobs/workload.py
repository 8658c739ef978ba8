"""workload.py NAME TOO_MUCH: takes a framework through the steps that `compare` expects.

No framework runs on the fake driver. In a rehearsal it computes on the CPU, and the memory comes through ctypes.
"""

import sys

import frameworks
from driver_memory import MIB, DriverMemory

FRAMEWORKS = {
    "ctypes": DriverMemory,
    "torch": frameworks.Torch,
    "torch-expandable": frameworks.TorchExpandable,
    "torch-async": frameworks.TorchAsync,
    "torch-graphs": frameworks.TorchGraphs,
    "torch-processes": frameworks.TorchProcesses,
    "cupy": frameworks.CuPy,
    "jax": frameworks.Jax,
    "jax-growing": frameworks.JaxGrowing,
}
STEP = 256 * MIB


def main(name, too_much):
    framework = FRAMEWORKS[name]()
    print("result", framework.compute())
    driver = DriverMemory()
    memory = driver if frameworks.REHEARSAL else framework

    def mark(label, held):
        print("mark", label, driver.used_and_total()[0], held, flush=True)
        sys.stdin.readline()

    # With --pool, this keeps the daemon's context alive from the first mark to the last.
    driver.allocate(MIB)
    memory.take(MIB)
    memory.give_back()
    mark("start", 0)

    print("total", memory.total())
    for count in 1, 2:
        memory.take(STEP)
        mark(f"holding-{count}", count * STEP)
    memory.give_back()
    mark("given-back", 0)

    try:
        memory.take(too_much)
        print("granted")
    except Exception as error:
        if not memory.is_refusal(error):
            raise
        print("refused")
    memory.give_back()
    mark("after-too-much", 0)
    print("result", framework.compute())


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
