"""The commands of docs/containers.md, as they stand there."""

import shlex
import subprocess

import images
from pages import ROOT, blocks_of, example
from private_daemon import BUILD, PATIENCE_S, wait_until

# The tests are root already, and have a /run and an /etc of their own, but no systemd.
STAND_INS = """
sudo() { "$@"; }
systemctl() {
    [[ $* == 'reload gpupoold' ]]
    kill -HUP "$DAEMON"
    until [[ -S /run/gpupool/speech/gpupool.sock ]]; do sleep 0.01; done
}
podman() { command podman "$1" %s "${@:2}"; }
"""


def client(root):
    """Its own command needs the daemon."""
    return [*images.current(root), 'CMD ["example-ticket", "send", "host", "hello"]']


def test_the_guide(podman, daemon, tmp_path):
    config, log = tmp_path / "gpupool.conf", tmp_path / "log"
    config.touch()
    env = podman.env | {name: daemon.env[name] for name in ("LD_LIBRARY_PATH", "FAKECUDA_DIR")}
    env |= {"PATH": f"{BUILD}/bin:{env['PATH']}", "IMAGE": podman.image(client)}
    blocks = [block.text for block in blocks_of((ROOT / "docs/containers.md").read_text()) if block.language == "sh"]

    # The guide needs a daemon on the default socket, which the shared one is not.
    with log.open("w") as stderr, subprocess.Popen(["gpupoold", "--config", config], env=env, stderr=stderr) as own:
        try:
            wait_until(lambda: "is ready" in log.read_text() or own.poll() is not None)
            config.write_text(example("docs/containers.md", "[tenant vision]"))
            for block in blocks:
                command = ["bash", "-euo", "pipefail", "-c", STAND_INS % shlex.join(podman.options) + block]
                subprocess.run(command, env=env | {"DAEMON": str(own.pid)}, timeout=PATIENCE_S, check=True)
        finally:
            own.terminate()
            daemon.run("cdi")
