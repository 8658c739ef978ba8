"""Whether this process has the code that a snapshot was made with.

A snapshot holds attributes, and only names their classes. Attributes that an older constructor made may mean something
else to today's methods, so each name has a stamp that changes with its library's version, or with the user's code.
"""

import hashlib
import importlib.util
import inspect
import sys
import types
from collections.abc import Iterable
from pathlib import Path

import torch

from gpupool.torch import _rebuild

# Local functions are stored as bytecode.
PYTHON = importlib.util.MAGIC_NUMBER.hex()


def stamp(module: str, found: object) -> str:
    package = module.partition(".")[0]
    if package == "gpupool" or package in sys.stdlib_module_names:
        return ""
    version = str(getattr(sys.modules.get(package), "__version__", "")) if package != "__main__" else ""
    # Installed libraries patch each other at run time, so little but their versions can be compared.
    parts = [_text_of(each.__code__) for each in _own_functions(found)]
    if isinstance(found, type) and issubclass(found, torch.nn.Module):
        forward = getattr(getattr(found, "forward", None), "__code__", None)
        parts.append(getattr(forward, "co_qualname", ""))  # a loader may have given the class another
    return f"{version} {hashlib.sha256(repr(parts).encode()).hexdigest()[:12]}".strip() if parts else version


def _own_functions(found: object) -> list[types.FunctionType]:
    """The user's own code in it, which may have helped to build the object. A forward() has not."""
    members = [found]
    if isinstance(found, type):
        classes = [each for each in found.__mro__ if not _is_installed(each.__module__)]
        members = [member for each in classes for name, member in sorted(vars(each).items()) if name != "forward"]
    functions = (inspect.unwrap(each) for each in members if isinstance(each, types.FunctionType | staticmethod))
    return [each for each in functions if isinstance(each, types.FunctionType) and not _is_installed(each.__module__)]


def _is_installed(module: str | None) -> bool:
    module = module or "builtins"
    return module.partition(".")[0] in sys.stdlib_module_names or "-packages/" in str(
        getattr(sys.modules.get(module), "__file__", "")
    )


def _text_of(constant: object) -> str:
    """Without line numbers and file names, and whatever the seed of string hashes."""
    if isinstance(constant, types.CodeType):
        return repr((constant.co_code, constant.co_names, [_text_of(each) for each in constant.co_consts]))
    return repr(sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant)


def folders_of(paths: Iterable[str]) -> dict[str, str]:
    """The entry of sys.path that each package came from, unless it is installed or the program itself."""
    folders = {}
    for package in {path.partition(":")[0].partition(".")[0] for path in paths} - {"__main__"}:
        module = sys.modules.get(package)
        place = next(iter(getattr(module, "__path__", ())), None) or getattr(module, "__file__", None)
        if place and not _is_installed(package):
            folders[package] = str(Path(place).absolute().parent)
    return folders


def difference(python: str, stamps: dict[str, str], folders: dict[str, str]) -> str | None:
    """How this process's code differs. It imports the modules that the stamps name, so they must be trusted."""
    if python != PYTHON:
        return "it was made by another version of Python"
    # torch.hub and Transformers' remote code add to sys.path in the loader, which this process does not run.
    added = {
        folder for name, folder in folders.items() if name not in sys.modules and not importlib.util.find_spec(name)
    }
    added -= set(sys.path)
    sys.path[:0] = added
    try:
        return next(filter(None, (_difference_of(path, expected) for path, expected in stamps.items())), None)
    finally:
        sys.path[:] = [each for each in sys.path if each not in added] + sorted(added)


def _difference_of(path: str, expected: str) -> str | None:
    module, _, name = path.partition(":")
    try:
        found = _rebuild.find(module, name)
    except (ImportError, AttributeError):
        return f"it needs {module}.{name}, which this process does not have"
    if (ours := stamp(module, found)) != expected:
        return f"{module}.{name} had other code where it was made ({expected}, and not {ours})"
    return None
