"""Checks that each tensor that gpupoolctl loads equals what the safetensors package reads.

It checks in host memory and on the fake GPU in both sharing kinds: after load, spill and reload, and in what save
writes. GPUPOOL_BUILD_DIR names the build.
"""

import argparse
import hashlib
import sys
import tempfile
from pathlib import Path

import huggingface_hub
import model_files
import safetensors
from private_daemon import BUILD, Daemon, private_daemon, wait_until

# By name: the type, the shape, and a digest of the bytes.
Contents = dict[str, tuple[str, list[int], str]]


def read_by_reference(path: Path) -> Contents:
    return {
        name: (tensor["dtype"], tensor["shape"], hashlib.sha256(tensor["data"]).hexdigest())
        for name, tensor in safetensors.deserialize(path.read_bytes())
    }


def read_from_daemon(daemon: Daemon, state: str) -> Contents:
    listing = daemon.json("ls", "model")
    assert listing["bundles"][0]["state"] == state
    return {
        block["tag"]: (
            block["dtype"],
            block["shape"],
            hashlib.sha256(daemon.run("cat", "--", "model", block["tag"]).stdout).hexdigest(),
        )
        for block in listing["blocks"]
    }


def read_at_each_stage(path: Path, kind: str) -> dict[str, Contents]:
    with private_daemon(kind) as daemon:
        daemon.load(path)
        stages = {"load": read_from_daemon(daemon, "LOADED")}
        if kind != "host":
            wait_until(lambda: not daemon.json("ls")["bundles"][0]["holders"])
            daemon.run("spill", "model")
            stages["spill"] = read_from_daemon(daemon, "READY")
            daemon.hold("open", "model")
            stages["reload"] = read_from_daemon(daemon, "LOADED")
        daemon.run("save", "model", daemon.folder / "saved")
        daemon.stop()
        return stages | {"save": read_by_reference(daemon.folder / "saved")}


def compare(path: Path, kinds: list[str]) -> bool:
    expected = read_by_reference(path)
    all_equal = True
    for kind in kinds:
        for stage, found in read_at_each_stage(path, kind).items():
            wrong = sorted(name for name in expected.keys() | found.keys() if expected.get(name) != found.get(name))
            verdict = f"DIFFERENT: {wrong}" if wrong else f"{len(expected)} tensors equal"
            print(f"{path.name}, {kind}, after {stage}: {verdict}", flush=True)
            all_equal &= not wrong
    return all_equal


def main() -> int:
    parser = argparse.ArgumentParser(prog="tests/cli/compare", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE", help="besides a generated one with every type")
    parser.add_argument("--model", action="append", default=[], help="the model.safetensors of a Hugging Face model")
    arguments = parser.parse_args()

    kinds = ["host", "ipc", "vmm"]
    if not (BUILD / "fakecuda").exists():
        print("The build has no GPU support, so only host memory is checked.")
        kinds = ["host"]
    downloads = [Path(huggingface_hub.hf_hub_download(model, "model.safetensors")) for model in arguments.model]
    with tempfile.TemporaryDirectory() as folder:
        generated = model_files.write(Path(folder) / "every-type.safetensors", model_files.every_type_and_shape())
        results = [compare(path, kinds) for path in [generated, *arguments.files, *downloads]]
    print(f"{sum(results)} of {len(results)} files are equal everywhere")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
