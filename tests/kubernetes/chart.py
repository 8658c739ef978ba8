"""The chart, rendered by helm."""

import json
import subprocess

import yaml
from private_daemon import PATIENCE_S, ROOT

CHART = ROOT / "packaging/helm/gpupool"
EXAMPLE = ROOT / "examples/kubernetes/serve-gpt2.yaml"
LIMITED_POD = ROOT / "examples/kubernetes/limited-pod.yaml"
VALUES = {
    "image": {"repository": "localhost/gpupool", "tag": "latest"},
    "tenants": {"vision": {"namespaces": ["vision"], "max_size": "64Mi"}, "speech": {"namespaces": ["speech"]}},
}


def tool(*words, stdin="", fails=False):
    """Gives what it printed, or its error if it is to fail."""
    done = subprocess.run(words, input=stdin, capture_output=True, text=True, timeout=PATIENCE_S, check=False)
    assert (done.returncode != 0) == fails, (words, done.stdout, done.stderr)
    return done.stderr if fails else done.stdout


def helm(*words, fails=False, **changes):
    values = json.dumps(VALUES | changes)
    return tool("helm", *words, "gpupool", CHART, "--namespace=gpupool", "--values=-", stdin=values, fails=fails)


def by_name(text):
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text) if each}


def render(**changes):
    return by_name(helm("template", **changes))


def config_of(objects):
    return objects["ConfigMap", "gpupool"]["data"]["gpupool.conf"]


def pod_of(workload):
    return workload["spec"]["template"]["spec"]
