"""Whether this process has the code that a snapshot was made with.

A snapshot holds attributes, and only names their classes. Attributes that an older constructor made may mean something
else to today's methods, so each name has a stamp that changes with its library's version or with the constructor.
"""

import hashlib
import importlib.util
import inspect
import sys
import types
from collections.abc import Iterable
from pathlib import Path

from gpupool.torch import _rebuild

# Local functions are stored as bytecode.
PYTHON = importlib.util.MAGIC_NUMBER.hex()


def stamp(module: str, found: object) -> str:
    package = module.partition(".")[0]
    if package == "gpupool" or package in sys.stdlib_module_names:
        return ""
    version = str(getattr(sys.modules.get(package), "__version__", "")) if package != "__main__" else ""
    classes = found.__mro__ if isinstance(found, type) else ()
    # Installed libraries patch each other's constructors at run time, so only their versions can be compared.
    constructors = [vars(each).get("__init__") for each in classes if not _is_installed(each.__module__)]
    codes = [_text_of(inspect.unwrap(each).__code__) for each in constructors if isinstance(each, types.FunctionType)]
    return f"{version} {hashlib.sha256(repr(codes).encode()).hexdigest()[:16]}".strip() if codes else version


def _is_installed(module: str) -> bool:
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
        return f"it was made with another version of {module}.{name} ({expected}, and not {ours})"
    return None
