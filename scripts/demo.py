"""Searches and joins dictionary entries by meaning, on a throwaway cluster of $PG_CONFIG."""

import tempfile
import textwrap
from collections import defaultdict
from pathlib import Path

import numpy as np

from bench.client import run_prepared, timed, value, wire
from bench.curves import recall
from bench.datasets import data_folder
from bench.sources import Array, embed, wordnet
from scripts.cluster import Cluster, Connection

# WordNet's lexicographer files, by number.
KINDS = {4: "act", 5: "animal", 6: "artifact", 8: "body", 13: "food", 18: "person", 20: "plant"}
QUESTIONS = (
    "a big wild cat with stripes",
    "something to keep the rain off my head",
    "someone who studies the stars",
)
SEARCH = "SELECT id FROM things ORDER BY embedding <=> $1 LIMIT 10"
JOIN = """SELECT * FROM knn_join('SELECT id, embedding FROM things WHERE kind = ''act''',
                       'SELECT id, embedding FROM things WHERE kind = ''artifact''',
                       k => 5, metric => 'cosine')"""
SHOWN_ACTS = ("archery", "knitting", "photography", "skiing", "ironing")
TIMED_SEARCHES = 500


def dictionary() -> tuple[Array, Array]:
    """Rows (kind, word, definition) and their embeddings, made on first use."""
    file = data_folder() / "demo.npz"
    if not file.exists():
        print("Embedding WordNet's definitions with all-MiniLM-L6-v2 (only the first time)...")
        with tempfile.TemporaryDirectory() as work:
            synsets = [synset for synset in wordnet(Path(work)) if synset.category in KINDS]
        rows = [(KINDS[synset.category], synset.word, synset.gloss[0]) for synset in synsets]
        embeddings = embed([f"{word}: {definition}" for _, word, definition in rows])
        file.parent.mkdir(parents=True, exist_ok=True)
        partial = file.with_suffix(".partial.npz")
        np.savez(partial, rows=np.char.encode(rows), embeddings=embeddings)
        partial.rename(file)
    with np.load(file) as saved:
        return np.char.decode(saved["rows"]), saved["embeddings"]


def show(statement: str) -> None:
    print(f"\n=> {textwrap.indent(statement, '   ').lstrip()};")


def run(db: Connection, statement: str) -> None:
    show(statement)
    print(f"{timed(lambda: db.execute(statement))[0]:.2f} s")


def nearest(queries: Array, targets: Array, k: int) -> Array:
    """The exact answer, by NumPy. The embeddings are unit vectors."""
    batches = np.array_split(queries, 20)
    return np.concatenate([np.argpartition(-b @ targets.T, k)[:, :k].copy() for b in batches])


def search(db: Connection, rows: Array, embeddings: Array) -> None:
    show(SEARCH)
    _, answers = run_prepared(db, SEARCH, embed(QUESTIONS), rounds=1)
    for question, ids in zip(QUESTIONS, answers, strict=True):
        print(f'\n$1 = "{question}"')
        for _, word, definition in rows[ids[:5]]:
            print(f"    {word:24} {textwrap.shorten(definition, 68, placeholder='...')}")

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
    with Cluster({"shared_buffers": "512MB"}) as cluster, cluster.connect() as db:
        run(db, "CREATE EXTENSION vector_ann")
        show("SELECT vector_ann_simd()")
        print(value(db, "SELECT vector_ann_simd()"))
        columns = "id bigint PRIMARY KEY, kind text, word text, embedding vector(384)"
        run(db, f"CREATE TABLE things ({columns})")
        show("COPY things FROM STDIN (FORMAT binary)")
        with db.cursor().copy("COPY things FROM STDIN (FORMAT binary)") as copy:
            copy.set_types(["int8", "text", "text", "bytea"])
            for at, (kind, word, _) in enumerate(rows.tolist()):
                copy.write_row((at, kind, word, wire(embeddings[at])))
        print(
            f"{len(rows):,} nouns from WordNet (Princeton University), embedded by all-MiniLM-L6-v2"
        )
        db.execute("VACUUM ANALYZE things")
        run(db, "CREATE INDEX ON things USING ivfpq (embedding vector_cosine_ops)")
        search(db, rows, embeddings)
        join(db, rows, embeddings)


if __name__ == "__main__":
    main()
