"""stats, clients, release and evict."""

import os
import shutil
import signal
import subprocess

import pytest
from model_files import tensor, write
from private_daemon import CTL, MIB, wait_until

NASTY = 'a"b\\c\n\x1b[2J} 1'


def stop(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


def test_stats_follow_the_memory(daemon):
    holder = daemon.hold("alloc", 64 * MIB)
    figures = daemon.figures()
    assert [figures[key] for key in ("reserved_bytes", "leased_bytes", "idle_bytes")] == [64 * MIB, 64 * MIB, 0]
    assert daemon.json("stats")["clients"] == 1
    row = next(line for line in daemon.text("stats").splitlines() if line.startswith(daemon.device))
    assert row.count("64 MiB") == 3

    daemon.let_go(holder)
    wait_until(lambda: daemon.figures()["idle_nodes"] == 1)
    assert f"{daemon.device}: freed 64 MiB in 1 node; 0 B still reserved" in daemon.text("release")
    figures = daemon.figures()
    keys = ("reserved_bytes", "peak_reserved_bytes", "idle_nodes", "driver_allocations", "driver_frees")
    assert [figures[key] for key in keys] == [0, 64 * MIB, 0, 1, 1]


def test_stats_say_why_there_is_no_gpu(host):
    assert f"No GPU: {host.json('stats')['no_gpu_reason']}" in host.text("stats")


def test_stats_show_quotas(start):
    daemon = start("host", "[users]\nmax_size = 128M")
    daemon.hold("alloc", 64 * MIB)
    assert daemon.json("stats")["users"][0]["devices"] == [
        {"name": "host", "bytes": 64 * MIB, "quota_bytes": 128 * MIB}
    ]
    assert "64 MiB  128 MiB" in daemon.text("stats")


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is missing")
def test_promtool_accepts_the_metrics(daemon, tmp_path):
    for _ in range(2):
        daemon.hold("alloc", 64 * MIB, label=NASTY)
    daemon.hold("consume", 'fra"mes\\', "produce", 'fra"mes\\')
    daemon.load(write(tmp_path / "m.safetensors", {"w": tensor()}), name='mo"del\\')
    metrics = daemon.text("stats", "--prometheus")
    subprocess.run(["promtool", "check", "metrics"], input=metrics.encode(), check=True)

    samples = [line.rsplit(" ", 1) for line in metrics.splitlines() if not line.startswith("#")]
    assert len(dict(samples)) == len(samples)
    assert dict(samples)[f'gpupool_device_leased_bytes{{device="{daemon.device}"}}'] == str(128 * MIB)
    assert rf'label="a\"b\\c\\x0a\\x1b[2J}} 1",device="{daemon.device}"}} {128 * MIB}' in metrics


def test_clients_are_listed_largest_first(daemon, kind):
    small, large = daemon.hold("alloc", 64 * MIB, label="same"), daemon.hold("alloc", 96 * MIB, label="same")
    clients = daemon.json("clients")["clients"]
    assert [(each["pid"], each["bytes"]) for each in clients] == [(large.pid, 96 * MIB), (small.pid, 64 * MIB)]
    assert (clients[0]["uid"], clients[0]["label"]) == (os.getuid(), "same")
    assert "cli-holder" in clients[0]["command"]
    (usage,) = clients[0]["devices"]
    assert (usage["name"], usage["sharing"]) == (daemon.device, ["memfd" if kind == "host" else kind])
    heading, first, _ = daemon.text("clients").splitlines()[:3]
    assert heading.split() == ["PID", "USER", "AGE", "STATE", daemon.device, "SHARING", "LABEL", "COMMAND", "CGROUP"]
    assert first.split()[0] == str(large.pid)
    assert "96 MiB" in first


@pytest.mark.gpu
def test_clients_shows_memory_that_waits_for_a_call(start):
    daemon = start("ipc")
    holder = daemon.hold("alloc-and-free", 96 * MIB)
    daemon.text("release")
    wait_until(lambda: daemon.json("clients")["clients"][0]["devices"][0]["deferred_bytes"] == 96 * MIB)
    assert f"pid {holder.pid} (holder, " in daemon.text("clients")
    assert "has freed 96 MiB on cuda:0 that waits for its next call" in daemon.text("clients")


def test_labels_are_shown_as_text(host):
    holder = host.hold("alloc", MIB, label=NASTY)
    assert host.json("clients")["clients"][0]["label"] == NASTY
    for words in (["clients"], ["top"], ["evict", "--dry-run", "--pid", str(holder.pid)]):
        assert r"\x0a\x1b[2J" in host.text(*words)
        assert host.text(*words).replace("\n", "").isprintable()


def test_release_recalls_empty_leases_and_names_the_silent(daemon, kind):
    kept = (192 if kind == "ipc" else 96) * MIB  # an IPC handle is closed only in a call of its program's
    daemon.hold("alloc", 64 * MIB)
    daemon.hold("alloc-and-free", 96 * MIB)
    stopped = daemon.hold("alloc-and-free", 32 * MIB, label="sleeper")
    stop(stopped)
    assert f"pid {stopped.pid} (sleeper, " in daemon.text("release")

    def settled():
        result = daemon.json("release", "--device", daemon.device)
        return result["devices"][0]["kept_bytes"] == kept and [each["pid"] for each in result["silent"]] == [
            stopped.pid
        ]

    wait_until(settled)


def test_release_keeps_to_its_device(gpu):
    gpu.let_go(gpu.hold("alloc", 64 * MIB))
    wait_until(lambda: gpu.figures()["idle_nodes"] == 1)
    assert [each["name"] for each in gpu.json("release", "--device", "1")["devices"]] == ["cuda:1"]
    assert gpu.figures()["idle_nodes"] == 1
    assert "no device cuda:5" in gpu.error("release", "--device", "5")


def test_evict_ends_one_job_and_reports_what_came_back(daemon):
    forgotten, other = daemon.hold("alloc", 64 * MIB), daemon.hold("alloc", 32 * MIB)
    assert "up to 64 MiB would come back" in daemon.text("evict", "--pid", str(forgotten.pid), "--dry-run")
    assert forgotten.poll() is None
    assert f"{daemon.device}: 64 MiB of 64 MiB came back" in daemon.text("evict", "--pid", str(forgotten.pid))
    assert (forgotten.wait(), other.poll()) == (-signal.SIGTERM, None)


def test_evict_by_user_kills_those_who_do_not_leave(host):
    stubborn, stopped = host.hold("ignore", int(signal.SIGTERM), "alloc", 64 * MIB), host.hold("alloc", 32 * MIB)
    stop(stopped)
    result = host.json("evict", "--user", str(os.getuid()), "--grace", "200ms")
    assert (stubborn.wait(), stopped.wait()) == (-signal.SIGKILL, -signal.SIGTERM)
    assert (result["processes"][0]["pid"], result["processes"][0]["outcome"]) == (stubborn.pid, "killed")
    assert result["devices"] == [{"name": "host", "held_bytes": 96 * MIB, "returned_bytes": 96 * MIB}]


def test_evict_touches_only_clients(host):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        assert f"no client has pid {bystander.pid}" in host.error("evict", "--pid", str(bystander.pid))
        assert bystander.poll() is None


def test_evict_refuses_pids_of_another_namespace(host):
    container = ["unshare", "--pid", "--fork"]
    if subprocess.run([*container, "true"], check=False).returncode != 0:
        pytest.skip("cannot make a pid namespace")
    holder = host.hold("alloc", MIB)
    command = [*container, CTL, "evict", "--pid", str(holder.pid)]
    done = subprocess.run(command, env=host.env, capture_output=True, check=False)
    assert (done.returncode, holder.poll()) == (1, None)
    assert b"another pid namespace" in done.stderr
