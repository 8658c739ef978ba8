"""Loads the extension, and explains a failure that comes from another copy of the C library.

A process has one libgpupool-client: the first that was loaded. That may be a C plug-in's, and too old for the package.
"""

import contextlib
import importlib
import os

_NAME = "libgpupool-client.so.0"


def _loaded_copy() -> str | None:
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="replace") as maps:
        for line in maps:
            path = line.rstrip("\n").split(maxsplit=5)[-1]
            if os.path.basename(path).startswith(_NAME):
                return path
    return None


def _load_extension() -> None:
    try:
        importlib.import_module("gpupool._core")
    except ImportError as error:
        own, loaded = os.path.realpath(os.path.join(os.path.dirname(__file__), "lib", _NAME)), _loaded_copy()
        if loaded in (None, own):
            raise
        raise ImportError(
            f"this process has already loaded {loaded}, which is too old for the gpupool package ({error}). "
            f"Upgrade that library, or import gpupool before the module that loads it, so that both use {own}"
        ) from None


_load_extension()
