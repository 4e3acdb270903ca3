"""The manual's pages and their blocks of code, for the tests and benchmarks that run them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
[VERSION] = re.findall(r"default_version = '(.*)'", (ROOT / "vector_ann.control").read_text())
PAGES = sorted(
    str(page.relative_to(ROOT))
    for pattern in ("*.md", "*/README.md", "docs/**/*.md", "crates/*/src/**/*.md")
    for page in ROOT.glob(pattern)
    if not page.parent.name.startswith(".")
)


def fenced(page: str) -> list[tuple[str, str]]:
    """The language and the text of each block."""
    pattern = r"^ *(?:```|~~~)(.*?)\n(.*?)^ *(?:```|~~~)"
    return re.findall(pattern, (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def blocks(page: str, language: str = "sql") -> list[str]:
    return [text for label, text in fenced(page) if label == language]


def recipe(page: str, name: str) -> str:
    """The statements of the block that begins with this comment."""
    [block] = (block for block in blocks(page) if block.startswith(f"-- {name}\n"))
    return block
