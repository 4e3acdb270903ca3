"""Times each type's operators, casts, aggregates and COPY formats beside pgvector's."""

import argparse
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from bench.client import timed
from bench.report import Figure, table
from examples.wordnet import wordnet
from scripts.cluster import Cluster, Connection

TYPES = ("vector", "halfvec", "sparsevec", "bit")
ARRAYS = ("integer[]", "real[]", "float8[]", "numeric[]")
# Stored with a short header, in the row, and out of line. A sparsevec has ten times the dimensions.
ROWS_BY_VALUES = {12: 20_000, 200: 4_000, 1536: 400}
GLOSSES = 20_000
SETTINGS = {"shared_buffers": "1GB", "max_parallel_workers_per_gather": 0, "autovacuum": "off"}


@dataclass(frozen=True)
class Case:
    name: str
    statement: str
    before: str = ""


def expression(text: str, source: str = "t", name: str = "") -> Case:
    """`q` stands for a constant."""
    computed = re.sub(r"\bq\b", "q()", text)
    return Case(name or text, f"SELECT count({computed}) FROM {source}")


def distance_cases(kind: str) -> Iterator[Case]:
    distances = ("<~>", "<%>") if kind == "bit" else ("<->", "<#>", "<=>", "<+>")
    yield from (expression(f"v {operator} q") for operator in distances)
    yield expression(f"v {distances[0]} (SELECT v FROM t LIMIT 1)", name="distance to a stored row")


def cases(kind: str, dimensions: int) -> Iterator[Case]:
    yield from distance_cases(kind)
    if kind == "bit":
        return
    norm = "vector_norm" if kind == "vector" else "l2_norm"
    yield from map(expression, ("v < q", "v = v", f"{norm}(v)", "l2_normalize(v)"))
    yield Case("ORDER BY v", "SELECT count(*) FROM (SELECT v FROM t ORDER BY v OFFSET 0) sorted")
    yield expression(f"v::{kind}({dimensions})", name="cast to typmod")
    if kind != "sparsevec":
        yield from (expression(f"v {operator} q") for operator in ("+", "-", "*", "||"))
        functions = ("vector_dims(v)", "binary_quantize(v)", "subvector(v, 2, 8)", "v::real[]")
        yield from map(expression, functions)
        yield from (Case(f"{total}(v)", f"SELECT {total}(v) FROM t") for total in ("sum", "avg"))
    if dimensions <= 16_000:
        yield from (expression(f"v::{other}") for other in TYPES[:3] if other != kind)
        yield from (expression(f"v::{kind}", f'"{array}"', f"from {array}") for array in ARRAYS)
    for form in ("text", "binary"):
        file = f"'FOLDER/{form}' (FORMAT {form})"
        yield Case(f"COPY TO, {form}", f"COPY t TO {file}")
        yield Case(f"COPY FROM, {form}", f"COPY copied FROM {file}", "TRUNCATE copied")


def load_random(db: Connection, kind: str, values: int, rows: int) -> int:
    """Returns the dimensions."""
    dimensions = values * {"sparsevec": 10, "bit": 8}.get(kind, 1)
    db.execute("SELECT setseed(0)")
    db.execute(
        f"""CREATE TEMP TABLE source AS SELECT ARRAY(
            SELECT CASE WHEN random() < {0.1 if kind == "sparsevec" else 1}
                THEN (random() + 0.01) * sign(random() - 0.5) ELSE 0 END
            FROM generate_series(1, {dimensions}) WHERE n > 0)::real[] AS a
        FROM generate_series(1, {rows}) n"""
    )
    value = "binary_quantize(a::vector)::varbit" if kind == "bit" else f"a::{kind}"
    db.execute(f"CREATE TABLE t AS SELECT {value} AS v FROM source")
    for array in ARRAYS if kind != "bit" else ():
        few = rows // (10 if array == "numeric[]" else 1) * values // dimensions
        db.execute(f'CREATE TABLE "{array}" (v {array})')
        db.execute(f'ALTER TABLE "{array}" ALTER v SET STORAGE external')
        db.execute(f'INSERT INTO "{array}" SELECT a FROM source LIMIT {few}')
    db.execute("DROP TABLE source")
    return dimensions


def tf_idf(rows: int = GLOSSES) -> tuple[list[str], int]:
    """At least `rows` of WordNet's glosses as sparse vectors, and their dimensions."""
    texts = [" ".join(synset.gloss).lower() for synset in wordnet()]
    glosses = [Counter(re.findall("[a-z]+", text)) for text in texts]
    frequency = Counter(word for gloss in glosses for word in gloss)
    index = {word: number for number, word in enumerate(sorted(frequency), 1)}

    def text(gloss: Counter[str]) -> str:
        weights = {word: n * math.log(len(glosses) / frequency[word]) for word, n in gloss.items()}
        entries = ",".join(f"{index[word]}:{weight}" for word, weight in weights.items())
        return f"{{{entries}}}/{len(index)}"

    return [text(gloss) for gloss in glosses[:: max(len(glosses) // rows, 1)]], len(index)


def seconds(db: Connection, case: Case, folder: Path) -> float:
    if case.before:
        db.execute(case.before)
    statement = case.statement.replace("FOLDER", str(folder))
    return timed(lambda: db.execute(statement))[0]


def compare(
    peers: list[Connection], chosen: Iterable[Case], folder: Path, options: argparse.Namespace
) -> list[Figure]:
    """pgvector's time over ours: each the best of the rounds, which they take in turn."""
    for db in peers:
        [(constant, type_name)] = db.execute("SELECT v::text, pg_typeof(v) FROM t OFFSET 9 LIMIT 1")
        db.execute(f"CREATE FUNCTION q() RETURNS {type_name} RETURN '{constant}'::{type_name}")
        db.execute("CREATE TEMP TABLE copied (LIKE t)")
        db.execute("VACUUM (FREEZE, ANALYZE)")
    figures = []
    for case in chosen:
        if re.search(options.only, case.name):
            times = [[seconds(db, case, folder) for db in peers] for _ in range(options.rounds)]
            ours, theirs = map(min, zip(*times, strict=True))
            figures.append(Figure(case.name, round(theirs / ours, 2)))
    for db in peers:
        db.execute("DROP TABLE copied; DROP SCHEMA bench CASCADE; CREATE SCHEMA bench")
    return figures


def inputs(peers: list[Connection], kind: str) -> Iterator[tuple[str, Iterator[Case]]]:
    """Loads each input in turn, and yields its name and the cases to time on it."""
    for values, rows in ROWS_BY_VALUES.items():
        dimensions, _ = (load_random(db, kind, values, rows) for db in peers)
        yield str(values), cases(kind, dimensions)
    for db in peers:
        load_random(db, kind, 200, 1000)
        for _ in range(7):
            db.execute("INSERT INTO t TABLE t")
    yield "200, 128,000 rows", distance_cases(kind)
    if kind == "sparsevec":
        glosses, dimensions = tf_idf()
        for db in peers:
            db.execute("CREATE TABLE t AS SELECT unnest(%s::text[])::sparsevec AS v", [glosses])
        yield "TF-IDF", cases(kind, dimensions)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.types", description=__doc__)
    parser.add_argument("--types", nargs="+", choices=TYPES, default=TYPES)
    parser.add_argument("--only", default="", metavar="PATTERN", help="of the cases' names")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    # Otherwise a server on the client's core has an edge over the other.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    # Otherwise a sort's time depends on whether the backend happened to give its memory back.
    os.environ.update(MALLOC_TRIM_THRESHOLD_=str(2**28), MALLOC_MMAP_THRESHOLD_=str(2**25))
    with Cluster(SETTINGS) as cluster:
        peers = []
        for extension in ("vector_ann", "vector"):
            cluster.create_database(extension, extension)
            peers.append(cluster.connect(extension))
            peers[-1].execute("CREATE SCHEMA bench; SET search_path = bench, public")
        print("Times faster than pgvector, by the values (for bit, the bytes) in a vector.")
        for kind in options.types:
            results = {
                name: compare(peers, chosen, cluster.folder, options)
                for name, chosen in inputs(peers, kind)
            }
            print(f"\n## {kind}\n\n{table(results, ours=())}", flush=True)


if __name__ == "__main__":
    main()
