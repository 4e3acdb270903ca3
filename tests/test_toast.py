"""Searches fetch out-of-line vectors themselves, and must get what PostgreSQL gets."""

import pytest
from asking import one

SEARCH = "SELECT id, v <-> %(query)s::vector FROM t ORDER BY {} LIMIT 5000"
TOAST_SCANS = """SELECT pg_stat_get_xact_numscans(indexrelid) FROM pg_index
    WHERE indrelid = (SELECT reltoastrelid FROM pg_class WHERE oid = 't'::regclass)"""


@pytest.mark.parametrize(("dimensions", "rows", "kind"), [(600, 1500, ""), (9000, 150, "TEMP")])
def test_chunks_are_found_among_gaps_and_across_pages(db, dimensions, rows, kind):
    def vector(seed):
        return f"array_fill(({seed})::real, ARRAY[{dimensions - 1}]) || sin({seed})::real"

    def add(numbers):
        db.execute(f"""INSERT INTO t SELECT n, {vector("n")}, repeat('x', n % 7 * 3000 * (n % 2))
            FROM generate_series({numbers}) n""")

    db.execute(f"CREATE {kind} TABLE t (id int, v vector({dimensions}), note text)")
    db.execute("ALTER TABLE t ALTER note SET STORAGE external")
    add(f"1, {rows}")
    # It uses up identifiers, so that the keys of one page are spread unevenly.
    db.execute("SELECT lo_unlink(lo_create(0)) FROM generate_series(1, 1500)")
    add(f"{rows + 1}, {2 * rows}")
    db.execute(f"DELETE FROM t WHERE id % 5 = 0 OR id BETWEEN {rows // 4} AND {3 * rows // 4}")
    db.execute("VACUUM t")
    db.execute(f"UPDATE t SET v = {vector('-id')} WHERE id % 3 = 0")
    db.execute("CREATE INDEX ON t USING ivfpq (v vector_l2_ops)")

    query = {"query": one(db, f"SELECT ({vector(rows + 0.3)})::vector::text")}
    expected = db.execute(SEARCH.format("(v <-> %(query)s::vector) + id * 0"), query).fetchall()
    for strategy in ("index", "exact"):
        with db.transaction():
            db.execute(f"SET LOCAL vector_ann.filter_strategy = {strategy}")
            before = one(db, TOAST_SCANS)
            assert sorted(db.execute(SEARCH.format("2"), query)) == sorted(expected)
            assert one(db, TOAST_SCANS) == before + 1, "PostgreSQL had to look up some itself"
