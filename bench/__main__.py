"""Measures vector_ann beside pgvector and Faiss, on a throwaway cluster of $PG_CONFIG."""

import argparse
import sys
from collections.abc import Iterator

from bench.client import value
from bench.datasets import Dataset, open_dataset, set_argument
from bench.engines import OURS, PEERS, engine
from bench.measure import Trial
from bench.report import Figure, number, table
from bench.sources import SOURCES
from bench.turns import side_by_side
from scripts.cluster import Cluster, connect
from scripts.installation import Installation

PARTS = ("search", "join", "filters", "writes")
QUICK = "text-384:30000"
SCHEMA = "vector_ann_bench"


def peer_argument(text: str) -> tuple[str, str]:
    name, _, dsn = text.partition("=")
    if name not in PEERS or not dsn:
        raise argparse.ArgumentTypeError(f"expected NAME=DSN, with one of {', '.join(PEERS)}")
    return name, dsn


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    add = parser.add_argument
    add("sets", nargs="*", type=set_argument, default=[set_argument(QUICK)], metavar="SET[:ROWS]",
        help=f"{', '.join(SOURCES)}, or your own in $ANN_DATA (default {QUICK})")  # fmt: skip
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--indexes", nargs="+", choices=OURS, default=OURS)
    add("--peer", action="append", type=peer_argument, default=[], metavar="NAME=DSN",
        help=f"a database that has this peer, one of {', '.join(PEERS)}; "
        f"the schema {SCHEMA}_NAME is made there and dropped")  # fmt: skip
    add("--no-pgvector", action="store_true", help="leave out the installation's pgvector")
    add("--plot", action="store_true", help="redraw each set's searches in docs/plots")
    add("--threads", type=int, default=2, help="for builds, joins and Faiss (default 2)")
    return parser.parse_args()


def measure(
    name: str, dsn: str, data: Dataset, options: argparse.Namespace
) -> Iterator[Figure | None]:
    schema = f'"{SCHEMA}_{name}"'
    with connect(dsn) as db:
        db.execute(f"CREATE SCHEMA {schema}")
        try:
            path = value(db, "SHOW search_path")
            db.execute(f"SET search_path = {schema}, {path}; SET maintenance_work_mem = '4GB'")
            for workers in ("max_parallel_maintenance_workers", "max_parallel_workers_per_gather"):
                db.execute(f"SET {workers} = {options.threads - 1}")
            trial = Trial(db, data, engine(name, data, options.threads), name in OURS)
            yield from trial.run(options.parts)
        finally:
            db.execute(f"DROP SCHEMA {schema} CASCADE")


def compare(data: Dataset, options: argparse.Namespace) -> str:
    # PostgreSQL keeps a scanned table only if it takes under a quarter of the buffers.
    everything_cached = f"{512 + 8 * data.base.nbytes // 2**20}MB"
    with Cluster({"shared_buffers": everything_cached, "max_wal_size": "16GB"}) as cluster:
        ours = cluster.create_database("ours", "vector_ann")
        dsns = dict.fromkeys(options.indexes, ours) | dict(options.peer)
        if "pgvector" not in dsns and Installation().has_pgvector and not options.no_pgvector:
            dsns["pgvector"] = cluster.create_database("pgvector", "vector")
        runs = {name: measure(name, dsn, data, options) for name, dsn in dsns.items()}
        if "join" in options.parts:
            from bench.faiss_join import faiss_join

            runs["Faiss"] = faiss_join(data, options.threads)
        results: dict[str, list[Figure]] = {name: [] for name in runs}
        for name, figure in side_by_side(runs):
            print(f"  {name}: {figure.name}: {number(figure.value)}", file=sys.stderr)
            results[name].append(figure)
        versions = "; ".join(describe(dsn) for dsn in dict.fromkeys(dsns.values()))
        with connect(ours) as db:
            simd = value(db, "SELECT vector_ann_simd()")
    if options.plot:
        from bench.plots import recall_against_speed

        curves = {name: f.curve for name, figures in results.items() for f in figures if f.curve}
        recall_against_speed(data.name, curves)
    missing = "" if "pgvector" in dsns else " pgvector was not measured."
    return (
        f"\n## {data.name}: {len(data.base):,} rows, {data.metric}\n\n{table(results, OURS)}\n\n"
        f"In brackets: times better than the best peer. {options.threads} threads, {simd}.\n"
        f"{versions}.{missing}"
    )


def describe(dsn: str) -> str:
    with connect(dsn) as db:
        return value(
            db,
            "SELECT string_agg(extname || ' ' || extversion, ', ') || ' on PostgreSQL ' "
            "|| current_setting('server_version') FROM pg_extension WHERE extname <> 'plpgsql'",
        )


def main() -> None:
    options = arguments()
    for name, rows in options.sets:
        print(compare(open_dataset(name).first(rows), options), flush=True)


if __name__ == "__main__":
    main()
