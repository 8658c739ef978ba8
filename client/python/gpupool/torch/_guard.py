"""Calling a sleeping model raises an error, where its first kernel would end the process's use of CUDA.

A hook slows each call of its module, so only the outer modules get one. Those are the ones that programs call.
"""

from collections.abc import Iterator

import torch

from gpupool import _core
from gpupool._errors import AsleepError
from gpupool.torch import _bundles, _slots

_DEPTH = 2  # generate() calls model.model.encoder
_SERIES = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)
# The first refuses hooks. With a hook in it, the second chooses other kernels.
_LEFT_ALONE = (torch.jit.ScriptModule, torch.nn.TransformerEncoderLayer)


def refuse_if_asleep(module: torch.nn.Module, _: object) -> None:
    """A pickle of a model has this name in it: keep it. A copy of the model has the hook too, and is never asleep."""
    if torch.compiler.is_compiling():
        return
    if _is_asleep(_bundles.last_survey(module)) and _is_asleep(_bundles.new_survey(module)):
        raise AsleepError(
            f"the weights of this {type(module).__name__} are asleep; call it in a gpupool.torch.resident() block"
        )


def _is_asleep(survey: _bundles.Survey) -> bool:
    return any(map(_core.bundle_is_asleep, survey.bundles()))


def protect(model: object) -> None:
    """Does nothing to what has no weights in a bundle on a GPU."""
    if not _bundles.on_gpus(model):
        return
    modules = [module for _, module in _slots.modules(model)]
    inner = {id(child) for module in modules for child in module.children()}
    for root in (each for each in modules if id(each) not in inner):
        for module in _outer(root, 0):
            # Asking also brings the survey up to date for a hook that is there already.
            if _bundles.on_gpus(module) and refuse_if_asleep not in module._forward_pre_hooks.values():
                module.register_forward_pre_hook(refuse_if_asleep, prepend=True)


def _outer(module: torch.nn.Module, depth: int) -> Iterator[torch.nn.Module]:
    if isinstance(module, _LEFT_ALONE):
        return
    yield module
    children = list(module.children())
    if isinstance(module, _SERIES):  # of layers, as a rule, and nothing runs the later ones without the first
        children = children[:1] if depth == 0 else []
    for child in children if depth < _DEPTH else []:
        yield from _outer(child, depth + 1)
