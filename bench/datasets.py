"""Benchmark sets on disk: a folder each, with base.npy, queries.npy and metric."""

import argparse
import os
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bench.sources import SOURCES, Array, unit

QUERIES, LEAST_ROWS, MOST_ROWS = 10_000, 1000, 1_000_000
TAGS = 1000  # a row's tag is its id modulo this, so `tag < 10` keeps a random 1%


def data_folder() -> Path:
    return Path(os.environ.get("ANN_DATA") or Path.home() / ".cache/vector_ann/data")


@dataclass(frozen=True)
class Dataset:
    name: str
    metric: str
    base: Array
    queries: Array  # none of them is in base

    @property
    def operator(self) -> str:
        return {"l2": "<->", "cosine": "<=>", "ip": "<#>"}[self.metric]

    def first(self, rows: int | None) -> "Dataset":
        return replace(self, base=self.base[:rows])

    def tagged(self, tags: range) -> Array:
        """The ids of the rows with these tags."""
        return np.flatnonzero(np.isin(np.arange(len(self.base)) % TAGS, tags))

    def scaled(self, vectors: Array) -> Array:
        """Unit vectors for cosine, so that Euclidean distance gives the same order."""
        return unit(vectors) if self.metric == "cosine" else np.ascontiguousarray(vectors)

    def exact(self, queries: int, k: int, tags: range = range(TAGS)) -> Array:
        """The ids of the k nearest rows to each of the first queries, by brute force."""
        ids = self.tagged(tags)
        base = self.scaled(self.base[ids])
        offset = 0 if self.metric == "ip" else 0.5 * np.einsum("ij,ij->i", base, base)
        batches = np.array_split(self.scaled(self.queries[:queries]), 25)
        nearest = [
            np.argpartition(offset - batch @ base.T, k - 1)[:, :k].copy() for batch in batches
        ]
        return np.asarray(ids[np.concatenate(nearest)])


def set_argument(text: str) -> tuple[str, int | None]:
    name, _, rows = text.partition(":")
    if name not in SOURCES and not (data_folder() / name / "metric").exists():
        raise argparse.ArgumentTypeError(f"{name} is none of {', '.join(SOURCES)}")
    if rows and not (rows.isdigit() and int(rows) >= LEAST_ROWS):
        raise argparse.ArgumentTypeError(f"the rows must be a number, {LEAST_ROWS} or more")
    return name, int(rows) if rows else None


def open_dataset(name: str) -> Dataset:
    """Makes the set on first use."""
    folder = data_folder() / name
    if not (folder / "metric").exists():
        print(f"Making {name} in {folder}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as work:
            for made, metric, vectors in SOURCES[name](Path(work)):
                _write(folder.with_name(made), metric, vectors)
    base, queries = (np.load(folder / f"{part}.npy", mmap_mode="r") for part in ("base", "queries"))
    return Dataset(name, (folder / "metric").read_text().strip(), base, queries)


def _write(folder: Path, metric: str, vectors: Array) -> None:
    """Drops zero and repeated rows, shuffles with a fixed seed, splits and saves."""
    distinct = {hash(row.tobytes()): at for at, row in enumerate(vectors) if row.any()}
    order = np.random.default_rng(2019).permutation(sorted(distinct.values()))
    vectors = vectors[order[: QUERIES + MOST_ROWS]].astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    np.save(folder / "queries.npy", vectors[:QUERIES])
    np.save(folder / "base.npy", vectors[QUERIES:])
    (folder / "metric").write_text(metric)  # last: it marks the set as complete
