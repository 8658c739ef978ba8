"""Models that take turns on a GPU."""

import functools

import torch

from gpupool import _core, _residence
from gpupool._bundle import Bundle
from gpupool.torch import _bundles, _guard, _slots


def resident(*models: object, timeout: float | None = None) -> _residence.Resident:
    """A `with` or `async with` block during which the weights of these models are on their GPU.

    A model is whatever shared(), from_pretrained() or attach() gave, anything that holds such models, or a Bundle.
    Entering wakes all of their bundles or none, at the addresses that they had, and waits up to `timeout` for room.
    After the last block they are asleep, and must not be used until the next. On the host it does nothing.

    The models must be from one context. A parameter, buffer, submodule or part of a pipeline that has been replaced is
    noticed. Anything with no tensor in a bundle raises NotFoundError. gpupool.resident() has the rules for threads,
    asyncio and graph captures.

    Calling a sleeping model raises AsleepError. That is a forward pre-hook on its outer modules, which it gets at its
    first resident() or sleep(), or when it arrives asleep, so script a model before that. The hook does not cover inner
    layers, compiled code, a graph's replay, or other uses of a weight such as torch.save(), deepcopy() or to(). Those
    can fault, after which the process cannot use CUDA.
    """
    return _residence.Resident(functools.partial(_bundles_of, _at_least_one(models)), timeout)


def sleep(*models: object) -> None:
    """From now on these models are awake only in resident() blocks, so an idle one is in nobody's way.

    This moves nothing, and ends no block that is running.
    """
    _residence.put_to_sleep(_bundles_of(_at_least_one(models)))


def _at_least_one(models: tuple[object, ...]) -> tuple[object, ...]:
    if not models:
        raise TypeError("give one or more models")
    return models


def _bundles_of(models: tuple[object, ...]) -> list[_core.Handle]:
    bundles = []
    for model in models:
        # A model may have been attached since it was found to be in no bundle.
        if not (found := _search(model, afresh=False) or _search(model, afresh=True)):
            raise _bundles.not_found(model)
        bundles += found
    return bundles


def _search(model: object, *, afresh: bool) -> list[_core.Handle]:
    """A tuple, list or dict cannot be remembered, but what is in it can."""
    if isinstance(model, torch.nn.Module):
        return _surveyed(model, afresh)
    parts = [value for _, value in _slots.contents(model)] if isinstance(model, tuple | list | dict) else [model]
    return [bundle for part in parts for bundle in _of_part(part, afresh)]


def _of_part(part: object, afresh: bool) -> list[_core.Handle]:
    if isinstance(part, torch.Tensor):
        return list(_bundles.of_tensor(part))
    return [part._bundle_handle] if isinstance(part, Bundle) else _surveyed(part, afresh)


def _surveyed(model: object, afresh: bool) -> list[_core.Handle]:
    survey = _bundles.new_survey(model) if afresh else _bundles.survey(model)
    if not survey.is_guarded:
        survey.is_guarded = True
        _guard.protect(model)
    return survey.bundles()
