"""Numbers at the edges of what a float holds, and tables that give codes little to work with."""

import numpy as np
import pytest
from asking import plan
from workload import METHODS, amount, faults, load


def with_first(vectors, value):
    vectors[0] = value
    return vectors


ODD = {
    "denormals": lambda x: x * 1e-42,
    "near the limit": lambda x: x.clip(-3, 3) * 1e38,
    "constant dimensions": lambda x: x * (np.arange(12) < 2) + 5,
    "all equal": lambda x: x * 0 + 1,
    "all zero": lambda x: x * 0,
    "an outlier first": lambda x: with_first(x, 1e30),
    "a tiny row first": lambda x: with_first(x, 1e-30),
    "a common offset": lambda x: x + 1e6,
    "every magnitude": lambda x: x * 10.0 ** (np.arange(len(x))[:, None] % 70 - 35),
}
OPERATORS = {"l2": "<->", "cosine": "<=>", "ip": "<#>"}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("shape", ODD)
def test_odd_numbers(module_db, method, shape):
    """The quick form takes one metric and one way of building for each case; the long, all."""
    cases = [(metric, grown) for grown in (False, True) for metric in OPERATORS]
    turn = (list(ODD).index(shape) + 3 * METHODS.index(method)) % len(cases)
    for metric, grown in cases if amount(0, 100) else [cases[turn]]:
        db = module_db
        db.execute("DROP TABLE IF EXISTS t; CREATE TABLE t (n int, v vector(12))")
        index = f"CREATE INDEX i ON t USING {method} (v vector_{metric}_ops)"
        db.execute(index if grown else "SELECT")
        load(db, ODD[shape](np.random.default_rng(2).normal(size=(2100, 12))))
        db.execute("VACUUM (INDEX_CLEANUP ON) t" if grown else index)
        db.execute("ANALYZE t")
        assert faults(db, "i") == []
        hits = 0
        for (query,) in db.execute("SELECT v::text FROM t WHERE n % 211 = 0").fetchall():
            distances = f"SELECT v {OPERATORS[metric]} '{query}' FROM t"
            search = f"{distances} ORDER BY 1 LIMIT 10"
            truth = np.sort([row[0] for row in db.execute(distances)])[:10]
            db.execute("SET vector_ann.target_recall = 1")
            np.testing.assert_array_equal([row[0] for row in db.execute(search)], truth)
            db.execute("RESET vector_ann.target_recall")
            found = np.array([row[0] for row in db.execute(search)])
            assert len(found) == 10 and "Seq Scan" not in plan(db, search)
            hits += (~(found > truth[-1])).sum()
        assert hits >= 85, (metric, grown)
        sides = "'SELECT n, v FROM t WHERE n % 29 = 0', 'TABLE t'"
        joined = f"SELECT distance FROM knn_join({sides}, 5, '{metric}', recall => {{}}) ORDER BY 1"
        nearest = f"SELECT t.v {OPERATORS[metric]} q.v FROM t ORDER BY 1 LIMIT 5"
        each = f"SELECT unnest(ARRAY({nearest})) FROM t q WHERE n % 29 = 0 ORDER BY 1"
        db.execute("SET vector_ann.target_recall = 1")
        truth = db.execute(each).fetchall()
        np.testing.assert_array_equal(db.execute(joined.format(1)).fetchall(), truth)
        assert len(db.execute(joined.format(0.95)).fetchall()) == len(truth)
