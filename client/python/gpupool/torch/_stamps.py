"""Whether this process has the code that a snapshot was made with.

A snapshot holds attributes, and only names their classes. Attributes that an older constructor made may mean something
else to today's methods, so each name has a stamp that changes with its library's version or with the constructor.
"""

import hashlib
import importlib.util
import inspect
import sys
import types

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


def difference(python: str, stamps: dict[str, str]) -> str | None:
    """How this process's code differs. It imports the modules that the stamps name, so they must be trusted."""
    if python != PYTHON:
        return "it was made by another version of Python"
    for path, expected in stamps.items():
        module, _, name = path.partition(":")
        try:
            found = _rebuild.find(module, name)
        except (ImportError, AttributeError):
            return f"it needs {module}.{name}, which this process does not have"
        if (ours := stamp(module, found)) != expected:
            return f"it was made with another version of {module}.{name} ({expected}, and not {ours})"
    return None
