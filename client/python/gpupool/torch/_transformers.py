"""What must be known of Transformers' models, whichever way they are shared. It never imports that library first."""

import copy
import json
import sys
from collections.abc import Iterable
from typing import Any

import torch


def _base_class() -> Any:
    return getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())


def models_among(modules: Iterable[tuple[str, torch.nn.Module]]) -> list[tuple[str, Any]]:
    base = _base_class()
    return [(path, module) for path, module in modules if isinstance(module, base)]


def register_models(modules: list[tuple[str, torch.nn.Module]]) -> None:
    """Does what the constructor of all models does outside the model, which unpickling leaves out.

    It enters the class in a table, without which the model gives no hidden states, and loads attention kernels.
    """
    for model in {(type(each), each.config._attn_implementation): each for _, each in models_among(modules)}.values():
        _base_class().__init__(object.__new__(type(model)), copy.deepcopy(model.config))


def kernels_of(modules: list[tuple[str, torch.nn.Module]]) -> list[Any]:
    """Where layers got their forward() from. Such code cannot be imported by name until its load() has been called."""
    sources = (vars(module).get("_kernel_repo") for _, module in modules)
    return list({id(source): source for source in sources if source is not None}.values())


def generation_configs(model: torch.nn.Module) -> dict[str, str]:
    """They come from a file of their own, so a model that was built from its config does not have them."""
    return {
        path: json.dumps(each.generation_config.to_dict(), default=str)
        for path, each in models_among(model.named_modules())
        if getattr(each, "generation_config", None) is not None
    }


def set_generation_config(model: Any, text: str) -> None:
    if isinstance(model, _base_class()) and getattr(model, "generation_config", None) is not None:
        model.generation_config = type(model.generation_config).from_dict(json.loads(text))


def tags_by_name(model: torch.nn.Module, tags: list[str]) -> dict[str, str]:
    """A file may have been saved from the base model and be loaded into one with a head, or the other way round."""
    start = f"{model.base_model_prefix}." if isinstance(model, _base_class()) else "."
    has_base = isinstance(getattr(model, start[:-1], None), torch.nn.Module)
    if start == "." or any(tag.startswith(start) for tag in tags) == has_base:
        return {tag: tag for tag in tags}
    if not has_base:
        return {tag.removeprefix(start): tag for tag in tags}
    own = set(model.state_dict())
    return {tag if tag in own else start + tag: tag for tag in tags}


def tied_to(model: torch.nn.Module, name: str) -> str | None:
    """The weight that this one is declared to be a copy of."""
    declared: dict[str, str] = getattr(model, "all_tied_weights_keys", None) or {}
    return declared.get(name)
