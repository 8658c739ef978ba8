"""run: what the program inherits, and how it starts and ends."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
from job_runner import LIBRARY, SITTER, Runner, needs_jobs, state_of
from private_daemon import CTL, PATIENCE_S, wait_until

pytestmark = needs_jobs


def environment(daemon, *words, **options):
    listing = daemon.text("run", *words, "env", "-0", **options)
    return dict(entry.split("=", 1) for entry in listing.split("\0") if entry)


def script(path, text, mode=0o755):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(mode)
    return path


@pytest.mark.parametrize("status", [0, 1, 2, 125, 255])
def test_it_ends_with_the_programs_status(host, status):
    assert host.run("run", "sh", "-c", f"exit {status}", status=status).stderr == b""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL, signal.SIGABRT, signal.SIGRTMIN])
def test_it_ends_by_the_programs_signal_without_a_core_dump(host, tmp_path, number):
    before = ("sh", "-c", 'ulimit -S -c "$(ulimit -H -c)"; exec "$@"', "sh")
    job = Runner(host, "sh", "-c", f"ulimit -S -c 0; kill -{int(number)} $$", before=before, cwd=tmp_path)
    ending = os.waitid(os.P_PID, job.pid, os.WEXITED | os.WNOWAIT)
    assert (ending.si_code, ending.si_status) == (os.CLD_KILLED, number)


def test_options_end_at_the_program(host):
    assert host.text("run", "--label", "a", "echo", "--label", "b", "--help", "--") == "--label b --help --\n"
    assert host.text("run", "--", "echo", "-h") == "-h\n"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "needs PROGRAM"),
        ("--max-size 8 true", "did you mean 8GiB"),
        ("--reserve lots true", "not a size"),
        ("--reserve 2G --max-size 1G true", "more than --max-size"),
        ("--reserve 20% --max-size 10% true", "more than --max-size"),
        ("--wait soon true", "forever"),
        ("--device host true", "takes GPUs"),
        ("--device 0, true", "not a device"),
        (f"--device {','.join(map(str, range(17)))} true", "at most 16"),
        ("--label= true", "--label needs"),
        ("--limit 1G true", "unknown option --limit"),
        ("true", "no daemon listens"),
    ],
)
def test_its_own_failures_end_with_125(host, words, cause):
    assert cause in host.error("--socket", host.folder / "absent", "run", *words.split(), status=125)


def test_a_program_that_cannot_start_is_found_out_before_the_daemon_is_asked(host, tmp_path):
    script(tmp_path / "plain", "", 0o644)
    script(tmp_path / "from-dos", "#!/bin/sh\r\n")
    variables = {"GPUPOOL_SOCKET": str(tmp_path / "absent"), "PATH": f"/nowhere:{tmp_path}"}
    for name, status, cause in [
        ("missing", 127, "No such file"),
        ("", 127, "No such file"),
        (tmp_path / "missing", 127, "No such file"),
        ("from-dos", 127, r'interpreter, "/bin/sh\x0d"'),
        ("plain", 126, "Permission denied"),
        (tmp_path, 126, "Permission denied"),
        (tmp_path / "plain/below", 126, "Not a directory"),
    ]:
        assert cause in host.error("run", "--reserve", "1G", name, status=status, env=variables)


def test_the_path_is_searched_as_env_does(host, tmp_path):
    script(tmp_path / "a/tool", "echo first", 0o644)
    script(tmp_path / "b/tool", "echo second, without an interpreter")
    assert host.text("run", "tool", env={"PATH": f"{tmp_path}/a:{tmp_path}/b"}).startswith("second")
    assert host.text("run", "tool", env={"PATH": "/nowhere:"}, cwd=tmp_path / "b").startswith("second")


def test_a_failure_of_exec_itself_is_reported(host, tmp_path):
    path = shutil.copy(shutil.which("true"), tmp_path)
    with open(path, "ab"):
        assert "Text file busy" in host.error("run", path, status=126)


def test_the_environment_gains_only_the_job(host):
    variables = environment(host, env={"GPUPOOL_SOCKET": "socket"}, cwd=host.folder)
    assert variables.pop("GPUPOOL_JOB").endswith(f":{host.socket}")
    assert variables.pop("LD_PRELOAD") == str(LIBRARY)
    assert variables.pop("ASAN_OPTIONS") == "verify_asan_link_order=0:" + host.env.get("ASAN_OPTIONS", "")
    assert variables == {name: value for name, value in host.env.items() if name != "ASAN_OPTIONS"}


@pytest.mark.parametrize(
    ("words", "wait_ms", "uses_pool"),
    [("", "0", "0"), ("--wait 2s", "2000", "0"), ("--wait forever --pool", "-1", "1")],
)
def test_the_library_is_told_how_to_allocate(host, words, wait_ms, uses_pool):
    assert environment(host, *words.split())["GPUPOOL_JOB"].split(":")[4:6] == [wait_ms, uses_pool]


def test_the_users_own_preloads_stay_behind_ours(host):
    # The runner gets these libraries too, and may have been built with AddressSanitizer.
    given = {"LD_PRELOAD": "libm.so.6 libdl.so.2", "ASAN_OPTIONS": "verify_asan_link_order=0"}
    variables = environment(host, env=given)
    assert variables["LD_PRELOAD"] == f"{LIBRARY}:libm.so.6:libdl.so.2"


def test_jobs_do_not_nest_and_the_remedy_works(host):
    assert "env -u GPUPOOL_JOB" in host.error("run", CTL, "run", "true", status=125)
    assert environment(host, "env", "-u", "GPUPOOL_JOB", CTL, "run")["LD_PRELOAD"] == str(LIBRARY)


@pytest.mark.parametrize("name", ["with space", "with:colon", "with$LIB"])
def test_it_works_from_a_folder_that_ld_preload_cannot_name(host, tmp_path, name):
    for file in (CTL, LIBRARY):
        (tmp_path / name / file.parent.name).mkdir(parents=True)
        shutil.copy(file, tmp_path / name / file.parent.name)
    open_to_all, own = tmp_path / f"open/gpupool-{os.geteuid()}", tmp_path / "own"
    open_to_all.mkdir(parents=True)
    open_to_all.chmod(0o777)
    own.mkdir()
    variables = {"XDG_CACHE_HOME": str(open_to_all.parent), "HOME": str(tmp_path / name), "TMPDIR": str(own)}
    options = {"executable": tmp_path / name / "bin/gpupoolctl", "env": variables}
    assert f"{tmp_path / name}/lib/{LIBRARY.name}" in host.text("run", "cat", "/proc/self/maps", **options)
    assert environment(host, **options)["LD_PRELOAD"].startswith(f"{own}/")


def test_a_missing_library_is_named(host, tmp_path):
    assert LIBRARY.name in host.error("run", "true", status=125, executable=shutil.copy(CTL, tmp_path))


def odd_start():
    for number in (signal.SIGHUP, signal.SIGCHLD, signal.SIGTSTP):
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
    os.close(0)


@pytest.mark.parametrize("prepare", [None, odd_start])
@pytest.mark.parametrize("words", [(), pytest.param(("--reserve", "1G"), marks=pytest.mark.gpu)])
def test_the_program_inherits_what_it_would_through_env(start, prepare, words):
    daemon = start("auto" if words else "host")
    with open(os.devnull) as extra:
        options = {"env": daemon.env, "preexec_fn": prepare, "pass_fds": [extra.fileno()], "timeout": PATIENCE_S}
        for program in (["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"], ["ls", "/proc/self/fd"]):
            expected = subprocess.check_output(["env", *program], **options)
            assert subprocess.check_output([CTL, "run", *words, *program], **options) == expected
        assert subprocess.run([CTL, "run", *words, "false"], check=False, **options).returncode == 1


def test_the_runner_keeps_no_pipe_open(host):
    extra, far_end = os.pipe()
    closer = f"import os, signal\nfor fd in 0, {far_end}, 1: os.close(fd)\nsignal.pause()"
    job = Runner(host, sys.executable, "-c", closer, pass_fds=[far_end])
    os.close(far_end)
    assert job.line() == ""
    with pytest.raises(BrokenPipeError):
        job.tell("anyone there?")
    os.set_blocking(extra, False)
    with open(extra, "rb", buffering=0) as stream:
        assert stream.read(1) == b""
    assert job.poll() is None


def test_a_reader_that_leaves_ends_the_program(host):
    job = Runner(host, "yes")
    assert job.line() == "y"
    job.stdout.close()
    assert job.wait(PATIENCE_S) == -signal.SIGPIPE


def test_killing_the_runner_kills_the_program(host):
    job = Runner(host, *SITTER)
    program = int(job.line())
    job.kill()
    wait_until(lambda: state_of(program) == "Z")
    wait_until(lambda: host.json("clients")["jobs"] == [])


def test_a_stopped_daemon_does_not_keep_the_status_back(host):
    job = Runner(host, "sh", "-c", "echo; cat; exit 3")
    job.line()
    host.process.send_signal(signal.SIGSTOP)
    try:
        assert job.finish(3) == ""
    finally:
        host.process.send_signal(signal.SIGCONT)


@pytest.mark.gpu
def test_devices_are_shown_by_uuid_in_the_order_given(start):
    daemon = start("auto")
    first, second = daemon.figures("cuda:0")["uuid"], daemon.figures("cuda:1")["uuid"]
    variables = environment(daemon, "--device", f"1,{first[:12]}", env={"CUDA_VISIBLE_DEVICES": "0"})
    assert variables["CUDA_VISIBLE_DEVICES"] == f"{second},{first}"
    assert "CUDA_VISIBLE_DEVICES" not in environment(daemon)
    assert "cuda:0 twice" in daemon.error("run", "--device", f"0,{first}", "true", status=125)
    assert "no device cuda:5" in daemon.error("run", "--device", "5", "true", status=125)
