"""Help, wrong usage, the manual and completion."""

import re
import shutil

import pytest
from job_runner import LIBRARY, SITTER, Runner
from model_files import tensor, write
from private_daemon import CTL, ROOT, private_daemon
from terminal import open_terminal


@pytest.fixture(scope="module")
def daemon():
    with private_daemon() as daemon:
        path = write(daemon.folder / "m.safetensors", {"wte.weight": tensor(), "wpe.weight": tensor()})
        daemon.load(path, name="gpt2")
        daemon.load(path, name="two $(words)")
        daemon.run("send", "camera", "--shape", "1", "--queue", "--no-wait", stdin=None, input=b"x")
        if LIBRARY.exists():
            Runner(daemon, "--label", "trainer", *SITTER).line()
        yield daemon


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "give a command"),
        ("statz", 'unknown command "statz"'),
        ("stats --jsno", "unknown option --jsno"),
        ("stats --json=yes", "--json takes no value"),
        ("stats now", 'unexpected argument "now"'),
        ("stats --json --prometheus", "not both"),
        ("stats --socket=", "--socket needs a path"),
        ("ls --json --names", "not both"),
        ("release --device", "--device needs a value"),
        ("release --device tpu", "tpu"),
        ("cat model", "needs NAME TAG"),
        ("load file", "needs --name"),
        ("load file --name=", "--name needs a value"),
        ("load file --name a --name b", "given twice"),
        ("load file --name a --mode rw", "octal"),
        ("load file --name a --mode 1777", "octal"),
        ("load file --name a --ttl soon", "soon"),
        ("load file --name a --spillable", "add --device"),
        ("send c", "needs --shape"),
        ("send c --shape=", "--shape needs a value"),
        *((f"send c --shape {each}", "takes whole numbers") for each in ("-1", "2,,3", "2x", "(2", "2)", "1.5", "4k")),
        ("send c --shape 720,0", "has a 0"),
        ("send c --shape " + "1," * 17, "16 dimensions"),
        ("send c --shape 99999999999999999999", "too large"),
        ("send c --shape 4294967296,4294967296", "too large"),
        ("send c --shape 3 --dtype F4", "does not fill whole bytes"),
        ("send c --shape 2 --dtype f4", "float4_e2m1fn or, as in NumPy, float32"),
        ("send c --shape 2 --dtype raw", "there are bool, uint8"),
        ("send c --shape 2 --cells 0", "at least 1"),
        ("send c --shape 2 --cells 5000", "the most is 4096"),
        ("send c --shape 2 --consumers 0", "give --no-wait"),
        ("send c --shape 2 --no-wait --pause", "neither"),
        ("send c --shape 2 --device tpu", "tpu"),
        ("receive c --count -1", "--count: "),
        ("receive c --field=", "--field needs a value"),
        ("ls --channel-names --json", "neither"),
        ("top --interval 1ms", "at least 50ms"),
        ("limit job", "needs JOB SIZE"),
        ("limit job 12", "did you mean 12GiB"),
        ("evict", "one of --pid, --job and --user"),
        ("evict --job a --pid 1", "one of --pid, --job and --user"),
        ("evict --pid 0", "not a pid"),
        ("evict --pid -1", "not a pid"),
        ("evict --user No.Such.User", "no user"),
    ],
)
def test_wrong_usage_is_named_even_without_a_daemon(daemon, words, cause):
    message = daemon.error(*words.split(), status=2, env={"GPUPOOL_SOCKET": str(daemon.folder / "absent")})
    assert cause in message
    assert "--help" in message


def test_a_missing_daemon_is_a_failure_that_names_the_socket(daemon):
    for command in ("stats", "clients", "release", "top", "ls", "rm gpt2", "cat gpt2 w", "evict --pid 1 --dry-run"):
        assert f"{daemon.folder}/absent" in daemon.error("--socket", daemon.folder / "absent", *command.split())


def test_the_manual_has_every_command_and_option(daemon):
    page = (ROOT / "packaging/man/gpupoolctl.1.scd").read_text()
    sections = {text.split()[0]: text for text in re.split(r"^## ", page.split("\n# ENVIRONMENT")[0], flags=re.M)[1:]}
    commands = re.findall(r"^  ([a-z]+) ", daemon.text("--help"), flags=re.M)
    assert list(sections) == commands
    for command in commands:
        options = set(re.findall(r"^  (--[a-z-]+)", daemon.text(command, "--help"), flags=re.M)) - {"--socket"}
        assert set(re.findall(r"^\*(--[a-z-]+)\*", sections[command], flags=re.M)) == options


SETUP = {
    "bash": ("bash --norc", "source {}/gpupoolctl.bash"),
    "zsh": ("zsh -f", "autoload compinit; compinit -u -D; f() {{ source {}/gpupoolctl.zsh }}; compdef f gpupoolctl"),
}
COMPLETIONS = {
    "sta": "stats",
    "load x --if-": "load x --if-changed",
    "release --device h": "release --device host",
    "release --device=h": "release --device=host",
    "rm tw": r"rm two\ \$\(words\)",
    r"cat two\ \$\(words\) wt": r"cat two\ \$\(words\) wte.weight",
    "--socket socket ls --json g": "--socket socket ls --json gpt2",
    "load --name x m.s": "load --name x m.safetensors",
    "receive ca": "receive camera",
    "send x --dtype bf": "send x --dtype bfloat16",
    "run --max-s": "run --max-size",
    "run --wait f": "run --wait forever",
    "run --label x -- sha256s": "run --label x -- sha256sum",
    "run --pool some-program --max-size m.s": "run --pool some-program --max-size m.safetensors",
    "limit x unl": "limit x unlimited",
}
if LIBRARY.exists():
    COMPLETIONS |= {"limit tr": "limit trainer", "evict --job=tr": "evict --job=trainer"}


@pytest.mark.parametrize("shell", SETUP)
def test_completion(daemon, shell):
    if not shutil.which(shell) or not shutil.which("tmux"):
        pytest.skip(f"needs {shell} and tmux")
    command, setup = SETUP[shell]
    with open_terminal(daemon, f"exec {command}") as terminal:
        terminal.type(f"PATH={CTL.parent}:$PATH; HISTFILE=; {setup.format(ROOT / 'packaging/completion')}; PS1=@\n")
        terminal.await_text("\n@")
        for typed, completed in COMPLETIONS.items():
            terminal.type(f"\x15gpupoolctl {typed}\t")
            terminal.await_text(f"@gpupoolctl {completed}")
