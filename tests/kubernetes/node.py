"""Runs the containers of a pod with Podman, as the kubelet would. It knows only the fields that our pods use."""

import itertools
import os
import shutil
from pathlib import Path

from chart import config_of
from images import ARCH, DRIVER, GLIBC_PARTS, libraries_of, put
from private_daemon import BUILD, wait_until

POD_IP = "127.0.0.1"


def gpupool(root):
    """Stands in for packaging/Containerfile, which takes minutes to build."""
    programs = [BUILD / "bin" / name for name in ("gpupoold", "gpupoolctl", "gpupool-exporter")]
    for program in (*programs, Path(shutil.which("chown"))):
        put(root, f"usr/bin/{program.name}", program)
        for library in libraries_of(program):
            put(root, library[1:], library)
    for name in ("gpupool-launcher", "libgpupool-preload.so", "ld.so.preload"):
        put(root, f"usr/lib/{name}", BUILD / "lib" / name)
    for part in (*GLIBC_PARTS, "libnss_files.so.2"):
        put(root, f"lib/{ARCH}-linux-gnu/{part}", f"/lib/{ARCH}-linux-gnu/{part}")
    return ["ENV PATH=/usr/bin"]


class Node:
    def __init__(self, podman, folder, objects):
        self.podman, self.objects = podman, objects
        self.config = folder / "configmap"
        self.models = folder / "models"
        self.numbers = itertools.count()
        self.models.mkdir()
        self.config.mkdir()
        (self.config / "gpupool.conf").symlink_to("..data/gpupool.conf")
        self.project(objects)
        if archive := os.environ.get("GPUPOOL_TEST_IMAGE"):
            self.image = podman("load", "--quiet", "--input", archive).stdout.split()[-1]
        else:
            self.image = podman.image(gpupool)

    def project(self, objects):
        """The kubelet writes a ConfigMap into a new folder, and then replaces a link to it."""
        version = self.config / f"..{next(self.numbers)}"
        version.mkdir()
        (version / "gpupool.conf").write_text(config_of(objects))
        (self.config / "..new").symlink_to(version.name)
        (self.config / "..new").rename(self.config / "..data")

    def source(self, volume):
        if "configMap" in volume:
            return self.config
        if "emptyDir" in volume:
            path = self.models.with_name(volume["name"])
            path.mkdir(exist_ok=True)
            path.chmod(0o777)
            return path
        if claim := volume.get("persistentVolumeClaim", {}).get("claimName"):
            if claim == "models":
                return self.models
            name = self.objects["PersistentVolumeClaim", claim]["spec"]["volumeName"]
            volume = self.objects["PersistentVolume", name]["spec"]
        path = Path(volume["hostPath"]["path"])
        if volume["hostPath"]["type"] == "DirectoryOrCreate":
            path.mkdir(exist_ok=True)
        wait_until(path.is_dir)
        return path

    def flags(self, pod, container):
        security = pod["securityContext"] | container["securityContext"]
        variables = {each["name"]: each.get("value", POD_IP) for each in container.get("env", [])}
        volumes = {each["name"]: each for each in pod["volumes"]}

        yield from (
            *self.podman.options,
            "--network=host",
            f"--user={security['runAsUser']}:{security.get('runAsGroup', 0)}",
        )
        yield from (f"--env={name}={value}" for name, value in variables.items())
        yield from (f"--cap-{verb}={each}" for verb, names in security["capabilities"].items() for each in names)
        for mount in container["volumeMounts"]:
            mode = "ro" if mount.get("readOnly") else "rw"
            source = self.source(volumes[mount["name"]]) / mount.get("subPath", "")
            yield f"--volume={source}:{mount['mountPath']}:{mode}"
        if pod.get("hostPID"):
            yield "--pid=host"
        if security.get("readOnlyRootFilesystem"):
            yield from ("--read-only", "--read-only-tmpfs=false")
        if not security["allowPrivilegeEscalation"]:
            yield "--security-opt=no-new-privileges"
        # What NVIDIA's runtime does.
        if pod.get("runtimeClassName") == "nvidia" and "NVIDIA_VISIBLE_DEVICES" in variables:
            yield from (f"--volume={BUILD}/fakecuda:/{DRIVER}:ro", f"--env=LD_LIBRARY_PATH=/{DRIVER}")

    def run(self, pod, container, *options, command=None, **expected):
        words = [word.replace("$(POD_IP)", POD_IP) for word in command or container["command"]]
        return self.podman("run", *options, *self.flags(pod, container), self.image, *words, **expected)

    def start(self, pod, container):
        self.run(pod, container, "--detach", "--log-driver=k8s-file", f"--name={container['name']}")

    def start_pod(self, pod):
        for container in pod["initContainers"]:
            self.run(pod, container, "--rm")
        for container in pod["containers"]:
            self.start(pod, container)

    def end(self, name, signal):
        """Gives the exit status."""
        self.podman("kill", f"--signal={signal}", name)
        status = int(self.podman("wait", "--interval=20ms", name).stdout)
        self.podman("rm", name)
        return status

    def log(self, name):
        return self.podman("logs", name).stderr

    def probe(self, container, kind):
        return self.podman.attach("exec", container["name"], *container[kind]["exec"]["command"])

    def passes(self, container, kind):
        probe = self.probe(container, kind)
        probe.finish()
        return probe.returncode == 0
