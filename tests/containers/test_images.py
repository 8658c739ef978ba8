"""Images with another C library, or none."""

import images
from job_runner import OUT_OF_MEMORY, SUCCESS, read_line
from private_daemon import MIB

END_OF_FILE = b"\x04"


def test_the_oldest_glibc_loads_the_library(podman):
    shell = podman.start("small.limited", images.glibc_2_17, "sh")
    assert "libgpupool-preload.so" in shell.do("LD_TRACE_LOADED_OBJECTS=1 hello")
    assert shell.do("LD_BIND_NOW=1 hello") == "hello"
    assert shell.do("gpupoolctl run hello") == "hello"
    assert shell.finish() == ""


def test_an_old_glibc_has_the_limit_and_gpupoolctl_uses_its_driver(podman):
    shell = podman.start("small.limited", images.glibc_2_28, "sh")
    results = shell.do(f"(echo {40 * MIB}; echo {40 * MIB}) | cli-allocator", status=1)
    assert results.split() == [str(SUCCESS), str(OUT_OF_MEMORY)]
    assert shell.do(f"echo {10 * MIB} | gpupoolctl run --pool cli-allocator") == str(SUCCESS)
    shell.do("echo weights >/data && gpupoolctl load /data --name old --device cuda:0")
    assert shell.do("gpupoolctl cat old $(gpupoolctl ls --names old) | cat") == "weights"
    shell.do("gpupoolctl rm old")
    assert shell.finish() == ""


def test_musl_has_gpupoolctl_and_is_told_that_it_has_no_limit(podman):
    shell = podman.start("small.limited", images.musl, "sh")
    assert "this image has musl" in read_line(shell.stderr)
    assert shell.do("hello") == "hello"
    assert "cuda:0" in shell.do("gpupoolctl stats")
    assert "runs on musl" in shell.do("gpupoolctl run hello", status=125)
    variables = shell.do("gpupoolctl run env").splitlines()
    assert [line for line in variables if "LD_" in line] == [
        "LD_PRELOAD=/opt/gpupool-tools/libgpupool-preload.so:/lib/own.so"
    ]


def test_the_warning_reaches_a_terminal(podman):
    container = podman.start("small.limited", images.musl, "cat", options=["--tty"])
    assert "not under the tenant's limit" in container.line()
    container.stdin.write(END_OF_FILE)


def test_an_empty_image_has_gpupoolctl_and_names_in_any_script(podman, daemon):
    command = ("gpupoolctl", "load", "/opt/gpupool-tools/gpupoolctl", "--name", "modèle", "--device", "host")
    assert podman.run("speech", images.empty, *command, options=["--read-only"]).stderr == ""
    assert "modèle" in daemon.text("ls")
    daemon.run("rm", "~speech/modèle")


def test_an_empty_image_is_told_that_it_has_no_limit(podman):
    receiver = podman.start("speech.limited", images.empty, "gpupoolctl", "receive", "greetings")
    assert "this image has no /lib" in read_line(receiver.stderr)
    podman("kill", "--latest")


def test_the_images_variables_stay_as_they_are(podman):
    def variables(devices):
        return sorted(podman.run(devices, images.musl, "env", options=["--hostname=same"]).stdout.splitlines())

    assert variables("vision.limited") == variables("")
