"""The wheel, as installed."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sysconfig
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


@pytest.mark.parametrize(
    "file",
    ["bin/gpupoold", "bin/gpupoolctl", "_core.abi3.so", "lib/libgpupool-client.so.0", "lib/libgpupool-preload.so"],
)
def test_it_needs_only_the_c_library_of_the_system(file):
    listing = subprocess.run(["ldd", PROGRAMS.parent / file], check=True, capture_output=True, text=True).stdout
    libraries = dict(re.findall(r"(\S+) => (\S+)", listing))
    outside = {name for name, path in libraries.items() if not Path(path).resolve().is_relative_to(PROGRAMS.parent)}
    assert {name.partition(".")[0] for name in outside} <= {"libc", "libm", "libdl", "libpthread", "librt", "libgcc_s"}
    # The preloaded library has its own copy inside it.
    assert any(name.startswith("libprotobuf-c") for name in libraries.keys() - outside) == ("preload" not in file)


def test_each_library_that_it_carries_has_its_licence_and_a_name_of_its_own():
    licences = PROGRAMS.parent / "lib/licenses"
    carried = [path.name for path in licences.parent.glob("lib*.so*") if not path.name.startswith("libgpupool")]
    assert carried
    for name in carried:
        renamed = re.match(r"(.+)-[0-9a-f]{8}\.", name)
        assert renamed, name
        terms = (licences / f"{renamed[1]}.txt").read_text()
        assert "copyright" in terms.lower()
        for cited in re.findall(r"/usr/share/common-licenses/([-.\w]*\w)", terms):
            assert (licences / "common" / cited).exists()


def test_its_command_runs_a_job_and_leaves_no_trace_of_python(daemon):
    command = [Path(sysconfig.get_path("scripts")) / "gpupoolctl", "run"]
    plain = {name: value for name, value in os.environ.items() if not name.startswith(("LC_", "LANG"))}

    def output(*words):
        return subprocess.run(words, env=plain, check=True, capture_output=True, text=True).stdout

    signals = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    assert output(*command, *signals) == output(*signals)
    added = set(output(*command, "env", "-0").split("\0")) ^ set(output("env", "-0").split("\0"))
    assert {entry.partition("=")[0] for entry in added} == {"ASAN_OPTIONS", "GPUPOOL_JOB", "LD_PRELOAD"}
    assert f"{PROGRAMS.parent}/lib/libgpupool-preload.so" in output(*command, "cat", "/proc/self/maps")


def test_a_job_gets_the_preloaded_library_from_a_folder_with_a_space(daemon, tmp_path):
    package = tmp_path / "my venv"
    for folder in ("bin", "lib"):
        shutil.copytree(PROGRAMS.parent / folder, package / folder)
    command = [package / "bin/gpupoolctl", "run", "cat", "/proc/self/maps"]
    maps = subprocess.check_output(command, env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)}, text=True)
    assert f"{package}/lib/libgpupool-preload.so" in maps
