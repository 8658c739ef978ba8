"""The arrays that users give us to copy: of NumPy, PyTorch, CuPy, JAX or gpupool, or anything that NumPy converts."""

import sys
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from gpupool import _core, _dtypes
from gpupool._arguments import Shape, shape_of
from gpupool._errors import InvalidError

if TYPE_CHECKING:
    from gpupool._array import Array


class Source:
    dtype: _dtypes.DType
    shape: Shape
    value: Any

    def host_address(self) -> int | None:
        """Where its bytes are, if they lie in order in host memory."""
        return None

    def identity(self) -> Hashable:
        """Equal for sources that are the same bytes of memory."""
        return id(self.value)

    def on_host(self) -> "Source":
        """A copy that has a host address."""
        raise NotImplementedError

    def copy_on_gpu(self, target: "Array") -> bool:
        """Queues the copy, if the source's framework can make it without a trip through the host."""
        return False


class _NumPySource(Source):
    def __init__(self, value: Any) -> None:
        self.value = value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))
        self.dtype = _dtypes.parse(self.value.dtype)
        self.shape = shape_of(value.shape)
        if self.dtype.bits < 8:
            raise InvalidError(f"NumPy spends a byte on each {self.dtype.name}; pack the elements, and give uint8")

    def host_address(self) -> int | None:
        return int(self.value.ctypes.data) if self.value.flags.c_contiguous else None

    def identity(self) -> Hashable:
        layout = self.value.nbytes if self.value.flags.c_contiguous else (self.shape, self.value.strides, self.dtype)
        return "cpu", self.value.ctypes.data, layout

    def on_host(self) -> Source:
        return _NumPySource(self.value.copy(order="C"))


class _TorchSource(Source):
    def __init__(self, value: Any) -> None:
        if value.is_meta:
            raise InvalidError("a tensor on the meta device has no data")
        if value.layout is not sys.modules["torch"].strided:
            raise InvalidError(f"a tensor with layout {value.layout} has no plain data; call to_dense() first")
        self.value = value.detach().resolve_conj().resolve_neg()
        self.shape = shape_of(value.shape)
        if str(value.dtype).endswith(_dtypes.TORCH_FLOAT4):
            self.dtype, self.shape = _dtypes.FLOAT4, (*self.shape[:-1], 2 * (self.shape or (1,))[-1])
        else:
            self.dtype = _dtypes.parse(value.dtype)

    def host_address(self) -> int | None:
        return int(self.value.data_ptr()) if self.value.is_cpu and self.value.is_contiguous() else None

    def identity(self) -> Hashable:
        layout = self.value.nbytes if self.value.is_contiguous() else (self.shape, self.value.stride(), self.dtype)
        return str(self.value.device), self.value.data_ptr(), layout

    def on_host(self) -> Source:
        return _TorchSource(self.value.contiguous().cpu())

    def copy_on_gpu(self, target: "Array") -> bool:
        if self.value.is_cuda:
            target.torch().copy_(self.value)
        return bool(self.value.is_cuda)


class _CuPySource(Source):
    def __init__(self, value: Any) -> None:
        self.value = value
        self.dtype = _dtypes.parse(value.dtype)
        self.shape = shape_of(value.shape)

    def on_host(self) -> Source:
        return _NumPySource(self.value.get(order="C"))

    def copy_on_gpu(self, target: "Array") -> bool:
        if target.device != f"cuda:{self.value.device.id}":
            return False
        with self.value.device:
            target.cupy()[...] = self.value
        return True


class _PooledSource(Source):
    def __init__(self, value: Any) -> None:
        self.value = value.view()
        self.dtype = _dtypes.BY_NAME[value.dtype]
        self.shape = value.shape

    def host_address(self) -> int | None:
        return int(self.value.address) if self.value.device == "host" else None

    def identity(self) -> Hashable:
        return self.value.device, self.value.address, self.value.nbytes

    def on_host(self) -> Source:
        return _BytesSource(self.value.read())


class _BytesSource(Source):
    def __init__(self, value: bytes | bytearray) -> None:
        import ctypes

        self.value = value
        self.dtype = _dtypes.BYTE
        self.shape = (len(value),)
        self._pointer = value if isinstance(value, bytes) else (ctypes.c_char * len(value)).from_buffer(value)
        self._address = ctypes.cast(self._pointer, ctypes.c_void_p).value  # type: ignore[arg-type]

    def host_address(self) -> int | None:
        return self._address


def is_instance(value: object, module: str, name: str) -> bool:
    """A framework that nobody has imported has made no value."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def describe(value: Any) -> Source:
    if is_instance(value, "torch", "Tensor"):
        return _TorchSource(value)
    if is_instance(value, "cupy", "ndarray"):
        return _CuPySource(value)
    if isinstance(value, _core.Exporter):
        return _PooledSource(value)
    if isinstance(value, bytes | bytearray):
        return _BytesSource(value)
    import numpy

    return _NumPySource(numpy.asarray(value))
