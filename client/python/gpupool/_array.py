"""What buffers, blocks and cells have in common: memory with a shape and a type, that frameworks use without a copy."""

import importlib
from typing import TYPE_CHECKING, Any

from gpupool import _core, _dtypes, _handles, _mappings, _sources
from gpupool._arguments import HOST, Shape, ShapeLike, device_name, shape_of
from gpupool._errors import AsleepError, ForkedError, InvalidError

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

_DLPACK_CPU, _DLPACK_CUDA = 1, 2
_DLPACK_READ_ONLY, _DLPACK_COPIED = 1, 2
_NO_STREAM, _LEGACY_STREAM = -1, 1
_NUMPY_EXTENSIONS = {"1": "numpy.core._multiarray_umath", "2": "numpy._core._multiarray_umath"}


class Array(_core.Array, _handles.Holder):
    """A row-major array in gpupool's memory. The memory lasts until the array is closed and every view of it is gone.

    It speaks DLPack, the buffer protocol on the host, and __cuda_array_interface__ on a GPU. Prefer DLPack, which alone
    has bfloat16 and the 8-bit floats. torch.asarray() is refused. A shape has up to 16 dimensions.

    An array that was itself given to numpy.asarray(), memoryview() or a user of __cuda_array_interface__ keeps its
    memory until the object is gone, even if it is closed. A new buffer is ready for any stream, and a DLPack consumer's
    stream is ordered behind the default stream.

    Whatever copies an array in refuses one that is more than its elements: a masked array, a data frame, a subclass
    with attributes, a quantised or sparse tensor, an image with a palette, or a list whose integers would be rounded or
    whose arrays differ in type.

    On multiprocessing's queues, pipes and pools, and as an argument of a process, a view arrives with the values, type
    and flags that it would have without gpupool. A tensor also keeps its conjugate and negative bits. What arrives is:

    - for a buffer, the same memory.
    - for a block or a shared model, the same version of the bundle, whatever has become of its name. On the host each
      item has its own mapping, so a write changes only that item, and a process that keeps over 1,024 such items gets
      copies. Sending from a bundle that is asleep raises AsleepError.
    - a copy in the pool, for a weight that the sender has written to, a cell, a draft's block, an array from a
      framework's allocator, a buffer that was inherited in a fork or is from before a restart of the daemon, and a
      NumPy view that is byte-swapped, broadcast, or a read-only view of a buffer.
    - a copy through the pipe, for a subclass of a NumPy or CuPy array, for another user or machine, and when the pool
      has no room or no daemon.

    Views of one PyTorch storage in one item stay views of one storage, unless that has to be copied, has over 1 MiB,
    and they cover less than 1/16 of it.

    A Queue pickles in the background. You may still close an array, or leave its resident() block, right after put(),
    also if it is inside tuples, lists, dicts or dataclasses of up to 10,000 things in all. If it is inside any other
    object, wait until it has arrived, or get() may raise ClosedError. See connect() for how long an item is held.
    """

    # A forked child has no GPU memory, cells or drafts.
    _inheritable = False

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> str:
        """The name that NumPy and PyTorch use, such as "float32" or "bfloat16"."""
        return self._dtype.name

    @property
    def nbytes(self) -> int:
        return self._dtype.nbytes(self._shape)

    @property
    def device(self) -> str:
        """Either "host", or "cuda:N" as this process numbers its GPUs."""
        return device_name(self._device)

    @property
    def address(self) -> int:
        return self._address

    @property
    def readonly(self) -> bool:
        return self._readonly

    def __repr__(self) -> str:
        state = " closed" if self.closed else " read-only" if self._readonly else ""
        return f"<gpupool.{type(self).__name__} {self.dtype}{list(self._shape)} on {self.device}{state}>"

    def _owner(self) -> _core.Handle:
        owner = self._handle
        if owner.forked and not (self._inheritable and self._device == HOST):
            raise ForkedError(f"{self!r} belongs to the parent process, and a forked child does not have its memory")
        return owner

    def view(self, dtype: object = None, shape: ShapeLike | None = None, *, offset: int = 0) -> "Array":
        """The same memory from byte `offset` on, as another type or shape. By default, as many elements as fit."""
        element = self._dtype if dtype is None else _dtypes.parse(dtype)
        room = self.nbytes - offset
        if shape is None:
            shape = self._shape if element is self._dtype and not offset else max(room, 0) * 8 // element.bits
        extents = shape_of(shape)
        if offset < 0 or element.nbytes(extents) > room:
            raise InvalidError(f"{element.name}{list(extents)} at byte {offset} does not fit in {self!r}")
        if offset * 8 % element.bits:
            raise InvalidError(f"an offset of {offset} bytes is not aligned for {element.name}")
        view = Array(self._owner(), self._address + offset, self._device, element, extents, self._readonly)
        view._inheritable = self._inheritable
        return view

    def _whole(self) -> "Array":
        """A view, for copying all that this holds."""
        return self.view()

    def read(self) -> bytearray:
        """A copy of the bytes in private host memory, from any device."""
        copy = _sources.describe(bytearray(self.nbytes))
        owner = self._owner()
        with _mappings.InPlace(_sources.gpu_bundles_of(self)):
            _core.copy(owner, self._device, False, copy.host_address() or 0, self._address, self.nbytes)
        data: bytearray = copy.value
        return data

    def write(self, data: object) -> None:
        """Copies in an array of the same shape and type, from any device, or as many bytes. Returns once it is done."""
        self._write(_sources.describe(data))

    def _write(self, source: _sources.Source) -> None:
        self._owner()
        if self._readonly:
            raise InvalidError(f"{self!r} cannot be written")
        if isinstance(source.value, bytes | bytearray):
            fits = len(source.value) == self.nbytes
        else:
            fits = source.dtype is self._dtype and source.shape == self._shape
        if not fits:
            raise InvalidError(f"{source.dtype.name}{list(source.shape)} cannot be copied into {self!r}")
        self._copy_in(source)

    def _copy_in(self, source: _sources.Source) -> None:
        """For a source that is known to fit."""
        address = source.host_address()
        if address is None:
            # A signal can end this wait for earlier work, but could not take back a copy that is queued behind it.
            _core.finish_device(self._owner(), self._device)
            with _mappings.InPlace(_sources.gpu_bundles_of(source.value)):
                if self._device != HOST and source.copy_on_gpu(self):
                    _core.finish_device(self._owner(), self._device)
                    return
                source = source.on_host()
                address = source.host_address() or 0
        if self._device == HOST:
            self._copy_from(address)
        else:
            _core.copy(self._owner(), self._device, True, self._address, address, self.nbytes)

    def _prepare_numpy(self) -> tuple[object, object]:
        """For numpy(): the type, and NumPy's table of C functions if the extension knows that version's."""
        import numpy

        if self._device != HOST:
            raise InvalidError(f"NumPy cannot view {self!r}; use torch() or cupy(), or read() for a copy")
        if self._dtype.bits < 8:
            raise InvalidError(f"NumPy has no packed {self.dtype}; use view('uint8').numpy()")
        dtype = numpy.dtype(self._dtype.typestr or getattr(importlib.import_module("ml_dtypes"), self.dtype))
        module = _NUMPY_EXTENSIONS.get(numpy.__version__.partition(".")[0])
        return dtype, module and importlib.import_module(module)._ARRAY_API

    def _numpy_over(self, dtype: Any, buffer: Any) -> object:
        import numpy

        return numpy.ndarray(self._shape, dtype, buffer)

    def _torch(self) -> "Tensor":
        """For torch(), which itself does only the types that NumPy has too, on the host."""
        import torch

        if self._dtype is _dtypes.FLOAT4 and self._shape[-1] % 2 == 0:
            pairs = self.view("uint8", (*self._shape[:-1], self._shape[-1] // 2))
            return pairs.torch().view(getattr(torch, _dtypes.TORCH_FLOAT4))
        if self._dtype.bits < 8:
            raise InvalidError(f"PyTorch has no type for {self!r}; use view('uint8').torch()")
        if self._dtype.bits == 8 and not self._dtype.format:  # PyTorch had these types long before its DLPack did
            return self.view("uint8", self._shape).torch().view(getattr(torch, self.dtype))
        # A capsule skips PyTorch's negotiation, which takes longer than a channel does, and is only about streams.
        return torch.from_dlpack(self._capsule(False, 0) if self._device == HOST or self._readonly else self)

    def cupy(self) -> Any:
        """A CuPy view of GPU memory. CuPy has no read-only arrays either."""
        import cupy

        with cupy.cuda.Device(None if self._device == HOST else self._device):
            return cupy.from_dlpack(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> "NDArray[Any]":
        """NumPy comes here when the buffer protocol has refused, and would otherwise make an array of one object."""
        array = self.numpy()
        return array.astype(dtype or array.dtype, copy=bool(copy))

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        if self._device == HOST or not self._dtype.typestr:
            raise AttributeError(f"{self!r} has no __cuda_array_interface__; use DLPack")
        owner = self._owner()
        if any(map(_core.bundle_is_asleep, _sources.gpu_bundles_of(self))):
            # Unlike DLPack it names no device, so its users ask the driver about the address.
            raise AsleepError(f"the bundle of {self!r} is asleep; use DLPack, or a resident() block")
        self._kept = owner  # some of its users hold only the array
        return {
            "version": 3,
            "shape": self._shape,
            "typestr": self._dtype.typestr,
            "data": (self._address if self.nbytes else 0, self._readonly),
            "strides": None,
            "stream": None if self._readonly else _LEGACY_STREAM,
        }

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_DLPACK_CPU, 0) if self._device == HOST else (_DLPACK_CUDA, self._device)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """The consumer's stream is ordered behind the default stream. Read-only data is complete, and needs no wait."""
        versioned = max_version is not None and max_version[0] >= 1
        moves = dl_device is not None and tuple(dl_device) != self.__dlpack_device__()
        if moves and (copy is False or dl_device != (_DLPACK_CPU, 0)):
            raise BufferError(f"{self!r} is not on DLPack device {dl_device}, and can only be copied to the host")
        if copy or moves:
            return self._duplicate(HOST if moves else self._device)._capsule(versioned, _DLPACK_COPIED)

        if self._device != HOST and not self._readonly and stream not in (None, _NO_STREAM, 0, _LEGACY_STREAM):
            self._owner()
            _core.follow_default_stream(self._device, stream or 0)
        return self._capsule(versioned, _DLPACK_READ_ONLY if self._readonly else 0)

    def _capsule(self, versioned: bool, flags: int) -> object:
        dtype = self._dtype
        return _core.dlpack(
            self._owner(), self._address, self._device, dtype.dlpack, dtype.bits, self._shape, versioned, flags
        )

    def _context(self) -> _core.Handle:
        return _handles.context_of(self._owner())

    def _duplicate(self, device: int) -> "Array":
        is_pooled = self._owner().parent is not None  # a queue falls back on private memory if the pool is full
        owner = _core.alloc(self._context(), device, self.nbytes) if is_pooled else _core.alloc_private(self.nbytes)
        duplicate = Array(owner, owner.pointer, device, self._dtype, self._shape, False)
        duplicate.write(self.view())
        return duplicate


_core.set_array_types(Array, tuple(map(_dtypes.BY_CODE.get, range(max(_dtypes.BY_CODE) + 1))))
