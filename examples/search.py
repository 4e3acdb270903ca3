"""Finds nouns by meaning, among all of them or those that pass filters."""

import argparse

from psycopg import sql

from examples.database import Connection, connect, show
from examples.embedding import embed
from examples.wordnet import KINDS

SEARCH = sql.SQL("""
    SELECT 1 - (embedding <=> %(embedding)s) AS similarity, word, definition
    FROM nouns
    WHERE {filters}
    ORDER BY similarity DESC LIMIT 5""")


def search(db: Connection, question: str, kind: str = "", containing: str = "") -> None:
    filters = [sql.SQL("true")]
    if kind:
        filters.append(sql.SQL("kind = %(kind)s"))
    if containing:
        filters.append(sql.SQL("terms @@ websearch_to_tsquery('english', %(containing)s)"))
    values = {"embedding": embed([question])[0], "kind": kind, "containing": containing}
    show(db.execute(SEARCH.format(filters=sql.SQL(" AND ").join(filters)), values))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m examples.search", description=__doc__)
    parser.add_argument("question", nargs="+")
    parser.add_argument("--kind", type=str.lower, choices=KINDS.values())
    parser.add_argument("--containing", metavar="WORDS", help='such as: "South America" -tree')
    options = parser.parse_args()
    with connect() as db:
        search(db, " ".join(options.question), options.kind, options.containing)
