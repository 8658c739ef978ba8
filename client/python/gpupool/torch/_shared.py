"""One copy of any model for all workers: one of them loads it, and each restores it from the bundle."""

import contextlib
import copy
import ctypes
import gc
import logging
import os
import pwd
import time
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, Unpack

import torch

from gpupool import _arguments, _core, _handles, _mappings
from gpupool._arguments import HOST
from gpupool._bundle import Bundle
from gpupool._context import Context, check_loader, connect
from gpupool._draft import BundleOptions, Draft
from gpupool._errors import DeniedError, Error, ExistsError, InvalidError, NoDaemonError, NoDeviceError
from gpupool.torch import _bundles, _memory, _slots, _snapshot, _staging
from gpupool.torch._state import SNAPSHOT

_Value = TypeVar("_Value")
Trust = bool | str | int | Iterable[str | int]

# The driver's contexts and the rounding of nodes need some of a GPU too.
_GPU_MARGIN_BYTES = 1 << 30


def shared(
    name: str,
    loader: Callable[[], _Value],
    *,
    pool: Context | None = None,
    private: _slots.Patterns = (),
    trust: Trust = False,
    timeout: float | None = None,
    **options: Unpack[BundleOptions],
) -> _Value:
    """What `loader` returns, such as a module or a pipeline, with its tensors in memory that all workers share.

    Of all who call with this name, one runs its loader, and the others wait for up to `timeout`. Each gets the object's
    ties, strides, tensor subclasses, hooks and other attributes. On the host, NumPy arrays are shared too.

    The loader runs again when `source_key` changes, or the version of Python or of a library that the object uses, or
    the code of its own classes other than their forward(). The worker logs which. What the loader does outside the
    object happens in one worker only. If it gives a class another forward(), as HQQ does, each worker loads for itself.
    Code from torch.hub, remote code and hub kernels is found again.

    With a GPU as `device`, an object that the loader has left on the host is moved there with its to(). If the GPU has
    no room for the loader's copy and the bundle at once, the weights pass through host memory. On the host there must
    be room for both.

    With `spillable`, the loader's copy stays in host memory instead, and if the GPU has no room now, the result is
    asleep. Use it inside resident(). A model with quantised or sparse weights, tensor subclasses, recurrent layers or
    hub kernels is still set up on the GPU, and needs room there for that one load.

    Tensors whose names match a `private` pattern are copies, which never leave the GPU. On a GPU, so are those up to 1
    MiB that a model is likely to write to: tensors that are in no state dict, and the buffers of modules in training
    mode. Layers that repack their weights, such as those of torch.ao.quantization, are exact but private.

    All but the tensors travels as a pickle, which can run any code. So another user's bundle, "~USER/NAME", needs
    `trust`: a user's name or uid, a named tenant, several of them, or True for anyone. So does a bundle of this named
    tenant's that a process of another uid wrote.

    These are refused:

    - A module that pickling turns into another class, such as a create_feature_extractor(). Share the model, and
      transform it in each worker.
    - TorchScript, torch.export, open files, generators, and whatever else cannot be pickled. Make that part in each
      worker; attach() takes TorchScript.
    - A model on several GPUs, or with weights that are offloaded or on the meta device. Share each device's part under
      its own name.
    - Over 90 MiB besides the tensors on the device. Share the rest separately.
    """
    value: _Value = shared_with_metadata(name, loader, pool, private, trust, timeout, options)[0]
    return value


def shared_with_metadata(
    name: str,
    loader: Callable[[], object],
    pool: Context | None,
    private: _slots.Patterns,
    trust: Trust,
    timeout: float | None,
    options: BundleOptions,
) -> tuple[Any, Mapping[str, str]]:
    check_loader(loader)
    device = options["device"] = device_for_torch(options.get("device", "host"))
    options.pop("ready", None)  # it is opened at once
    private = [private] if isinstance(private, str) else list(private)
    pool = connect_unless_given(pool)
    deadline = None if _arguments.milliseconds(timeout) < 0 else time.monotonic() + (timeout or 0)

    stale = 0
    while True:
        left = None if deadline is None else max(deadline - time.monotonic(), 0)
        found = pool._open_or_draft(name, left, options, other_than=stale)
        if isinstance(found, Draft):
            _in_use.add(found._handle, pool)
            return _publish(pool, found, loader, device, private, bool(options.get("spillable")))
        with found:
            _in_use.add(found._bundle_handle, pool)
            _check_may_unpickle(pool, found, name, trust)
            if (difference := _snapshot.difference(found)) is None:
                return _snapshot.restore(found, private), found.metadata
            if name.startswith("~"):
                raise InvalidError(f"bundle {name!r} cannot be used here: {difference}")
            logging.getLogger("gpupool").warning("gpupool: loading %r again: %s", name, difference)
            stale = found._id


def device_for_torch(device: object) -> int:
    """A bare "cuda" is PyTorch's current GPU, which it need not have made current in the driver yet."""
    if str(device).strip().lower() != "cuda" and _arguments.device_ordinal(device) == HOST:
        return HOST
    if not torch.cuda.is_available():
        raise NoDeviceError(f"PyTorch cannot use {device}: it finds no GPU, or was built without CUDA")
    return torch.cuda.current_device() if str(device).strip().lower() == "cuda" else _arguments.device_ordinal(device)


# The connections made here, by $GPUPOOL_SOCKET. Each lasts as long as a model uses it.
_connections: weakref.WeakValueDictionary[str | None, Context] = weakref.WeakValueDictionary()
_in_use: _handles.Registry[Context] = _handles.Registry()


def connect_unless_given(pool: Context | None) -> Context:
    if pool is not None:
        if not isinstance(pool, Context):
            raise TypeError(f"pool must come from gpupool.connect(), and not be a {type(pool).__name__}")
        return pool
    socket = os.environ.get("GPUPOOL_SOCKET")
    try:
        known = _connections.get(socket)
        return _connections.setdefault(socket, connect()) if known is None else known
    except NoDaemonError as error:
        raise NoDaemonError(
            f"{error}. Without the service, start `gpupoold --socket ~/gpupool.sock` and give the workers "
            "GPUPOOL_SOCKET=~/gpupool.sock, or start them inside `with gpupool.local_daemon():`"
        ) from None


def _check_may_unpickle(pool: Context, bundle: Bundle, name: str, trust: Trust) -> None:
    if SNAPSHOT not in bundle.metadata:
        raise ExistsError(
            f"bundle {name!r} has only tensors, as publish() and `gpupoolctl load` make them. "
            "Use attach() for it, choose another name, or remove it"
        )
    if trust is True:
        return
    trusted = [] if trust is False else [trust] if isinstance(trust, str | int) else list(trust)
    tenant = pool.tenant_name(bundle.owner)
    # The uid is the kernel's word, and so holds against a false daemon too. But it proves nothing between named
    # tenants, whose containers may all run as root.
    if bundle.owner == pool.tenant and bundle._author == os.geteuid():
        return
    if tenant is None and any(_uid(user) == bundle._author for user in trusted):
        return
    if tenant is not None and (tenant in trusted or bundle.owner in trusted):
        return
    writer = f"uid {bundle._author}" + (f" in tenant {tenant}" if tenant else "")
    raise DeniedError(
        f"bundle {name!r} was written by {writer}, and restoring it would let that user run any code here. "
        f"If you trust them, pass trust={tenant or bundle._author!r}"
    )


def _uid(user: str | int) -> int | None:
    """None for a name that is no user's, which may be a tenant's."""
    try:
        return pwd.getpwnam(user).pw_uid if isinstance(user, str) else user
    except KeyError:
        return None


def _publish(
    pool: Context, draft: Draft, loader: Callable[[], object], device: int, private: list[str], spillable: bool
) -> tuple[Any, Mapping[str, str]]:
    with draft:
        _fill(draft, loader, device, spillable)
        _free_unused_memory(device)
        bundle = draft.commit()
    with bundle:
        try:
            return _snapshot.restore(bundle, private), bundle.metadata
        except _snapshot.UnpicklingError:
            with contextlib.suppress(Error):  # no other worker could use it either
                if bundle.is_current:
                    pool.remove_bundle(bundle.name)
            raise


def _fill(draft: Draft, loader: Callable[[], object], device: int, spillable: bool) -> None:
    value = loader()
    with _mappings.InPlace(_bundles.on_gpus(value)):  # the loader may have built on another shared model
        snapshot = _snapshot_on(device, value, spillable)
        del value
        if device != HOST:
            _core.finish_device(draft._handle, device)  # the loader may have used any stream
            _free_unused_memory(device)
            if torch.cuda.mem_get_info(device)[0] < snapshot.nbytes + _GPU_MARGIN_BYTES:
                snapshot.move_to_host()
                _free_unused_memory(device)
        snapshot.fill(draft)
        if device != HOST:
            torch.cuda.synchronize(device)


def _snapshot_on(device: int, value: object, spillable: bool) -> _snapshot.Snapshot:
    """A loader that has used a GPU has put each part where it should be."""
    staging = _staging.Staging(_memory.torch_device(device))
    if device != HOST and not any(slot.tensor.is_cuda for slot in _slots.slots(value)):
        with staging if spillable and _staging.is_possible(value) else contextlib.nullcontext():
            value = _moved(value, _memory.torch_device(device), {})
    return _snapshot.Snapshot(value, device, staging.storages)


def _moved(value: Any, device: torch.device, done: dict[object, object]) -> object:
    """What is there twice is moved once, as are the tied weights of a state_dict."""
    if type(value) in (list, tuple):
        return type(value)(_moved(each, device, done) for each in value)
    if not _slots.slots(value):
        return value
    key: object = id(value)
    if type(value) is torch.Tensor and not value.requires_grad and (extent := _memory.extent_of(value)):
        key = extent.address, value.dtype, value.shape, value.stride(), value.is_conj(), value.is_neg()
    if key in done:
        return done[key]
    if callable(getattr(value, "to", None)):
        moved = value.to(device)
        done[key] = value if moved is None else moved
    elif isinstance(value, dict):
        done[key] = moved = copy.copy(value)
        for name, each in value.items():
            moved[name] = _moved(each, device, done)
    else:
        raise InvalidError(f"a {type(value).__name__} has no to(), so its loader must put it on {device}")
    return done[key]


def _free_unused_memory(device: int) -> None:
    """The loader's own copy of the model is often kept by a cycle, and then by the allocators' caches."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    if device != HOST:
        with torch.cuda.device(device):
            torch.cuda.empty_cache()
