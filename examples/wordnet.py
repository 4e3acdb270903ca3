"""Real text to try things on: the dictionary WordNet (Princeton University)."""

import tempfile
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from scripts.debs import unpack_debs

# WordNet's lexicographer files, by number.
KINDS = {4: "act", 5: "animal", 6: "artifact", 8: "body", 13: "food", 18: "person", 20: "plant"}


@dataclass(frozen=True)
class Synset:
    """One meaning."""

    kind: str | None
    word: str
    gloss: list[str]  # the definition, then examples


def wordnet() -> Iterator[Synset]:
    with tempfile.TemporaryDirectory() as work:
        for file in sorted((unpack_debs(Path(work), "wordnet-base") / "wordnet").glob("data.*")):
            for line in file.read_text().splitlines():
                head, _, gloss = line.partition(" | ")
                if gloss:
                    _, category, _, _, word, *_ = head.split()
                    parts = [part.strip(' "') for part in gloss.split(";")]
                    yield Synset(KINDS.get(int(category)), word.replace("_", " "), parts)


def nouns(kinds: Collection[str]) -> list[tuple[str, str, str]]:
    """Rows of kind, word and definition."""
    return [(s.kind, s.word, s.gloss[0]) for s in wordnet() if s.kind and s.kind in kinds]
