"""doctor: each failure comes with its remedy."""

import resource
import socket

import pytest
from model_files import write
from private_daemon import wait_until


def examine(daemon, *words, **options):
    report = daemon.json("doctor", *words, **options)
    assert report["ok"] == (options.get("status", 0) == 0)
    assert all((check["result"] == "ok") == (check["remedy"] is None) for check in report["checks"])
    return {(check["name"], check["device"]): check for check in report["checks"]}


def nvidia_smi(folder, answer):
    write(folder / "nvidia-smi", f"#!/bin/sh\necho {answer}\n").chmod(0o755)
    return {"PATH": str(folder)}


def test_a_sound_set_up_passes_and_keeps_nothing(daemon, tmp_path):
    checks = examine(daemon, env=nvidia_smi(tmp_path, "Enabled"))
    names = [("socket", None), ("group", None), ("daemon", None), ("round trip", "host")]
    if daemon.device != "host":
        names += [("driver", None), ("compute mode", "cuda:0"), ("persistence mode", "cuda:0")]
        names += [("round trip", "cuda:0"), ("round trip", "cuda:1")]
    assert [checks[name]["result"] for name in names] == ["ok"] * len(names)
    assert daemon.figures()["driver_allocations"] > 0
    wait_until(lambda: daemon.figures()["leased_bytes"] == 0)


def test_a_wrong_socket(host, tmp_path):
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(host.folder / "stale"))
    for path, name, cause in (
        (tmp_path / "absent", "socket", "No such file"),
        (write(tmp_path / "file", ""), "socket", "not a socket"),
        (tmp_path / ("x" * 120), "socket", "107"),
        (host.folder / "stale", "daemon", "stale"),
    ):
        check = examine(host, "--socket", path, status=1)[name, None]
        assert check["result"] == "failed"
        assert cause in check["message"]
    assert "remedy: run `sudo systemctl start gpupoold`" in host.text("doctor", "--socket", tmp_path / "no", status=1)


def test_a_full_device(start):
    daemon = start("host", "max_size = 64M")
    daemon.hold("alloc", 64 << 20)
    assert "gpupoolctl clients" in examine(daemon, status=1)["round trip", "host"]["remedy"]


def test_persistence_mode(gpu, tmp_path):
    assert "missing" in examine(gpu, env={"PATH": str(tmp_path)})["persistence mode", "cuda:0"]["message"]
    assert "-pm 1" in examine(gpu, env=nvidia_smi(tmp_path, "Disabled"))["persistence mode", "cuda:0"]["remedy"]


@pytest.mark.gpu
def test_an_exclusive_gpu(start):
    check = examine(start("auto", FAKECUDA_COMPUTE_MODE="3"), status=1)["compute mode", "cuda:0"]
    assert "-c DEFAULT" in check["remedy"]


def test_gpus_that_this_process_cannot_see(gpu):
    assert "--gpus all" in examine(gpu, status=1, env={"CUDA_VISIBLE_DEVICES": ""})["driver", None]["remedy"]
    checks = examine(gpu, env={"CUDA_VISIBLE_DEVICES": "1"})
    assert [checks["round trip", name]["result"] for name in ("cuda:0", "cuda:1")] == ["warning", "ok"]


@pytest.mark.gpu
def test_refused_ipc_handles(start):
    checks = examine(start("ipc"), status=1, env={"FAKECUDA_REFUSE_IPC": "1"})
    assert "sharing = vmm" in checks["round trip", "cuda:0"]["remedy"]


def test_a_low_descriptor_limit(host):
    checks = examine(host, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64)))
    assert "this process may use 64" in checks["descriptors", None]["message"]
    assert checks["descriptors", None]["result"] == "warning"
