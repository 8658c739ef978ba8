"""Small images, made from files of this machine. None of them has anything of gpupool's that the tools need."""

import platform
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from private_daemon import BUILD, ROOT

ARCH = platform.machine()
# Where some clusters put the driver. Only the image's own LD_LIBRARY_PATH leads there.
DRIVER = "usr/local/nvidia/lib64"
FINDS_DRIVER = f"ENV LD_LIBRARY_PATH=/{DRIVER}"
LOADER = "lib64/ld-linux-x86-64.so.2" if ARCH == "x86_64" else "lib/ld-linux-aarch64.so.1"
GLIBC_PARTS = ("libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1")
HELLO = '#include <stdio.h>\nint main(void) { puts("hello"); }'


def put(root, place, source):
    (root / place).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, root / place)


def libraries_of(program):
    return re.findall(r"\s(/\S+) \(", subprocess.check_output(["ldd", program], text=True))


def add_shell(root):
    put(root, "bin/busybox", "/bin/busybox")
    for name in ("sh", "cat", "chmod", "env", "ls", "mv", "rm", "touch", "true"):
        (root / "bin" / name).symlink_to("busybox")


def compile_text(compiler, text, output, *options):
    output.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run([*compiler, "-xc", "-", "-o", output, *options], input=text.encode(), check=True)


def current(root):
    """This machine's glibc, the driver, a plain CUDA program, and two programs that use the client library."""
    add_shell(root)
    put(root, f"{DRIVER}/libcuda.so.1", BUILD / "fakecuda/libcuda.so.1")
    for program in ("cli-allocator", "cli-holder", "example-ticket"):
        put(root, f"bin/{program}", BUILD / "bin" / program)
        for library in libraries_of(BUILD / "bin" / program):
            path = Path(library)
            put(root, f"{DRIVER}/{path.name}" if path.is_relative_to(BUILD) else library[1:], path)
            if path.name == "libc.so.6":
                for part in GLIBC_PARTS:
                    put(root, path.with_name(part).relative_to("/"), path.with_name(part))
    return [FINDS_DRIVER, 'ENTRYPOINT ["/bin/env"]']


def service(root):
    """Its entry point is a CUDA program, which runs as a user that the machine does not know."""
    current(root)
    return [FINDS_DRIVER, 'ENTRYPOINT ["/bin/cli-allocator"]', "USER 4321"]


def add_old_glibc(root, version):
    """Gives the command that compiles for it."""
    system = ROOT / f"build-deps/glibc-{version}/{ARCH}-conda-linux-gnu/sysroot"
    if not system.exists():
        pytest.skip("the old versions of glibc are fetched with micromamba, which is missing")
    add_shell(root)
    put(root, LOADER, system / "lib64" / Path(LOADER).name)
    for part in GLIBC_PARTS:
        put(root, f"lib64/{part}", system / "lib64" / part)
    return ["cc", f"--sysroot={system}", f"-B{system}/usr/lib64", f"-L{system}/usr/lib64", f"-L{system}/lib64"]


def glibc_2_17(root):
    """The fake driver needs a newer one, so this has no CUDA program."""
    compile_text(add_old_glibc(root, "2.17"), HELLO, root / "bin/hello")
    return []


def glibc_2_28(root):
    """The driver needs libpthread and the others here, as NVIDIA's does."""
    header_folder = re.search(r"GPUPOOL_CUDA_INCLUDE_DIR:\w+=(.*)", (BUILD / "CMakeCache.txt").read_text())[1]
    compiler = [*add_old_glibc(root, "2.28"), "-D_GNU_SOURCE", f"-I{ROOT}", "-idirafter", header_folder]
    driver = root / DRIVER / "libcuda.so.1"
    driver.parent.mkdir(parents=True)
    options = ["-shared", "-fPIC", "-fvisibility=hidden", "-Wl,-Bsymbolic,-soname,libcuda.so.1,--no-as-needed"]
    sources = sorted((ROOT / "tests/fakecuda").glob("*.c"))
    subprocess.run([*compiler, *options, *sources, "-lpthread", "-ldl", "-lm", "-lrt", "-o", driver], check=True)
    subprocess.run([*compiler, ROOT / "tests/cli/allocator.c", driver, "-o", root / "bin/cli-allocator"], check=True)
    return [FINDS_DRIVER]


def musl(root):
    """It preloads a library of its own, which glibc cannot load."""
    add_shell(root)
    put(root, f"lib/ld-musl-{ARCH}.so.1", f"/lib/ld-musl-{ARCH}.so.1")
    compile_text(["musl-gcc"], HELLO, root / "bin/hello")
    compile_text(["musl-gcc"], "int own;", root / "lib/own.so", "-shared", "-fPIC")
    return ["ENV LD_PRELOAD=/lib/own.so"]


def empty(root):
    (root / "nothing").touch()
    return []
