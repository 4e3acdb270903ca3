"""Measures ivfpq's forms: its rotations, product codes alone, and finer codes for a few rows."""

import argparse
from collections.abc import Iterator
from functools import partial

import numpy as np

from bench.client import load, run_prepared, timed, value
from bench.curves import Point, recall, speed_at, sweep
from bench.datasets import Dataset, open_dataset
from bench.engines import list_count
from bench.scratch import database_with, print_table
from bench.sources import Array
from scripts.cluster import Connection

Rows = Iterator[list[object]]

K, QUERIES, RECALL = 10, 500, 0.95
PAST_QUERIES, TOPICS, SHARE = 20_000, 200, 0.1
JOIN_QUERIES, JOIN_K = 5000, 5
RANKED_QUERIES, FAISS_TRAINING_ROWS, FAISS_ROUNDS = 200, 10_000, 12


def build(db: Connection, data: Dataset, options: str = "") -> float:
    db.execute("DROP INDEX IF EXISTS i")
    index = f"ivfpq (v vector_{data.metric}_ops) {options and f'WITH ({options})'}"
    return timed(partial(db.execute, f"CREATE INDEX i ON items USING {index}"))[0]


def fact(db: Connection, name: str) -> int:
    return int(value(db, "SELECT value FROM vector_ann_info('i') WHERE name = %s", [name]))


def megabytes(db: Connection) -> str:
    return f"{fact(db, 'bytes') / 2**20:.1f}"


def search(db: Connection, data: Dataset, queries: Array, truth: Array, target: float) -> Point:
    db.execute(f"SET vector_ann.target_recall = {target}")
    statement = f"SELECT id FROM items ORDER BY v {data.operator} $1::vector LIMIT {K}"
    speed, found = run_prepared(db, statement, queries)
    db.execute("RESET vector_ann.target_recall")
    return Point(recall(found, truth), speed)


def join(
    db: Connection, data: Dataset, queries: int, k: int, controls: str = ""
) -> tuple[float, list[list[int]]]:
    sides = f"'SELECT id, v FROM queries WHERE id < {queries}', 'SELECT id, v FROM items'"
    statement = f"""
        SELECT array_agg(target_id) FROM knn_join({sides}, {k}, '{data.metric}' {controls})
        GROUP BY query_id ORDER BY query_id"""
    return timed(lambda: [ids for (ids,) in db.execute(statement)], 1 if controls else 2)


def forms(db: Connection, data: Dataset) -> Rows:
    """Each form with nothing else set."""
    yield ["index", "build, s", "MB", "learned axes", "searches/s", "recall", "join, s", "recall"]
    truth, join_truth = data.exact(QUERIES, K), data.exact(QUERIES, JOIN_K)
    exact = search(db, data, data.queries[:5], truth[:5], 1)
    yield ["none", "", "", "", f"{exact.speed:.0f}", f"{exact.recall:.3f}", "", ""]
    for refine in ("on", "off"):
        for rotation in ("fixed", "auto", "learned"):
            options = f"refine = {refine}, rotation = {rotation}"
            built = [f"{build(db, data, options):.2f}", megabytes(db), fact(db, "learned axes")]
            point = search(db, data, data.queries[:QUERIES], truth, RECALL)
            seconds, found = join(db, data, JOIN_QUERIES, JOIN_K)
            joined = [f"{seconds:.3f}", f"{recall(found[:QUERIES], join_truth):.3f}"]
            yield [options, *built, f"{point.speed:.0f}", f"{point.recall:.3f}", *joined]


def rotations(db: Connection, data: Dataset) -> Rows:
    """How many of the ten nearest are among the first 10 and 40 by product codes, in all lists."""
    import faiss

    yield ["rotation", "code bytes", "coordinates", "in the first 10", "in the first 40"]
    truth, everyone = data.exact(RANKED_QUERIES, K), len(data.base) // K
    for rotation in ("fixed", "learned"):
        build(db, data, f"rotation = {rotation}")
        controls = [f", alpha => {everyone}, pvf => {times}" for times in (1, 4)]
        found = [join(db, data, RANKED_QUERIES, K, each)[1] for each in controls]
        sizes = [fact(db, "code bytes"), fact(db, "learned axes") or "all"]
        yield [rotation, *sizes, *(f"{recall(ids, truth):.3f}" for ids in found)]

    base, dimensions = data.scaled(data.base), data.base.shape[1]
    parts = 2 * fact(db, "code bytes")
    opq = faiss.OPQMatrix(dimensions, parts, 4 * parts)
    trainee = faiss.ProductQuantizer(4 * parts, parts, 4)
    opq.pq, opq.niter, opq.max_train_points = trainee, FAISS_ROUNDS, FAISS_TRAINING_ROWS
    trainee.cp.max_points_per_centroid = FAISS_TRAINING_ROWS
    lists = faiss.index_factory(4 * parts, f"IVF{list_count(data)},PQ{parts}x4fsr")
    index = faiss.IndexPreTransform(opq, lists)
    index.train(base[: 40 * list_count(data)])
    index.add(base)
    lists.nprobe = list_count(data)
    ids = index.search(data.scaled(data.queries[:RANKED_QUERIES]), 4 * K)[1]
    shares = [f"{recall(ids[:, :count], truth):.3f}" for count in (K, 4 * K)]
    yield ["Faiss's OPQ", parts // 2, 4 * parts, *shares]


def zipf_traffic(data: Dataset) -> dict[str, tuple[Array, Array]]:
    """The numbers of past and of later queries, drawn independently with probability 1 / rank.

    "repeats" ranks the queries themselves. "topics" ranks their clusters, and no later query has
    been seen before.
    """
    rng, pool = np.random.default_rng(8), data.scaled(data.queries)

    def draw(count: int, weights: Array) -> Array:
        return rng.choice(len(pool), count, p=weights / weights.sum())

    centres = pool[:TOPICS]
    topics = np.argmax(pool @ centres.T - 0.5 * (centres**2).sum(axis=1), axis=1)
    by_query, by_topic = (
        1 / np.arange(1, len(pool) + 1),
        1 / (topics + 1) / np.bincount(topics)[topics],
    )
    is_later = np.arange(len(pool)) % 4 == 0
    return {
        "repeats": (draw(PAST_QUERIES, by_query), draw(QUERIES, by_query)),
        "topics": (draw(PAST_QUERIES, by_topic * ~is_later), draw(QUERIES, by_topic * is_later)),
    }


def skew(db: Connection, data: Dataset) -> Rows:
    """Searches a second at the recall, under Zipf-distributed queries."""
    yield ["index", "traffic", "MB", "refining, s", "searches/s", "of the full index", "rows read"]
    traffic = zipf_traffic(data)
    full: dict[str, float] = {}
    later = {name: data.queries[numbers] for name, (_, numbers) in traffic.items()}
    truth = {
        name: Dataset(data.name, data.metric, data.base, queries).exact(QUERIES, K)
        for name, queries in later.items()
    }

    def figures(name: str) -> list[str]:
        point = partial(search, db, data, later[name], truth[name])
        speed = speed_at(sweep((0.92, 0.95, 0.97, 0.99), point, RECALL), RECALL) or 0
        full.setdefault(name, speed)
        order = f"ORDER BY v {data.operator} %s::vector LIMIT {K}"
        plan = f"EXPLAIN (ANALYZE, FORMAT json) SELECT id FROM items {order}"
        plans = [
            db.execute(plan, [str(query.tolist())]).fetchall()[0][0][0]
            for query in later[name][:200]
        ]
        read = np.mean([each["Plan"]["Plans"][0]["Rows Checked"] for each in plans])
        return [f"{speed:.0f}", f"{speed / full[name]:.0%}", f"{read:.1f}"]

    build(db, data)
    for name in traffic:
        yield ["default", name, megabytes(db), "", *figures(name)]
    past = "SELECT v FROM unnest(ARRAY{}) id JOIN queries USING (id)"
    for options in ("refine = off", f"refine = off, code_bytes = {fact(db, 'code bytes')}"):
        build(db, data, options)
        for name in traffic:
            yield [options, name, megabytes(db), "", *figures(name)]
        for name, (numbers, _) in traffic.items():
            arguments = [past.format(numbers.tolist()), SHARE]
            refine = partial(db.execute, "SELECT vector_ann_refine('i', %s, %s)", arguments)
            seconds = f"{timed(refine)[0]:.2f}"
            yield ["and a tenth refined", name, megabytes(db), seconds, *figures(name)]


def upkeep(db: Connection, data: Dataset) -> Rows:
    """Seconds for vector_ann_refine on more and more distinct queries, and then for VACUUM."""
    yield ["statement", "seconds", "rows with finer codes"]
    build(db, data, "refine = off")
    statements = [
        f"SELECT vector_ann_refine('i', 'SELECT v FROM queries LIMIT {count}')"
        for count in (1, 100, 10_000)
    ]
    for statement in (*statements, "DELETE FROM items WHERE id % 2 = 0", "VACUUM items"):
        seconds, _ = timed(partial(db.execute, statement))
        yield [f"`{statement}`", f"{seconds:.2f}", fact(db, "refined rows")]


def main() -> None:
    parts = {part.__name__: part for part in (forms, rotations, skew, upkeep)}
    parser = argparse.ArgumentParser("python -m bench.codes", description=__doc__)
    parser.add_argument("sets", nargs="*", default=["text-384"], metavar="SET")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    for data in map(open_dataset, arguments.sets):
        with database_with(data) as db:
            load(db, "queries", data.queries)
            for name in (name for name in parts if name in arguments.parts):
                print(f"\n## {data.name}: {name}\n")
                rows = parts[name](db, data)
                print_table(list(map(str, next(rows))), rows)


if __name__ == "__main__":
    main()
