"""What NVIDIA's headers say about the driver's functions. Nothing here looks at our own table."""

import re
from collections import defaultdict
from pathlib import Path

NAME_OF_A_SUSPECT = re.compile(
    "Alloc|Free|Create|Destroy|Release|Retain|Reset|Trim|Reserve|(?<!Tensor)Map|Unmap|Import|Open|Close|Load|Unload|"
    "Upload|Instantiate|Attach|Detach|Bind|Unbind|SetLimit|Pool|Prefetch|Discard|Checkpoint|"
    "GraphLaunch|Graph(Add|Exec)?Node($|_|SetParams)"
)
# The verbs, and not "allocated", by which most functions only say what they work on.
WORDS_OF_A_SUSPECT = re.compile(
    r"\b(allocat(es?|ing)|deallocat\w+|free[sd]|freeing|reserves|(?<!shared )memory usage|(alloc\w*|free) nodes?)\b",
    re.IGNORECASE,
)


def plain_name(symbol: str) -> str:
    return re.sub(r"(_v\d+)?(_ptsz|_ptds)?$", "", symbol)


class CudaHeader:
    """cuda.h."""

    def __init__(self, text: str) -> None:
        self.version = int(re.findall(r"#define CUDA_VERSION (\d+)", text)[0])
        self.documents: dict[str, str] = defaultdict(str)
        comment = ""
        for found in re.finditer(r"/\*.*?\*/|CUresult\s+(?:CUDAAPI\s+)?(cu\w+)\s*\(", text, re.DOTALL):
            if not found[1]:
                comment = found[0]
            elif "static inline" not in text[text.rfind("\n", 0, found.start()) : found.start()]:
                self.documents[plain_name(found[1])] += re.sub(r"\s*\n\s*\*?\s*", " ", comment)
                comment = ""

        # A name is declared as it is written, and a macro may turn that into a version, in two stream variants.
        declared = set(re.findall(r"CUresult\s+CUDAAPI\s+(cu\w+)\s*\(", text))
        self.symbols = set(declared)
        for name, variant, target in re.findall(r"#define\s+(cu\w+)\s+(?:__CUDA_API_(PT\w\w)\()?(cu\w+)", text):
            if name in declared and not target.startswith("cuGetProcAddress_v2_"):
                self.symbols.add(target)
                if variant:
                    self.symbols.add(f"{target}_{variant.lower()}")

    def suspects(self) -> set[str]:
        """Every form of every function that might take or free device memory."""
        return {
            symbol
            for symbol in self.symbols
            if NAME_OF_A_SUSPECT.search(symbol) or WORDS_OF_A_SUSPECT.search(self.documents[plain_name(symbol)])
        }


class Typedefs:
    """cudaTypedefs.h, which has a type for each form of a function, named after the version that brought it."""

    def __init__(self, folder: Path) -> None:
        self.legacy: dict[str, set[int]] = defaultdict(set)
        self.per_thread: dict[str, dict[int, str]] = defaultdict(dict)
        text = (folder / "cudaTypedefs.h").read_text()
        for name, version, suffix in re.findall(r"\*PFN_(cu\w+?)_v(\d+)(_pt\w\w)?\)", text):
            if suffix:
                self.per_thread[name][int(version)] = suffix
            else:
                self.legacy[name].add(int(version))

    def versions(self, name: str) -> set[int]:
        return self.legacy[name] | set(self.per_thread[name])

    def symbol(self, name: str, version: int, per_thread: bool) -> str | None:
        """The driver's name for the form that cuGetProcAddress should give. The second form is _v2, and so on."""
        form = sum(since <= version for since in self.legacy[name])
        if not form:
            return None
        suffixes = [suffix for since, suffix in self.per_thread[name].items() if per_thread and since <= version]
        return name + (f"_v{form}" if form > 1 else "") + (suffixes[0] if suffixes else "")
