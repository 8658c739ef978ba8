"""gpupoolctl receive: what it writes, and how it ends."""

import fcntl
import os
import signal
import subprocess
import tty

import pytest
from private_daemon import BUILD, MIB, PATIENCE_S, wait_until
from stages import Stage, await_consumers, channel, fill_queue, noise, receiver, sender, unread

LARGER_THAN_A_PIPE = 2 * MIB

# What the values of records.c give, but for the last.
LINES = (
    b"true -128 65535 -7 -9223372036854775808 18446744073709551615 0.1 0.30000000000000004 100 1.5-2j 0+0.25j "
    b"65504 5.9604645e-08 -inf -3.140625 57344 448 nan 8 240 nan  two\\x0alines "
).replace(b" ", b"\n")


def with_records(daemon):
    subprocess.run([BUILD / "bin/cli-records", "fill", daemon.device], env=daemon.env, check=True, timeout=PATIENCE_S)
    return daemon


def on_terminal(daemon, *words, status=0):
    """What a command shows when its standard output is a terminal, and what it complains of."""
    master, slave = os.openpty()
    tty.setraw(slave)
    with open(master, "rb", buffering=0) as screen, open(slave, "wb", buffering=0) as terminal:
        _, complaint = Stage(daemon, *words, stdout=terminal).end(status)
        terminal.write(b"END")
        shown = b""
        while not shown.endswith(b"END"):
            shown += screen.read(4096)
    return shown.removesuffix(b"END"), complaint


def await_full(pipe):
    wait_until(lambda: unread(pipe) == fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ))


@pytest.mark.parametrize(
    ("field", "expected"),
    [("image", b"abcdbcdecdef"), ("boxes", b"XXY"), ("id", b"0\n1\n2\n"), ("blob", b"\0\n" * 3)],
)
def test_a_field(daemon, field, expected):
    assert with_records(daemon).run("receive", "records", "--field", field).stdout == expected


def test_each_value_is_one_line(host):
    output = with_records(host).run("receive", "values", "--field", "value").stdout
    assert output == LINES + b"caf\xc3\xa9\t\033[2J\0\xff\n"


def test_text_stays_text_on_a_terminal(host):
    shown, _ = on_terminal(with_records(host), "receive", "values", "--field", "value")
    assert shown == LINES + "café\\x09\\x1b[2J\\x00\\xff\n".encode()


@pytest.mark.parametrize("words", [(), ("--field", "image"), ("--field", "blob")])
def test_bytes_are_kept_from_a_terminal(host, words):
    shown, complaint = on_terminal(with_records(host), "receive", "records", *words, status=2)
    assert shown == b""
    assert "garble the terminal" in complaint


def test_the_fields_are_named_and_the_cell_is_kept(host):
    fields = "'image', 'boxes', 'id', 'blob'"
    assert f"{fields}; choose one with --field" in with_records(host).error("receive", "records")
    assert f"no field 'im'; its fields are {fields}" in host.error("receive", "records", "--field", "im")
    assert host.text("receive", "records", "--field", "id") == "0\n1\n2\n"


def test_count_takes_no_more_than_it_writes(host):
    fill_queue(host, 1, b"abcd")
    assert [receiver(host, "--count", count).end()[0] for count in "1029"] == [b"a", b"", b"bc", b"d"]


def test_latest_does_not_hold_the_producer_back(daemon):
    size = LARGER_THAN_A_PIPE
    frames = [bytes([i]) * size for i in range(8)]
    receive = receiver(daemon, "--latest")
    sender(daemon, size, data=b"".join(frames)).end()
    output, _ = receive.end()
    assert output in [frames[-1], *(first + frames[-1] for first in frames[:-1])]


def test_non_blocking_output_is_waited_for(host):
    data = noise(2 * LARGER_THAN_A_PIPE)
    fill_queue(host, LARGER_THAN_A_PIPE, data)
    receive = receiver(host, preexec_fn=lambda: os.set_blocking(1, False))
    await_full(receive.stdout)
    assert receive.end() == (data, "")


@pytest.mark.parametrize("number", [signal.SIGPIPE, signal.SIGINT, signal.SIGTERM])
def test_a_cell_that_is_written_in_part_is_requeued(daemon, number):
    data = noise(2 * LARGER_THAN_A_PIPE)
    fill_queue(daemon, LARGER_THAN_A_PIPE, data)
    receive = receiver(daemon, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))
    await_full(receive.stdout)
    if number == signal.SIGPIPE:
        receive.close_output()
    else:
        receive.send_signal(number)
    assert receive.wait(PATIENCE_S) == -number
    assert receive.end(-number)[1] == ""
    assert channel(daemon)["requeued"] == 1
    assert receiver(daemon).end() == (data, "")


@pytest.mark.parametrize("number", [signal.SIGPIPE, signal.SIGTERM])
def test_a_cell_that_lies_unread_in_the_pipe_is_requeued(host, number):
    fill_queue(host, 2, b"aabbcc")
    receive = receiver(host, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))
    assert os.read(receive.stdout.fileno(), 2) == b"aa"
    wait_until(lambda: unread(receive.stdout) > 0)
    if number == signal.SIGPIPE:
        receive.close_output()
    else:
        receive.send_signal(number)
    assert receive.wait(PATIENCE_S) == -number
    receive.end(-number)
    assert receiver(host).end() == (b"bbcc", "")


def test_a_closed_pipe_ends_the_wait_for_a_cell(host):
    receive = receiver(host)
    await_consumers(host, 1)
    receive.close_output()
    assert receive.end(-signal.SIGPIPE)[1] == ""


def test_with_sigpipe_ignored_a_closed_pipe_is_an_error(host):
    receive = receiver(host, restore_signals=False)
    receive.close_output()
    assert "cannot write to standard output: Broken pipe" in receive.end(1)[1]


def test_ctrl_c_ends_the_wait_for_a_cell(host):
    receive = receiver(host, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    await_consumers(host, 1)
    receive.send_signal(signal.SIGINT)
    assert receive.end(-signal.SIGINT) == (b"", "")


def test_output_that_fails_loses_nothing(host):
    fill_queue(host, 2, b"aabb")
    assert "standard output is closed" in host.error("receive", "c", preexec_fn=lambda: os.close(1))
    with open("/dev/full", "wb") as full:
        assert "No space left on device" in host.error("receive", "c", stdout=full)
    assert receiver(host).end() == (b"aabb", "")
