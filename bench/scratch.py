"""A throwaway database for the benchmarks that measure vector_ann against itself."""

import argparse
import contextlib
from collections.abc import Iterable, Iterator, Sequence

from bench.client import load
from bench.datasets import Dataset, open_dataset, set_argument
from scripts.cluster import Cluster, Connection


def chosen_set(description: str | None, default: str) -> Dataset:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("set", nargs="?", type=set_argument, default=default, metavar="SET[:ROWS]")
    name, rows = parser.parse_args().set
    return open_dataset(name).first(rows)


@contextlib.contextmanager
def database_with(data: Dataset) -> Iterator[Connection]:
    """Its table `items` holds the set, and has no index."""
    settings = {
        "shared_buffers": f"{1024 + 5 * data.base.nbytes // 2**20}MB",
        "maintenance_work_mem": "4GB",
        "max_wal_size": "16GB",
        "fsync": "off",
    }
    with Cluster(settings) as cluster, cluster.connect() as db:
        db.execute("CREATE EXTENSION vector_ann")
        load(db, "items", data.base)
        yield db


def print_table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (heads, ["---"] * len(heads)):
        print(f"| {' | '.join(row)} |")
    for cells in rows:
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
