"""Reads the Markdown pages: their fenced blocks, their links and the anchors of their headings.

As a program, `pages.py PAGE TEXT` prints the block of that page which contains the text.
"""

import re
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
GUIDES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*GUIDES, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*/**/*.md"))]

_FENCED = re.compile(r"^( *)(`{3,}|~{3,})(.*)\n((?s:.*?))^ *\2 *$", re.MULTILINE)


@dataclass(frozen=True)
class Block:
    line: int
    language: str
    text: str


def name_of(page: Path) -> str:
    return str(page.relative_to(ROOT))


def blocks_of(markdown: str) -> list[Block]:
    assert not re.search(r"^[ >]*(```|~~~)", _prose(markdown), re.MULTILINE), "a fence is not closed, or is in a quote"
    return [
        Block(
            line=markdown.count("\n", 0, match.start()) + 1,
            language=match[3].strip(),
            text=re.sub(f"^{match[1]}", "", match[4], flags=re.MULTILINE),
        )
        for match in _FENCED.finditer(markdown)
    ]


def example(page: str, part: str) -> str:
    """The one block of the page that contains `part`."""
    (text,) = (block.text for block in blocks_of((ROOT / page).read_text()) if part in block.text)
    return text


def _prose(markdown: str) -> str:
    return _FENCED.sub("", markdown)


def anchors_of(markdown: str) -> set[str]:
    """As GitHub makes them."""
    headings = re.findall(r"^#+ +(.*)", _prose(markdown), re.MULTILINE)
    texts = (re.sub(r"\]\(.*?\)", "", heading).strip().lower() for heading in headings)
    counts = Counter(re.sub(r"[^\w\- ]", "", text).replace(" ", "-") for text in texts)
    return {f"{anchor}-{n}" if n else anchor for anchor, count in counts.items() for n in range(count)}


def broken_links(page: Path) -> list[str]:
    def resolves(link: str) -> bool:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors_of(target.read_text()))

    prose = re.sub(r"`[^`]*`", "", _prose(page.read_text()))
    links = re.findall(r"\]\(([^)\s]+)", prose) + re.findall(r"^\[.+\]: +(\S+)", prose, re.MULTILINE)
    return [link for link in links if not re.match(r"[a-z]+:", link) and not resolves(link)]


if __name__ == "__main__":
    print(example(*sys.argv[1:]), end="")
