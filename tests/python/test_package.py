"""The wheel, as installed."""

import importlib.metadata
import re
import subprocess
from pathlib import Path

import gpupool
import pytest
from support import PROGRAMS, run_python


def test_it_imports_no_framework_until_asked(daemon):
    assert (
        run_python("""
        import sys
        with gpupool.connect() as pool:
            memoryview(pool.array(b"abc"))
        print([name for name in ("numpy", "torch", "cupy", "jax", "asyncio") if name in sys.modules])
        """)
        == "[]"
    )


def test_it_is_typed_and_has_the_librarys_version_and_the_stable_abi():
    distribution = importlib.metadata.distribution("gpupool")
    assert distribution.version == gpupool.__version__
    assert "cp311-abi3" in distribution.read_text("WHEEL")
    assert (PROGRAMS.parent / "py.typed").exists()


@pytest.mark.parametrize("file", ["bin/gpupoold", "bin/gpupoolctl", "_core.abi3.so", "lib/libgpupool-client.so.0"])
def test_it_needs_only_the_c_library_of_the_system(file):
    listing = subprocess.run(["ldd", PROGRAMS.parent / file], check=True, capture_output=True, text=True).stdout
    libraries = dict(re.findall(r"(\S+) => (\S+)", listing))
    outside = {name for name, path in libraries.items() if not Path(path).resolve().is_relative_to(PROGRAMS.parent)}
    assert {name.partition(".")[0] for name in outside} <= {"libc", "libm", "libdl", "libpthread", "librt", "libgcc_s"}
    assert any(name.startswith("libprotobuf-c") for name in libraries.keys() - outside)
