"""Transformers' models on weights that all workers share."""

import enum
import hashlib
import importlib.metadata
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file, is_accelerate_available

from gpupool._arguments import HOST
from gpupool._bundle import source_key
from gpupool._context import Context
from gpupool._draft import BundleOptions
from gpupool._errors import InvalidError
from gpupool.torch import _memory, _shared, _slots, _transformers
from gpupool.torch._slots import Patterns

__all__ = ["from_pretrained"]

# They say how files are fetched, and change nothing in the model.
_FETCHING = ("cache_dir", "force_download", "local_files_only", "proxies", "token")
# They make tensors without leaving a class of theirs in the model, which is how other libraries' versions are noticed.
_LIBRARIES = ("accelerate", "gguf", "kernels", "peft", "safetensors")
_OTHER_FILES = (".*", "*.log", "*.out", "*.err", "*.md")
_OTHER_FOLDERS = (".*", "__pycache__", "checkpoint-*", "logs", "runs", "wandb")
_ADAPTER = "adapter_config.json"
_RAISING = {"_raise_exceptions_for_missing_entries": True}
_SOURCE = "gpupool.transformers.source"  # a metadata key
_LONGEST_READABLE_NAME = 160


def from_pretrained(
    model_class: Any,
    pretrained_model_name_or_path: str | os.PathLike[str],
    *model_args: object,
    device: object = None,
    pool: Context | None = None,
    private: Patterns = (),
    trust: _shared.Trust = False,
    timeout: float | None = None,
    ttl: float | None = None,
    spillable: bool | None = None,
    **kwargs: Any,
) -> Any:
    """What model_class.from_pretrained() returns, on one copy of the weights for all workers with the same arguments.

    `device` is the host by default, or the one that `device_map` names. `pool`, `private`, `trust` and `timeout` are
    as for gpupool.torch.shared(), `ttl` and `spillable` as for any bundle, and all else goes to Transformers. `trust`
    is needed only where a named tenant's containers run as different uids.

    With `spillable`, the model is asleep if the GPU has no room for it now. Use it inside gpupool.torch.resident().

    Two calls get separate bundles if they differ in the class, the folder or repository, the GPU, or any argument but
    those for downloading. `gpupoolctl ls` shows each as transformers/SOURCE/DIGEST. One worker loads again, and
    replaces the bundle, after a change to the repository's commit, a file in the folder other than logs and
    checkpoints, an adapter's base model, or a library's version.

    Weights that Transformers initialises at random, such as a new head, are the same in all workers. A `device_map`
    must name one device. Transformers' pipeline() moves a model to cuda:0 unless it is given `device=model.device`.
    """
    if not isinstance(model_class, type) or not hasattr(model_class, "from_pretrained"):
        raise TypeError(f"the first argument is a class such as AutoModelForCausalLM, not {model_class!r}")
    if pretrained_model_name_or_path is None or kwargs.get("state_dict") is not None:
        raise InvalidError("a model that has no files has nothing to be known by; name it with gpupool.torch.shared()")
    source = os.fspath(pretrained_model_name_or_path)
    device_map = kwargs.pop("device_map", None)
    ordinal = _device(device, device_map)
    pool = _shared.connect_unless_given(pool)  # before anything is downloaded
    name, key = _name(model_class, source, model_args, ordinal, kwargs), _key(source, kwargs)
    # Quantisers put a model on a GPU unless they are told otherwise. A model that loads without a map is moved later.
    takes_a_map = issubclass(model_class, transformers.PreTrainedModel) or model_class.__name__.startswith("AutoModel")
    needs_a_map = takes_a_map and is_accelerate_available() and (torch.cuda.is_available() or device_map is not None)

    def load() -> object:
        # A spillable model must need no room on the GPU. But quantisers and hub kernels go by the device of the load.
        is_moved_later = spillable and ordinal != HOST
        if needs_a_map and (not is_moved_later or kwargs.get("use_kernels") or _is_quantised(source, kwargs)):
            kwargs["device_map"] = {"": str(_memory.torch_device(ordinal))}
        return model_class.from_pretrained(pretrained_model_name_or_path, *model_args, **kwargs)

    options: BundleOptions = {"device": ordinal, "source_key": key}
    if ttl is not None:
        options["ttl"] = ttl
    if spillable is not None:
        options["spillable"] = spillable
    options["metadata"] = {_SOURCE: json.dumps(source)}
    model, metadata = _shared.shared_with_metadata(name, load, pool, private, trust, timeout, options)
    _respell(model, json.loads(metadata[_SOURCE]), source)
    return model


def _is_quantised(source: str, kwargs: dict[str, Any]) -> bool:
    if any(kwargs.get(key) for key in ("quantization_config", "load_in_4bit", "load_in_8bit")):
        return True
    config = kwargs.get("config") or source
    if not isinstance(config, str | os.PathLike):
        return "quantization_config" in config.to_json_string()
    config = os.fspath(config)
    if found := config if os.path.isfile(config) and config != source else _find(config, "config.json", kwargs):
        return b'"quantization_config"' in Path(found).read_bytes()
    base = _base_of(_find(source, _ADAPTER, kwargs))
    return bool(base and base != source and _is_quantised(base, kwargs))


def _find(source: str, file: str, kwargs: dict[str, Any], **more: Any) -> Any:
    """The path of one of a model's files, or None."""
    if os.path.isfile(source):
        return None
    where = {key: kwargs[key] for key in (*_FETCHING, "revision", "subfolder") if kwargs.get(key) is not None}
    return cached_file(source, file, **(where | {"_raise_exceptions_for_missing_entries": False} | more))


def _base_of(adapter: str | None) -> Any:
    return adapter and json.loads(Path(adapter).read_bytes()).get("base_model_name_or_path")


def _respell(loaded: object, theirs: str, source: str) -> None:
    """The worker that loaded may have had another path to the same folder, relative to another working directory."""
    for _, model in _transformers.models_among(_slots.modules(loaded)) if theirs != source else []:
        for holder in (model, model.config):
            if holder.name_or_path == theirs:
                holder.name_or_path = source


def _device(device: object, device_map: object) -> int:
    if device_map is None:
        return _shared.device_for_torch("host" if device is None else device)
    if isinstance(device_map, Mapping):
        mapped = list(device_map.values())
    elif device_map in ("auto", "balanced", "balanced_low_0", "sequential"):
        mapped = [device] if device is not None else list(range(torch.cuda.device_count())) or ["host"]
    elif device_map == "cuda" and "LOCAL_RANK" in os.environ:  # as Transformers reads it under torchrun
        mapped = [f"cuda:{os.environ['LOCAL_RANK']}"]
    else:
        mapped = [device_map]
    mapped += [] if device is None else [device]
    ordinals = {"disk" if each == "disk" else _shared.device_for_torch(each) for each in mapped}
    if len(ordinals) != 1 or not isinstance(ordinal := ordinals.pop(), int):
        raise InvalidError(
            f"device_map={device_map!r} may spread the model, but a shared model is on one device; give only device="
        )
    return ordinal


def _name(model_class: type, source: str, args: tuple[object, ...], device: int, kwargs: dict[str, Any]) -> str:
    """Each setting has a bundle of its own. Newer files or libraries replace it, and so have no part in the name."""
    settings = {key: value for key, value in kwargs.items() if key not in (*_FETCHING, "tqdm_class")}
    dtype = settings.pop("torch_dtype", None)
    settings["dtype"] = str(settings.get("dtype") or dtype).removeprefix("torch.")
    settings["revision"] = settings.get("revision") or "main"
    place = os.path.realpath(source) if os.path.exists(source) else source
    # Processes may number the GPUs differently.
    gpu = None if device == HOST else str(torch.cuda.get_device_properties(device).uuid)
    described = {key: _describe(value, key) for key, value in settings.items()}
    surroundings = [torch.get_default_dtype(), os.environ.get("USE_HUB_KERNELS")]
    digest = _digest([_describe([model_class, args, surroundings], "an argument"), place, gpu, described])
    readable = "".join(each if each.isascii() and each.isprintable() else "_" for each in place)
    return f"transformers/{readable.strip('/')[-_LONGEST_READABLE_NAME:]}/{digest[:16]}"


def _describe(value: Any, what: str) -> object:
    """Equal in any two processes only for values that are equal."""
    if value is None or isinstance(value, bool | int | float | str | bytes | enum.Enum | torch.dtype | torch.device):
        return repr(value)
    if isinstance(value, os.PathLike):
        return repr(os.fspath(value))
    if isinstance(value, Mapping):
        # Order counts where it could matter, as in key_mapping.
        return [[_describe(key, what), _describe(each, what)] for key, each in value.items()]
    if isinstance(value, list | tuple):
        return [_describe(each, what) for each in value]
    if isinstance(value, set | frozenset):
        return sorted(json.dumps(_describe(each, what)) for each in value)
    if "<" not in getattr(value, "__qualname__", "<") and not hasattr(value, "__self__"):
        return f"{value.__module__}.{value.__qualname__}"
    if hasattr(value, "__dict__") and not callable(value) and not isinstance(value, torch.Tensor):
        return [_describe(type(value), what), _describe(dict(sorted(vars(value).items())), what)]
    raise InvalidError(
        f"{what} has a {type(value).__name__} in it, which cannot be compared with another worker's; "
        "name the model yourself with gpupool.torch.shared()"
    )


def _key(source: str, kwargs: dict[str, Any]) -> str:
    files = _files_of(source, kwargs)
    if isinstance(config := kwargs.get("config"), str | os.PathLike):
        files += _files_of(os.fspath(config), kwargs)
    if os.path.isfile(kwargs.get("gguf_file") or ""):
        files.append(source_key(kwargs["gguf_file"]))
    return _digest([files, str(torch.__version__), transformers.__version__, list(map(_version_of, _LIBRARIES))])[:32]


def _files_of(source: str, kwargs: dict[str, Any]) -> list[str]:
    """The state of a folder or the commit of a repository, and for an adapter that of its base model too."""
    if os.path.isfile(source):
        return [source_key(source)]

    def find(file: str, **more: Any) -> Any:
        return _find(source, file, kwargs, **more)

    if os.path.isdir(source):
        state, adapter = _state_of(Path(source, kwargs.get("subfolder") or "")), find(_ADAPTER)
    else:
        # The last try raises Transformers' own error.
        gguf = kwargs.get("gguf_file")
        found = find("config.json") or find(_ADAPTER) or find(gguf or "config.json", **_RAISING)
        parts = Path(str(found)).parts
        state = parts[len(parts) - parts[::-1].index("snapshots")]
        adapter = find(_ADAPTER, revision=state)
    base = _base_of(adapter)
    has_own_base = os.path.isfile(os.path.join(source, "config.json"))
    return [state] + (_files_of(base, kwargs) if base and base != source and not has_own_base else [])


def _state_of(folder: Path) -> str:
    """As source_key(folder), but a server or a trainer that writes beside the model does not change it."""
    entries = sorted(
        each for each in folder.iterdir() if not any(map(each.match, _OTHER_FOLDERS if each.is_dir() else _OTHER_FILES))
    )
    # Given by name, an index would need its shards, and saving a model whole leaves its old index behind.
    indexes = [each for each in entries if each.is_file() and "index" in each.name and each.suffix == ".json"]
    others = [each for each in entries if each not in indexes]
    return _digest(
        [source_key(*others or [folder]), *(hashlib.sha256(each.read_bytes()).hexdigest() for each in indexes)]
    )


def _version_of(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None


def _digest(described: object) -> str:
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()
