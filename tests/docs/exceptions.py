"""Reads exceptions.toml, the one list of what is not run as it stands."""

from dataclasses import dataclass, field
from pathlib import Path

import tomllib


@dataclass(frozen=True)
class Entry:
    reason: str
    text: str = ""
    instead: str | None = None
    absent: list[str] = field(default_factory=list)


def load() -> dict[str, list[Entry]]:
    pages = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    return {page: [Entry(**entry) for entry in entries] for page, entries in pages.items()}
