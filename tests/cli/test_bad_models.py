"""What load refuses: each error names the file and the cause, publishes nothing and keeps no memory."""

import json
import os
import pickle
import struct
import subprocess
import zipfile

import pytest
from model_files import encode, framed, tensor, write, write_shards
from private_daemon import CTL, MIB, private_daemon, wait_until

TWO = {"a": tensor(seed="a"), "b": tensor(seed="b")}
GOOD = encode(TWO)
LFS = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 548105171\n"


def entry(begin=0, end=4, dtype="U8", shape=None):
    return {"dtype": dtype, "shape": [end - begin] if shape is None else shape, "data_offsets": [begin, end]}


@pytest.fixture(scope="module")
def refusal():
    with private_daemon() as daemon:

        def refuse(path, *words):
            message = daemon.error("load", path, "--name", "model", *words)
            assert daemon.figures()["driver_allocations"] == 0
            return message

        yield refuse
        assert daemon.json("ls")["bundles"] == []


FILES = {
    "empty": (b"", "is empty"),
    "cut in the length": (GOOD[:5], "truncated"),
    "cut in the header": (GOOD[:40], "truncated"),
    "cut in the data": (GOOD[:-1], "truncated"),
    "preallocated": (bytes(4096), "unfinished download"),
    "stray bytes": (GOOD + b"xy", "2 stray bytes"),
    "lfs pointer": (LFS, "git lfs pull"),
    "lfs pointer from windows": ("\ufeff" + LFS.replace("\n", "\r\n"), "git lfs pull"),
    "web page": ("\n<!DOCTYPE html><title>404</title>", "web page"),
    "pickle": (pickle.dumps({"a": 1}), "pickle"),
    "header past the limit": (struct.pack("<Q", 100_000_001) + b"{", "limit is 100000000"),
    "header of 2^64": (b"\xff" * 16, "limit is 100000000"),
    "overlap": (framed({"a": entry(0, 4), "b": entry(2, 6)}, bytes(6)), '"a" and "b" overlap'),
    "same offsets": (framed({"a": entry(), "b": entry()}, bytes(4)), "overlap"),
    "gap": (framed({"a": entry(0, 4), "b": entry(6, 8)}, bytes(8)), "gap of 2 bytes"),
    "falling offsets": (framed({"a": entry(4, 0, shape=[4])}, bytes(4)), "rising order"),
    "wrong size": (framed({"a": entry(dtype="F32")}, bytes(4)), "needs 16 bytes"),
    "half a byte": (framed({"a": entry(0, 2, "F4", [3])}, bytes(2)), "not whole bytes"),
    "unknown type": (framed({"a": entry(dtype="F128")}, bytes(4)), 'unknown dtype "F128"'),
    "negative shape": (framed({"a": entry(shape=[-4])}, bytes(4)), "whole numbers"),
    "overflowing shape": (framed({"a": entry(shape=[1 << 40, 1 << 40])}, bytes(4)), "overflows"),
    "too many dimensions": (framed({"a": entry(0, 1, shape=[1] * 17)}, bytes(1)), "limit is 16"),
    "long name": (framed({"n" * 256: entry()}, bytes(4)), "limit is 255"),
    "nul in a name": (framed({"a\0b": entry()}, bytes(4)), "NUL"),
    "name twice": (framed(b'{"a":%s,"a":{}}' % json.dumps(entry()).encode(), bytes(4)), "twice"),
    "metadata not text": (framed({"__metadata__": {"epoch": 3}}), "not a string"),
    "not json": (framed(b'{"a":'), "malformed JSON"),
    "not utf-8": (framed(b'{"\xff":{}}'), "malformed JSON"),
    "deep nesting": (framed(b'{"a":' + b"[" * 100_000), "malformed JSON"),
    "escape in a name": (framed({"\x1b[2J": entry(dtype="?")}, bytes(4)), r"\x1b[2J"),
}


@pytest.mark.parametrize("case", FILES)
def test_a_bad_file(refusal, tmp_path, case):
    contents, cause = FILES[case]
    path = write(tmp_path / "model.safetensors", contents)
    message = refusal(path)
    assert message.startswith(f"gpupoolctl: {path}: ")
    assert cause in message.removeprefix(f"gpupoolctl: {path}: ")


def test_a_pickle_checkpoint(refusal, tmp_path):
    path = tmp_path / "pytorch_model.bin"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    assert f"{path}: is a pickle checkpoint" in refusal(path)
    assert "only a pickle checkpoint, pytorch_model.bin" in refusal(tmp_path)


def test_what_is_not_a_file(refusal, tmp_path):
    assert "has no .safetensors file" in refusal(tmp_path)
    assert "absent: is missing" in refusal(tmp_path / "absent")
    os.mkfifo(tmp_path / "pipe")
    assert "pipe: is a pipe" in refusal(tmp_path / "pipe")
    (tmp_path / "model.safetensors").symlink_to("../blobs/gone")
    assert "model.safetensors: is a symbolic link to ../blobs/gone, which is missing" in refusal(tmp_path)


def test_a_bad_shard(refusal, tmp_path):
    index = write_shards(tmp_path, TWO)
    shard = tmp_path / "model-00002-of-00002.safetensors"
    write(shard, LFS)
    assert f"{shard}: is a Git LFS pointer" in refusal(tmp_path)
    write(shard, {"other": tensor()})
    assert f'{shard}: has no tensor "b"' in refusal(tmp_path)
    shard.unlink()
    assert f"{shard}: is missing" in refusal(index)
    index.unlink()
    assert "their index" in refusal(tmp_path)


@pytest.mark.parametrize(
    "outside", ["../outside.safetensors", "sub/../../outside.safetensors", "{}/outside.safetensors"]
)
def test_an_index_that_points_outside_its_folder(refusal, tmp_path, outside):
    write(tmp_path / "outside.safetensors", TWO)
    contents = json.dumps({"weight_map": {"a": outside.format(tmp_path)}})
    index = write(tmp_path / "model/model.safetensors.index.json", contents)
    assert f"{index}: points outside its folder" in refusal(index)


@pytest.mark.parametrize(("contents", "cause"), [("{}", "lists no shards"), ("[", "malformed"), (LFS, "is a Git LFS")])
def test_a_bad_index(refusal, tmp_path, contents, cause):
    index = write(tmp_path / "model.safetensors.index.json", contents)
    assert f"{index}: {cause}" in refusal(tmp_path)


def test_an_ambiguous_folder(refusal, tmp_path):
    write(tmp_path / "base.safetensors", TWO)
    write(tmp_path / "tuned.safetensors", TWO)
    assert "base.safetensors tuned.safetensors" in refusal(tmp_path)


@pytest.mark.parametrize(("name", "cause"), [("n" * 256, "limit is 255"), ("a\x1b[2J", "control"), ("~", "~")])
def test_a_bad_name(host, tmp_path, name, cause):
    message = host.error("load", write(tmp_path / "m.safetensors", TWO), "--name", name)
    assert cause in message
    assert "\x1b" not in message


def test_a_model_that_does_not_fit_leaves_the_old_one(start, kind, tmp_path):
    daemon = start(kind, "max_size = 8M")
    daemon.load(write(tmp_path / "small.safetensors", TWO))
    before = daemon.figures()["reserved_bytes"]
    large = write(tmp_path / "large.safetensors", {"w": tensor("U8", (9 * MIB,))})
    for option in ("--replace", "--if-changed"):
        message = daemon.error("load", large, "--name", "model", "--device", daemon.device, option)
        assert f"{large}: its 9 MiB do not fit" in message
        assert "8 MiB" in message
    wait_until(lambda: daemon.figures()["reserved_bytes"] == before)
    assert daemon.run("cat", "model", "a").stdout == TWO["a"].data


def test_a_failed_upload_publishes_nothing(gpu, tmp_path):
    words = ["load", write(tmp_path / "m.safetensors", TWO), "--name", "model", "--device", "0"]
    gpu.error(*words, env={"FAKECUDA_FAULTS": "cuMemcpyHtoDAsync:error=999"})
    wait_until(lambda: gpu.figures()["reserved_bytes"] == 0)
    assert gpu.json("ls")["bundles"] == []


def start_slow_load(gpu, path):
    """Returns while the loader is uploading."""
    command = [CTL, "load", path, "--name", "model", "--device", "0"]
    slow = {"FAKECUDA_FAULTS": "cuMemcpyHtoDAsync:nth=1:delay_ms=1500"}
    loader = subprocess.Popen(command, env=gpu.env | slow, stderr=subprocess.PIPE, text=True)
    wait_until(lambda: [each["state"] for each in gpu.json("ls")["bundles"]] == ["EMPTY"])
    return loader


def test_an_interrupted_load_keeps_nothing(gpu, tmp_path):
    loader = start_slow_load(gpu, write(tmp_path / "m.safetensors", TWO))
    loader.terminate()
    loader.communicate()
    wait_until(lambda: gpu.figures()["reserved_bytes"] == 0 and not gpu.json("ls")["bundles"])


def test_a_file_that_changes_while_it_is_read(gpu, tmp_path):
    path = write(tmp_path / "m.safetensors", TWO)
    loader = start_slow_load(gpu, path)
    with path.open("ab") as file:
        file.write(b"more")
    assert f"{path}: changed while being loaded" in loader.communicate()[1]
    wait_until(lambda: not gpu.json("ls")["bundles"])
