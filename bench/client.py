"""A plain client that treats every engine alike: binary COPY and timed statements."""

import struct
import time
import uuid
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from bench.datasets import TAGS
from bench.sources import Array
from scripts.cluster import Connection

T = TypeVar("T")
# A round of a few milliseconds depends on which cores the client and the server happen to have.
STEADY_SECONDS = 0.4
TID_TYPE = 27


def wire(vector: Array) -> bytes:
    """A vector in PostgreSQL's binary format."""
    return struct.pack(">hh", len(vector), 0) + vector.astype(">f4").tobytes()


def tid_array(places: Sequence[str]) -> bytes:
    """Row pointers such as `(0,1)`, as an array in PostgreSQL's binary format."""
    rows = (struct.pack(">iIH", 6, *map(int, place.strip("()").split(","))) for place in places)
    return struct.pack(">5i", 1, 0, TID_TYPE, len(places), 1) + b"".join(rows)


def load(db: Connection, table: str, vectors: Array) -> None:
    """Makes a table of rows (id, tag, v), in place of any of that name."""
    db.execute(f"DROP TABLE IF EXISTS {table}")
    columns = f"id int, tag int, v vector({vectors.shape[1]})"
    db.execute(f"CREATE TABLE {table} ({columns}) WITH (autovacuum_enabled = off)")
    with db.cursor().copy(f"COPY {table} FROM STDIN (FORMAT binary)") as copy:
        copy.set_types(["int4", "int4", "bytea"])
        for at, vector in enumerate(np.asarray(vectors)):
            copy.write_row((at, at % TAGS, wire(vector)))
    db.execute(f"VACUUM ANALYZE {table}")


def timed(run: Callable[[], T], rounds: int = 1) -> tuple[float, T]:
    """The least seconds of some rounds, and the last result. Several go on for `STEADY_SECONDS`."""
    times: list[float] = []
    while len(times) < rounds or rounds > 1 and sum(times) < STEADY_SECONDS:
        start = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
    return min(times), result


def run_prepared(
    db: Connection,
    statement: str,
    vectors: Array | Sequence[bytes],
    *others: Sequence[bytes],
    rounds: int = 2,
) -> tuple[float, list[list[int]]]:
    """Runs the statement on libpq, with each vector as $1 and any `others` after it.

    Returns the runs a second, and the ids.
    """
    pq, name = db.pgconn, uuid.uuid4().hex.encode()
    firsts = [vector if isinstance(vector, bytes) else wire(vector) for vector in vectors]
    parameters, binary = list(zip(firsts, *others, strict=True)), [1] * (1 + len(others))
    prepared = pq.prepare(name, statement.encode())
    seconds, results = timed(
        lambda: [pq.exec_prepared(name, p, binary) for p in parameters], rounds
    )
    for result in (prepared, *results):
        if result.error_message:
            raise RuntimeError(f"{statement}\n{result.error_message.decode()}")
    ids = [[int(r.get_value(row, 0) or b"") for row in range(r.ntuples)] for r in results]
    return len(vectors) / seconds, ids


def value(db: Connection, query: str, parameters: Sequence[object] | None = None) -> str:
    """The query's one value, as text."""
    [(only,)] = db.execute(query, parameters)
    return str(only)
