"""gpupool.source_key(PATH) is the key of the bundle that `gpupoolctl load PATH` makes."""

import json
import struct

import gpupool
import pytest
from support import ctl

INDEX = "model.safetensors.index.json"
# Python writes these with every kind of escape that JSON has.
SHARDS = {"a": "one.safetensors", 'b": "': 'two "é名😀\\\t.safetensors', "c": "sub/three.safetensors"}


def write_weights(path, name, value=0):
    header = json.dumps({name: {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}}).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(struct.pack("<Q", len(header)) + header + bytes([value]))


def loaded_key(path, *words):
    ctl("load", path, "--name", "model", "--replace", *words)
    return json.loads(ctl("ls", "--json"))["bundles"][0]["source_key"]


@pytest.fixture
def snapshot(tmp_path):
    """A sharded model in a repository of the Hugging Face cache, whose files are links to blobs."""
    repository = tmp_path / "models--org--name"
    folder = repository / "snapshots/0a1b"
    for name, shard in SHARDS.items():
        write_weights(folder / shard, name)
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": 3}, "weight_map": SHARDS}))
    (repository / "blobs").mkdir()
    for number, name in enumerate([INDEX, *SHARDS.values()]):
        (folder / name).symlink_to((folder / name).rename(repository / f"blobs/{number}"))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0a1b")
    (tmp_path / "current").symlink_to(repository)
    return folder


@pytest.mark.parametrize(
    "path",
    [
        *(
            "../..",
            "../../",
            "../../../current",
            "../../../current//",
            ".",
            "../0a1b/",
            "../../../current/snapshots/0a1b",
        ),
        *(INDEX, f"../0a1b/{INDEX}", "one.safetensors", "../../blobs/1"),
    ],
)
def test_the_shell_and_python_agree_and_see_every_change(pool, snapshot, monkeypatch, path):
    monkeypatch.chdir(snapshot)
    keys = [loaded_key(path)]
    with pool.open_bundle("model", source_key=gpupool.source_key(path)) as bundle:
        names = list(bundle)
    assert names in (["a"], ["a", "c", 'b": "'])
    for name in names:
        write_weights(snapshot / SHARDS[name], name, value=1)
        keys.append(gpupool.source_key(path))
        assert loaded_key(path) == keys[-1]
    assert len(set(keys)) == len(keys)


def test_a_repository_stands_for_its_current_snapshot(daemon, snapshot):
    repository, other = snapshot.parents[1], snapshot.with_name("2c3d")
    write_weights(other / "model.safetensors", "a")
    assert gpupool.source_key(repository) == gpupool.source_key(snapshot)
    (repository / "refs/main").write_text("\ufeff2c3d\r\n", encoding="utf-8")
    assert gpupool.source_key(repository) == gpupool.source_key(other) == loaded_key(repository)


def test_an_index_stands_for_itself_and_its_shards_alone(snapshot):
    index = snapshot / INDEX
    write_weights(snapshot / "other.safetensors", "x")
    around = {"metadata": {"weight_map": {"x": "other.safetensors"}, "name": "other.safetensors"}, "x": "weight_map"}
    index.write_text(
        json.dumps(around | {"weight_map": SHARDS | {"other.safetensors": "x" * 5000}}, ensure_ascii=False)
    )
    shards = [snapshot / shard for shard in SHARDS.values()]
    # Under the name of its blob, the index is a plain file.
    assert (
        gpupool.source_key(index) == gpupool.source_key(index.resolve(), *shards) == gpupool.source_key(index, *shards)
    )


def test_an_index_that_is_cut_short_still_has_a_key(tmp_path):
    index, text = tmp_path / INDEX, json.dumps({"weight_map": SHARDS})
    for length in range(len(text)):
        index.write_text(text[:length])
        (tmp_path / "plain").unlink(missing_ok=True)
        (tmp_path / "plain").symlink_to(index)
        assert gpupool.source_key(index) == gpupool.source_key(tmp_path / "plain")


def test_a_variant_and_raw_follow_the_key(daemon, snapshot):
    write_weights(snapshot / "model.fp16.safetensors", "a")
    assert loaded_key(snapshot, "--variant", "fp16") == gpupool.source_key(snapshot) + ":fp16"
    assert loaded_key(snapshot / INDEX, "--raw") == gpupool.source_key(snapshot / INDEX) + ":raw"
