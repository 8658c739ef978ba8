"""Where the bytes of a snapshot's tensors go in its bundle.

A *piece* is a run of bytes that one storage or one NumPy array uses. A storage is often far larger than that, as when
it is a whole file. Pieces that overlap in memory share a block, so that they overlap in every worker too.
"""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from gpupool import _dtypes
from gpupool._arguments import HOST, MAX_DIMS, Shape
from gpupool.torch._memory import Extent

# Views that lie this close in one storage stay in one: cuDNN wants that of a recurrent layer's weights.
_LARGEST_GAP = 4096
_LARGEST_ELEMENT = 16
_MAX_TAG_BYTES = 240
_ADDRESS_BITS = 64


@dataclass
class Piece:
    data: torch.Tensor  # its bytes, as uint8
    origin: int  # where they start in their storage
    block: int = 0
    offset: int = 0  # in the block


@dataclass
class Block:
    tag: str
    dtype: _dtypes.DType
    shape: Shape
    pieces: list[Piece] = field(default_factory=list)


class Layout:
    def __init__(self, extents: Iterable[Extent], device: int) -> None:
        self.pieces: list[Piece] = []
        self.blocks: list[Block] = []
        # For each storage, its pieces' origins in order, and the index of the first.
        self._origins: dict[int, tuple[list[int], int]] = {}
        by_storage: dict[int, list[Extent]] = {}
        for extent in extents:
            by_storage.setdefault(extent.storage._cdata, []).append(extent)
        addresses: list[int] = []
        for number, (identity, views) in enumerate(by_storage.items()):
            pieces = _pieces_of(views)
            # On the GPU, a storage that is only staged for it would be aligned, and would overlap no other.
            is_staged = device != HOST and views[0].device == HOST
            start = (number + 1) << _ADDRESS_BITS if is_staged else views[0].storage.data_ptr()
            addresses += [start + piece.origin for piece in pieces]
            self._origins[identity] = ([piece.origin for piece in pieces], len(self.pieces))
            self.pieces += pieces
        self._place(addresses, 64 if device == HOST else 256)

    def _place(self, addresses: list[int], alignment: int) -> None:
        """Bytes keep their alignment, as libraries choose kernels by it, and other kernels may round differently."""
        base = end = 0
        for address, piece in sorted(zip(addresses, self.pieces, strict=True), key=lambda each: each[0]):
            if address >= end:
                base = address - address % alignment
                self.blocks.append(Block(f"#{len(self.blocks)}", _dtypes.BYTE, ()))
            end = max(end, address + piece.data.numel())
            piece.block, piece.offset = len(self.blocks) - 1, address - base
            self.blocks[-1].pieces.append(piece)
            self.blocks[-1].shape = (end - base,)

    def index_of(self, extent: Extent) -> int | None:
        """Of the piece that has the extent's first byte."""
        origins, first = self._origins.get(extent.storage._cdata, ([], 0))
        index = first + bisect.bisect_right(origins, extent.start) - 1
        if index < first or extent.start >= self.pieces[index].origin + self.pieces[index].data.numel():
            return None
        return index

    def name(self, index: int, name: str, tensor: Any, taken: set[str]) -> None:
        """Names a piece's block after a tensor in it, for `gpupoolctl ls`. The first name stays."""
        block = self.blocks[self.pieces[index].block]
        fits = name.isprintable() and 0 < len(name.encode()) <= _MAX_TAG_BYTES
        if not block.tag.startswith("#") or name.startswith("#") or name in taken or not fits:
            return
        taken.add(name)
        block.tag = name
        dtype = _dtypes.BY_NAME.get(str(tensor.dtype).removeprefix("torch."))
        if dtype and tensor.is_contiguous() and tensor.dim() <= MAX_DIMS and (tensor.nbytes,) == block.shape:
            block.dtype, block.shape = dtype, tuple(tensor.shape)


def _pieces_of(views: list[Extent]) -> list[Piece]:
    runs: list[list[int]] = []
    for _, start, end in sorted(views, key=lambda view: view.start):
        if runs and start <= runs[-1][1] + _LARGEST_GAP:
            runs[-1][1] = max(runs[-1][1], end)
        else:
            runs.append([start - start % _LARGEST_ELEMENT, end])
    storage = views[0].storage
    whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    return [Piece(whole[start:end], start) for start, end in runs]
