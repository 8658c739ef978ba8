"""run: signals, the terminal and job control."""

import fcntl
import os
import shutil
import signal
import subprocess
import sys
import termios

import pytest
from job_runner import SITTER, Runner, needs_jobs, state_of
from private_daemon import CTL, PATIENCE_S, wait_until
from terminal import open_terminal

pytestmark = needs_jobs

# Prints its pid, and then the number and the sender of each signal. The kernel is sender 0.
REPORTER = """
import os, signal
wanted = signal.valid_signals()
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
{}
print(os.getpid(), flush=True)
while info := signal.sigwaitinfo(wanted):
    print(info.si_signo, info.si_pid, flush=True)
"""
LAST = signal.SIGRTMAX  # every other pending signal is delivered before it


def start_reporter(daemon, first_step="", **options):
    job = Runner(daemon, sys.executable, "-c", REPORTER.format(first_step), **options)
    return job, int(job.line())


def assert_no_more_signals(job):
    job.send_signal(LAST)
    assert job.line() == f"{LAST:d} {job.pid}"


@pytest.fixture
def pty():
    """The keyboard's end, and the options that make a runner the leader of the terminal's session."""
    master, slave = os.openpty()
    with open(master, "wb", buffering=0) as keyboard, open(slave, "rb") as terminal:
        options = {"start_new_session": True, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}
        yield keyboard, options | {"stdin": terminal}


def test_every_signal_that_can_be_caught_is_passed_on(host):
    job, _ = start_reporter(host)
    for number in sorted(signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}):
        job.send_signal(number)
        assert job.line() == f"{number:d} {job.pid}"


def test_a_signal_of_the_programs_does_not_come_back(host):
    job, _ = start_reporter(host, "os.kill(os.getppid(), signal.SIGUSR1)")
    assert_no_more_signals(job)


@pytest.mark.parametrize(("key", "number"), [(b"\x03", signal.SIGINT), (b"\x1c", signal.SIGQUIT)])
def test_a_key_signals_the_program_once(host, pty, key, number):
    keyboard, options = pty
    job, _ = start_reporter(host, **options)
    # Stopped, the runner could pass the signal on only after the program has taken its own, so the two cannot merge.
    job.send_signal(signal.SIGSTOP)
    wait_until(lambda: state_of(job.pid) == "T")
    keyboard.write(key)
    assert job.line() == f"{number:d} 0"
    job.send_signal(signal.SIGCONT)
    assert job.line() == f"{signal.SIGCONT:d} {job.pid}"
    assert_no_more_signals(job)


def test_ctrl_c_reaches_a_program_that_has_left_the_group(host, pty):
    keyboard, options = pty
    job, _ = start_reporter(host, "os.setpgid(0, 0)", **options)
    keyboard.write(b"\x03")
    assert job.line() == f"{signal.SIGINT:d} {job.pid}"


def test_a_hang_up_reaches_the_program_of_a_session_leader(host, pty):
    keyboard, options = pty
    job, _ = start_reporter(host, **options)
    keyboard.close()
    assert job.line() == f"{signal.SIGHUP:d} {job.pid}"


def test_the_runner_stops_and_continues_with_the_program(host):
    job = Runner(host, *SITTER, preexec_fn=os.setpgrp)
    program = int(job.line())
    for send in (os.kill, os.killpg):
        send(job.pid, signal.SIGTSTP)
        assert os.WSTOPSIG(os.waitpid(job.pid, os.WUNTRACED)[1]) == signal.SIGTSTP
        assert state_of(program) == "T"
        send(job.pid, signal.SIGCONT)
        job.tell("back")
        assert job.line() == "back"
    job.finish()


def test_a_quick_stop_and_continue_never_leaves_the_runner_stopped(host):
    job = Runner(host, *SITTER, preexec_fn=os.setpgrp)
    job.line()
    for number in range(300):
        os.killpg(job.pid, signal.SIGTSTP)
        for _ in range(number % 5):
            os.sched_yield()
        os.killpg(job.pid, signal.SIGCONT)
        job.tell(number)
        assert job.line() == str(number)
    job.finish()


def test_a_stopped_job_ends_when_a_shell_kills_it(host):
    # Its memory makes the program slow to exit, and meanwhile the kernel reports it neither as continued nor as ended.
    program = "import os, signal; ballast = b'x' * (200 << 20); print(os.getpid(), flush=True); signal.pause()"
    for _ in range(5):
        job = Runner(host, sys.executable, "-c", program, process_group=0)
        job.line()
        job.send_signal(signal.SIGTSTP)
        wait_until(lambda job=job: state_of(job.pid) == "T")
        os.killpg(job.pid, signal.SIGTERM)
        os.killpg(job.pid, signal.SIGCONT)
        change = os.waitid(os.P_PID, job.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        assert (change.si_code, change.si_status) == (os.CLD_KILLED, signal.SIGTERM)


def test_a_program_that_is_stopped_from_outside_leaves_the_runner_running(host):
    job = Runner(host, *SITTER, preexec_fn=os.setpgrp)
    program = int(job.line())
    os.kill(program, signal.SIGSTOP)
    wait_until(lambda: (state_of(program), state_of(job.pid)) == ("T", "S"))
    os.kill(program, signal.SIGCONT)
    job.finish()


@pytest.mark.skipif(not shutil.which("tmux"), reason="tmux is missing")
@pytest.mark.parametrize("on_ctrl_z", ["signal.SIG_DFL", "lambda *_: os.kill(os.getpid(), signal.SIGSTOP)"])
def test_job_control_in_a_shell(host, on_ctrl_z):
    program = f"import os, signal\nsignal.signal(signal.SIGTSTP, {on_ctrl_z})\nwhile True: print(input('> ').upper())"
    (host.folder / "shout.py").write_text(program)
    with open_terminal(host, "HISTFILE= PS1=@ exec bash --norc -b") as terminal:
        terminal.type(f"{CTL} run {sys.executable} shout.py\none\n")
        terminal.await_text("ONE")
        terminal.tmux("send-keys", "C-z")
        terminal.await_text("Stopped")
        terminal.type("clear; bg; wait %1; echo stopped by $(kill -l $?)\n")
        terminal.await_text("stopped by TTIN")
        terminal.type("fg; echo status $?\ntwo\n")
        terminal.await_text("TWO")
        terminal.tmux("send-keys", "C-d")
        terminal.await_text("status 1")


@pytest.mark.skipif(not shutil.which("tmux"), reason="tmux is missing")
@pytest.mark.parametrize("shell", ["bash --norc", "zsh -f"])
def test_a_shell_that_is_the_program_can_be_suspended(host, shell):
    if not shutil.which(shell.split()[0]):
        pytest.skip(f"{shell.split()[0]} is missing")
    with open_terminal(host, "export HISTFILE=; PS1=@ exec bash --norc -b") as terminal:
        terminal.type(f"{CTL} run {shell}\necho one ${{GPUPOOL_JOB:+in}}side\n")
        terminal.await_text("one inside")
        terminal.type("suspend\n")
        terminal.await_text("Stopped")
        terminal.type("fg; echo status $?\n")
        terminal.type("echo two ${GPUPOOL_JOB:+in}side\n")
        terminal.await_text("two inside")
        terminal.type("exit 7\n")
        terminal.await_text("status 7")


def test_as_a_containers_first_process_it_reaps_orphans_and_gives_the_signal_as_a_status(host):
    container = ("unshare", "--pid", "--fork", "--mount-proc", "--kill-child")
    if subprocess.run([*container, "true"], check=False).returncode != 0:
        pytest.skip("cannot make a pid namespace")
    program = "orphan=$(sh -c 'true & echo $!'); while [ -e /proc/$orphan ]; do :; done; kill -TERM $$"
    assert Runner(host, "sh", "-c", program, before=container).wait(PATIENCE_S) == 128 + signal.SIGTERM
