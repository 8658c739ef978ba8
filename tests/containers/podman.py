"""Podman, with its storage in the tests' own mount namespace, and containers that a test talks to."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

from job_runner import read_line
from private_daemon import PATIENCE_S

CGROUP = "gpupool-test-containers"
# A machine that is itself a container may refuse Podman's own default limits.
SETTINGS = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
netns = "none"
log_driver = "none"
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "none"
"""
STORAGE = """
[storage]
driver = "vfs"
graphroot = "/var/lib/containers/storage"
runroot = "/run/containers/storage"
"""


class Container(subprocess.Popen):
    """The client that is attached to a running container, or to a program that `podman exec` has started."""

    def line(self):
        return read_line(self.stdout)

    def ask(self, line):
        os.write(self.stdin.fileno(), f"{line}\n".encode())
        return self.line()

    def allocate(self, size):
        """For cli-allocator."""
        return int(self.ask(size))

    def do(self, command, status=0):
        """For a shell. Gives all that the command printed."""
        lines = [self.ask(f"({command}) </dev/null 2>&1; printf '\\nstatus %d\\n' $?")]
        while not lines[-1].startswith("status "):
            lines.append(self.line())
        assert lines[-1] == f"status {status}", (command, lines)
        return "\n".join(lines[:-1]).strip()

    def json(self, command):
        return json.loads(self.do(f"gpupoolctl {command} --json"))

    def finish(self):
        """Ends its standard input, and gives its standard error."""
        return self.communicate(timeout=PATIENCE_S)[1].decode()


class Podman:
    def __init__(self, folder, driver_state):
        (folder / "containers.conf").write_text(SETTINGS)
        (folder / "storage.conf").write_text(STORAGE)
        self.env = {
            "PATH": os.environ["PATH"],
            "CONTAINERS_CONF": str(folder / "containers.conf"),
            "CONTAINERS_STORAGE_CONF": str(folder / "storage.conf"),
        }
        self.options = [f"--cgroup-parent=/{CGROUP}", f"--volume={driver_state}:/gpu", "--env=FAKECUDA_DIR=/gpu"]
        self.images = set()
        self.attached = []

    def __call__(self, *words, status=0, stdin=""):
        done = subprocess.run(
            ["podman", *words],
            env=self.env,
            input=stdin,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
            check=False,
        )
        assert done.returncode == status, (words, done.stdout, done.stderr)
        return done

    def attach(self, *words):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self.attached.append(Container(["podman", *words], env=self.env, bufsize=0, **pipes))
        return self.attached[-1]

    def image(self, fill):
        """`fill` is a function of images.py."""
        if fill not in self.images:
            with tempfile.TemporaryDirectory() as folder:
                root, archive = Path(folder, "root"), Path(folder, "root.tar")
                root.mkdir()
                changes = [f"--change={line}" for line in fill(root)]
                subprocess.run(["tar", "-C", root, "--mode=a+rX", "-cf", archive, "."], check=True)
                self("import", *changes, archive, fill.__name__)
            self.images.add(fill)
        return f"localhost/{fill.__name__}"

    def run_words(self, devices, image, command, options):
        flags = [f"--device=gpupool.io/tenant={name}" for name in devices.split()]
        return ["run", "--rm", "--interactive", *self.options, *flags, *options, self.image(image), *command]

    def run(self, devices, image, *command, options=(), **expected):
        return self(*self.run_words(devices, image, command, options), **expected)

    def start(self, devices, image, *command, options=()):
        return self.attach(*self.run_words(devices, image, command, options))

    def end_attached(self):
        while self.attached:
            if (container := self.attached.pop()).returncode is None:
                container.finish()

    def clean_up(self):
        self("rm", "--all", "--force", "--time=0")
        cgroups = Path("/sys/fs/cgroup")
        for parent in [*cgroups.glob(CGROUP), *cgroups.glob(f"*/{CGROUP}")]:
            # Podman's last processes may still be leaving. An empty cgroup that stays does no harm.
            subprocess.run(["find", parent, "-depth", "-type", "d", "-delete"], capture_output=True, check=False)
