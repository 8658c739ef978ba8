"""No function in cuda.h takes or frees device memory without a hook, or a reason to have none."""

import pytest
import unhooked
from build import CUDA_INCLUDE, hooks
from cuda_header import CudaHeader, plain_name

TEXT = (CUDA_INCLUDE / "cuda.h").read_text()
HEADER = CudaHeader(TEXT)


def overlooked(header, hooked):
    suspects = header.suspects() - hooked - unhooked.FORMS_OF_32_BITS
    return {symbol for symbol in suspects if plain_name(symbol) not in unhooked.NAMES}


def test_each_suspect_is_hooked_or_listed():
    assert overlooked(HEADER, hooks()) == set(), "give each a row in hooks.h, or a reason in unhooked.py"


@pytest.mark.parametrize("symbol", ["cuMemAlloc_v2", "cuMemAllocAsync_ptsz", "cuCtxDestroy", "cuMemUnmap"])
def test_a_lost_hook_is_noticed(symbol):
    assert overlooked(HEADER, hooks() - {symbol}) == {symbol}


@pytest.mark.parametrize(
    ("addition", "noticed"),
    [
        ("CUresult CUDAAPI cuTileAlloc(size_t size);", {"cuTileAlloc"}),
        ("/** Allocates a tile. */ CUresult CUDAAPI cuTileNew(size_t size);", {"cuTileNew"}),
        ("/** Names a tile. */ CUresult CUDAAPI cuTileName(char *name);", set()),
        ("#define cuMemAlloc __CUDA_API_PTSZ(cuMemAlloc_v9)", {"cuMemAlloc_v9", "cuMemAlloc_v9_ptsz"}),
    ],
)
def test_a_new_function_is_noticed(addition, noticed):
    assert overlooked(CudaHeader(f"{TEXT}\n{addition}\n"), hooks()) == noticed


@pytest.mark.skipif(HEADER.version // 10 != 1300, reason="the list was made from the header of CUDA 13.0")
def test_the_list_names_real_functions_once():
    assert set(unhooked.NAMES) <= set(map(plain_name, HEADER.symbols))
    assert len(set(unhooked.NAMES)) == len(unhooked.NAMES)
