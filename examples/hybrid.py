"""Searches by meaning and by words at once, and merges the two by reciprocal rank fusion."""

import argparse

from examples.database import Connection, connect, show
from examples.embedding import embed

# Distances and text ranks have unrelated scales, so only each row's places are added up.
HYBRID = """
    WITH by_meaning AS (
        SELECT id, rank() OVER (ORDER BY embedding <=> %(embedding)s) AS place
        FROM nouns
        ORDER BY embedding <=> %(embedding)s LIMIT 30
    ), by_words AS (
        SELECT id, rank() OVER (ORDER BY ts_rank_cd(terms, query) DESC) AS place
        FROM nouns, websearch_to_tsquery('english', %(question)s) query
        WHERE terms @@ query
        ORDER BY place LIMIT 30
    )
    SELECT sum(1.0 / (60 + place)) AS score, word, definition
    FROM (TABLE by_meaning UNION ALL TABLE by_words) places JOIN nouns USING (id)
    GROUP BY nouns.id
    ORDER BY score DESC, nouns.id LIMIT 5"""


def hybrid(db: Connection, question: str) -> None:
    show(db.execute(HYBRID, {"question": question, "embedding": embed([question])[0]}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m examples.hybrid", description=__doc__)
    parser.add_argument("question", nargs="+")
    question = " ".join(parser.parse_args().question)
    with connect() as db:
        hybrid(db, question)
