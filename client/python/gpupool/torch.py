"""PyTorch models on shared weights, and PyTorch's memory from the pool. Context.publish() stores a model."""

import fnmatch
import json
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Unpack

import torch

from gpupool import _core, _mappings, _queues
from gpupool._arguments import HOST
from gpupool._bundle import Block, Bundle
from gpupool._context import Context
from gpupool._draft import NON_PERSISTENT, BundleOptions
from gpupool._errors import InvalidError, NoDeviceError

__all__ = ["attach", "attach_or_load", "is_shared", "mem_pool", "state_dict", "unshared"]

Patterns = str | Iterable[str]

_NAMES_IN_A_MESSAGE = 5


def _matching(names: Iterable[str], patterns: Patterns) -> set[str]:
    """A pattern that matches nothing is a mistake whose price would be a crash at the first write."""
    names = list(names)
    matched: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        if not (matches := fnmatch.filter(names, pattern)):
            raise InvalidError(f"the pattern {pattern!r} matches no tensor; their names are {_some(names)}")
        matched.update(matches)
    return matched


def _some(names: list[str]) -> str:
    more = len(names) - _NAMES_IN_A_MESSAGE
    return (", ".join(names[:_NAMES_IN_A_MESSAGE]) or "none") + (f" and {more} more" if more > 0 else "")


def _blocks(bundle: Bundle, prefix: str) -> dict[str, Block]:
    if not isinstance(bundle, Bundle):
        raise TypeError(f"give a Bundle, such as pool.open_bundle(name), not a {type(bundle).__name__}")
    bundle = bundle._map_again()
    blocks = {tag.removeprefix(prefix): bundle[tag] for tag in bundle if tag.startswith(prefix)}
    if prefix and not blocks:
        raise InvalidError(f"no tag of bundle {bundle.name!r} starts with {prefix!r}; it has {_some(list(bundle))}")
    return blocks


def _tensors(blocks: dict[str, Block], private: set[str]) -> dict[str, torch.Tensor]:
    """Tied blocks give one tensor, or views of one, and a private copy of one is a private copy of all."""
    copied = {blocks[name].alias_of or blocks[name].tag for name in private}
    copies: dict[str, torch.Tensor] = {}
    made: dict[object, torch.Tensor] = {}
    tensors = {}
    for name, block in blocks.items():
        original = block.alias_of or block.tag
        key = (original, block.dtype, block.shape)
        if key not in made:
            made[key] = tensor = block.torch()
            if original in copies:
                made[key] = copies[original].reshape(-1).view(tensor.dtype).view(tensor.shape)
            elif original in copied:
                made[key] = copies[original] = tensor.clone()
        tensors[name] = made[key]
    return tensors


def state_dict(bundle: Bundle, *, prefix: str = "", private: Patterns = ()) -> dict[str, torch.Tensor]:
    """The bundle's tensors whose tags start with `prefix`, named without it. They are read-only views.

    Those whose names match a `private` pattern, such as "*.attn.*.weight", are writable copies instead.
    """
    blocks = _blocks(bundle, prefix)
    non_persistent = set(json.loads(bundle.metadata.get(NON_PERSISTENT, "[]")))
    blocks = {name: block for name, block in blocks.items() if block.tag not in non_persistent}
    return _tensors(blocks, _matching(blocks, private))


class _Slot(NamedTuple):
    """A place in a model for a parameter or a buffer."""

    name: str
    module: torch.nn.Module
    attribute: str
    tensor: torch.Tensor
    persistent: bool


def _slots(model: torch.nn.Module) -> Iterator[_Slot]:
    for path, module in model.named_modules(remove_duplicate=False):
        for attribute, tensor in [*module._parameters.items(), *module._buffers.items()]:
            if tensor is not None:
                persistent = attribute not in module._non_persistent_buffers_set
                yield _Slot(f"{path}.{attribute}".removeprefix("."), module, attribute, tensor, persistent)


def _tied_groups(model: torch.nn.Module) -> list[list[_Slot]]:
    groups: dict[int, list[_Slot]] = {}
    for slot in _slots(model):
        groups.setdefault(id(slot.tensor), []).append(slot)
    return list(groups.values())


def attach(
    model: torch.nn.Module, bundle: Bundle, *, prefix: str = "", private: Patterns = (), strict: bool = True
) -> None:
    """Makes the bundle's tensors the model's parameters and buffers, without a copy, and puts it in eval mode.

    Build the model on the meta device. It takes the bundle's types and device, and its shared parameters need no
    gradient. `prefix` and `private` are as for state_dict(). Blocks that the model has no place for are ignored; unless
    `strict`, so are places that the bundle has no block for. After an error the model is unchanged.
    """
    _attach(model, bundle, prefix, private, strict)
    _core.end_deferred()  # the tensors that the model had may have been the last views of an older version


def _attach(model: torch.nn.Module, bundle: Bundle, prefix: str, private: Patterns, strict: bool) -> None:
    blocks = _blocks(bundle, prefix)
    groups = _tied_groups(model)
    wanted = _matching((slot.name for group in groups for slot in group), private)

    # A file may hold tied weights under any one of their names.
    found = [(group, next((slot.name for slot in group if slot.name in blocks), None)) for group in groups]
    missing = [group[0].name for group, name in found if not name and (group[0].persistent or group[0].tensor.is_meta)]
    if missing and strict:
        raise InvalidError(
            f"bundle {bundle.name!r} lacks {_some([prefix + name for name in missing])}; it has {_some(list(bundle))}. "
            "Check the prefix, and publish the module rather than its state_dict if these are non-persistent buffers"
        )
    sources = {name: group for group, name in found if name}
    copied = {name for name, group in sources.items() if any(slot.name in wanted for slot in group)}
    tensors = _tensors({name: blocks[name] for name in sources}, copied)
    for name, group in sources.items():
        if tensors[name].shape != group[0].tensor.shape:
            shapes = f"{list(tensors[name].shape)} in bundle {bundle.name!r}, but {list(group[0].tensor.shape)}"
            raise InvalidError(f"{name} has a shape of {shapes} in the model")

    parameters: dict[int, torch.Tensor] = {}
    for name, group in sources.items():
        tensor, old = tensors[name], group[0].tensor
        if isinstance(old, torch.nn.Parameter):
            trains = name in copied and old.requires_grad and tensor.is_floating_point()
            tensor = parameters.setdefault(id(tensor), torch.nn.Parameter(tensor, requires_grad=trains))
        _assign(group, tensor)
    for group, source in found:
        if tensors and not source and not group[0].persistent and not group[0].tensor.is_meta:
            _assign(group, group[0].tensor.to(next(iter(tensors.values())).device))
    model.eval()  # in training, a batch norm writes to its buffers


def _assign(group: list[_Slot], tensor: torch.Tensor) -> None:
    for slot in group:
        setattr(slot.module, slot.attribute, tensor)


def attach_or_load(
    pool: Context,
    name: str,
    model: torch.nn.Module,
    loader: Callable[[], object],
    *,
    prefix: str = "",
    private: Patterns = (),
    strict: bool = True,
    timeout: float | None = None,
    **options: Unpack[BundleOptions],
) -> Bundle:
    """Attaches the bundle to the model. If there is none, one of all the workers first publishes what `loader` returns.

    That is a module or a state_dict. See Context.open_or_publish() and attach().
    """
    bundle = pool.open_or_publish(name, loader, timeout=timeout, **options)
    attach(model, bundle, prefix=prefix, private=private, strict=strict)
    return bundle


def unshared(model: torch.nn.Module, *, private: Patterns = ()) -> list[str]:
    """The names in the model's state_dict that are not in any bundle's memory, but for those meant to be `private`.

    half(), to() and the like copy without a word.
    """
    groups = _tied_groups(model)
    expected = _matching((slot.name for group in groups for slot in group), private)

    def is_in_a_bundle(tensor: torch.Tensor) -> bool:
        device = HOST if tensor.is_cpu else tensor.device.index
        mapping = None if tensor.is_meta else _mappings.locate(device, tensor.data_ptr())
        return mapping is not None and not mapping.is_written(tensor.data_ptr(), tensor.nbytes)

    return [
        slot.name
        for group in groups
        if group[0].tensor.numel() and not is_in_a_bundle(group[0].tensor)
        if expected.isdisjoint(slot.name for slot in group)
        for slot in group
        if slot.persistent
    ]


def is_shared(model: torch.nn.Module, *, private: Patterns = ()) -> bool:
    """Whether unshared() finds nothing."""
    return not unshared(model, private=private)


# The MemPools made so far, by connection, GPU and options, each with the thread that last asked for it.
_mem_pools: dict[object, list[tuple[threading.Thread, Any]]] = {}
_mem_pools_lock = threading.Lock()


def mem_pool(pool: Context, **options: Any) -> Any:
    """A torch.cuda.MemPool, made with `options`, that takes its segments from gpupool. It lasts as long as the process.

    Use it with torch.cuda.use_mem_pool(), on the GPU that is current now. Asking again gives the same one. PyTorch lets
    only one `with` block use a MemPool at a time, so another live thread, or a nested block, gets another. PyTorch's
    cache stays on top. All such pools take new segments from the context that was given last.
    """
    if not torch.backends.cuda.is_built():
        raise NoDeviceError("this PyTorch was built without CUDA, and a MemPool holds only GPU memory")
    device, thread = torch.cuda.current_device(), threading.current_thread()
    with _mem_pools_lock:
        context = pool._hooks_handle()
        _core.set_torch_context(context)
        known = _mem_pools.setdefault((context, device, frozenset(options.items())), [])
        for index, (user, made) in enumerate(known):
            # A MemPool counts one use of its own, and one for each block that is inside it.
            if (user is thread or not user.is_alive()) and made.use_count() == 1:
                known[index] = (thread, made)
                return made
        made = _new_mem_pool(options)
        known.append((thread, made))
        return made


def _new_mem_pool(options: dict[str, Any]) -> Any:
    _queues.watch_frameworks()
    allocator = torch.cuda.memory.CUDAPluggableAllocator(_core.__file__, "gpupool_torch_alloc", "gpupool_torch_free")
    made = torch.cuda.MemPool(allocator.allocator(), **options)
    # PyTorch crashes if either dies before the tensors in the pool, and Python's exit clears modules in any order.
    _core.keep_for_good((allocator, made))
    return made
