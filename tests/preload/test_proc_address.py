"""cuGetProcAddress gives the hook of the right form, or else exactly what the driver gives."""

import os
from pathlib import Path

import pytest
from build import CUDA_INCLUDE, FAKE, HELPERS, OURS, hooks, run
from cuda_header import CudaHeader, Typedefs, plain_name

TYPEDEFS = Typedefs(CUDA_INCLUDE)
HEADER = CudaHeader((CUDA_INCLUDE / "cuda.h").read_text())
PER_THREAD = 2


def hooks_given(lines):
    """Checks lines of print_lookup() in helper.h, and returns the hooks among their answers."""
    given = set()
    for line in lines:
        name, version, flags, drivers, answer = line.split()
        if int(version) > HEADER.version:
            continue
        symbol = TYPEDEFS.symbol(name.strip("'"), int(version), int(flags) == PER_THREAD)
        assert answer == (symbol if drivers == "found" and symbol in hooks() else "driver"), line
        given.add(answer)
    return given - {"driver"}


def look_up(lookups, folder):
    text = "".join(f"'{name}' {version} {flags}\n" for name, version, flags in lookups)
    lines = run(HELPERS / "preload-lookups", stdin=text, driver=FAKE, FAKECUDA_DIR=folder)
    assert len(lines) == 2 * len(lookups)
    return lines


def test_every_function_in_every_version_and_stream_variant(tmp_path):
    lookups = [
        (name, version, flags)
        for name in list(TYPEDEFS.legacy)
        for since in TYPEDEFS.versions(name)
        for version in {since - 10, since, min(HEADER.version, 13000)}
        for flags in (0, 1, PER_THREAD)
    ]
    assert hooks_given(look_up(lookups, tmp_path)) == hooks() & HEADER.symbols


def test_what_the_driver_refuses_stays_refused(tmp_path):
    lookups = [("", 0, 0), ("cuMemAlloc", 99000, 0), ("cuMemAlloc", 12000, 64), ("nvmlDeviceGetMemoryInfo", 12000, 0)]
    assert {line.split(maxsplit=3)[3] for line in look_up(lookups, tmp_path)} == {"missing driver"}


def test_a_recorded_list_of_lookups(tmp_path):
    path = os.environ.get("GPUPOOL_TEST_LOOKUPS")
    if not path:
        pytest.skip("GPUPOOL_TEST_LOOKUPS names no file with lines of NAME VERSION FLAGS")
    lookups = [line.split() for line in Path(path).read_text().splitlines()]
    given = hooks_given(look_up(lookups, tmp_path))
    assert set(map(plain_name, given)) == {name for name, *_ in lookups} & set(
        map(plain_name, hooks() & HEADER.symbols)
    )


@pytest.mark.parametrize("kind", ["static", "shared", "per-thread"])
def test_the_lookups_of_nvidias_runtime(kind, tmp_path):
    program = HELPERS / f"preload-runtime-{kind}"
    if not program.exists():
        pytest.skip("the build found no CUDA runtime")
    lines = run(program, preload=(HELPERS / "libobserver.so", OURS), driver=FAKE, FAKECUDA_DIR=tmp_path)
    assert len(lines) > 300
    assert hooks_given(lines) >= {
        *("cuGetProcAddress", "cuGetProcAddress_v2", "cuMemAlloc_v2", "cuMemFree_v2", "cuMemGetInfo_v2"),
        *("cuMemAllocAsync", "cuMemAllocAsync_ptsz", "cuDevicePrimaryCtxReset"),
    }


def ask_the_future(script):
    return run(HELPERS / "preload-probe", "open", "libcuda.so.1", *script.split(), driver=HELPERS / "future")


def test_a_newer_version_gets_the_hook_only_if_its_function_is_the_known_one():
    assert ask_the_future("ask cuMemAlloc 13010 call") == [f"0 {OURS.name}", "stub cuMemAlloc_v2", "7777"]
    assert ask_the_future("ask cuMemFree 14000 call") == [f"0 {OURS.name}", "stub cuMemFree_v2", "7777"]
    assert ask_the_future("ask cuMemAlloc 14000 call") == ["0 libcuda.so.1", "stub cuMemAlloc_v3", "7777"]


def test_nothing_is_substituted_unless_the_driver_succeeds():
    assert ask_the_future("ask cuMemFree 14010 ask cuMemCreate 13000") == ["1 libcuda.so.1", "0 none"]


def test_a_function_that_the_driver_does_not_export_is_still_reached():
    assert ask_the_future("ask cuDeviceTotalMem 13000 call") == [f"0 {OURS.name}", "stub without a symbol", "7777"]
