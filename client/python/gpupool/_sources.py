"""The arrays that users give us to copy: of NumPy, PyTorch, CuPy, JAX or gpupool, or anything that NumPy converts."""

import copyreg
import sys
from collections import deque
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

from gpupool import _core, _dtypes, _mappings
from gpupool._arguments import MAX_DIMS, Shape, shape_of
from gpupool._errors import InvalidError

if TYPE_CHECKING:
    from gpupool._array import Array

_LARGEST_EXACT = 1 << 53  # of the integers, in a float64
# pandas, xarray, Polars, Arrow and Pint have one of these.
_MORE_THAN_ELEMENTS = ("isna", "coords", "null_count", "units")

# NumPy's types that have been accepted so far, each with ours. Looking one up is quicker than checking it again.
_numpy_types: dict[object, _dtypes.DType] = {}


class Source:
    dtype: _dtypes.DType
    shape: Shape
    value: Any

    @property
    def nbytes(self) -> int:
        return self.dtype.nbytes(self.shape)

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
        dtype = _numpy_types.get(value.dtype)
        if dtype is None:
            value = value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))
            dtype = _dtypes.parse(value.dtype)
            if dtype.bits < 8:
                raise InvalidError(f"NumPy spends a byte on each {dtype.name}; pack the elements, and give uint8")
            _numpy_types[value.dtype] = dtype
        self.value = value
        self.dtype = dtype
        self.shape = value.shape if value.ndim <= MAX_DIMS else shape_of(value.shape)

    @property
    def nbytes(self) -> int:
        nbytes: int = self.value.nbytes
        return nbytes

    def host_address(self) -> int | None:
        return _core.address_of(self.value) if self.value.flags.c_contiguous else None

    def identity(self) -> Hashable:
        layout = self.value.nbytes if self.value.flags.c_contiguous else (self.shape, self.value.strides, self.dtype)
        return "cpu", self.value.ctypes.data, layout

    def on_host(self) -> Source:
        return _NumPySource(self.value.copy(order="C"))


def _check_tensor(value: Any, torch: Any) -> None:
    kind = type(value)
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ or torch.nn.parameter.is_lazy(value):
        raise InvalidError(f"a {kind.__name__} has no plain elements of its own; gpupool.torch.shared() takes it whole")
    if kind not in (torch.Tensor, torch.nn.Parameter):
        _check_has_no_attributes(value, "as_subclass(torch.Tensor)")
    if value.is_meta:
        raise InvalidError("a tensor on the meta device has no data")
    if value.layout is not torch.strided or value.is_nested:
        remedy = "unbind()" if value.is_nested else "to_dense()"
        raise InvalidError(
            f"a nested tensor, or one with layout {value.layout}, has no plain data; call {remedy} first"
        )
    if value.is_quantized:
        raise InvalidError("a quantised tensor would lose its scale; gpupool.torch.shared() takes it whole")
    if value.numel() and (value.is_cpu or value.is_cuda):
        from gpupool.torch import _memory

        extent = _memory.extent_of(value)
        if extent is None or extent.end > extent.storage.nbytes():
            raise InvalidError("the tensor has no memory: its storage was freed, or it stands in for another tensor")


def _check_has_no_attributes(value: object, remedy: str) -> None:
    if names := [*getattr(value, "__dict__", ()), *copyreg._slotnames(type(value))]:  # type: ignore[attr-defined]
        raise InvalidError(
            f"a {type(value).__name__} would lose what it has besides its elements ({', '.join(names)}); "
            f"if those are all that you need, give {remedy}"
        )


class _TorchSource(Source):
    def __init__(self, value: Any) -> None:
        torch = sys.modules["torch"]
        _check_tensor(value, torch)
        with torch._C.DisableTorchFunctionSubclass():
            value = torch.Tensor.detach(value)
            if value.is_conj() or value.is_neg():
                # A signal can end this wait for earlier work. PyTorch's is then for one kernel, which must finish.
                for bundle in (bundles := gpu_bundles_of(value)):
                    _core.finish_device(bundle, bundle.device)
                with _mappings.InPlace(bundles):
                    value = value.resolve_conj().resolve_neg()
                    if bundles:
                        torch.cuda.current_stream(value.device).synchronize()
        self.value = value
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
        self.value = value._whole()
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
        self.value = value
        self.dtype = _dtypes.BYTE
        self.shape = (len(value),)
        self._view = memoryview(value)  # keeps a bytearray from being resized

    def host_address(self) -> int | None:
        return _core.address_of(self._view)


def sparse_parts(tensor: Any) -> tuple[Any, ...]:
    """The indices and the values of a sparse PyTorch tensor. Any other has none."""
    torch = sys.modules["torch"]
    if tensor.layout is torch.sparse_coo:
        return tensor._indices(), tensor._values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return tensor.ccol_indices(), tensor.row_indices(), tensor.values()
    return ()


def is_instance(value: object, module: str, name: str) -> bool:
    """A framework that nobody has imported has made no value."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def gpu_bundles_of(value: Any) -> list[_core.Handle]:
    """The bundles on a GPU that an array or a PyTorch module is a view of. It touches none of their memory."""
    if not _mappings.on_gpus:
        return []
    if isinstance(value, _core.Array):
        return _mappings.gpu_bundle_at(value._device, value._address)
    if is_instance(value, "cupy", "ndarray"):
        return _mappings.gpu_bundle_at(value.device.id, value.data.ptr)
    if is_instance(value, "torch", "Tensor") or is_instance(value, "torch.nn", "Module"):
        from gpupool.torch import _bundles

        return _bundles.on_gpus(value)
    return []


def is_array(value: object) -> bool:
    """Of any framework, or an image or a buffer. NumPy's scalars are not, and nor are bytes."""
    # Pillow copies the image for whoever asks an instance.
    if hasattr(value, "__array__") or hasattr(type(value), "__array_interface__"):
        return not is_instance(value, "numpy", "generic")
    if isinstance(value, int | float | str | bytes | list | tuple):
        return False
    try:
        memoryview(value).release()  # type: ignore[arg-type]
    except TypeError:
        return False
    return True


def describe(value: Any) -> Source:
    if type(value) is getattr(sys.modules.get("numpy"), "ndarray", None):
        return _NumPySource(value)
    if is_instance(value, "torch", "Tensor"):
        return _TorchSource(value)
    if is_instance(value, "cupy", "ndarray"):
        return _CuPySource(value)
    if isinstance(value, _core.Array):
        return _PooledSource(value)
    if isinstance(value, bytes | bytearray):
        return _BytesSource(value)
    return _NumPySource(_as_numpy(value))


def _as_numpy(value: Any) -> Any:
    import numpy

    leaves = list(_leaves(value))
    for leaf in leaves:
        _check_is_only_elements(leaf, numpy)
    try:
        array = numpy.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InvalidError(f"this {type(value).__name__} is not one array: {error}") from None
    if array.dtype.kind in "OSU" and not is_array(value):
        raise InvalidError(f"this {type(value).__name__} is not an array of numbers")
    if array.dtype.kind in "fc" and any(_has_long_integers(leaf, numpy) for leaf in leaves):
        raise InvalidError(
            f"as one array of {array.dtype}, the integers in this {type(value).__name__} would be rounded"
        )
    for leaf in leaves:
        if leaf is value or not is_array(leaf):
            continue
        if (own := numpy.asarray(leaf).dtype).newbyteorder("=") != array.dtype.newbyteorder("="):
            raise InvalidError(
                f"as one array of {array.dtype}, the {own} in this {type(value).__name__} would be converted; "
                "convert it yourself, or keep the arrays apart"
            )
    return array


def _leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    """What is in nested sequences, without the numbers that any float type of NumPy's choice holds exactly."""
    if isinstance(value, list | tuple | deque) and depth <= MAX_DIMS:
        for each in value:
            if type(each) is not float and not (type(each) is int and abs(each) <= _LARGEST_EXACT):
                yield from _leaves(each, depth + 1)
    else:
        yield value


def _check_is_only_elements(value: Any, numpy: Any) -> None:
    """NumPy converts a masked array, a quantity or a data frame without a word about its mask, unit or labels."""
    if is_instance(value, "torch", "Tensor"):
        _check_tensor(value, sys.modules["torch"])
    elif isinstance(value, _core.Array):
        _PooledSource(value)  # refuses a cell that has fields
    elif is_instance(value, "PIL.Image", "Image") and value.mode in ("P", "PA"):
        raise InvalidError("an image would lose its palette; give convert('RGB'), or numpy.asarray() for its indices")
    elif is_instance(value, "numpy.ma", "MaskedArray"):
        raise InvalidError("a masked array would lose its mask; give its filled() elements, and the mask separately")
    elif isinstance(value, numpy.ndarray):
        if not isinstance(value, numpy.memmap | numpy.matrix):
            _check_has_no_attributes(value, "numpy.asarray() of it")
    elif hasattr(value, "__array__") and any(hasattr(type(value), name) for name in _MORE_THAN_ELEMENTS):
        raise InvalidError(
            f"a {type(value).__name__} would lose its labels, unit or missing values; "
            "if its elements are all that you need, give numpy.asarray() of it"
        )


def _has_long_integers(value: Any, numpy: Any) -> bool:
    array = numpy.asarray(value)
    return array.dtype.kind in "iu" and array.size > 0 and max(int(array.max()), -int(array.min())) > _LARGEST_EXACT
