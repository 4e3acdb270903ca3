"""Saves a table and its indexes as this build stores them, for later builds to open.

    python -m scripts.formats ARCHIVE

The archive holds `schema.sql`, the rows as text in `rows.tsv`, and the file of each relation.
"""

import io
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from scripts.cluster import Cluster, Connection

DIMENSIONS, BUILT, ADDED = 16, 2200, 60
TABLE = f"""CREATE TABLE stored (
    id int, vector vector({DIMENSIONS}), halfvec halfvec({DIMENSIONS}), sparsevec sparsevec(1000),
    bit bit(64), long_vector vector, long_halfvec halfvec, long_sparsevec sparsevec
) WITH (autovacuum_enabled = off)"""
# To keep the archive small, a graph has few edges and little more than the rows that it needs.
GRAPH = "WITH (m = 4) WHERE id % 2 = 0"
WIDE = "((array_fill(id, '{9000}')::vector(9000)) vector_l2_ops) WHERE id IN (1, 2, 4)"
INDEXES = {
    "hnsw_l2": f"hnsw (vector vector_l2_ops) {GRAPH}",
    "hnsw_l1": f"hnsw (vector vector_l1_ops) {GRAPH}",
    "hnsw_half_ip": f"hnsw (halfvec halfvec_ip_ops) {GRAPH}",
    "hnsw_postings": "hnsw (sparsevec sparsevec_cosine_ops)",
    "hnsw_sparse_graph": f"hnsw ((halfvec::sparsevec) sparsevec_l2_ops) {GRAPH}",
    "hnsw_jaccard": f"hnsw (bit bit_jaccard_ops) {GRAPH}",
    "hnsw_wide": f"hnsw {WIDE}",
    "ivfflat_hamming": "ivfflat (bit bit_hamming_ops) WHERE id % 2 = 0",
    "ivfpq_l2": "ivfpq (vector vector_l2_ops) WITH (lists = 8, rotation = fixed)",
    "ivfpq_half_cosine": "ivfpq (halfvec halfvec_cosine_ops) WITH (lists = 8)",
    "ivfpq_learned": "ivfpq (halfvec halfvec_ip_ops) WITH (lists = 8, rotation = learned)",
    "ivfpq_small": "ivfpq (halfvec halfvec_l2_ops) WITH (refine = off, rotation = fixed)",
    "ivfpq_untrained": f"ivfpq {WIDE}",
}
# What each index is there for, by its name in vector_ann_info.
EXPECTED = (
    *((name, "nodes when calibrated") for name in INDEXES if INDEXES[name].endswith("% 2 = 0")),
    ("hnsw_postings", "segments"),
    ("hnsw_postings", "tail rows"),
    ("hnsw_postings", "dead rows"),
    ("ivfpq_l2", "unpacked rows"),
    ("ivfpq_l2", "null rows"),
    ("ivfpq_l2", "remote rows"),
    ("ivfpq_half_cosine", "zero rows"),
    ("ivfpq_learned", "learned axes"),
    ("ivfpq_small", "refined rows"),
)


def rows() -> Iterator[tuple[object, ...]]:
    rng = np.random.default_rng(1)
    centres = rng.integers(-20, 20, (12, DIMENSIONS))
    for at in range(BUILT + ADDED):
        dense = (centres[at % 11] + rng.integers(-6, 7, DIMENSIONS)) / 4
        odd_ones = {10: centres[11], 20: 0 * dense}  # copies, and zeros
        dense = odd_ones.get(at % 200, dense)
        large = ((60 * n + at % 22 + 1, x) for n, x in enumerate(dense) if abs(x) > 3)
        entries = ",".join(f"{index}:{x}" for index, x in large)
        bits = "".join(str(int(x > step)) for x in dense for step in (-3, -1, 1, 3))
        values = [str(dense.tolist()), str(dense.tolist()), f"{{{entries}}}/1000", bits]
        if at == 40:  # too far out for a code
            values[0] = str((1e36 * dense).tolist())
        # PostgreSQL gives a value of over 126 bytes a longer header.
        long = [str(rng.normal(size=70).astype(np.float32).tolist())] * 2
        long.append(f"{{{','.join(f'{n**6}:{n / 7}' for n in range(1, 30))}}}/1000000000")
        yield at, *(values if at % 200 != 30 else [None] * 4), *(long if at < 5 else [None] * 3)


def insert(db: Connection, some: list[tuple[object, ...]]) -> None:
    with db.cursor().copy("COPY stored FROM STDIN") as copy:
        for row in some:
            copy.write_row(row)


def stored_files(db: Connection) -> dict[str, str]:
    """The path of the table and of each index, in the data folder."""
    query = """SELECT relname::text, pg_relation_filepath(oid) FROM pg_class
               WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'i') ORDER BY 1"""
    return {name: path for name, path in db.execute(query)}


def write(archive: Path) -> None:
    indexes = "".join(f"CREATE INDEX {n} ON stored USING {how};\n" for n, how in INDEXES.items())
    with Cluster() as cluster:
        with cluster.connect() as db:
            # Unlogged pages hold no position in this cluster's WAL, so any other can take them.
            db.execute(f"CREATE EXTENSION vector_ann; {TABLE.replace('TABLE', 'UNLOGGED TABLE')}")
            everyone = list(rows())
            insert(db, everyone[:BUILT])
            db.execute(indexes)
            db.execute("DELETE FROM stored WHERE id % 50 = 6")
            db.execute("VACUUM (INDEX_CLEANUP on) stored")
            often_asked = "SELECT halfvec FROM stored WHERE id < 5"
            db.execute("SELECT vector_ann_refine('ivfpq_small', %s)", [often_asked])
            insert(db, everyone[BUILT:])
            db.execute("DELETE FROM stored WHERE id % 100 = 8")
            # The indexes keep their new and their dead entries, and every cluster sees the rows.
            db.execute("VACUUM (FREEZE, INDEX_CLEANUP off) stored")
            for index, fact in EXPECTED:
                facts: dict[str, object] = dict(
                    db.execute("SELECT * FROM vector_ann_info(%s)", [index]).fetchall()
                )
                if facts.get(fact, "0") == "0":
                    raise RuntimeError(f"{index} no longer has any {fact}")
            paths = stored_files(db)
            with db.cursor().copy("COPY (TABLE stored ORDER BY id) TO STDOUT") as copy:
                text = b"".join(copy)
        cluster.stop()
        files = {name: (cluster.data / path).read_bytes() for name, path in paths.items()}
    files |= {"schema.sql": f"{TABLE};\n{indexes}".encode(), "rows.tsv": text}
    archive.parent.mkdir(exist_ok=True)
    with tarfile.open(archive, "w:xz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    write(Path(sys.argv[1]))
