"""ivfpq's life on a real server: options, builds, inserts and VACUUM."""

import numpy as np
import pytest
from neighbours import clustered, literal, make_table
from psycopg import errors


def info(db, index="t_v"):
    facts = db.execute(f"SELECT * FROM vector_ann_info('{index}')")
    return {name: int(value) for name, value in facts if value.isdigit()}


def measured(db, index="t_v"):
    return db.execute(f"SELECT recall FROM vector_ann_recall('{index}', 10, 200)").fetchone()[0]


def test_options_are_used_and_checked(db):
    make_table(db, "t", 3000, seed=1)
    db.execute("CREATE INDEX t_v ON t USING ivfpq (v) WITH (lists = 7, code_bytes = 4)")
    assert (info(db)["lists"], info(db)["code bytes"], info(db)["rows"]) == (7, 4, 3000)
    for option in ("lists = 0", "lists = 40000", "code_bytes = 999", "m = 16"):
        with pytest.raises(errors.InvalidParameterValue):
            db.execute(f"CREATE INDEX ON t USING ivfpq (v) WITH ({option})")
    classes = "SELECT bool_and(amvalidate(oid)) FROM pg_opclass WHERE opcname LIKE '%vec%'"
    assert db.execute(classes).fetchone() == (True,)


def test_probes_take_over_from_the_target_recall(db):
    make_table(db, "t", 6000, seed=1)
    db.execute("CREATE INDEX t_v ON t USING ivfpq (v); SET ivfpq.probes = 1")
    assert measured(db) < 0.8
    db.execute("SET ivfpq.probes = 1000; SET vector_ann.target_recall = 0.1")
    assert measured(db) == 1


def test_it_trains_and_grows_by_vacuum_alone(db):
    make_table(db, "source", 14_000, seed=1)
    db.execute("""
        CREATE TABLE t (LIKE source) WITH (autovacuum_enabled = off);
        CREATE INDEX t_v ON t USING ivfpq (v vector_cosine_ops);
        INSERT INTO t SELECT * FROM source WHERE id < 3000;
        ANALYZE t""")
    assert (info(db)["lists"], measured(db)) == (1, 1)
    db.execute("VACUUM t")
    trained = info(db)
    db.execute("INSERT INTO t SELECT * FROM source WHERE id >= 3000")
    assert measured(db) > 0.92
    db.execute("VACUUM t")
    assert 1 < trained["lists"] < info(db)["lists"] / 2
    assert (info(db)["rows"], info(db)["unpacked rows"]) == (14_000, 0)
    assert measured(db) > 0.92
    db.execute("DELETE FROM t WHERE id % 2 = 0")
    db.execute("VACUUM t")
    counted = db.execute("SELECT reltuples FROM pg_class WHERE relname = 't_v'").fetchone()
    assert (info(db)["rows"],) == counted == (7000,)


@pytest.mark.parametrize("kind", ["", "UNLOGGED", "TEMPORARY"])
def test_a_concurrent_build_that_spills_holds_every_row(db, kind):
    make_table(db, "source", 15_000, seed=1)
    db.execute(f"CREATE {kind} TABLE t AS TABLE source; SET maintenance_work_mem = '1MB'")
    db.execute("CREATE INDEX CONCURRENTLY t_v ON t USING ivfpq (v)")
    assert info(db)["rows"] == 15_000
    assert measured(db) > 0.92


@pytest.mark.parametrize("storage", ["EXTERNAL", "EXTENDED", "MAIN"])
def test_wide_values_are_read_however_they_are_stored(db, storage):
    db.execute(
        f"CREATE TABLE t (id int, v vector(1600)); ALTER TABLE t ALTER v SET STORAGE {storage}"
    )
    vectors = np.tile(clustered(60, seed=3)[:, :16], 100)  # compressible
    with db.cursor().copy("COPY t FROM STDIN") as copy:
        for row in enumerate(map(literal, vectors)):
            copy.write_row(row)
    query = f"SELECT id, v <-> '{literal(vectors[4])}' FROM t ORDER BY 2 LIMIT 20"
    truth = db.execute(query).fetchall()
    db.execute("CREATE INDEX t_v ON t USING ivfpq (v)")
    assert "t_v" in str(db.execute(f"EXPLAIN {query}").fetchall())
    assert db.execute(query).fetchall() == truth


def test_a_column_without_dimensions_takes_those_of_its_first_vector(db):
    db.execute("CREATE TABLE t (v vector); INSERT INTO t VALUES ('[1,2]'), ('[1,2,3]')")
    with pytest.raises(errors.DataException, match="dimensions 2 and 3"):
        db.execute("CREATE INDEX ON t USING ivfpq (v)")
    db.execute(
        "TRUNCATE t; CREATE INDEX ON t USING ivfpq (v); INSERT INTO t VALUES (NULL), ('[5]')"
    )
    with pytest.raises(errors.DataException, match="dimensions 1 and 2"):
        db.execute("INSERT INTO t VALUES ('[1,2]')")
    assert db.execute("SELECT v <-> '[1]' FROM t ORDER BY 1 LIMIT 5").fetchall() == [(4,), (None,)]
