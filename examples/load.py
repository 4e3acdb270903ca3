"""Embeds WordNet's nouns into a new table `nouns`, and indexes their meaning and their words."""

import argparse
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from examples.database import Connection, connect
from examples.embedding import embed
from examples.wordnet import KINDS, nouns

TABLE = """CREATE TABLE nouns (
    id bigint PRIMARY KEY, kind text, word text, definition text, embedding vector(384),
    terms tsvector GENERATED ALWAYS AS (to_tsvector('english', word || ' ' || definition)) STORED
)"""
COPY = "COPY nouns (id, kind, word, definition, embedding) FROM STDIN (FORMAT binary)"
INDEX = "CREATE INDEX ON nouns USING ivfpq (embedding vector_cosine_ops)"


def embed_nouns(rows: Sequence[Sequence[str]]) -> NDArray[np.float32]:
    return embed([f"{word}: {definition}" for _, word, definition in rows])


def fill(db: Connection, rows: Sequence[Sequence[str]], embeddings: NDArray[np.float32]) -> None:
    with db.cursor().copy(COPY) as copy:
        copy.set_types(["int8", "text", "text", "text", "vector"])
        for number, (row, embedding) in enumerate(zip(rows, embeddings, strict=True)):
            copy.write_row((number, *row, embedding))
    db.execute("CREATE INDEX ON nouns USING gin (terms)")
    db.execute("ANALYZE nouns")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m examples.load", description=__doc__)
    parser.add_argument("kinds", nargs="+", choices=KINDS.values())
    kinds = parser.parse_args().kinds
    with connect() as db, db.transaction():
        db.execute(TABLE)
        rows = nouns(kinds)
        fill(db, rows, embed_nouns(rows))
        db.execute(INDEX)
    print(f"Loaded {len(rows):,} nouns.")
