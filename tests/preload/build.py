"""The files of the build, which CMakeLists.txt names in the environment, and a way to run them."""

import functools
import os
import re
import subprocess
from pathlib import Path

BUILD = Path(os.environ["GPUPOOL_BUILD_DIR"])
CUDA_INCLUDE = Path(os.environ["GPUPOOL_CUDA_INCLUDE_DIR"])
HELPERS = BUILD / "tests/preload"
STUBS = HELPERS / "stubs"
FAKE = BUILD / "fakecuda"

# In a sanitized build, the helper programs get the sanitized twin of the library.
SHIPPED = BUILD / "lib/libgpupool-preload.so"
OURS = Path(os.environ["GPUPOOL_TESTED_PRELOAD"])


def run(*command, preload=(OURS,), driver=STUBS, stdin="", **variables):
    """The lines that the program prints. It runs outside a job."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("GPUPOOL_", "CUDA_"))}
    env |= {
        "LD_PRELOAD": " ".join(map(str, preload)),
        "LD_LIBRARY_PATH": str(driver),
        "ASAN_OPTIONS": "verify_asan_link_order=0",
    }
    env |= {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, env=env, input=stdin, capture_output=True, text=True, timeout=60, check=False)
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return done.stdout.splitlines()


def dynamic_section(library):
    return subprocess.check_output(["readelf", "--dynamic", library], text=True)


def needed(library):
    return set(re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic_section(library)))


@functools.cache
def exported(library):
    lines = subprocess.check_output(["nm", "--dynamic", "--defined-only", library], text=True).splitlines()
    return frozenset(line.split()[2] for line in lines)


def hooks():
    return exported(SHIPPED) - {"dlsym"}
