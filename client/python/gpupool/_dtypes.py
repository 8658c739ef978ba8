"""Element types, by the names that NumPy, PyTorch and ml_dtypes give them."""

import math
from typing import NamedTuple

from gpupool._errors import InvalidError


class DType(NamedTuple):
    """The extension reads the members by their places."""

    name: str
    code: int  # a gpupool_dtype
    bits: int
    dlpack: int
    format: str = ""  # for the buffer protocol; empty if NumPy lacks the type
    typestr: str = ""

    def nbytes(self, shape: tuple[int, ...]) -> int:
        nbytes, odd_bits = divmod(math.prod(shape) * self.bits, 8)
        if odd_bits:
            raise InvalidError(f"a shape of {shape} in {self.name} does not fill whole bytes")
        if nbytes >= 1 << 63:
            raise InvalidError(f"a shape of {shape} in {self.name} is too large for any memory")
        return nbytes


_ALL = [
    DType("bool", 1, 8, 6, "?", "|b1"),
    DType("uint8", 2, 8, 1, "B", "|u1"),
    DType("int8", 3, 8, 0, "b", "|i1"),
    DType("uint16", 4, 16, 1, "H", "<u2"),
    DType("int16", 5, 16, 0, "h", "<i2"),
    DType("uint32", 6, 32, 1, "I", "<u4"),
    DType("int32", 7, 32, 0, "i", "<i4"),
    DType("uint64", 8, 64, 1, "L", "<u8"),
    DType("int64", 9, 64, 0, "l", "<i8"),
    DType("float16", 10, 16, 2, "e", "<f2"),
    DType("bfloat16", 11, 16, 4),
    DType("float32", 12, 32, 2, "f", "<f4"),
    DType("float64", 13, 64, 2, "d", "<f8"),
    DType("complex64", 14, 64, 5, "Zf", "<c8"),
    DType("float8_e5m2", 15, 8, 12),
    DType("float8_e4m3fn", 16, 8, 10),
    DType("float8_e8m0fnu", 17, 8, 14),
    DType("float8_e4m3fnuz", 18, 8, 11),
    DType("float8_e5m2fnuz", 19, 8, 13),
    DType("float6_e2m3fn", 20, 6, 15),
    DType("float6_e3m2fn", 21, 6, 16),
    DType("float4_e2m1fn", 22, 4, 17),
    DType("complex128", 23, 128, 5, "Zd", "<c16"),
]
BY_NAME = {dtype.name: dtype for dtype in _ALL}
BY_CODE = {dtype.code: dtype for dtype in _ALL}
BYTE = BY_NAME["uint8"]
FLOAT4 = BY_NAME["float4_e2m1fn"]
TORCH_FLOAT4 = "float4_e2m1fn_x2"  # PyTorch counts pairs

# Naming a NumPy type is slow, so what has been parsed is remembered here too.
_known: dict[object, DType] = {int: BY_NAME["int64"], float: BY_NAME["float64"], complex: BY_NAME["complex128"]}


def parse(given: object) -> DType:
    """Takes a name, or a type of Python, NumPy, PyTorch, CuPy or JAX."""
    key = (type(given), given) if not isinstance(given, type) else given
    if dtype := _known.get(key):
        return dtype
    name = given.__name__ if isinstance(given, type) else str(given)
    dtype = BY_NAME.get(name.strip().lower().removeprefix("torch.").removesuffix("_"))
    if dtype is None:
        raise InvalidError(f"gpupool has no element type {name!r}; it has {', '.join(BY_NAME)}")
    _known[key] = dtype
    return dtype
