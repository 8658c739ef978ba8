"""What helm makes of values."""

import pytest
import yaml
from chart import CHART, LIMITED_POD, config_of, helm, pod_of, render, tool
from private_daemon import BUILD

HOSTILE = "a\"b'\\: #{{ .Chart }}\n---\nhostNetwork: true\n[daemon]\n$(x) \x1b"


def test_the_chart_has_the_releases_number():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == tool(BUILD / "bin/gpupoold", "--version").split()[1]
    assert f"/gpupool:{chart['appVersion']}\n" in LIMITED_POD.read_text()
    tool("helm", "lint", "--strict", CHART, "--set=image.repository=gpupool")


def test_the_daemon_accepts_every_setting(tmp_path):
    quota = {"max_size": "12.5%", "max_sessions": "unlimited", "max_descriptors": 0, "max_objects": 4_000_000_000}
    quota["devices"] = {"host": {"max_size": 0}, "cuda:1": {"max_size": "2 gb"}, "GPU-8932f937": {"max_size": "1Ti"}}
    daemon = {
        "idle_timeout": "2min",
        "switch_after": "1.5s",
        "max_size": "90%",
        "sharing": "vmm",
        "gpus": "cuda:0, cuda:1",
    }
    objects = render(
        daemon=daemon,
        devices={"gpus": {"keep_free": "2GiB", "max_size": "unlimited"}},
        tenantDefaults=quota,
        tenants={"a" * 32: quota, "plain": {}},
    )
    config = config_of(objects)
    assert "[tenant plain]" in config
    assert "[users on cuda:1]\nmax_size = 2 gb\n" in config
    assert config.count("max_objects = 4000000000\n") == 2
    (tmp_path / "config").write_text(config)
    tool(BUILD / "bin/gpupoold", "--check", "--config", tmp_path / "config", "--socket", tmp_path / "socket")


def test_values_are_taken_as_kubernetes_users_write_them(tmp_path):
    sizes = ["24Gi", "500Mi", "1.5G", "2048Ki", "100.0%", "Unlimited", "25769803776", 25769803776]
    tenants = {f"team-{n}": {"max_size": size, "max_sessions": "100"} for n, size in enumerate(sizes)}
    daemon = {"idle_timeout": "2m", "switch_after": 0.5}
    config = config_of(render(image={"repository": "registry:5000/gpupool"}, tenants=tenants, daemon=daemon))
    for n, size in enumerate(sizes):
        assert f"[tenant team-{n}]\nmax_sessions = 100\nmax_size = {size}\n" in config
    assert "idle_timeout = 2m\nswitch_after = 0.5\n" in config
    (tmp_path / "config").write_text(config)
    tool(BUILD / "bin/gpupoold", "--check", "--config", tmp_path / "config", "--socket", tmp_path / "socket")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"image": {}}, "image.repository"),
        ({"tenant": {}}, "tenant"),
        ({"image": {"repository": "registry:5000/gpupool:1"}}, "give that as image.tag"),
        ({"tenants": {"a]\n[daemon": {}}}, "cannot be a tenant's name"),
        ({"tenants": {"Team_a": {}}}, '"Team_a" cannot be a tenant\'s name, since it also names a volume claim'),
        ({"tenants": {"a": {"max_size": "1G\n[daemon]"}}}, "max_size"),
        ({"tenants": {"a": {"max_size": 24}}}, 'max_size of tenant a: "24" is less than 2Mi'),
        ({"tenants": {"a": {"devices": {"gpus": {"max_size": 0.5}}}}}, 'tenant a on gpus: "0.5" is less than 2Mi'),
        ({"devices": {"host": {"keep_free": "512Ki"}}}, "is less than 2Mi"),
        ({"tenantDefaults": {"max_size": "120%"}}, "is more than 100%"),
        ({"tenantDefaults": {"max_sessions": 1.5}}, "is not a count"),
        ({"daemon": {"idle_timeout": "1m30s"}}, "is not a time"),
        ({"tenants": {"a": {"socket": "/x"}}}, "socket"),
        ({"tenants": {"a": {"namespaces": [HOSTILE]}}}, "namespaces"),
        ({"daemon": {"gpus": "all\n"}}, "gpus"),
        ({"hostPath": "/run"}, "hostPath"),
        ({"uid": 0}, "uid"),
    ],
)
def test_a_wrong_value_is_named(changes, named):
    assert named in helm("template", fails=True, **changes)


def test_free_text_stays_text():
    objects = render(
        image={"repository": HOSTILE, "tag": HOSTILE},
        runtimeClassName=HOSTILE,
        priorityClassName=HOSTILE,
        maxUnavailable=HOSTILE,
        nodeSelector={HOSTILE: HOSTILE},
        tenants={"null": {"namespaces": ["123", "no"]}},
        metrics={"podMonitor": {"enabled": True, "interval": HOSTILE, "labels": {"a": HOSTILE}}},
    )
    pod = pod_of(objects["DaemonSet", "gpupool"])
    assert "hostNetwork" not in pod
    assert pod["runtimeClassName"] == pod["priorityClassName"] == pod["nodeSelector"][HOSTILE] == HOSTILE
    assert {each["image"] for each in pod["containers"] + pod["initContainers"]} == {f"{HOSTILE}:{HOSTILE}"}
    assert objects["PersistentVolume", "gpupool.null.123"]["spec"]["claimRef"]["namespace"] == "123"
    monitor = objects["PodMonitor", "gpupool"]
    assert monitor["spec"]["podMetricsEndpoints"][0]["interval"] == monitor["metadata"]["labels"]["a"] == HOSTILE
    assert monitor["spec"]["selector"] == objects["DaemonSet", "gpupool"]["spec"]["selector"]


def test_without_metrics_nothing_faces_the_network():
    objects = render(metrics={"enabled": False, "podMonitor": {"enabled": True}})
    assert [each["name"] for each in pod_of(objects["DaemonSet", "gpupool"])["containers"]] == ["daemon"]
    assert ("PodMonitor", "gpupool") not in objects
    assert "observer" not in config_of(objects)
