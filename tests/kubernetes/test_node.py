"""The chart's own containers, commands and probes, through the life of a node. The tests follow one another."""

import copy
import json
import subprocess
import urllib.request

import images
import pytest
from chart import EXAMPLE, LIMITED_POD, VALUES, by_name, pod_of, render, tool
from job_runner import OUT_OF_MEMORY, SUCCESS
from node import POD_IP, Node
from podman import Podman
from private_daemon import MIB, PATIENCE_S, wait_until

WEIGHTS = "weights " * 1000
PROMETHEUS = 9090


def get(port, path):
    """Empty while nothing answers."""
    try:
        with urllib.request.urlopen(f"http://{POD_IP}:{port}{path}", timeout=PATIENCE_S) as response:
            return response.read().decode() or "OK"
    except OSError:
        return ""


class Release(Node):
    def __init__(self, podman, folder):
        super().__init__(podman, folder, render())
        self.pod, self.store_pod = (pod_of(self.objects["DaemonSet", name]) for name in ("gpupool", "gpupool-store"))
        self.daemon, self.exporter = self.pod["containers"]
        self.port = self.exporter["ports"][0]["containerPort"]
        (self.models / "weights").write_text(WEIGHTS)
        (self.models / "large").write_bytes(bytes(65 * MIB))

    def ctl(self, tenant, *words, **expected):
        """In a new pod like the example's."""
        pod = copy.deepcopy(pod_of(by_name(EXAMPLE.read_text())["Deployment", "gpt2"]))
        pod["volumes"][0]["persistentVolumeClaim"]["claimName"] = f"gpupool-{tenant}"
        return self.run(pod, pod["containers"][0], "--rm", command=["gpupoolctl", *words], **expected)

    def has_the_model(self):
        return self.ctl("vision", "cat", "model", "data").stdout == WEIGHTS

    def metrics(self):
        return get(self.port, "/metrics")


@pytest.fixture(scope="module")
def node(folder):
    state = folder / "gpu"
    state.mkdir()
    state.chmod(0o777)
    podman = Podman(folder, state)
    try:
        node = Release(podman, folder)
        job = {"job_name": "pool", "scrape_interval": "1s", "static_configs": [{"targets": [f"{POD_IP}:{node.port}"]}]}
        (folder / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
        command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=series"]
        with subprocess.Popen([*command, f"--web.listen-address={POD_IP}:{PROMETHEUS}"], cwd=folder) as prometheus:
            yield node
            prometheus.kill()
    finally:
        podman.clean_up()
    misuse = state / "misuse"
    assert not misuse.exists() or not misuse.read_text(), misuse.read_text()


def test_the_daemon_is_ready_once_its_store_has_come(node):
    node.start_pod(node.pod)
    wait_until(lambda: "waiting for the store" in node.log("daemon"))
    assert not node.passes(node.daemon, "startupProbe")
    wait_until(lambda: get(node.port, node.exporter["livenessProbe"]["httpGet"]["path"]))
    assert node.metrics().endswith("\ngpupool_up 0\n")

    node.start_pod(node.store_pod)
    wait_until(lambda: node.passes(node.daemon, "startupProbe"))
    assert node.passes(node.daemon, "readinessProbe")
    assert node.passes(node.daemon, "livenessProbe")


def test_a_claim_makes_a_pod_its_tenant(node):
    node.ctl("vision", "load", "/models/weights", "--name=model", "--device=cuda:0")
    assert "may not open" in node.ctl("speech", "cat", "~vision/model", "data", status=1).stderr
    assert "tenant vision" in node.ctl("vision", "load", "/models/large", "--name=large", status=1).stderr


def test_the_limited_pod_keeps_its_own_program_within_the_quota(node):
    pod = by_name(LIMITED_POD.read_text())["Pod", "train"]["spec"]
    (copier,), (container,) = pod["initContainers"], pod["containers"]
    node.run(pod, copier, "--rm")
    options = ["--rm", "--interactive", "--name=train", "--hostname=train", *node.flags(pod, container)]
    program = node.podman.attach("run", *options, node.podman.image(images.service))
    assert [program.allocate(40 * MIB) for _ in range(2)] == [SUCCESS, OUT_OF_MEMORY]
    listing = node.podman("exec", "train", "/opt/gpupool-tools/gpupoolctl", "clients", "--json").stdout
    assert [(job["user"], job["label"]) for job in json.loads(listing)["jobs"]] == [("vision", "train")]
    program.finish()


def test_the_exporter_sees_every_tenant_and_reaches_nothing(node):
    metrics = node.metrics()
    tool("promtool", "check", "metrics", stdin=metrics)
    assert 'gpupool_bundle_bytes{user="vision",name="model",device="cuda:0"' in metrics
    ctl = ("exec", "exporter", "gpupoolctl")
    assert "may not open" in node.podman(*ctl, "cat", "~vision/model", "data", status=1).stderr
    assert "may not connect" in node.podman(*ctl, "ls", "--socket=/run/gpupool/vision/gpupool.sock", status=1).stderr
    assert "vision" in node.podman("exec", "daemon", "gpupoolctl", "ls").stdout


def test_a_bundle_survives_a_crash_of_the_daemons_container(node):
    node.podman("kill", "--signal=STOP", "daemon")
    probe = node.probe(node.daemon, "livenessProbe")
    with pytest.raises(subprocess.TimeoutExpired):
        probe.wait(1)
    node.podman("kill", "--signal=CONT", "daemon")
    probe.finish()

    assert node.end("daemon", "KILL") == 137
    node.start(node.pod, node.daemon)
    assert node.has_the_model()


def test_a_bundle_survives_a_new_store_and_then_a_rollout(node):
    node.end("store", "KILL")
    wait_until(lambda: "\ngpupool_max_stored_fds 0\n" in node.metrics())
    node.start_pod(node.store_pod)
    wait_until(lambda: "has all" in node.log("daemon"))

    assert [node.end(name, "TERM") for name in ("daemon", "exporter")] == [0, 0]
    node.start_pod(node.pod)
    assert node.has_the_model()


def test_changed_values_apply_without_a_restart(node):
    node.objects = render(tenants=VALUES["tenants"] | {"new": {"namespaces": ["new"]}})
    node.project(node.objects)
    node.ctl("new", "load", "/models/weights", "--name=theirs")
    assert node.log("daemon").count("is ready") == 1


def test_prometheus_has_the_series(node):
    def owners():
        answer = get(PROMETHEUS, "/api/v1/query?query=gpupool_bundle_bytes")
        return answer and {each["metric"]["user"] for each in json.loads(answer)["data"]["result"]}

    wait_until(lambda: owners() == {"vision", "new"})
