"""vector_ann_check, and what every operation does with a damaged index."""

import random
import struct

import psycopg
import pytest
from asking import one
from workload import METHODS, PAGE, amount, create_items, define_spot, faults, file_of

# Offsets in a page: see docs/guarantees.md.
TAG, NEXT, EXTRA, BODY = 24, 32, 36, 64


def word(page, offset, value):
    return lambda file: struct.pack_into("<I", file, page * PAGE + offset, value)


def blank(page):
    def damage(file):
        start = page % (len(file) // PAGE) * PAGE
        file[start : start + PAGE] = bytes(PAGE)

    return damage


def cut_short(file):
    del file[len(file) // PAGE // 2 * PAGE :]


def scramble(seed):
    def damage(file):
        rng = random.Random(seed)
        for _ in range(rng.choice([1, 3, 30])):
            page = rng.choice([1, 2, rng.randrange(len(file) // PAGE)])
            start = page * PAGE + TAG + rng.randrange(rng.choice([40, 400, PAGE - TAG - 4]))
            file[start : start + 4] = rng.choice([b"\xff" * 4, bytes(4), rng.randbytes(4)])

    return damage


DAMAGES = {
    "unknown format version": word(0, EXTRA, 99),
    "not the first page": blank(0),
    "what points at it": word(3, NEXT, 5_000_000),
    "does not belong": blank(2),
    "more pages than the file has": word(1, EXTRA, 4_000_000_000),
    "": cut_short,
}
# Only the check is sure to notice these.
QUIET_DAMAGES = {"its metric": word(0, BODY + 4, 4)}
OPERATIONS = [
    "SELECT id FROM {0} ORDER BY spot(id) <-> spot(-1) LIMIT 10",
    "SELECT id FROM {0} ORDER BY spot(id) <-> spot(-1) NULLS FIRST LIMIT 2000",
    "SELECT * FROM knn_join('SELECT 1, spot(1)', 'SELECT id, spot(id) FROM {0}', 3)",
    "SELECT * FROM vector_ann_info('{0}_index')",
    "INSERT INTO {0} SELECT generate_series(9000, 9050)",
    "VACUUM (INDEX_CLEANUP ON) {0}",
]


def damaged_tables(cluster, damages):
    """Returns a connection, and a table for each method and damage. Its index is `TABLE_index`."""
    tables = [
        (method, name, f"{method}_{at}") for method in METHODS for at, name in enumerate(damages)
    ]
    with cluster.connect() as db:
        define_spot(db)
        for method, _, table in tables:
            db.execute(f"CREATE TABLE {table} AS SELECT generate_series(1::bigint, 2100) id")
            db.execute(
                f"CREATE INDEX {table}_index ON {table} USING {method} (spot(id) vector_l2_ops)"
            )
            db.execute(f"DELETE FROM {table} WHERE id % 100 = 0; ANALYZE {table}")
        files = [file_of(cluster, db, f"{table}_index") for *_, table in tables]
    cluster.stop()
    for file, (_, name, _) in zip(files, tables, strict=True):
        contents = bytearray(file.read_bytes())
        damages[name](contents)
        file.write_bytes(contents)
    # Checksums would catch it all first.
    cluster.settings |= {"ignore_checksum_failure": "on", "autovacuum": "off"}
    cluster.start()
    return cluster.connect(), tables


def errors_of(db, table):
    for operation in OPERATIONS:
        try:
            db.execute(operation.format(table))
        except psycopg.Error as error:
            yield error


def test_damage_is_found_reported_and_cured(own_cluster):
    scrambles = {seed: scramble(seed) for seed in range(amount(2, 300))}
    db, tables = damaged_tables(own_cluster, DAMAGES | QUIET_DAMAGES | scrambles)
    with db:
        for _, name, table in tables:
            found, errors = faults(db, f"{table}_index"), list(errors_of(db, table))
            if name not in scrambles:
                assert any(name in fault[2] for fault in found), (table, found)
                assert errors or name in QUIET_DAMAGES, table
            for error in errors:
                # As with a btree, a row pointer past the table's end is the table's to refuse.
                is_stray = any("outside the table" in fault[2] for fault in found)
                says_damaged = error.sqlstate == "XX002" and "REINDEX" in error.diag.message_hint
                assert says_damaged or is_stray and "block" in str(error), (table, error)
            db.execute(f"REINDEX INDEX {table}_index")
            assert faults(db, f"{table}_index") == []
    assert "terminated by signal" not in own_cluster.log.read_text()


@pytest.mark.parametrize("method", METHODS)
def test_rows_that_the_index_has_wrong(db, method):
    """A function that only claims to be immutable makes an index part from its table."""
    define_spot(db)
    lie = """
        CREATE OR REPLACE FUNCTION shift(int) RETURNS int IMMUTABLE LANGUAGE plpgsql
        AS 'BEGIN RETURN {}; END'
    """
    db.execute(lie.format("$1"))
    db.execute("CREATE TABLE t AS SELECT generate_series(1, 300) id")
    db.execute(
        f"CREATE INDEX i ON t USING {method} (spot(shift(id)) vector_l2_ops) WHERE shift(id) < 300"
    )
    assert faults(db, "i") == []
    db.execute(lie.format("CASE $1 WHEN 5 THEN 6 WHEN 300 THEN 0 ELSE $1 END"))
    changed, missing = (one(db, "SELECT ctid FROM t WHERE id = %s", id) for id in (5, 300))
    assert faults(db, "i") == [
        (None, changed, "its entry does not match its value"),
        (None, missing, "it is missing from the index"),
    ]


def test_sound_indexes_have_no_faults(db):
    create_items(db, rows=0)
    for change in [
        "SELECT",
        "INSERT INTO items (ivfpq, hnsw) VALUES (NULL, NULL)",
        "INSERT INTO items (ivfpq, hnsw) SELECT spot(n), spot(n) FROM generate_series(1, 2200) n",
        "UPDATE items SET version = 1 WHERE id % 9 = 0",
        "VACUUM items",
        "SET vector_ann.simd = scalar",
        "DELETE FROM items",
        "VACUUM items",
    ]:
        db.execute(change)
        assert [faults(db, method) for method in METHODS] == [[], []], change


@pytest.mark.parametrize(
    ("value", "operator_class"),
    [
        ("spot(id)", "vector_l1_ops"),
        ("spot(id)::halfvec", "halfvec_ip_ops"),
        ("spot(id)::sparsevec", "sparsevec_cosine_ops"),
        ("hashint4(id)::bit(32)", "bit_hamming_ops"),
    ],
)
def test_every_kind_of_value(db, value, operator_class):
    define_spot(db)
    db.execute(f"CREATE TABLE t AS SELECT id, {value} v, {value} w FROM generate_series(1, 200) id")
    db.execute("UPDATE t SET w = (SELECT v FROM t WHERE id = 2) WHERE id = 1")
    db.execute(f"CREATE INDEX i ON t USING hnsw (v {operator_class})")
    db.execute("SET vector_ann.simd = scalar")
    assert faults(db, "i") == []
    db.execute("UPDATE pg_index SET indkey = '3' WHERE indexrelid = 'i'::regclass")
    assert [fault[2] for fault in faults(db, "i")] == ["its entry does not match its value"]


def test_a_table_too_large_for_one_round(db):
    db.execute(
        "CREATE TABLE t AS SELECT n, ARRAY[n, n % 7]::vector v FROM generate_series(1, 50000) n"
    )
    db.execute("CREATE INDEX i ON t USING ivfpq (v) WHERE n % 20000 > 0")
    db.execute("SET maintenance_work_mem = '1MB'")
    assert faults(db, "i") == []
    db.execute("UPDATE pg_index SET indpred = NULL WHERE indexrelid = 'i'::regclass")
    missing = [ctid for (ctid,) in db.execute("SELECT ctid FROM t WHERE n % 20000 = 0")]
    assert [fault[1] for fault in faults(db, "i")] == missing
