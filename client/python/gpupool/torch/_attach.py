"""Giving a model that the caller has built the tensors of a bundle."""

import contextlib
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, Unpack

import torch

from gpupool import _core
from gpupool._bundle import Bundle
from gpupool._context import Context
from gpupool._draft import BundleOptions
from gpupool._errors import InvalidError
from gpupool.torch import _guard, _memory, _modes, _reading, _slots, _transformers
from gpupool.torch._match import Match, number_kind
from gpupool.torch._slots import Patterns, Slot
from gpupool.torch._state import USE_SHARED, Tensors


def attach(
    model: torch.nn.Module, bundle: Bundle, *, prefix: str = "", private: Patterns = (), strict: bool = True
) -> list[str]:
    """Makes the bundle's tensors the model's, without a copy, and puts it in eval mode. After an error it is unchanged.

    Build the model on the meta device. It takes the bundle's types, layout, ties and device, and its shared parameters
    need no gradient. `prefix` and `private` are as for state_dict(). Unless `strict`, the bundle may be only part of
    the model: the names that it lacks are returned, with a warning if any is left on the meta device.

    Each version of a bundle decides anew what is tied. A weight that the bundle lacks comes from the one that the model
    was built to tie it to. Plain Python attributes, such as configs, stay as they were built.

    A bundle of a module or of its state_dict() also restores extra state that is a tensor, and layouts such as
    channels_last, which take their memory twice. One of a module further restores non-persistent buffers, tensors that
    are plain attributes, and Transformers' generation config. One from `gpupoolctl load` has only the file's tensors,
    which a Transformers model finds with or without its base model's prefix.

    These are refused:

    - a tensor that is missing, has another shape, or would stay on the meta device.
    - a bias, scale or extra state for which its layer has no place. Other spare blocks are ignored.
    - a cache whose module had other numbers when it was published, such as another position.
    - quantised weights, and any tensor that is more than its elements.
    - a layer whose eval() would write to its weights, unless the bundle is of a module that was in eval mode.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"attach() takes a module, not a {type(model).__name__}. {USE_SHARED}")
    tensors = Tensors(bundle, prefix)
    with _reading.readable(bundle):
        left = _Attachment(model, tensors, private, strict).run()
    if bundle.is_asleep:
        _guard.protect(model)
    _core.end_deferred()  # the tensors that the model had may have been the last views of an older version
    return left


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
    options.pop("ready", None)  # it is opened at once, and the loader would be left with the host's copy
    bundle = pool.open_or_publish(name, loader, timeout=timeout, **options)
    attach(model, bundle, prefix=prefix, private=private, strict=strict)
    return bundle


class _Attachment:
    def __init__(self, model: torch.nn.Module, tensors: Tensors, private: Patterns, strict: bool) -> None:
        self._model, self._tensors, self._strict = model, tensors, strict
        self._bundle = f"bundle {tensors.bundle.name!r}"
        self._device = _memory.torch_device(tensors.bundle._device)
        self._flags = tensors.for_modules(tensors.details.flags)
        self._match = match = Match(model, tensors)
        if strict:
            self._refuse_missing(match.missing)
            match.check_nothing_is_lost()
        for name in _slots.matching((slot.name for slot in match.slots), private) & match.sources.keys():
            tensors.make_private(match.sources[name])

    def _refuse_missing(self, names: list[str]) -> None:
        if names:
            raise InvalidError(
                f"{self._bundle} lacks {_slots.some(self._tensors.prefix + name for name in names)}; it has "
                f"{_slots.some(self._tensors.bundle)}. Check the prefix. What is in no state_dict needs a bundle that "
                f"was published from the module, or a model that was not built on the meta device. {USE_SHARED}"
            )

    def run(self) -> list[str]:
        try:
            return self._attempt(switch_first=False)
        except _modes.WritesToWeightError as error:
            written = error.args[0]
        # If the weights are those of a model in eval mode, what eval() would write is in them already.
        if self._flags and not any(flags.get("training") for flags in self._flags.values()):
            with contextlib.suppress(_modes.WritesToWeightError):
                return self._attempt(switch_first=True)
        raise InvalidError(
            f"the model's eval() or set_extra_state() would write to {written}, and {self._bundle} may have that "
            f"change in it already. Publish the module after its eval(). {USE_SHARED}"
        )

    def _attempt(self, *, switch_first: bool) -> list[str]:
        with _undone_on_error(self._model, self._match.slots):
            if switch_first:
                self._assign(lambda slot: _like(slot, torch.empty_like(slot.tensor, device="meta"), trains=False))
                self._model.eval()
            parameters: dict[int, torch.Tensor] = {}
            self._assign(lambda slot: self._replacement(slot, parameters))
            self._run_model_code()
            self._check_flags()
            left = self._report_leftovers()
        self._match.remember_ties()
        return left

    def _assign(self, replacement: Callable[[Slot], torch.Tensor]) -> None:
        replaced: dict[int, torch.Tensor] = {}
        for slot in self._match.slots:
            if slot.name in self._match.sources:
                slot.assign(tensor := replacement(slot))
                replaced.setdefault(id(slot.tensor), tensor)
        for slot in self._match.slots:
            if slot.name in self._match.sources or isinstance(slot.holder, tuple):
                continue
            if slot.kind == "attribute" and id(slot.tensor) in replaced:
                slot.assign(replaced[id(slot.tensor)])
            elif slot.kind == "table" and not slot.tensor.is_meta and not slot.is_foreign:
                slot.assign(replaced.setdefault(id(slot.tensor), slot.tensor.to(self._device)))

    def _replacement(self, slot: Slot, parameters: dict[int, torch.Tensor]) -> torch.Tensor:
        source = self._match.sources[slot.name]
        tensor = self._tensors[source]
        if number_kind(tensor) != number_kind(slot.tensor):  # such as a mask that an older library saved as floats
            tensor = tensor.to(slot.tensor.dtype)
        if self._tensors.prefix + source in self._tensors.details.on_host:
            tensor = tensor.cpu()
        elif slot.kind == "attribute" and tensor.is_cuda:  # often a cache, and a write to shared GPU memory is fatal
            tensor = tensor.clone()
        if not isinstance(slot.tensor, torch.nn.Parameter):
            return _like(slot, tensor, trains=False)
        trains = self._tensors.is_private(source) and slot.tensor.requires_grad
        return parameters.setdefault(id(self._tensors[source]), _like(slot, tensor, trains=trains))

    def _run_model_code(self) -> None:
        model, match = self._model, self._match
        hooks = [(hook, slot.holder) for slot in match.slots if (hook := _modes.hook_that_computes(slot))]
        weights = [
            slot._replace(tensor=getattr(slot.holder, slot.key))
            for slot in match.slots
            if slot.kind != "attribute" and slot.name in match.sources
        ]
        with _modes.unchanged(weights):
            for module, source in match.extra_states:
                on_host = self._tensors.prefix + source in self._tensors.details.on_host
                module.set_extra_state(self._tensors[source].to("cpu" if on_host else self._device, copy=True))
            model.eval()  # in training, a batch norm writes to its buffers
            for hook, module in hooks:
                hook(module, ())
        modules = dict(model.named_modules(remove_duplicate=False))
        for path, text in self._tensors.for_modules(self._tensors.details.generation).items():
            _transformers.set_generation_config(modules.get(path), text)

    def _check_flags(self) -> None:
        for path, flags in _modes.flags_of(self._model).items():
            for name, theirs in self._flags.get(path, {}).items():
                if name != "training" and flags.get(name, theirs) != theirs:
                    raise InvalidError(
                        f"{_slots.join(path, name)} was {theirs} in the module that {self._bundle} was published from, "
                        f"and is not in this one in eval mode. Publish the module after its eval(). {USE_SHARED}"
                    )

    def _report_leftovers(self) -> list[str]:
        now = _slots.slots(self._model)
        replaced = [slot.tensor for slot in self._match.slots if slot.name in self._match.sources]
        old_storages = {extent.storage._cdata for extent in map(_memory.extent_of, replaced) if extent}
        for slot in now:
            extent = _memory.extent_of(slot.tensor) if slot.kind == "attribute" else None
            if extent and extent.storage._cdata in old_storages:
                raise InvalidError(f"{slot.name} is a view of a weight, and would keep its old values. {USE_SHARED}")
        on_meta = [slot.name for slot in now if slot.tensor.is_meta]
        if self._strict:
            self._refuse_missing(on_meta)
        if on_meta:
            warnings.warn(f"{self._bundle} leaves {_slots.some(on_meta)} on the meta device", stacklevel=5)
        return list(dict.fromkeys(self._match.missing + on_meta))


def _like(slot: Slot, data: torch.Tensor, *, trains: bool) -> torch.Tensor:
    """With the class and the attributes that the model gave its own tensor."""
    if type(slot.tensor) is torch.Tensor and not vars(slot.tensor):
        return data
    made: torch.Tensor = torch.Tensor._make_subclass(type(slot.tensor), data, trains)
    vars(made).update(vars(slot.tensor))
    return made


@contextlib.contextmanager
def _undone_on_error(model: torch.nn.Module, slots: list[Slot]) -> Iterator[None]:
    """It puts back the modules' attributes, and what is in those that are lists, dicts or sets."""
    containers: list[Any] = [vars(module) for module in model.modules()]
    containers += [value for module in model.modules() for value in vars(module).values()]
    saved = [(each, each.copy()) for each in containers if type(each) in (dict, OrderedDict, list, set)]
    try:
        yield
    except BaseException:
        for slot in slots:
            if not isinstance(slot.holder, tuple):
                slot.assign(slot.tensor)
        for container, contents in saved:
            container.clear()
            container.extend(contents) if isinstance(container, list) else container.update(contents)
        raise
