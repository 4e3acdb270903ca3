"""Times the hash functions, LSH search, and MinHash's near-duplicate recipe beside datasketch."""

import argparse
import itertools
import random
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from bench.client import load, run_prepared, timed, value
from bench.curves import recall
from bench.datasets import open_dataset
from bench.report import Figure, table
from examples.wordnet import wordnet
from scripts import manual
from scripts.cluster import Cluster, Connection

Pairs = set[tuple[int, int]]

SETTINGS = {
    "shared_buffers": "1GB",
    "maintenance_work_mem": "1GB",
    "max_parallel_workers_per_gather": 0,
    "max_parallel_maintenance_workers": 0,
    "autovacuum": "off",
    "statement_timeout": "2min",
}
# As in the recipe.
SHINGLE, HASHES, BANDS, THRESHOLD = 5, 72, 12, 0.8
TEXTS, QUERIES, K = 100_000, 100, 10
PROBES_BY_SHAPE = {(12, 16): (16, 64, 256), (14, 64): (64, 256, 512)}

recipe = partial(manual.recipe, "docs/hashing.md")


def shingles(text: str) -> set[str]:
    return {text[at : at + SHINGLE] for at in range(max(1, len(text) - SHINGLE + 1))}


def similar(a: set[Any], b: set[Any]) -> bool:
    shared = len(a & b)
    return shared / (len(a) + len(b) - shared) >= THRESHOLD


def exact_pairs(texts: Sequence[str]) -> Pairs:
    """Sets that differ in at most d elements each share c of their d + c rarest ones."""
    from scipy.sparse import csr_array

    sets, common = [shingles(text) for text in texts], 4
    counts = Counter(itertools.chain.from_iterable(sets))
    rank = {shingle: at for at, shingle in enumerate(sorted(counts, key=counts.__getitem__))}
    shared = np.array([int(THRESHOLD * len(each)) for each in sets])
    rarest = [
        sorted(map(rank.__getitem__, each))[: len(each) - least + common]
        for each, least in zip(sets, shared, strict=True)
    ]
    columns, ends = np.concatenate(rarest), np.cumsum([0, *map(len, rarest)])
    matrix = csr_array((np.ones(len(columns), np.int32), columns, ends))
    pairs = set()
    for start in range(0, len(sets), 5000):
        block = (matrix[start : start + 5000] @ matrix[start:].T).tocoo()
        a, b = block.row + start, block.col + start
        kept = (a < b) & (block.data >= np.minimum(shared[a], common))
        pairs |= {p for p in zip(a[kept], b[kept], strict=True) if similar(sets[p[0]], sets[p[1]])}
    return pairs


def datasketch_pairs(texts: Sequence[str], hash_function: Callable[[bytes], int] | None) -> Pairs:
    from datasketch import MinHash, MinHashLSH

    elements = ([shingle.encode() for shingle in shingles(text)] for text in texts)
    index = MinHashLSH(num_perm=HASHES, params=(BANDS, HASHES // BANDS))
    signatures = MinHash.generator(elements, num_perm=HASHES, hashfunc=hash_function)
    for at, signature in enumerate(signatures):
        index.insert(at, signature, check_duplication=False)
    # Quicker than a query for each text.
    buckets = (band.get(key) for band in index.hashtables for key in band)
    candidates = {p for b in buckets if len(b) > 1 for p in itertools.combinations(sorted(b), 2)}
    return {(a, b) for a, b in candidates if similar(shingles(texts[a]), shingles(texts[b]))}


def duplicates(db: Connection) -> str:
    from xxhash import xxh32_intdigest

    glosses = ["; ".join(synset.gloss) for synset in wordnet()]
    texts = random.Random(2019).sample(glosses, TEXTS)
    db.execute("CREATE TABLE documents (id bigint PRIMARY KEY, body text)")
    with db.cursor().copy("COPY documents FROM STDIN") as copy:
        for row in enumerate(texts):
            copy.write_row(row)
    db.execute("VACUUM ANALYZE documents")
    statement = recipe("All near-duplicate pairs")
    runs = {
        "vector_ann": timed(lambda: {(a, b) for a, b, _ in db.execute(statement)}, rounds=2),
        "datasketch": timed(lambda: datasketch_pairs(texts, None)),
        "datasketch with xxHash": timed(lambda: datasketch_pairs(texts, xxh32_intdigest)),
    }
    truth = exact_pairs(texts)
    unequal = {(a, b) for a, b in truth if texts[a] != texts[b]}
    results = {
        name: [
            Figure("seconds", seconds),
            Figure(f"found, of {len(truth):,} pairs", len(found & truth), rate=True),
            Figure(f"of the {len(unequal):,} not identical", len(found & unequal), rate=True),
            Figure("false pairs", len(found - truth)),
        ]
        for name, (seconds, found) in runs.items()
    }
    return table(results, ours=["vector_ann"])


def search(db: Connection) -> str:
    data = open_dataset("text-384")
    load(db, "items", data.base)
    truth, results = data.exact(QUERIES, K), {}

    def figures(condition: str, queries: int) -> list[Figure]:
        statement = f"SELECT id FROM items WHERE {condition} ORDER BY v <=> $1 LIMIT {K}"
        rate, found = run_prepared(db, statement, data.queries[:queries])
        return [Figure("recall", recall(found, truth[:queries])), Figure("queries a second", rate)]

    results["exact"] = figures("true", QUERIES // 10)
    for (bits, tables), probe_counts in PROBES_BY_SHAPE.items():
        keys = f"lsh_keys(v, {bits}, {tables})"
        seconds, _ = timed(partial(db.execute, f"CREATE INDEX keys ON items USING gin ({keys})"))
        db.execute("ANALYZE items")
        size = int(value(db, "SELECT pg_relation_size('keys')"))
        for probes in probe_counts:
            results[f"{bits}, {tables}, {probes}"] = [
                *figures(f"{keys} && lsh_probes($1, {bits}, {tables}, {probes})", QUERIES),
                Figure("index, MB", size / 2**20),
                Figure("build, seconds", seconds),
            ]
        db.execute("DROP INDEX keys")
    return table(results, ours=())


def functions(db: Connection) -> str:
    """Microseconds a call. OFFSET 0 keeps the inputs from being folded or made again."""
    sizes = {"small": (3, 100, 16), "middle": (384, 10_000, 128), "large": (16_000, 10**6, 4096)}
    calls = (
        "lsh_keys(v, 12, 16)",
        "lsh_probes(v, 12, 16, 256)",
        "lsh_probability(s, 12, 16)",
        "lsh_parameters(s)",
        "shingles(t, 5)",
        "shingles(t, 3, 'words')",
        "minhash(e, 128)",
        "jaccard_similarity(e, e)",
        "minhash_similarity(m, m)",
        "minhash_keys(m, 16)",
    )
    results: dict[str, list[Figure]] = {}
    for name, (dimensions, characters, hashes) in sizes.items():
        text = "".join(random.Random(1).choices("abcdefghijklmnopqrstuvwxyz     ", k=characters))
        inputs = f"""
            SELECT (SELECT array_agg(sin(at)) FROM generate_series(1, {dimensions}) at)::vector v,
                0.8::float8 s, t, shingles(t, 5) e, minhash(ARRAY['a'], {hashes}) m
            FROM (SELECT '{text}' t) source OFFSET 0"""
        for call in calls:
            rounds = min(20_000, 4 * 10**6 // characters) if re.search(r"\([te],", call) else 5000
            statement = f"""
                EXPLAIN (ANALYZE, TIMING off, FORMAT json)
                SELECT count({call})
                FROM (SELECT *, generate_series(1, {rounds}) FROM ({inputs}) i) r"""
            best = min(db.execute(statement).fetchall()[0][0][0]["Execution Time"] for _ in "ab")
            results.setdefault(name, []).append(Figure(f"`{call}`", 1000 * best / rounds))
    return table(results, ours=())


def main() -> None:
    parts = {part.__name__: part for part in (functions, search, duplicates)}
    parser = argparse.ArgumentParser("python -m bench.hashing", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    chosen = parser.parse_args().parts
    with Cluster(SETTINGS) as cluster, cluster.connect() as db:
        db.execute("CREATE EXTENSION vector_ann")
        for name in chosen:
            print(f"\n## {name}\n\n{parts[name](db)}", flush=True)


if __name__ == "__main__":
    main()
