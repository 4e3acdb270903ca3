"""How each engine builds its index and trades speed for recall."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench.datasets import Dataset

OURS = ("hnsw", "ivfpq")
PEERS = ("pgvector", "pgvector-ivfflat", "vectorchord")

EF_SEARCH = (10, 15, 20, 30, 45, 70, 100, 150, 220, 330, 500, 750, 1000)
PROBES = (2, 3, 5, 8, 12, 18, 27, 40, 60, 90, 140, 210, 320, 500)


@dataclass(frozen=True)
class Engine:
    index: str  # follows CREATE INDEX ON table
    knob: str
    steps: Sequence[float]
    setup: str = ""
    # The peers need settings to fill a LIMIT under a filter. vector_ann gets none.
    filter_knob: str = ""
    filter_value: str = ""


def list_count(data: Dataset) -> int:
    """For the peers, which have no default."""
    return int(2 * len(data.base) ** 0.5)


def probe_steps(data: Dataset) -> list[int]:
    return [probes for probes in PROBES if probes < list_count(data)]


def engine(name: str, data: Dataset, threads: int) -> Engine:
    column, lists, probes = f"(v vector_{data.metric}_ops)", list_count(data), probe_steps(data)
    vchordrq_options = (
        f"residual_quantization = true\n[build.internal]\nlists = [{lists}]\n"
        f"spherical_centroids = {str(data.metric == 'cosine').lower()}\nbuild_threads = {threads}"
    )
    return {
        "hnsw": Engine(f"USING hnsw {column}", "hnsw.ef_search", EF_SEARCH),
        "ivfpq": Engine(f"USING ivfpq {column}", "ivfpq.probes", probes),
        "pgvector": Engine(
            f"USING hnsw {column}",
            "hnsw.ef_search",
            EF_SEARCH,
            filter_knob="hnsw.iterative_scan",
            filter_value="relaxed_order",
        ),
        "pgvector-ivfflat": Engine(
            f"USING ivfflat {column} WITH (lists = {lists // 2})",
            "ivfflat.probes",
            probes,
            filter_knob="ivfflat.iterative_scan",
            filter_value="relaxed_order",
        ),
        "vectorchord": Engine(
            f"USING vchordrq {column} WITH (options = $${vchordrq_options}$$)",
            "vchordrq.probes",
            probes,
            setup="SET vchordrq.io_search = read_buffer; SET vchordrq.io_rerank = read_buffer",
            filter_knob="vchordrq.prefilter",
            filter_value="on",
        ),
    }[name]
