"""A process has one copy of the C library, whether Python or a C plug-in loads it first."""

import shutil
import subprocess

import gpupool
import pytest
from support import PROGRAMS, ROOT, run_python

SONAME = "libgpupool-client.so.0"
CARRIED = PROGRAMS.parent / "lib"

PLUG_IN = """
#include <gpupool/gpupool.h>

void *open_ticket(const char *text)
{
    gpupool_options options = {.struct_size = sizeof(options), .sharing = GPUPOOL_SHARING_IPC};
    gpupool_ticket ticket;
    gpupool *pool;
    void *data;

    if (gpupool_connect(&options, &pool) || gpupool_ticket_parse(text, &ticket))
        return NULL;
    return gpupool_open(pool, &ticket, &data, NULL) == GPUPOOL_OK ? data : NULL;
}
"""


def compile_library(path, source, *options):
    command = ["cc", "-shared", "-fPIC", f"-I{ROOT / 'include'}", "-o", path, "-xc", "-", "-xnone", *options]
    subprocess.run(command, input=source, text=True, check=True)
    return path


@pytest.fixture(scope="module")
def plug_in(tmp_path_factory):
    """It finds a copy of the library in its own folder."""
    folder = shutil.copytree(CARRIED, tmp_path_factory.mktemp("plug-in") / "lib")
    return compile_library(folder / "plug-in.so", PLUG_IN, folder / SONAME, f"-Wl,-rpath,{folder}")


@pytest.mark.parametrize("python_first", [True, False], ids=["python first", "plug-in first"])
def test_python_and_a_plug_in_share_the_library_and_its_mappings(fake, daemon, plug_in, python_first):
    with gpupool.connect(sharing="ipc").array(b"shared", device="cuda:0") as buffer:
        printed = run_python(
            f"""
            import ctypes
            {"import gpupool" if python_first else ""}
            plug_in = ctypes.CDLL("{plug_in}")
            import gpupool

            plug_in.open_ticket.restype = ctypes.c_void_p
            opened = gpupool.connect(sharing="ipc").open("{buffer.share()}")
            print(plug_in.open_ticket(b"{buffer.share()}") == opened.address)
            fake = ctypes.CDLL("libcuda.so.1")
            print(fake.fakecuda_calls(0, b"cuIpcOpenMemHandle"))
            print(*{{line.split()[-1] for line in open("/proc/self/maps") if "libgpupool-client" in line}})
            """,
            prelude="",
        )
    first = (CARRIED if python_first else plug_in.parent) / SONAME
    assert printed.split() == ["True", "1", str(first.resolve())]


def import_after(library):
    return run_python(
        f"""
        import ctypes
        ctypes.CDLL("{library}")
        try:
            import gpupool
        except ImportError as error:
            print(error)
        """,
        prelude="",
    )


def test_a_library_that_lacks_a_call_is_named_with_the_remedy(tmp_path):
    (tmp_path / "versions").write_text("GPUPOOL_0.1 { global: gpupool_*; local: *; };")
    linking = [f"-Wl,-soname,{SONAME}", f"-Wl,--version-script={tmp_path / 'versions'}"]
    old = compile_library(tmp_path / SONAME, 'const char *gpupool_version(void) { return "0.1.0"; }', *linking)
    said = import_after(old)
    assert f"already loaded {old}, which is too old" in said
    assert "import gpupool before" in said


def test_an_older_release_is_refused_even_if_it_has_every_call(tmp_path):
    older = shutil.copytree(CARRIED, tmp_path / "lib") / SONAME
    image = older.read_bytes()
    release = b"\0%s\0" % gpupool.__version__.encode()
    assert release in image
    older.write_bytes(image.replace(release, b"\0" + b"0.0".ljust(len(release) - 1, b"\0")))
    assert "libgpupool-client 0.0 is older" in import_after(older)
