"""Times knn_graph beside Faiss and pynndescent, whose times include their indexes as ours does."""

from functools import partial

import faiss
import numpy as np
from pynndescent import NNDescent

from bench.client import timed
from bench.curves import Point, recall, speed_at, sweep
from bench.engines import list_count, probe_steps
from bench.faiss_join import RERANK_FACTORS, TRAINING_ROWS
from bench.scratch import chosen_set, database_with, print_table
from bench.sources import Array

K, RECALL, CHECKED = 10, 0.95, 1000
# Faiss's searches are timed on this many rows and scaled up.
TIMED = 20_000

# pynndescent has no setting for its recall but the number of neighbours that it keeps.
KEPT_NEIGHBOURS = (20, 30, 45, 70)


def descent_seconds(base: Array, truth: Array) -> float | None:
    def point(rows: Array, kept: int) -> Point:
        seconds, index = timed(lambda: NNDescent(rows, n_neighbors=kept, random_state=0, n_jobs=-1))
        return Point(recall(index.neighbor_graph[0][:CHECKED, 1 : K + 1], truth), 1 / seconds)

    point(np.array(base[:5000]), K + 1)  # compiles it
    speed = speed_at(sweep(KEPT_NEIGHBOURS, partial(point, np.array(base)), RECALL), RECALL)
    return speed and 1 / speed


def main() -> None:
    data = chosen_set(__doc__, "sift-128")
    base = data.scaled(data.base)
    truth = faiss.knn(base[:CHECKED], base, K + 1)[1][:, 1:]
    with database_with(data) as db:
        graph = f"""SELECT array_agg(target_id)
                    FROM knn_graph('SELECT id, v FROM items', {K}, '{data.metric}', {RECALL})
                    WHERE query_id < {CHECKED} GROUP BY query_id ORDER BY query_id"""
        ours, found = timed(lambda: [row[0] for row in db.execute(graph)])

    dimensions = base.shape[1]
    index = faiss.index_factory(dimensions, f"IVF{list_count(data)},PQ{dimensions // 2}x4fs,RFlat")
    build, _ = timed(lambda: (index.train(base[:TRAINING_ROWS]), index.add(base)))

    def point(factor: int, probes: int) -> Point:
        lists = faiss.SearchParametersIVF(nprobe=probes)
        params = faiss.IndexRefineSearchParameters(k_factor=factor, base_index_params=lists)
        seconds, (_, ids) = timed(lambda: index.search(base[:TIMED], K + 1, params=params))
        return Point(recall(np.asarray(ids)[:CHECKED, 1:], truth), TIMED / seconds)

    curves = (sweep(probe_steps(data), partial(point, f), RECALL) for f in RERANK_FACTORS)
    speed = max(filter(None, (speed_at(curve, RECALL) for curve in curves)))
    rows: list[list[object]] = [
        ["knn_graph", f"{ours:.1f}", f"{recall(found, truth):.3f}"],
        [f"Faiss, {build:.0f} s of it building", f"{build + len(base) / speed:.1f}", RECALL],
    ]
    descent = descent_seconds(base, truth)
    rows.append(["pynndescent", f"{descent:.1f}" if descent else "not reached", RECALL])
    print_table(["", "seconds", "recall"], rows)


if __name__ == "__main__":
    main()
