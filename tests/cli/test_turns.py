"""Bundles that take turns on a GPU, as the commands show and treat them."""

import os
import re
import shlex
import shutil
import signal
import subprocess

import pytest
from model_files import decode, tensor, write
from private_daemon import CTL, MIB, wait_until
from terminal import open_terminal

pytestmark = pytest.mark.gpu

TENSORS = {"w": tensor("U8", (4096,))}
NODE = 2 * MIB


@pytest.fixture
def load(tmp_path):
    path = write(tmp_path / "source/m.safetensors", TENSORS)
    return lambda daemon, name, *words: daemon.load(path, *words, name=name)


@pytest.fixture
def daemon(start, load):
    """Its GPU holds one model. "ant" is there, and "bee" is in host memory."""
    daemon = start("auto", "[device gpus]\nmax_size = 2M")
    load(daemon, "ant", "--spillable")
    load(daemon, "bee", "--spillable", "--ready")
    return daemon


def begin(holder, action):
    holder.stdin.write(f"{action}\n".encode())
    holder.stdin.flush()


def finish(holder):
    assert holder.stdout.readline() == b"ready\n"


def take(holder, action):
    begin(holder, action)
    finish(holder)


def listed(daemon, name):
    return daemon.json("ls", name)["bundles"][0]


def states(daemon, name):
    return [holder["state"] for holder in listed(daemon, name)["holders"]]


def row(daemon, command, name):
    line = next(line for line in daemon.text(command).splitlines() if line.startswith(f"{name} "))
    return " ".join(line.split())


def metrics(daemon):
    """Without the label `user`."""
    text = daemon.text("stats", "--prometheus")
    if shutil.which("promtool"):
        subprocess.run(["promtool", "check", "metrics"], input=text.encode(), check=True)
    samples = [line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#")]
    return {re.sub(r'user="[^"]*",', "", series): float(value) for series, value in samples}


def test_it_shows_who_is_awake_and_who_waits(daemon):
    waiter = daemon.hold("open-and-sleep", "bee", label="waiter")
    idle = daemon.hold("open-and-sleep", "ant", label="idle")
    busy = daemon.hold("open", "ant", label="busy")
    assert row(daemon, "ls", "bee").endswith(f"waiter (pid {waiter.pid}, asleep)")
    assert " now " not in row(daemon, "ls", "bee")

    begin(waiter, "wake -1")
    wait_until(lambda: listed(daemon, "bee")["holders"][0]["waiting_ms"] >= 50)
    assert (states(daemon, "bee"), sorted(states(daemon, "ant"))) == (["waiting"], ["asleep", "awake"])
    for command in ("ls", "top"):
        assert re.search(rf"waiter \(pid {waiter.pid}, waiting [\d.]+m?s\)$", row(daemon, command, "bee"))
        assert row(daemon, command, "ant").endswith(f"busy (pid {busy.pid}, awake), idle (pid {idle.pid}, asleep)")
    assert daemon.figures()["waiting_wakes"] == 1
    assert row(daemon, "stats", "cuda:0:").endswith(", 1 waiting")
    found = metrics(daemon)
    assert found['gpupool_device_waiting_wakes{device="cuda:0"}'] == 1
    waited = found['gpupool_bundle_waiting_seconds{name="bee",device="cuda:0"}']
    assert 0.05 <= waited <= listed(daemon, "bee")["holders"][0]["waiting_ms"] / 1000
    assert {series for series in found if series.startswith("gpupool_bundle_holders")} == {
        f'gpupool_bundle_holders{{name="{name}",device="cuda:0",label="{label}",state="{state}"}}'
        for name, label, state in [("ant", "idle", "asleep"), ("ant", "busy", "awake"), ("bee", "waiter", "waiting")]
    }

    take(busy, "sleep -")
    finish(waiter)
    assert [(each["state"], each["waiting_ms"]) for each in listed(daemon, "bee")["holders"]] == [("awake", 0)]
    figures = daemon.figures()
    assert (figures["wakes"], figures["waiting_wakes"]) == (1, 0)
    assert figures["wake_ms"] >= 50


def test_it_counts_and_times_the_switches(start, load):
    slow = ",".join(f"cuMemcpyHtoD{form}:delay_ms=20" for form in ("", "Async"))
    daemon = start("auto", "[device gpus]\nmax_size = 2M", FAKECUDA_FAULTS=slow)
    load(daemon, "ant", "--spillable")
    assert "SWITCHES" not in daemon.text("ls")
    assert "switch" not in daemon.text("stats")
    assert listed(daemon, "ant")["host_copy_bytes"] == 0

    load(daemon, "bee", "--spillable", "--ready")
    ant, bee = daemon.hold("open-and-sleep", "ant"), daemon.hold("open-and-sleep", "bee")
    for holder in (ant, bee):
        take(holder, "wake -1")
        take(holder, "sleep -")
    assert [
        (each["state"], each["host_copy_bytes"], each["switches"], each["switch_ms"] >= 20 * each["switches"])
        for each in daemon.json("ls")["bundles"]
    ] == [("READY", 0, 1, True), ("LOADED", NODE, 2, True)]
    figures = daemon.figures()
    assert [figures[key] for key in ("switches", "evictions", "wakes")] == [3, 3, 2]
    assert figures["switch_ms"] >= 60
    assert daemon.figures("host")["host_copy_bytes"] == NODE

    for command in ("ls", "top"):
        assert re.search(r" LOADED\+host .* 2 in [\d.]+m?s ", row(daemon, command, "bee"))
    for command in ("stats", "top"):
        line = row(daemon, command, "cuda:0:")
        assert re.fullmatch(r"cuda:0: 3 switches in [\d.]+m?s, 3 evictions, mean wake [\d.]+m?s, 0 waiting", line)
    assert "host: 2 MiB of its bundles are copies" in daemon.text("stats")

    found = metrics(daemon)
    device, bundle = '{device="cuda:0"}', '{name="bee",device="cuda:0"}'
    assert found[f"gpupool_device_switches_total{device}"] == 3
    assert found[f"gpupool_bundle_switches_total{bundle}"] == 2
    assert found[f"gpupool_bundle_host_copy_bytes{bundle}"] == NODE
    for series, ms in [
        (f"gpupool_device_switch_seconds_total{device}", figures["switch_ms"]),
        (f"gpupool_device_wake_seconds_total{device}", figures["wake_ms"]),
        (f"gpupool_bundle_switch_seconds_total{bundle}", listed(daemon, "bee")["switch_ms"]),
    ]:
        assert found[series] == pytest.approx(ms / 1000, abs=0.002)


def test_a_stopped_holder_is_named_as_text(daemon):
    holder = daemon.hold("open-and-sleep", "ant", label='a"\x1b[2J')
    holder.send_signal(signal.SIGSTOP)
    os.waitpid(holder.pid, os.WUNTRACED)
    message = daemon.error("spill", "ant")
    assert str(holder.pid) in message
    assert message.strip().isprintable()
    assert states(daemon, "ant") == ["silent"]
    for command in ("ls", "top"):
        assert row(daemon, command, "ant").endswith(rf'a"\x1b[2J (pid {holder.pid}, silent)')
    assert metrics(daemon)[r'gpupool_bundle_holders{name="ant",device="cuda:0",label="a\"\\x1b[2J",state="silent"}']

    holder.send_signal(signal.SIGCONT)
    wait_until(lambda: states(daemon, "ant") == ["asleep"])


@pytest.mark.parametrize("option", ["--spillable", "--no-spillable"])
def test_spill_moves_a_bundle_whose_holders_are_all_asleep(gpu, load, option):
    load(gpu, "ant", option)
    sleeper, other = gpu.hold("open-and-sleep", "ant"), gpu.hold("open", "ant")
    assert str(other.pid) in gpu.error("spill", "ant")
    take(other, "sleep -")
    gpu.run("spill", "ant")
    assert (listed(gpu, "ant")["state"], states(gpu, "ant")) == ("READY", ["asleep", "asleep"])
    wait_until(lambda: gpu.figures()["reserved_bytes"] == 0)
    take(sleeper, "wake -1")
    assert listed(gpu, "ant")["state"] == "LOADED"
    assert decode(gpu.run("save", "ant", "-").stdout)[0] == TENSORS


def test_reading_a_bundle_moves_none(daemon, load):
    daemon.hold("open-and-sleep", "bee")
    daemon.hold("open-and-sleep", "ant")
    before = daemon.figures()
    for name in ("ant", "bee"):
        assert daemon.run("cat", name, "w").stdout == TENSORS["w"].data
        assert decode(daemon.run("save", name, "-").stdout)[0] == TENSORS
        assert daemon.text("ls", name, "--names") == "w\n"
        assert load(daemon, name, "--if-changed").startswith("unchanged")
    daemon.run("release")
    after = daemon.figures()
    assert (after["switches"], after["evictions"]) == (before["switches"], before["evictions"])


def test_a_spillable_model_without_room_is_loaded_into_host_memory(daemon, load):
    daemon.hold("open", "ant")
    assert "READY for cuda:0" in load(daemon, "cat", "--spillable")
    assert "READY for cuda:0" in load(daemon, "ant", "--replace")
    assert decode(daemon.run("save", "cat", "-").stdout)[0] == TENSORS


def test_a_sleeping_holder_keeps_a_removed_bundle(daemon):
    holder = daemon.hold("open-and-sleep", "bee", label="server")
    daemon.run("spill", "bee")
    assert f"on host) is still held by server (pid {holder.pid}, asleep)" in daemon.text("rm", "bee")
    take(holder, "wake -1")
    assert (listed(daemon, "bee")["state"], listed(daemon, "bee")["standing"]) == ("LOADED", "removed")


def test_evict_ends_a_sleeping_holder_and_keeps_its_bundle(daemon):
    holder = daemon.hold("open-and-sleep", "ant")
    daemon.run("spill", "ant")
    (process,) = daemon.json("evict", "--pid", str(holder.pid))["processes"]
    assert (process["outcome"], process["bytes"]) == ("terminated", 0)
    wait_until(lambda: states(daemon, "ant") == [])
    assert daemon.run("cat", "ant", "w").stdout == TENSORS["w"].data


def test_doctor_passes_on_a_gpu_that_is_full_of_sleepers(daemon):
    holder = daemon.hold("open-and-sleep", "ant")
    checks = daemon.json("doctor")["checks"]
    assert [each["result"] for each in checks if (each["name"], each["device"]) == ("round trip", "cuda:0")] == ["ok"]
    take(holder, "wake -1")


@pytest.mark.skipif(not shutil.which("tmux"), reason="tmux is missing")
def test_top_makes_room_for_the_line_of_switches(daemon, load):
    for number in range(8):
        load(daemon, f"model-{number}", "--ready")
    daemon.run("spill", "ant")
    with open_terminal(daemon, f"{shlex.quote(str(CTL))} top --interval 50ms") as terminal:
        terminal.await_text("model-7")
        terminal.tmux("resize-window", "-x", "80", "-y", "12")
        terminal.await_text("... and 7 more")
        assert "1 eviction" in terminal.screen()
