"""run --reserve: a queue of jobs."""

import os
import signal

import pytest
from job_runner import ALLOCATOR, OUT_OF_MEMORY, SITTER, SUCCESS, Runner, has_output, needs_jobs
from private_daemon import MIB, wait_until

pytestmark = [needs_jobs, pytest.mark.gpu]

GPU_SIZE = 1000 * MIB


@pytest.fixture
def daemon(start):
    return start("auto", FAKECUDA_MEMORY="1000M")


def reserving(daemon, size, *words):
    job = Runner(daemon, "--reserve", size, *words, *SITTER)
    job.line()
    return job


def queued(daemon, size, *words):
    job = Runner(daemon, "--reserve", size, *words, *SITTER)
    wait_until(lambda: job.state() == "queued")
    return job


def reserved(job):
    return {each["name"]: each["reserved_bytes"] for each in (job.info() or {"devices": []})["devices"]}


def restart(daemon):
    daemon.process.kill()
    daemon.process.wait()
    daemon.start()


def test_it_says_once_what_it_waits_for_and_when_it_starts(daemon):
    first = reserving(daemon, "60%", "--label", "in-the-way")
    second = queued(daemon, "500M")
    reason = second.complaint()
    assert reason.startswith("gpupoolctl: waiting for 500 MiB on cuda:0: ")
    assert "in-the-way" in reason
    assert second.info()["devices"][0]["waiting_bytes"] == 500 * MIB
    assert not has_output(second.stdout)
    first.finish()
    second.line()
    assert reserved(second) == {"cuda:0": 500 * MIB}
    (said,) = second.finish().splitlines()
    assert "starting after" in said
    wait_until(lambda: daemon.figures()["job_bytes"] == 0)


def test_a_reservation_is_kept_from_others_and_is_no_limit(daemon):
    owner = Runner(daemon, "--reserve", "60%", ALLOCATOR)
    wait_until(lambda: reserved(owner) == {"cuda:0": 600 * MIB})
    assert Runner(daemon, ALLOCATOR).allocate(500 * MIB) == OUT_OF_MEMORY
    assert owner.allocate(700 * MIB) == SUCCESS


def test_it_reserves_on_the_programs_first_gpu_or_on_each_that_is_named(daemon):
    both = reserving(daemon, "10%", "--device", "1,0")
    assert reserved(both) == {"cuda:0": 100 * MIB, "cuda:1": 100 * MIB}
    daemon.env["CUDA_VISIBLE_DEVICES"] = "1,0"
    assert reserved(reserving(daemon, "20%")) == {"cuda:1": 200 * MIB}
    daemon.env["CUDA_VISIBLE_DEVICES"] = ""
    assert "no GPU to reserve memory on" in daemon.error("run", "--reserve", "20%", "true", status=125)


def test_jobs_that_name_two_gpus_in_either_order_do_not_deadlock(daemon):
    blockers = [reserving(daemon, "60%", "--device", device) for device in "01"]
    jobs = [queued(daemon, "60%", "--device", devices) for devices in ("0,1", "1,0")]
    for blocker in reversed(blockers):
        blocker.finish()
    for job in jobs:
        job.line()
        job.finish()


def test_what_cannot_be_reserved_ends_with_125_and_starts_nothing(daemon):
    reserving(daemon, "60%", "--label", "in-the-way")
    for words, cause in [
        ("--reserve 60% --wait 100ms", "in-the-way"),
        ("--reserve 60% --wait 0", "in-the-way"),
        ("--reserve 2G", "2 GiB on cuda:0"),
        ("--reserve 30% --max-size 100M", "--max-size"),
    ]:
        done = daemon.run("run", *words.split(), "echo", "started", status=125)
        assert (done.stdout, cause in done.stderr.decode()) == (b"", True), done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_wait_and_starts_nothing(daemon, number):
    reserving(daemon, "60%")
    job = queued(daemon, "60%")
    job.send_signal(number)
    assert job.line() == ""
    job.finish(-number)
    wait_until(lambda: len(daemon.json("clients")["jobs"]) == 1)


def test_the_wait_for_a_daemon_that_is_away_ends_in_time(daemon):
    reserving(daemon, "60%")
    job = queued(daemon, "60%", "--wait", "1s")
    daemon.process.kill()
    daemon.process.wait()
    complaints = job.finish(125)
    daemon.start()
    assert "the job did not start: the daemon" in complaints


def test_a_lower_limit_lowers_the_reservation_for_good(daemon):
    first = reserving(daemon, "60%", "--label", "first")
    second = queued(daemon, "60%")
    assert "reservation is lowered from 600 MiB to 200 MiB" in daemon.text("limit", "first", "20%")
    second.line()
    daemon.text("limit", "first", "90%")
    restart(daemon)
    wait_until(lambda: (reserved(first), reserved(second)) == ({"cuda:0": 200 * MIB}, {"cuda:0": 600 * MIB}))
    assert first.info()["max_size_percent"] == 90


def test_a_lower_limit_lowers_what_a_queued_job_waits_for(daemon):
    reserving(daemon, "60%")
    job = queued(daemon, "60%", "--label", "next")
    daemon.text("limit", "next", "50%")
    wait_until(lambda: job.info()["devices"][0]["waiting_bytes"] == 500 * MIB)
    daemon.text("limit", "next", "30%")
    job.line()
    assert reserved(job) == {"cuda:0": 300 * MIB}


class Line:
    """Eight jobs that each reserve 30%. After each change, exactly the three oldest that are left must have started."""

    def __init__(self, daemon):
        self.daemon = daemon
        self.jobs, self.programs = [], {}
        for number in range(8):
            self.jobs.append(Runner(daemon, "--reserve", "30%", "--label", str(number), *SITTER))
            self.check()

    def check(self):
        for job in self.jobs[:3]:
            self.programs[job] = self.programs.get(job) or int(job.line())
        expected = [(job.pid, "running" if place < 3 else "queued") for place, job in enumerate(self.jobs)]
        wait_until(lambda: [(job["pid"], job["state"]) for job in self.daemon.json("clients")["jobs"]] == expected)
        wait_until(lambda: self.daemon.figures()["job_bytes"] == len(self.jobs[:3]) * GPU_SIZE * 3 // 10)
        assert not any(has_output(job.stdout) for job in self.jobs[3:])

    def end(self, place, status=0):
        self.jobs.pop(place).finish(status)
        self.check()

    def drain(self):
        while self.jobs:
            self.end(min(1, len(self.jobs) - 1))


def test_eight_jobs_run_three_at_a_time_in_order_of_arrival(daemon):
    Line(daemon).drain()
    assert daemon.figures()["peak_reserved_bytes"] == GPU_SIZE * 9 // 10


def test_eight_jobs_keep_their_order_with_kills_among_them(daemon):
    line = Line(daemon)
    line.jobs[3].kill()  # the first in line
    line.end(3, -signal.SIGKILL)
    line.jobs[0].kill()
    line.end(0, -signal.SIGKILL)
    os.kill(line.programs[line.jobs[2]], signal.SIGKILL)
    line.end(2, -signal.SIGKILL)
    line.drain()
    assert daemon.figures()["peak_reserved_bytes"] == GPU_SIZE * 9 // 10


def test_eight_jobs_keep_their_order_across_a_kill_of_the_daemon(daemon):
    line = Line(daemon)
    restart(daemon)
    line.check()
    line.end(0)

    daemon.process.kill()
    daemon.process.wait()
    line.jobs.pop(1).finish()
    daemon.start()
    line.check()
    line.drain()
    assert daemon.figures()["peak_reserved_bytes"] == GPU_SIZE * 9 // 10
