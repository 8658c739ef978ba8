"""Shows that gpupoolctl's time and memory grow linearly, up to its limits: python3 tests/cli/scaling.py [--full]

For each command it prints the CPU time (the best of three runs) and the peak resident size, from GNU time. It fails if
the cost per unit at the largest size is more than twice that at the size before.
"""

import argparse
import subprocess
import sys
from collections.abc import Callable

from model_files import encode, long_header, many_tensors, write
from private_daemon import CTL, Daemon, Word, private_daemon


def cost(daemon: Daemon, words: list[Word]) -> tuple[float, float]:
    """CPU seconds and MiB. A child of this large process would count its parent's pages, so GNU time starts it."""
    command = ["/usr/bin/time", "--format", "%U %S %M", CTL, *words]
    runs = []
    for _ in range(3):
        done = subprocess.run(command, env=daemon.env, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=True)
        user, system, kib = map(float, done.stderr.split())
        runs.append((user + system, kib / 1024))
    return min(runs)


def is_linear(unit: str, sizes: list[int], make: Callable[[int], bytes]) -> bool:
    linear = True
    with private_daemon() as daemon:
        path = daemon.folder / "model.safetensors"
        commands: dict[str, list[Word]] = {
            "load": ["load", path, "--name", "model", "--replace"],
            "ls": ["ls", "model"],
            "ls --json": ["ls", "model", "--json"],
            "save": ["save", "model", "-"],
        }
        costs = {}
        for size in sizes:
            write(path, make(size))
            for name, words in commands.items():
                seconds, mib = costs[name, size] = cost(daemon, words)
                print(f"{name:10} {size:>11,} {unit:12} {seconds:6.2f} s {mib:7.0f} MiB", flush=True)
    smaller, larger = sizes[-2:]
    for name in commands:
        time, memory = (
            b / larger / (a / smaller) for a, b in zip(costs[name, smaller], costs[name, larger], strict=True)
        )
        print(f"{name}, per unit, from {smaller:,} to {larger:,} {unit}: time x{time:.2f}, memory x{memory:.2f}")
        linear &= max(time, memory) <= 2
    return linear


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="go on to the limit of 1,000,000 blocks (needs 2 GiB)")
    counts = [25_000, 100_000, *([1_000_000] if parser.parse_args().full else [])]
    blocks = is_linear("blocks", counts, lambda count: encode(many_tensors(count)))
    header = is_linear("header bytes", [25_000_000, 100_000_000], long_header)
    return 0 if blocks and header else 1


if __name__ == "__main__":
    sys.exit(main())
