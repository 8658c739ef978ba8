"""gpupoolctl send, with receive as its consumer."""

import grp
import os
import shutil
import signal
import subprocess

import pytest
from job_runner import has_output, state_of
from private_daemon import BUILD, CTL, MIB, PATIENCE_S, wait_until
from stages import await_consumers, channel, fill_queue, noise, receiver, sender
from terminal import open_terminal

needs_tmux = pytest.mark.skipif(not shutil.which("tmux"), reason="tmux is missing")


@pytest.mark.parametrize(("size", "frames", "cells"), [(1, 300, "4"), (70001, 20, "1"), (9 * MIB + 1, 3, "2")])
def test_frames_arrive_as_they_were(daemon, size, frames, cells):
    data = noise(size * frames)
    send = sender(daemon, size, "--cells", cells, data=data)
    wait_until(lambda: channel(daemon))
    (producer,) = channel(daemon)["producers"]
    assert (producer["device"], producer["cells"], producer["sent"]) == (daemon.device, int(cells), 0)
    assert receiver(daemon).end() == (data, "")
    assert send.end() == (b"", "")
    wait_until(lambda: daemon.figures()["channel_bytes"] == 0)


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is missing")
def test_ffmpeg_on_both_ends(daemon):
    script = f"""
        set -eo pipefail
        ff() {{ ffmpeg -nostdin -v error "$@"; }}
        ff -f lavfi -i testsrc2=size=322x240:rate=25:duration=1 -c:v mpeg4 in.mp4
        ff -i in.mp4 -pix_fmt rgb24 -f framemd5 expected
        ff -i in.mp4 -f rawvideo -pix_fmt rgb24 - | {CTL} send c --shape 240,322,3 --device {daemon.device} &
        {CTL} receive c | ff -f rawvideo -pixel_format rgb24 -video_size 322x240 -i - -f framemd5 got
        wait $!
    """
    subprocess.run(["bash", "-c", script], cwd=daemon.folder, env=daemon.env, check=True, timeout=PATIENCE_S)
    got, expected = (
        [line.split()[-1] for line in (daemon.folder / name).read_text().splitlines() if line[0] != "#"]
        for name in ("got", "expected")
    )
    assert got == expected
    assert len(set(got)) == 25


@pytest.mark.parametrize(
    ("shape", "dtype", "size", "description"),
    [
        ("2,3,4", "uint8", 24, "U8 2 3 4"),
        ("2x3", "float32", 24, "F32 2 3"),
        (" (2, 3) ", "BF16", 12, "BF16 2 3"),
        ("(5,)", "f64", 40, "F64 5"),
        ("[4 2]", "float4_e2m1fn", 4, "F4 4 2"),
        ("()", "Complex128", 16, "C128"),
    ],
)
def test_cells_say_their_type_and_shape(host, shape, dtype, size, description):
    sender(host, shape, "--dtype", dtype, "--queue", "--no-wait", data=bytes(size)).end()
    command = [BUILD / "bin/cli-records", "describe", "c"]
    assert subprocess.check_output(command, env=host.env, text=True, timeout=PATIENCE_S) == description + "\n"


def test_a_frame_goes_out_before_the_next_comes_in(daemon):
    send, receive = sender(daemon, 4), receiver(daemon)
    for frame in (b"abcd", b"efgh"):
        send.feed(frame[:1])
        send.feed(frame[1:])
        assert has_output(receive.stdout, PATIENCE_S)
        assert receive.stdout.read(4) == frame
    assert send.end() == receive.end() == (b"", "")


def test_empty_input_is_an_empty_stream(daemon):
    send = sender(daemon, 4, data=b"")
    wait_until(lambda: channel(daemon))
    assert receiver(daemon).end() == send.end() == (b"", "")


def test_it_waits_for_several_consumers(host):
    data = noise(400)
    send, first = sender(host, 4, "--consumers", "2", data=data), receiver(host)
    await_consumers(host, 1)
    wait_until(lambda: channel(host)["producers"])
    assert channel(host)["sent"] == 0
    assert receiver(host).end() == first.end() == (data, "")
    send.end()


def test_no_wait_needs_no_consumer(host):
    assert sender(host, 4, "--no-wait", data=bytes(400)).end() == (b"", "")


def test_a_full_queue_does_not_hide_the_end_of_the_input(daemon):
    fill_queue(daemon, 4, b"aaaabbbbccccdddd")
    assert receiver(daemon).end() == (b"aaaabbbbccccdddd", "")


# ---- The consumer leaves ----


def left_alone(daemon, *words):
    send, receive = sender(daemon, 4, *words), receiver(daemon, "--count", "1")
    send.feed(b"aaaa")
    assert receive.end() == (b"aaaa", "")
    await_consumers(daemon, 0)
    return send


def test_it_fails_when_the_last_consumer_has_left(daemon):
    send = left_alone(daemon)
    send.feed(b"bbbb")
    assert "the last consumer of channel 'c' has left, with 1 frame sent" in send.end(1)[1]


def test_a_consumer_may_leave_with_the_last_frame(host):
    assert left_alone(host).end() == (b"", "")


@pytest.mark.parametrize("option", ["--pause", "--queue"])
def test_the_next_consumer_goes_on(host, option):
    send = left_alone(host, option)
    send.feed(b"bbbb")
    receive = receiver(host)
    await_consumers(host, 1)
    assert send.end() == (b"", "")
    assert receive.end() == (b"bbbb", "")


def test_a_signal_ends_a_pause(host):
    send = left_alone(host, "--pause")
    send.feed(b"bbbb")
    send.terminate()
    assert send.end(-signal.SIGTERM) == (b"", "")


def test_frames_that_a_queue_dropped_are_a_failure(host):
    send = sender(host, 4, "--queue", "--no-wait")
    send.feed(b"aaaa")
    for _ in range(3):
        receiver(host, "--field", "absent").end(1)
    assert "has dropped 1 frame" in send.end(1)[1]


# ---- Aborts ----


@pytest.mark.parametrize("whole", [0, 9])
def test_a_partial_frame_aborts_the_stream(daemon, whole):
    data = noise(whole * 100 + 37)
    send = sender(daemon, 100, data=data)
    output, complaint = receiver(daemon).end(1)
    cause = f"ended 37 bytes into a frame of 100 bytes, after {whole} whole frames"
    assert output == data[:-37]
    assert "aborted" in complaint and cause in complaint
    assert cause in send.end(1)[1]


def test_a_read_error_aborts_the_stream(host):
    folder = os.open(host.folder, os.O_RDONLY)
    send = sender(host, 4, stdin=folder)
    os.close(folder)
    assert "cannot read standard input: Is a directory" in receiver(host).end(1)[1]
    assert "Is a directory" in send.end(1)[1]


def test_a_failed_upload_aborts_the_stream(gpu):
    data = noise(40)
    send = sender(gpu, 4, data=data, env={"FAKECUDA_FAULTS": "cuMemcpyHtoDAsync:nth=3:error=999"})
    output, complaint = receiver(gpu).end(1)
    assert output == data[:8]
    assert "cuMemcpyHtoDAsync" in complaint and "cuMemcpyHtoDAsync" in send.end(1)[1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_aborts_the_stream(daemon, number):
    send, receive = sender(daemon, 4, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)), receiver(daemon)
    send.feed(b"aaaabbbb")
    send.feed(b"cc")
    send.send_signal(number)
    assert send.wait(PATIENCE_S) == -number
    assert send.end(-number) == (b"", "")
    output, complaint = receive.end(1)
    assert output == b"aaaabbbb"
    assert f"ended by {number.name}" in complaint


def test_a_signal_ends_the_wait_for_a_cell(daemon):
    send = sender(daemon, 4, "--queue", "--no-wait", "--cells", "2", data=b"aaaabbbbcccc")
    wait_until(lambda: channel(daemon).get("waiting") == 2)
    send.terminate()
    send.end(-signal.SIGTERM)
    output, complaint = receiver(daemon).end(1)
    assert output == b"aaaabbbb"
    assert "ended by SIGTERM" in complaint


def test_an_ignored_signal_stays_ignored(host):
    send, receive = sender(host, 4, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN)), receiver(host)
    send.feed(b"aa")
    send.send_signal(signal.SIGHUP)
    send.feed(b"bb")
    send.end()
    assert receive.end() == (b"aabb", "")


def test_leave_open_lets_a_successor_go_on(daemon):
    receive = receiver(daemon)
    sender(daemon, 4, "--leave-open", data=b"aaaabbbb").end()
    sender(daemon, 4, "--leave-open", data=b"ccccx").end(1)
    send = sender(daemon, 4, "--leave-open")
    send.feed(b"dddd")
    send.feed(b"x")
    send.terminate()
    send.end(-signal.SIGTERM)
    sender(daemon, 2, data=b"ee").end()
    assert receive.end() == (b"aaaabbbbccccddddee", "")


# ---- Standard input, access and the terminal ----


def test_non_blocking_input_is_waited_for(host):
    send, receive = sender(host, 4, preexec_fn=lambda: os.set_blocking(0, False)), receiver(host)
    send.feed(b"aa")
    wait_until(lambda: state_of(send.pid) == "S")
    send.feed(b"bb")
    send.end()
    assert receive.end() == (b"aabb", "")


def test_input_must_be_open_and_no_terminal(host):
    assert "standard input is closed" in host.error("send", "c", "--shape", "4", preexec_fn=lambda: os.close(0))
    master, slave = os.openpty()
    with open(master), open(slave) as terminal:
        assert "is a terminal" in host.error("send", "c", "--shape", "4", stdin=terminal, status=2)


@pytest.mark.parametrize(("words", "mode"), [((), "0640"), (("--mode", "660"), "0660")])
def test_group_and_mode(host, words, mode):
    group = grp.getgrgid(os.getgid()).gr_name
    sender(host, 4, "--queue", "--no-wait", "--group", group, *words, data=b"aaaa").end()
    assert (channel(host)["group"], channel(host)["mode"]) == (group, mode)
    assert host.text("ls", "--channel-names") == "c\n"


@needs_tmux
def test_two_rates_share_a_terminal(host):
    os.mkfifo(host.folder / "in")
    script = (
        f"{CTL} send c --shape 1024 <in & read go; printf 'other progress\\r'; "
        f"{CTL} receive c >/dev/null; wait; echo over; exec cat"
    )
    with open_terminal(host, script) as terminal:
        with (host.folder / "in").open("wb", buffering=0) as frames:
            terminal.await_text("waiting for a consumer of c")
            terminal.type("\n")
            frames.write(bytes(3 * 1024))
            terminal.await_text("3 frames, 0.0 frames/s, 0 B/s sent to c\n")
            terminal.await_text("3 frames, 0.0 frames/s, 0 B/s received from c\n")
            assert "other progress\n" in terminal.screen()
        terminal.await_text("over")
        screen = terminal.screen()
        assert screen.count("/s sent to c\n") == screen.count("/s received from c\n") == 1
        assert " 0 B/s" not in screen
