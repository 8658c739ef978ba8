"""The chart on a real API server, with the controllers that make pods and bind volumes. Its one node runs nothing."""

import json
import os
import subprocess
from contextlib import ExitStack

import pytest
from chart import CHART, EXAMPLE, LIMITED_POD, by_name, helm, pod_of, tool
from pages import example
from private_daemon import ROOT, wait_until

ETCD = "http://127.0.0.1:2379"
LEVEL = "pod-security.kubernetes.io/enforce"


def kubectl(*words, **options):
    return tool("kubectl", *words, **options)


def create(*objects, options=(), **expected):
    # Given one List, kubectl would check the fields itself, and not leave that to the server.
    listing = "\n".join(map(json.dumps, objects))
    return kubectl("create", "--validate=strict", "--filename=-", *options, stdin=listing, **expected)


def get(kind, *words):
    return json.loads(kubectl("get", kind, "--all-namespaces", "--output=json", *words))["items"]


def named(kind, name, labels=None, version="v1", **rest):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": labels or {}}, **rest}


def install_as_the_guide_says(folder):
    (folder / "values.yaml").write_text(example("docs/kubernetes.md", "tenants:"))
    (folder / "packaging").symlink_to(ROOT / "packaging")
    subprocess.run(["bash", "-ec", example("docs/kubernetes.md", "helm install")], cwd=folder, check=True)


@pytest.fixture(scope="module", autouse=True)
def cluster(folder):
    token, key, config = os.urandom(16).hex(), folder / "key", folder / "kubeconfig"
    (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
    tool("openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", key)
    server = {"server": "https://127.0.0.1:6443", "certificate-authority": str(folder / "apiserver.crt")}
    settings = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    config.write_text(json.dumps(settings))
    os.environ["KUBECONFIG"] = str(config)

    with ExitStack() as stack:

        def start(*words):
            log = stack.enter_context((folder / f"{words[0]}.log").open("w"))
            process = stack.enter_context(subprocess.Popen(words, cwd=folder, stdout=log, stderr=log))
            stack.callback(process.kill)
            return process

        def is_ready():
            assert api.poll() is None, (folder / "kube-apiserver.log").read_text()[-2000:]
            return subprocess.run(["kubectl", "get", "--raw=/readyz"], capture_output=True, check=False).returncode == 0

        start("etcd", f"--listen-client-urls={ETCD}", f"--advertise-client-urls={ETCD}")
        api = start(
            "kube-apiserver",
            f"--etcd-servers={ETCD}",
            f"--cert-dir={folder}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--token-auth-file=tokens",
            "--authorization-mode=RBAC",
            "--service-account-issuer=test",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--disable-admission-plugins=TaintNodesByCondition",
        )
        wait_until(is_ready)
        controllers = "--controllers=daemonset,deployment,replicaset,persistentvolume-binder,serviceaccount"
        start(
            "kube-controller-manager", f"--kubeconfig={config}", controllers, "--leader-elect=false", "--secure-port=0"
        )
        taints = [{"key": "nvidia.com/gpu", "value": "present", "effect": "NoSchedule"}]
        create(
            named("Namespace", "speech", {LEVEL: "baseline"}),
            named("RuntimeClass", "nvidia", version="node.k8s.io/v1", handler="nvidia"),
            named("Node", "gpu", {"nvidia.com/gpu.present": "true"}, spec={"taints": taints}),
            named("Node", "other"),
        )
        install_as_the_guide_says(folder)
        yield


def test_strict_validation_accepts_the_chart_and_refuses_a_broken_one():
    objects = by_name(tool("helm", "template", "second", CHART, "--set=image.repository=gpupool"))
    create(*objects.values(), options=["--dry-run=server"])
    daemon = objects["DaemonSet", "second-gpupool"]
    pod_of(daemon)["hostPid"] = pod_of(daemon).pop("hostPID")
    assert 'unknown field "spec.template.spec.hostPid"' in create(daemon, options=["--dry-run=server"], fails=True)


def pods():
    return {each["metadata"]["labels"]["app.kubernetes.io/component"]: each for each in get("pods", "-lapp!=gpt2")}


def test_it_installs_and_only_a_new_image_replaces_the_daemon():
    wait_until(lambda: len(pods()) == 2 and [each["status"]["phase"] for each in get("pvc")] == ["Bound"])
    assert [each["status"]["desiredNumberScheduled"] for each in get("daemonsets")] == [1, 1]
    before = {name: each["metadata"]["uid"] for name, each in pods().items()}

    helm("upgrade", image={"repository": "my-registry/gpupool"})
    assert "[tenant speech]" in kubectl("get", "configmap/gpupool", "--namespace=gpupool", "--output=json")
    assert [each["metadata"]["generation"] for each in get("daemonsets")] == [1, 1]

    helm("upgrade", image={"repository": "gpupool", "tag": "next"})
    wait_until(lambda: "daemon" in (now := pods()) and now["daemon"]["metadata"]["uid"] != before["daemon"])
    wait_until(lambda: [each["status"]["observedGeneration"] for each in get("daemonsets")] == [2, 2])
    assert pods()["store"]["metadata"]["uid"] == before["store"]


def test_pod_security_admits_the_examples_but_no_host_path():
    kubectl("label", "namespace", "vision", f"{LEVEL}=restricted")
    kubectl("create", "--validate=strict", "--namespace=vision", "--filename", EXAMPLE)
    kubectl("create", "--validate=strict", "--namespace=vision", "--dry-run=server", "--filename", LIMITED_POD)
    wait_until(lambda: len(get("pods", "-lapp=gpt2")) == 2)

    pod = pod_of(by_name(EXAMPLE.read_text())["Deployment", "gpt2"])
    pod["volumes"][0] = {"name": "gpupool", "hostPath": {"path": "/run/gpupool/vision/gpupool.sock.d/mount"}}
    assert "hostPath volumes" in create(named("Pod", "thief", spec=pod), options=["--namespace=speech"], fails=True)
