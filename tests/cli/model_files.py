"""Writes safetensors files, sound or not, and reads them back. It shares nothing with the parser under test."""

import json
import math
import random
import struct
from pathlib import Path
from typing import Any, NamedTuple

BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}
BITS |= dict.fromkeys(["BOOL", "U8", "I8", "F8_E5M2", "F8_E4M3", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"], 8)
BITS |= dict.fromkeys(["U16", "I16", "F16", "BF16"], 16)
BITS |= dict.fromkeys(["U32", "I32", "F32"], 32)
BITS |= dict.fromkeys(["U64", "I64", "F64", "C64"], 64)


class Tensor(NamedTuple):
    dtype: str
    shape: list[int]
    data: bytes


Tensors = dict[str, Tensor]


def tensor(dtype: str = "F32", shape: tuple[int, ...] = (2, 3), seed: object = 0) -> Tensor:
    size = math.prod(shape) * BITS[dtype] // 8
    return Tensor(dtype, list(shape), random.Random(f"{dtype}{shape}{seed}").randbytes(size))


def framed(header: bytes | dict[str, Any], data: bytes = b"") -> bytes:
    text = header if isinstance(header, bytes) else json.dumps(header, separators=(",", ":")).encode()
    return struct.pack("<Q", len(text)) + text + data


def encode(tensors: Tensors, metadata: dict[str, str] | None = None) -> bytes:
    """The header's length is odd, so that no tensor is aligned in the file."""
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    offset = 0
    for name, (dtype, shape, data) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + len(data)]}
        offset += len(data)
    text = json.dumps(header, separators=(",", ":")).encode()
    return framed(text + b" " * (1 - len(text) % 2), b"".join(each.data for each in tensors.values()))


def decode(contents: bytes) -> tuple[Tensors, dict[str, str]]:
    start = 8 + struct.unpack_from("<Q", contents)[0]
    header = json.loads(contents[8:start])
    metadata = header.pop("__metadata__", {})
    tensors = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        tensors[name] = Tensor(entry["dtype"], entry["shape"], contents[start + begin : start + end])
    return tensors, metadata


def write(path: Path, contents: Tensors | bytes | str, metadata: dict[str, str] | None = None) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(contents, str):
        contents = contents.encode()
    path.write_bytes(contents if isinstance(contents, bytes) else encode(contents, metadata))
    return path


def write_shards(folder: Path, tensors: Tensors, stem: str = "model", variant: str = "") -> Path:
    """One shard for each tensor, named as transformers names them. Returns the index."""
    files = {name: f"{stem}{variant}-{i:05}-of-{len(tensors):05}.safetensors" for i, name in enumerate(tensors, 1)}
    for name, file in files.items():
        write(folder / file, {name: tensors[name]}, {"format": "pt"})
    index = {"metadata": {"total_size": 1}, "weight_map": files}
    return write(folder / f"{stem}.safetensors.index{variant}.json", json.dumps(index, indent=2))


def every_type_and_shape() -> Tensors:
    tensors = {"three": tensor("U8", (3,)), "after": tensor(), "empty": tensor(shape=(0,)), "scalar": tensor(shape=())}
    tensors |= {dtype: tensor(dtype, (3, 4)) for dtype in BITS}
    return tensors | {"": tensor(), "deep": tensor(shape=(1,) * 16), "large": tensor("U8", (9_000_001,))}


def many_tensors(count: int) -> Tensors:
    return {f"layers.{i}.w": Tensor("U32", [1], struct.pack("<I", i)) for i in range(count)}


def long_header(size: int) -> bytes:
    """A file without tensors whose header has exactly this size, nearly all of it one metadata value."""
    around = b'{"__metadata__":{"note":"%s"}}'
    return framed(around % (b"x" * (size - len(around) + 2)))
