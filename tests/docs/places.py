"""The two places where steps run. Neither can change this machine's files, or reach its services or the network."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy
import safetensors.numpy
from pages import ROOT

HERE = Path(__file__).resolve().parent
BUILD = ROOT / "build"
INSTALLED = ROOT / "build-docs"  # by ./run
PATIENCE_S = 300

_MODELS = Path(os.environ.get("HF_HOME", Path.home() / ".cache/huggingface"))
ENVIRONMENT = {
    "PATH": f"{INSTALLED}/bin:{sys.prefix}/bin:/usr/local/bin:/usr/bin:/usr/sbin:/bin:/sbin",
    "LD_LIBRARY_PATH": f"{BUILD}/fakecuda:{INSTALLED}/lib",
    "PKG_CONFIG_PATH": f"{INSTALLED}/lib/pkgconfig",
    "CMAKE_PREFIX_PATH": str(INSTALLED),
    "FAKECUDA_DIR": "/tmp/test/fake",
    "HF_HOME": str(_MODELS),
    "HF_HUB_OFFLINE": "1",
    "HOME": "/tmp/test/home",
    "USER": "alice",
    "LANG": "C.UTF-8",
    "PYTHONUNBUFFERED": "1",
    "OMP_NUM_THREADS": "1",
}

INSTALLS = re.compile(r"apt install|cmake --install")

Steps = list[tuple[int, str]]  # a block's line, and a command


def _clone(into: Path) -> None:
    """The files of a fresh clone, with the changes that have not been committed yet."""
    files = subprocess.check_output(["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT)
    present = b"\0".join(name for name in files.split(b"\0") if name and (ROOT / os.fsdecode(name)).is_file())
    subprocess.run(["xargs", "-0", "cp", "--parents", "-t", into], input=present, cwd=ROOT, check=True)
    (into / "build-deps").symlink_to(ROOT / "build-deps")


def _lay_out(folder: Path, steps: Steps) -> None:
    for name in "steps", "output", "fake", "home":
        (folder / name).mkdir(parents=True)
    for number, (line, command) in enumerate(steps):
        (folder / f"steps/{number:03}-{line}").write_text(command)
    for name in "play", "interpreter.py":
        shutil.copy(HERE / name, folder)
    shutil.copytree(HERE / "inputs", folder / "inputs")
    work = shutil.copytree(HERE / "inputs", folder / "work")
    safetensors.numpy.save_file({"weight": numpy.ones((256, 256), "float32")}, work / "model.safetensors")
    if any(re.search(r"(?<![\w/])(examples|packaging|tests)/", command) for _, command in steps):
        _clone(work)


def _play(folder: Path, command: list[str | Path], environment: dict[str, str] | None) -> dict[int, str]:
    done = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False
    )
    assert done.returncode == 0, done.stdout
    misuse = folder / "fake/misuse"
    assert not misuse.exists() or not misuse.read_text(), misuse.read_text()
    return {int(path.name): path.read_text(errors="replace") for path in (folder / "output").iterdir()}


def in_sandbox(folder: Path, steps: Steps) -> dict[int, str]:
    """Runs them with this machine's programs and a private daemon, and gives the output of each block by its line."""
    _lay_out(folder, [(0, "start_daemon"), *steps])
    passwd = folder / "passwd"  # for the users that the examples name
    passwd.write_text(Path("/etc/passwd").read_text() + "alice:x:60001:60001:::\nbob:x:60002:60002:::\n")

    command: list[str | Path] = ["bwrap", "--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc", "--tmpfs", "/run"]
    command += ["--tmpfs", "/tmp", "--bind", folder, "/tmp/test", "--ro-bind", passwd, "/etc/passwd"]
    for needed in sorted({ROOT, _MODELS, Path(sys.prefix), Path(sys.base_prefix), *map(Path, sys.path)}):
        if needed.is_relative_to("/tmp"):
            command += ["--ro-bind-try", needed, needed]
    command += ["--unshare-pid", "--unshare-net", "--unshare-ipc", "--die-with-parent", "--new-session"]
    command += ["timeout", str(PATIENCE_S), "/tmp/test/play"]
    return _play(folder, command, ENVIRONMENT | {"built": str(BUILD)})


def in_machine(folder: Path, steps: Steps) -> dict[int, str]:
    """Runs them as a user who may use sudo, in the throwaway machine of tests/systemd. They must leave a daemon."""
    _lay_out(folder, [*steps, (0, "gpupoolctl stats")])
    shutil.copy(HERE / "scenario", folder)
    shutil.copy(BUILD / "fakecuda/libcuda.so.1", folder)
    shutil.copytree(ROOT / "build-packages", folder / "packages")
    (folder / "settings").write_text(f"built={BUILD}\npatience={PATIENCE_S}\n")
    if not any(INSTALLS.search(command) for _, command in steps):
        (folder / "preinstall").touch()
    # `cmake --install` reads the checkout, and writes a list of files to the build, which the overlay discards.
    mounts = [f"--bind-ro={ROOT}", f"--overlay={BUILD}::{BUILD}"]
    return _play(folder, [ROOT / "tests/systemd/machine", "boot", folder, *mounts], None)
