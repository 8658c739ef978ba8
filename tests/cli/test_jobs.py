"""Jobs in limit, evict, clients, top, stats and the metrics."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from job_runner import ALLOCATOR, OUT_OF_MEMORY, SITTER, SUCCESS, Runner, needs_jobs, state_of
from private_daemon import MIB, wait_until

pytestmark = [needs_jobs, pytest.mark.gpu]

NASTY = 'a"b\\c\n\x1b[2J} 1'


@pytest.fixture
def daemon(start):
    return start("auto", FAKECUDA_MEMORY="1000M")


def using(daemon, size, *words):
    job = Runner(daemon, *words, ALLOCATOR)
    assert job.allocate(size) == SUCCESS
    return job


def sitting(daemon, *words):
    job = Runner(daemon, *words, *SITTER)
    job.line()
    return job


def rows(text, first_word):
    return [" ".join(line.split()) for line in text.splitlines() if line.split()[:1] == [first_word]]


def test_a_job_is_shown_once_with_its_figures(daemon):
    job = using(daemon, 100 * MIB, "--max-size", "50%", "--reserve", "200M", "--label", "trainer")
    listing = daemon.json("clients")
    (info,) = listing["jobs"]
    keys = ("pid", "uid", "label", "command", "state", "max_size_bytes", "max_size_percent", "last_refusal")
    assert [info[key] for key in keys] == [job.pid, os.getuid(), "trainer", str(ALLOCATOR), "running", None, 50, None]
    sizes = {"used": 100, "peak": 100, "held": 200, "limit": 500, "reserved": 200, "waiting": 0}
    assert info["devices"] == [{"name": "cuda:0"} | {f"{key}_bytes": size * MIB for key, size in sizes.items()}]
    program, runner = listing["clients"]
    assert (program["job"], program["bytes"]) == (info["id"], 100 * MIB)
    assert (runner["job"], runner["pid"], runner["bytes"]) == (info["id"], job.pid, 0)

    for command in ("clients", "top"):
        text = daemon.text(command)
        (row,) = rows(text, info["id"][:8])
        assert "running cuda:0 100 MiB 100 MiB 500 MiB 200 MiB trainer" in row
        assert info["id"][:8] in rows(text, str(program["pid"]))[0]
        assert rows(text, str(job.pid)) == []
    assert daemon.text("top").startswith("gpupool: 1 job, 1 client, ")
    assert "[+++++++ " in daemon.text("top")
    assert [daemon.figures()[key] for key in ("job_bytes", "reserved_bytes")] == [200 * MIB, 200 * MIB]
    assert rows(daemon.text("stats"), "cuda:0")[0].count("200 MiB") == 3


def test_a_job_that_has_used_no_gpu_is_shown_under_its_programs_name(daemon):
    job = Runner(daemon, "--max-size", "64M", shutil.which("sh"), "-c", "echo; cat", "x" * 300)
    job.line()
    info = job.info()
    assert (info["label"], info["max_size_bytes"], info["devices"]) == ("sh", 64 * MIB, [])
    assert info["command"] == f"{shutil.which('sh')} -c echo; cat {'x' * 300}"[:255]
    assert "running - - - 64 MiB - sh" in rows(daemon.text("clients"), info["id"][:8])[0]


def test_an_allocation_waits_only_if_told_to(daemon):
    holder = using(daemon, 800 * MIB)
    assert Runner(daemon, ALLOCATOR).allocate(400 * MIB) == OUT_OF_MEMORY
    patient = Runner(daemon, "--wait", "forever", ALLOCATOR)
    patient.tell(400 * MIB)
    wait_until(lambda: patient.state() == "waiting")
    assert "WANTS" in daemon.text("top")
    holder.finish()
    assert int(patient.line()) == SUCCESS


def test_a_job_that_fails_after_a_refusal_is_told_who_held_the_memory(daemon):
    using(daemon, 800 * MIB, "--label", "glutton")
    failing, recovering = Runner(daemon, ALLOCATOR), Runner(daemon, ALLOCATOR)
    assert (failing.allocate(400 * MIB), recovering.allocate(400 * MIB)) == (OUT_OF_MEMORY, OUT_OF_MEMORY)
    complaint = failing.finish(1)
    assert complaint.startswith("gpupoolctl: the job was refused memory")
    assert "glutton" in complaint
    assert recovering.allocate(2 * MIB) == SUCCESS
    assert recovering.finish() == ""


def test_a_limit_changes_while_the_job_runs(daemon):
    job = Runner(daemon, "--max-size", "0", "--label", "trainer", ALLOCATOR)
    assert job.allocate(2 * MIB) == OUT_OF_MEMORY
    assert "is now limited to 300 MiB on each GPU" in daemon.text("limit", "trainer", "300M")
    assert (job.allocate(200 * MIB), job.allocate(200 * MIB)) == (SUCCESS, OUT_OF_MEMORY)
    said = daemon.text("limit", "trainer", "10%")
    assert "is now limited to 10% of each GPU" in said
    assert "Nothing is taken away" in said
    assert job.allocate(100 * MIB) == OUT_OF_MEMORY
    assert "no limit of its own" in daemon.text("limit", "trainer", "unlimited")
    assert job.allocate(400 * MIB) == SUCCESS


def test_a_job_is_named_by_label_pid_or_id(daemon):
    twins = [sitting(daemon, "--label", "twin") for _ in range(2)]
    ids = [job.info()["id"] for job in twins]
    for name in (str(twins[1].pid), ids[1], ids[1][:10].upper()):
        assert daemon.json("limit", name, "100M")["id"] == ids[1]
    for words in (["limit", "twin", "200M"], ["evict", "--job", "twin"]):
        complaint = daemon.error(*words)
        assert all(each in complaint for each in ("several jobs", *ids))
    assert [job.info()["max_size_bytes"] for job in twins] == [None, 100 * MIB]
    for name in ("triplet", ""):
        assert "no job has" in daemon.error("limit", name, "200M")

    namesake = sitting(daemon, "--label", ids[0][:10])
    assert daemon.json("limit", ids[0][:10], "100M")["pid"] == namesake.pid


@pytest.mark.parametrize(("label", "shown"), [(b"caf\xe9", r"caf\xe9"), ("a\tb", r"a\x09b")])
def test_a_job_is_named_by_its_label_as_that_is_shown(daemon, label, shown):
    job = sitting(daemon, "--label", label)
    assert shown in daemon.text("clients")
    assert daemon.json("limit", shown, "100M")["pid"] == job.pid


def test_labels_and_commands_are_shown_as_text(daemon):
    job = using(daemon, 800 * MIB, "--label", NASTY)
    assert job.info()["label"] == NASTY
    victim = Runner(daemon, ALLOCATOR, NASTY)
    assert victim.allocate(400 * MIB) == OUT_OF_MEMORY
    commands = (["clients"], ["top"], ["limit", NASTY, "90%"], ["evict", "--dry-run", "--job", NASTY])
    for text in (*(daemon.text(*words) for words in commands), victim.finish(1)):
        assert r"\x0a\x1b[2J" in text
        assert text.replace("\n", "").isprintable()


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is missing")
def test_each_job_has_series_of_its_own(daemon):
    jobs = [using(daemon, size * MIB, "--label", NASTY, "--max-size", "300M") for size in (100, 200)]
    daemon.hold("alloc", 64 * MIB)
    metrics = daemon.text("stats", "--prometheus")
    subprocess.run(["promtool", "check", "metrics"], input=metrics.encode(), check=True)

    samples = [line.rsplit(" ", 1) for line in metrics.splitlines() if not line.startswith("#")]
    values = {series: float(value) for series, value in samples}
    assert len(values) == len(samples)
    for info, size in zip((job.info() for job in jobs), (100, 200), strict=True):
        labels = rf'user="{info["user"]}",label="a\"b\\c\\x0a\\x1b[2J}} 1",job_id="{info["id"]}"'
        assert values[f'gpupool_job_info{{{labels},state="running"}}'] == 1
        assert values[f'gpupool_job_used_bytes{{{labels},device="cuda:0"}}'] == size * MIB
        assert values[f'gpupool_job_limit_bytes{{{labels},device="cuda:0"}}'] == 300 * MIB
    clients = {series: value for series, value in values.items() if series.startswith("gpupool_client_bytes")}
    assert sum(value for series, value in clients.items() if "job_id" not in series) == 64 * MIB
    assert sum(clients.values()) == 364 * MIB


# Only the allocator is a client. One process has no parent left, and one has nothing of the job in its environment.
FAMILY = f"""
exec 3<&0
(setsid sleep 600 & echo $!)
env -i sleep 600 & echo $!
{ALLOCATOR} <&3 & echo $!
wait
"""


def start_family(daemon, request):
    """The runner and the other processes, which the end of their standard input would not end."""
    job = Runner(daemon, "--label", "family", "--reserve", "200M", "sh", "-c", f"echo $$; {FAMILY}")
    pids = [int(job.line()) for _ in range(4)]
    assert job.allocate(100 * MIB) == SUCCESS
    # In the middle of an exec a process shows no environment, and a dry run looks only once.
    wait_until(lambda: Path(f"/proc/{pids[1]}/comm").read_text() == "sleep\n" and state_of(pids[1]) == "S")
    request.addfinalizer(lambda: [os.kill(pid, signal.SIGKILL) for pid in pids if state_of(pid) != "Z"])
    return job, pids


@pytest.fixture
def family(daemon, request):
    return start_family(daemon, request)


@pytest.mark.parametrize("way", ["--job", "--pid", "--user"])
def test_evict_ends_a_job_as_a_whole(daemon, family, way):
    job, pids = family
    bystander = None if way == "--user" else sitting(daemon)
    words = ("evict", way, {"--job": "family", "--pid": str(job.pid), "--user": str(os.getuid())}[way])
    plan = daemon.text(*words, "--dry-run")
    assert "holding 200 MiB:" in plan
    assert plan.count("would be ended") == 5
    assert "Z" not in map(state_of, pids)

    result = daemon.json(*words)
    assert [each["label"] for each in result["jobs"]] == ["family"]
    assert sorted(each["pid"] for each in result["processes"]) == sorted([job.pid, *pids])
    assert {"name": "cuda:0", "held_bytes": 200 * MIB, "returned_bytes": 200 * MIB} in result["devices"]
    assert set(map(state_of, pids)) == {"Z"}
    job.finish(-signal.SIGTERM)
    assert not bystander or bystander.state() == "running"


def test_a_named_tenant_has_jobs_of_its_own_under_its_quota(start, request):
    daemon = start("auto", "[tenant vision]\nmax_size = 300M\n[tenant speech]")
    own, vision, speech = (
        {"GPUPOOL_SOCKET": str(path)}
        for path in (daemon.socket, daemon.folder / "vision/gpupool.sock", daemon.folder / "speech/gpupool.sock")
    )
    daemon.env |= vision
    assert ["vision", "cuda:0", "0", "B", "300", "MiB"] in map(str.split, daemon.text("stats").splitlines())
    job, pids = start_family(daemon, request)
    other = Runner(daemon, ALLOCATOR)
    assert (other.allocate(150 * MIB), other.allocate(50 * MIB)) == (OUT_OF_MEMORY, SUCCESS)
    other.finish()

    daemon.env |= speech
    assert daemon.json("clients")["jobs"] == []
    daemon.error("evict", "--user", "vision")
    daemon.error("evict", "--job", "family")
    assert "no such tenant" in daemon.error("evict", "--user", "visoin", status=2)

    daemon.env |= own
    assert 'user="vision"' in daemon.text("stats", "--prometheus")
    ended = daemon.json("evict", "--user", "vision")["processes"]
    assert {each["pid"]: each["user"] for each in ended}.items() >= dict.fromkeys([job.pid, *pids], "vision").items()
    assert set(map(state_of, pids)) == {"Z"}
    job.finish(-signal.SIGTERM)


def test_evict_finds_a_job_whose_runner_has_gone(daemon, family):
    job, pids = family
    job.kill()
    wait_until(lambda: [each["pid"] for each in daemon.json("clients")["jobs"]] == [None])
    assert "holding 200 MiB:" in daemon.text("evict", "--job", "family")
    assert [state_of(pid) for pid in (pids[1], pids[3])] == ["Z", "Z"]


def test_evict_with_the_pid_of_one_process_ends_only_that(daemon, family):
    job, pids = family
    assert f"evict --job {job.info()['id'][:8]}" in daemon.text("evict", "--pid", str(pids[3]))
    assert [state_of(pid) == "Z" for pid in pids] == [False, False, False, True]


def test_evict_asks_once_and_then_kills_also_what_has_started_since(daemon):
    program = "trap 'echo asked; sleep 600 & echo $!' TERM; echo; while :; do read -r _; done"
    job = Runner(daemon, "bash", "-c", program)
    job.line()
    result = daemon.json("evict", "--pid", str(job.pid), "--grace", "500ms")
    assert job.line() == "asked"
    latecomer = int(job.line())
    assert (state_of(latecomer), job.line()) == ("Z", "")
    assert {"pid": latecomer, "outcome": "killed"}.items() <= result["processes"][-1].items()
    job.finish(-signal.SIGKILL)


def test_evict_takes_a_job_out_of_the_line(daemon):
    sitting(daemon, "--reserve", "60%")
    job = Runner(daemon, "--reserve", "60%", "--label", "next", *SITTER)
    wait_until(lambda: job.state() == "queued")
    assert "(gpupoolctl run): terminated" in daemon.text("evict", "--job", "next")
    assert job.line() == ""
    job.finish(-signal.SIGTERM)
