"""The join by Faiss: in memory, with its index built, and the filter as a bitmap."""

from collections.abc import Iterator
from functools import partial

import faiss
import numpy as np

from bench.client import timed
from bench.curves import Point, recall, speed_at, sweep
from bench.datasets import Dataset
from bench.engines import list_count, probe_steps
from bench.measure import (
    ALL,
    CHECKED_QUERIES,
    JOIN_K,
    JOIN_QUERIES,
    JOIN_RECALL,
    join_cases,
    join_figure,
)
from bench.report import Figure

TRAINING_ROWS = 100_000
RERANK_FACTORS = (4, 10, 30)


def faiss_join(data: Dataset, threads: int) -> Iterator[Figure]:
    faiss.omp_set_num_threads(threads)
    base, queries = data.scaled(data.base), data.scaled(data.queries[:JOIN_QUERIES])
    metric = faiss.METRIC_INNER_PRODUCT if data.metric == "ip" else faiss.METRIC_L2
    dimensions = base.shape[1]
    recipe = f"IVF{list_count(data)},PQ{dimensions // 2}x4fs,RFlat"
    index = faiss.index_factory(dimensions, recipe, metric)
    index.train(base[:TRAINING_ROWS])
    index.add(base)

    def best_speed(tags: range) -> float | None:
        truth = data.exact(CHECKED_QUERIES, JOIN_K, tags)
        bits = np.packbits(np.isin(np.arange(len(base)), data.tagged(tags)), bitorder="little")
        selector = None if tags == ALL else faiss.IDSelectorBitmap(bits)

        def point(factor: int, probes: int) -> Point:
            lists = faiss.SearchParametersIVF(nprobe=probes, sel=selector)
            params = faiss.IndexRefineSearchParameters(k_factor=factor, base_index_params=lists)
            seconds, (_, found) = timed(lambda: index.search(queries, JOIN_K, params=params), 2)
            return Point(recall(found[:CHECKED_QUERIES], truth), JOIN_QUERIES / seconds)

        curves = (sweep(probe_steps(data), partial(point, f), JOIN_RECALL) for f in RERANK_FACTORS)
        return max(filter(None, (speed_at(curve, JOIN_RECALL) for curve in curves)), default=None)

    for tags in join_cases(data):
        seconds, _ = timed(partial(faiss.knn, queries, base[data.tagged(tags)], JOIN_K, metric), 2)
        exact = JOIN_QUERIES / seconds
        yield join_figure(data, tags, max(best_speed(tags) or 0, exact))
        yield join_figure(data, tags, exact, exact=True)
