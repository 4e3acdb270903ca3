"""Which queries get a search, and from which index."""

import pytest


@pytest.fixture(scope="module")
def db(module_db):
    """Ids 2n and 2n + 1 are equally far."""
    module_db.execute(
        """CREATE TABLE points AS
            SELECT id, ARRAY[id / 2, 0]::vector(2) AS v FROM generate_series(0, 999) id;
        CREATE INDEX ON points USING ivfflat (v vector_l2_ops);
        CREATE VIEW ordered AS SELECT id, v <-> '[0,0]' AS distance FROM points ORDER BY 2;
        CREATE VIEW guarded WITH (security_barrier) AS TABLE ordered;
        ANALYZE points"""
    )
    return module_db


def is_searched(db, query):
    return "Vector Search" in str(db.execute(f"EXPLAIN {query}").fetchall())


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("SELECT distance FROM ordered LIMIT 3", [0, 0, 1]),
        ("SELECT id FROM ordered WHERE id % 2 = 1 OFFSET 7 LIMIT (SELECT 2)", [15, 17]),
        ("SELECT id FROM ordered ORDER BY distance, id DESC LIMIT 3", [1, 0, 3]),
        ("SELECT id FROM ordered ORDER BY distance, id LIMIT 3", [0, 1, 2]),
        ("SELECT distance FROM ordered ORDER BY 1 FETCH FIRST 3 ROWS WITH TIES", [0, 0, 1, 1]),
        (
            "SELECT (SELECT distance FROM ordered OFFSET n LIMIT 1) FROM unnest('{2,80}'::int[]) n",
            [1, 40],
        ),
    ],
)
def test_a_limit_outside_the_order_gets_a_search(db, query, expected):
    assert is_searched(db, query)
    assert [value for (value,) in db.execute(query)] == expected


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("SELECT id FROM ordered ORDER BY distance DESC, id LIMIT 1", [998]),
        ("SELECT id FROM ordered ORDER BY id DESC LIMIT 1", [999]),
        ("SELECT id FROM guarded WHERE id::text = '700' LIMIT 1", [700]),
        ("SELECT distance FROM (SELECT * FROM ordered OFFSET 30) rest LIMIT 1", [15]),
        ("SELECT id FROM ordered JOIN unnest('{700}'::int[]) id USING (id) LIMIT 1", [700]),
        ("SELECT count(*) OVER () FROM ordered LIMIT 1", [1000]),
        ("SELECT count(*) FROM ordered LIMIT 1", [1000]),
        ("SELECT DISTINCT distance > 400 FROM ordered ORDER BY 1 LIMIT 2", [False, True]),
        (
            "SELECT 999 IN (SELECT id FROM points ORDER BY v <-> '[0,0]') FROM points LIMIT 1",
            [True],
        ),
        ("(TABLE ordered) UNION ALL (TABLE ordered) ORDER BY id DESC LIMIT 1", [999]),
    ],
)
def test_a_query_that_needs_more_rows_than_its_limit_gets_them_all(db, query, expected):
    assert not is_searched(db, query)
    assert [row[0] for row in db.execute(query)] == expected


def test_a_filter_without_statistics_gets_a_search(db):
    """Frameworks filter on JSON, of which the planner expects very few rows to pass."""
    chosen = "SELECT id FROM points WHERE to_jsonb(id % 2) = '1' ORDER BY v <-> '[0,0]' LIMIT 2"
    assert is_searched(db, chosen)
    assert db.execute(chosen).fetchall() == [(1,), (3,)]


@pytest.mark.parametrize("names", [("whole", "part"), ("part", "whole")])
def test_a_partial_index_that_fits_is_preferred(db, names):
    with db.transaction(force_rollback=True):
        db.execute(
            "CREATE TABLE t AS SELECT id, id % 50 AS tag, v FROM points, generate_series(1, 5)"
        )
        for name in names:
            predicate = "WHERE tag = 3" if name == "part" else ""
            db.execute(f"CREATE INDEX {name} ON t USING ivfflat (v vector_l2_ops) {predicate}")
        db.execute("ANALYZE t")
        plan = db.execute("EXPLAIN SELECT id FROM t WHERE tag = 3 ORDER BY v <-> '[0,0]' LIMIT 5")
        assert "Index Name: part" in str(plan.fetchall())
