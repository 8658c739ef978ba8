"""Linking and dlsym reach the hooks, and all else is as it is without the library. probe.c explains the scripts."""

import re
import sys

import pytest
from build import HELPERS, OURS, SHIPPED, STUBS, dynamic_section, exported, hooks, run

HOOK = OURS.name
TOTAL = "cuDeviceTotalMem_v2"
REACHED = [f"stub {TOTAL}", "7777"]
NOT_FOUND = "500"
PER_THREAD_HOOKS = {symbol for symbol in hooks() if symbol.endswith("_ptsz")}
CU_STREAM_PER_THREAD = "0x2"


def lib(name):
    return HELPERS / f"lib{name}.so"


def probe(script, program="probe", **options):
    return run(HELPERS / f"preload-{program}", *script.split(), **options)


def unchanged(script, others=(), **options):
    """What the script prints, which must be the same without our library."""
    lines = probe(script, preload=(OURS, *others), **options)
    assert lines == probe(script, preload=others, **options)
    return lines


def test_it_exports_the_hooks_and_dlsym_alone():
    in_table = exported(STUBS / "libcuda.so.1") - {"cuInit"} | exported(STUBS / "libnvidia-ml.so.1")
    assert exported(SHIPPED) == in_table | {"dlsym"}


def test_it_is_never_unloaded():
    assert re.search(r"FLAGS_1.*NODELETE", dynamic_section(SHIPPED))


def test_no_protobuf_library_enters_a_program_that_may_have_its_own():
    assert not any("protobuf" in line for line in run("cat", "/proc/self/maps", preload=(SHIPPED,)))


def test_a_program_without_cuda_gets_no_thread_descriptor_or_driver():
    script = f"find default puts find default {TOTAL} state loaded libcuda.so.1 loaded libnvidia-ml.so.1"
    assert unchanged(script)[-2:] == ["not loaded"] * 2
    assert run("sh", "-c", "echo works | cat", preload=(SHIPPED,)) == ["works"]


def test_each_hook_is_found_in_the_driver_and_calls_the_function_of_its_name():
    script, expected = "", []
    for symbol in sorted(hooks() - PER_THREAD_HOOKS):
        script += f" open {'libnvidia-ml.so.1' if 'nvml' in symbol else 'libcuda.so.1'} find opened {symbol} call"
        expected += [HOOK, f"stub {symbol}", "7777"]
    assert probe(script) == expected


@pytest.mark.parametrize("symbol", sorted(PER_THREAD_HOOKS))
def test_a_per_thread_hook_takes_null_for_the_threads_own_stream(symbol):
    found, call, result = probe(f"open libcuda.so.1 find opened {symbol} call-with-nulls", STUB_SHOWS_ARGUMENTS=1)
    _, called, *arguments = call.split()
    assert (found, result) == (HOOK, "7777")
    assert called == symbol or (f"{called}_ptsz" == symbol and CU_STREAM_PER_THREAD in arguments)


def test_a_linked_program_calls_the_hook():
    assert probe("find-linked call", "linked") == [HOOK, *REACHED]
    assert probe("find-linked call", "linked", preload=()) == ["libcuda.so.1", *REACHED]


def test_a_driver_is_known_when_opened_by_a_path_or_another_name():
    for name in STUBS / "libcuda.so.1", STUBS / "libcuda.so":
        assert probe(f"open {name} find opened {TOTAL} call", driver="") == [HOOK, *REACHED]
    assert probe(f"open {lib('plugin')} find opened {TOTAL} call") == [HOOK, *REACHED]


@pytest.mark.parametrize("where", ["default", "program"])
def test_the_global_scope_has_the_function_only_if_the_driver_is_in_it(where):
    assert unchanged(f"find {where} {TOTAL} find {where} nvmlDeviceGetMemoryInfo") == ["none"] * 2
    assert unchanged(f"open libcuda.so.1 find {where} {TOTAL}") == ["none"]
    assert probe(f"open-global libcuda.so.1 find {where} {TOTAL} call") == [HOOK, *REACHED]


def test_a_library_finds_by_default_what_was_opened_with_it():
    assert probe(f"open {lib('plugin')} from libplugin.so find default {TOTAL} call") == [HOOK, *REACHED]
    assert unchanged(f"open {lib('first')} from libfirst.so find default {TOTAL}") == ["none"]
    assert unchanged(f"open {lib('first')} from libfirst.so find default cudnnCreate") == ["libfirst.so"]


def test_an_unrelated_library_has_no_such_function():
    assert unchanged(f"open {lib('first')} find opened {TOTAL}") == ["none"]
    assert unchanged(f"open libcuda.so.1 open {lib('first')} find opened {TOTAL}") == ["none"]


@pytest.mark.parametrize(
    "script",
    [
        f"open {lib('namesake')} find opened",
        f"open libcuda.so.1 open {lib('namesake')} find opened",
        f"open-global {lib('namesake')} find default",
        f"open libcuda.so.1 open {lib('namesake')} from libnamesake.so find default",
    ],
    ids=["alone", "beside the driver", "global", "by itself"],
)
def test_another_librarys_own_function_of_that_name_is_left_alone(script):
    assert unchanged(f"{script} {TOTAL} call") == ["libnamesake.so", "3"]


def test_only_whole_names_are_hooked():
    names = ["cudnnCreate", "cuMemAlloc_v2_extended", "cuInit", "cuMemAlloc_v", "cu"]
    script = f"open {lib('plugin')} " + " ".join(f"find opened {name}" for name in names)
    assert unchanged(script) == ["libplugin.so", "libplugin.so", "libcuda.so.1", "none", "none"]


@pytest.mark.parametrize("place", [0, 1, 2])
def test_rtld_next_goes_on_from_the_caller(place):
    preload = [lib("first"), lib("second")]
    preload.insert(place, OURS)
    script = "find next cudnnCreate from libfirst.so find next cudnnCreate from libsecond.so find next cudnnCreate"
    assert probe(script, preload=preload) == ["libfirst.so", "libsecond.so", "none"]


def test_rtld_next_finds_the_hook_only_from_before_it():
    script = f"from libfirst.so find next {TOTAL} from libsecond.so find next {TOTAL}"
    assert probe(script, "linked", preload=(lib("first"), OURS, lib("second"))) == [HOOK, "libcuda.so.1"]


@pytest.mark.parametrize("tool", ["tool-next", "tool-handle", "tool-dlsym"])
def test_a_linked_call_passes_another_interposer_once(tool):
    for preload in (OURS, lib(tool)), (lib(tool), OURS):
        assert probe("call-linked", "linked", preload=preload) == [tool, *REACHED]


@pytest.mark.parametrize("tool", ["tool-next", "tool-handle", "tool-dlsym", "tool-hidden"])
def test_a_hook_from_dlsym_leads_through_a_later_interposer(tool):
    script = f"open-global libcuda.so.1 find opened {TOTAL} call"
    assert probe(script, preload=(OURS, lib(tool))) == [HOOK, tool, *REACHED]


def test_a_chain_of_later_interposers_does_not_loop():
    preload = (OURS, lib("tool-next"), lib("tool-handle"))
    assert probe("call-linked", "linked", preload=preload) == ["tool-next", "tool-handle", *REACHED]


def test_an_earlier_interposer_stays_in_front_and_is_given_the_hook():
    preload = (lib("tool-handle"), OURS, lib("tool-next"))
    lines = probe(f"find default {TOTAL} call", "linked", preload=preload)
    assert lines == ["libtool-handle.so", "tool-handle", "tool-next", *REACHED]


def test_a_constructor_that_runs_before_ours_can_call():
    # The loader starts the libraries in the reverse of their order.
    assert probe("", preload=(OURS, lib("early"))) == [f"stub {TOTAL}", f"early {HOOK} 7777"]


def test_a_missing_driver_is_not_loaded_and_not_remembered():
    lines = probe("call-linked loaded libcuda.so.1 open libcuda.so.1 call-linked")
    assert lines == [NOT_FOUND, "not loaded", *REACHED]


@pytest.mark.parametrize(
    ("library", "symbol"), [("libcuda.so.1", TOTAL), ("libnvidia-ml.so.1", "nvmlDeviceGetMemoryInfo")]
)
def test_a_library_can_be_closed_and_opened_again(library, symbol):
    use = f"open {library} find opened {symbol} call close"
    once = [HOOK, f"stub {symbol}", "7777"]
    assert probe(f"{use} loaded {library} {use}") == [*once, "loaded", *once]
    assert probe(f"open {library} find opened {symbol} close loaded {library}") == [HOOK, "not loaded"]


def test_ctypes_gets_the_hook():
    script = f"""
import ctypes
assert not hasattr(ctypes.CDLL(None), "{TOTAL}")
driver = ctypes.CDLL("libcuda.so.1")
file_and_more = (ctypes.c_char_p * 4)()
assert ctypes.CDLL(None).dladdr(driver.{TOTAL}, file_and_more)
assert file_and_more[0] == b"{SHIPPED}"
assert driver.{TOTAL}(ctypes.byref(ctypes.c_size_t()), 0) == 7777
"""
    assert run(sys.executable, "-c", script, preload=(SHIPPED,)) == [f"stub {TOTAL}"]
