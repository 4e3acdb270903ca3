"""Times indexed searches on halfvec, bit and sparsevec beside pgvector's, at equal recall."""

import argparse
import random
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bench.client import load, run_prepared, timed, value
from bench.curves import Point, speed_at, sweep
from bench.datasets import open_dataset
from bench.engines import EF_SEARCH, PROBES
from bench.report import Figure, table
from bench.types import tf_idf
from scripts.cluster import Cluster, Connection

QUERIES, K, RECALLS = 200, 10, (0.9, 0.95, 0.99)
SETTINGS = {"shared_buffers": "2GB", "maintenance_work_mem": "1GB", "autovacuum": "off"}
BITS = "binary_quantize({})::bit(1536)"
SHORTLIST = 100
TERMS = 30_000
# The set that a type's values are made from, and how.
SOURCES = {
    "halfvec": ("text-384", "v::halfvec(384)"),
    "bit": ("text-1536", BITS.format("v")),
    "reranked": ("text-1536", "v"),
}


@dataclass(frozen=True)
class Case:
    kind: str
    method: str
    metric: str
    operator: str
    # "expanded" has long sparse rows; "reranked" has vectors, and an index on their signs.
    variant: str = ""

    def __str__(self) -> str:
        return f"{self.kind}-{self.method}-{self.metric}-{self.variant}".rstrip("-")


CASES = (
    Case("halfvec", "hnsw", "cosine", "<=>"),
    Case("halfvec", "ivfflat", "cosine", "<=>"),
    Case("bit", "hnsw", "hamming", "<~>"),
    Case("bit", "hnsw", "jaccard", "<%>"),
    Case("bit", "ivfflat", "hamming", "<~>"),
    Case("bit", "hnsw", "hamming", "<=>", "reranked"),
    Case("sparsevec", "hnsw", "cosine", "<=>"),
    Case("sparsevec", "hnsw", "ip", "<#>"),
    Case("sparsevec", "hnsw", "ip", "<#>", "expanded"),
)


def expanded(rows: int) -> Iterator[str]:
    """Synthetic rows like SPLADE's: the 100 to 300 terms nearest to a text, common ones favoured.

    A term is the embedding of another text.
    """
    rng, texts = np.random.default_rng(0), np.array(open_dataset("text-384").base)
    texts -= texts.mean(axis=0)
    texts = (texts / np.linalg.norm(texts, axis=1, keepdims=True))[rng.permutation(len(texts))]
    terms, rarity = texts[-TERMS:], (0.035 * np.log(rng.permutation(TERMS) + 10)).astype("f4")
    for batch in np.array_split(texts[:rows], 50):
        for scores in batch @ terms.T - rarity:
            excess = scores + np.partition(-scores, count := rng.integers(100, 301))[count]
            kept = np.flatnonzero(excess > 0)
            entries = map("{}:{}".format, kept + 1, np.log1p(12 * excess[kept]) + 0.01)
            yield f"{{{','.join(entries)}}}/{TERMS}"


def load_sets(peers: list[Connection], kind: str, rows: int) -> None:
    """Makes the tables `items` and `queries`, which have no row in common."""
    if kind == "expanded":
        glosses, stored = list(expanded(rows + QUERIES)), f"v::sparsevec({TERMS})"
    elif kind == "sparsevec":
        glosses, dimensions = tf_idf(rows + QUERIES)
        random.Random(0).shuffle(glosses)
        stored = f"v::sparsevec({dimensions})"
    else:
        name, stored = SOURCES[kind]
    for db in peers:
        db.execute("DROP TABLE IF EXISTS items, queries")
        if kind not in SOURCES:
            numbered = "SELECT v, id - 1 AS id FROM unnest(%s::text[]) WITH ORDINALITY t (v, id)"
            db.execute(f"CREATE TABLE source AS {numbered}", [glosses[: rows + QUERIES]])
        else:
            load(db, "source", open_dataset(name).base[: rows + QUERIES])
        for part, comparison in (("items", ">="), ("queries", "<")):
            chosen = f"SELECT id, {stored} AS v FROM source WHERE id {comparison} {QUERIES}"
            db.execute(f"CREATE TABLE {part} AS {chosen}")
        db.execute("DROP TABLE source")
        db.execute("VACUUM ANALYZE items")


def nearest(db: Connection, case: Case) -> list[set[int]]:
    """For each query, before there is an index: the K nearest rows and all that tie with them."""
    exact = f"SELECT id FROM items ORDER BY v {case.operator} q.v FETCH FIRST {K} ROWS WITH TIES"
    return [set(ids) for (ids,) in db.execute(f"SELECT ARRAY({exact}) FROM queries q ORDER BY id")]


def build(db: Connection, case: Case, rows: int) -> Iterator[Figure]:
    key = f"({BITS.format('v')})" if case.variant == "reranked" else "v"
    index = (
        f"CREATE INDEX nearest ON items USING {case.method} ({key} {case.kind}_{case.metric}_ops)"
    )
    options = f"WITH (lists = {int(rows**0.5)})" if case.method == "ivfflat" else ""
    yield Figure("build, s", timed(lambda: db.execute(f"{index} {options}"))[0])
    yield Figure("index size, MB", int(value(db, "SELECT pg_indexes_size('items')")) / 2**20)


def search(db: Connection, case: Case, truth: list[set[int]]) -> Iterator[Figure]:
    knob = "hnsw.ef_search" if case.method == "hnsw" else "ivfflat.probes"
    kind, source = case.kind, "items"
    if case.variant == "reranked":
        order = f"{BITS.format('v')} <~> binary_quantize($1::vector)"
        kind, source = "vector", f"(SELECT id, v FROM items ORDER BY {order} LIMIT {SHORTLIST}) s"
    encoded = db.cursor(binary=True).execute(f"SELECT {kind}_send(v) FROM queries ORDER BY id")
    queries = [query for (query,) in encoded]
    statement = f"SELECT id FROM {source} ORDER BY v {case.operator} $1 LIMIT {K}"

    def point(step: int | str) -> Point:
        db.execute(f"SET {knob} = {step}")
        speed, found = run_prepared(db, statement, queries)
        hits = sum(len(true & set(ids)) for true, ids in zip(truth, found, strict=True))
        return Point(hits / (K * len(queries)), speed)

    untuned = point("DEFAULT")
    yield Figure("default settings, recall", untuned.recall, rate=True)
    yield Figure("default settings, searches/s", untuned.speed, rate=True)
    curve = sweep(EF_SEARCH if case.method == "hnsw" else PROBES, point, max(RECALLS))
    for target in RECALLS:
        speed = max(speed_at(points, target) or 0 for points in (curve, [untuned]))
        yield Figure(f"searches/s, recall {target}", speed or None, rate=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.type_searches", description=__doc__)
    names = list(map(str, CASES))
    parser.add_argument("--cases", nargs="+", choices=names, default=names)
    parser.add_argument("--rows", type=int, default=50_000)
    options = parser.parse_args()
    with Cluster(SETTINGS) as cluster:
        peers, loaded = {}, ""
        for name, extension in (("vector_ann", "vector_ann"), ("pgvector", "vector")):
            cluster.create_database(name, extension)
            peers[name] = cluster.connect(name)
        for case in (case for case in CASES if str(case) in options.cases):
            if (case.variant or case.kind) != loaded:
                load_sets(list(peers.values()), loaded := case.variant or case.kind, options.rows)
            truth, results = nearest(peers["vector_ann"], case), {}
            for name, db in peers.items():
                results[name] = [*build(db, case, options.rows), *search(db, case, truth)]
                db.execute("DROP INDEX nearest")
            print(f"\n## {case}\n\n{table(results, ours=['vector_ann'])}", flush=True)


if __name__ == "__main__":
    main()
