"""Runs the examples and a join on 49,000 nouns, on a throwaway cluster of $PG_CONFIG."""

import textwrap
from collections import defaultdict

import numpy as np

from bench.client import run_prepared, timed, value
from bench.curves import recall
from bench.datasets import Dataset, data_folder
from bench.sources import Array
from examples import load
from examples.database import Connection, connect
from examples.search import search
from examples.wordnet import KINDS, nouns
from scripts.cluster import Cluster

QUESTIONS = (
    "a big wild cat with stripes",
    "something to keep the rain off my head",
    "someone who studies the stars",
)
SEARCH = "SELECT id FROM nouns ORDER BY embedding <=> $1 LIMIT 10"
JOIN = """SELECT * FROM knn_join($$SELECT id, embedding FROM nouns WHERE kind = 'act'$$,
                       $$SELECT id, embedding FROM nouns WHERE kind = 'artifact'$$,
                       k => 5, metric => 'cosine')"""
SHOWN_ACTS = ("archery", "knitting", "photography", "skiing", "ironing")
TIMED_SEARCHES = 500


def dictionary() -> tuple[Array, Array]:
    """Rows (kind, word, definition) and their embeddings, made on first use."""
    file = data_folder() / "demo.npz"
    if not file.exists():
        print("Embedding WordNet's definitions with all-MiniLM-L6-v2 (only the first time)...")
        rows = nouns(KINDS.values())
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(".partial.npz")
        np.savez(partial, rows=np.char.encode(rows), embeddings=load.embed_nouns(rows))
        partial.rename(file)
    with np.load(file) as saved:
        return np.char.decode(saved["rows"]), saved["embeddings"]


def show(statement: str) -> None:
    print(f"\n=> {textwrap.indent(statement, '   ').lstrip()};")


def run(db: Connection, statement: str) -> None:
    show(statement)
    print(f"{timed(lambda: db.execute(statement))[0]:.2f} s")


def nearest(queries: Array, targets: Array, k: int) -> Array:
    """The exact answer, by NumPy."""
    return Dataset("nouns", "cosine", targets, queries).exact(len(queries), k)


def searches(db: Connection, embeddings: Array) -> None:
    show(SEARCH)
    for question in QUESTIONS:
        print(f'\n$1 = "{question}"')
        search(db, question)

    queries = embeddings[:: len(embeddings) // TIMED_SEARCHES][:TIMED_SEARCHES]
    speed, found = run_prepared(db, SEARCH, queries)
    db.execute("SET enable_indexscan = off")
    exact_speed, _ = run_prepared(db, SEARCH, queries[:10])
    db.execute("RESET enable_indexscan")
    print(
        f"\n{len(queries)} searches by rows of the table: {1000 / speed:.2f} ms each "
        f"({1000 / exact_speed:.1f} ms with no index), "
        f"recall {recall(found, nearest(queries, embeddings, 10)):.3f}"
    )


def join(db: Connection, rows: Array, embeddings: Array) -> None:
    show(JOIN)
    seconds, pairs = timed(lambda: db.execute(JOIN))
    found = defaultdict(list)
    for query, target, *_ in sorted(pairs, key=lambda pair: pair[3]):
        found[query].append(target)

    acts, artifacts = (np.flatnonzero(rows[:, 0] == kind) for kind in ("act", "artifact"))
    print()
    for word in SHOWN_ACTS:
        act = acts[rows[acts, 1] == word][0]
        print(f"    {word:14} {', '.join(rows[found[act], 1])}")
    truth = artifacts[nearest(embeddings[acts], embeddings[artifacts], 5)]
    print(
        f"\n{len(acts):,} acts, each with its 5 nearest of {len(artifacts):,} artifacts: "
        f"{seconds:.2f} s, recall {recall((found[act] for act in acts), truth):.3f}"
    )


def main() -> None:
    rows, embeddings = dictionary()
    with (
        Cluster({"shared_buffers": "512MB"}) as cluster,
        connect(cluster.create_database("demo", "vector_ann")) as db,
    ):
        show("SELECT vector_ann_simd()")
        print(value(db, "SELECT vector_ann_simd()"))
        run(db, load.TABLE)
        show(load.COPY)
        load.fill(db, rows.tolist(), embeddings)
        print(
            f"{len(rows):,} nouns from WordNet (Princeton University), embedded by all-MiniLM-L6-v2"
        )
        db.execute("VACUUM nouns")
        run(db, load.INDEX)
        searches(db, embeddings)
        join(db, rows, embeddings)


if __name__ == "__main__":
    main()
