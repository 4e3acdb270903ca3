"""The types' operators, functions, casts and aggregates, against NumPy."""

import itertools
import re

import numpy as np
import psycopg
import pytest
from asking import one

DENSE = ("vector", "halfvec")
TYPES = (*DENSE, "sparsevec")
# Around the short header, the SIMD blocks, the stack buffer and TOAST.
LENGTHS = (1, 7, 16, 30, 31, 61, 300, 1001, 16000)


def rounded(values, type_name):
    values = np.asarray(values, np.float32)
    return values.astype(np.float16 if type_name == "halfvec" else np.float32).astype(float)


def store(db, type_name, length, rows=2):
    """Fills t(id, v), and returns the same values. A third of them are zero."""
    rng = np.random.default_rng(length)
    values = rng.uniform(0.1, 2, (rows, length)) * rng.integers(-1, 2, (rows, length))
    values[:, 0] = rng.uniform(1, 2, rows)
    db.execute(f"DROP TABLE IF EXISTS t; CREATE TABLE t (id int, odd bool, v {type_name})")
    insert = "INSERT INTO t VALUES (%s, true, %b::float8[])"
    db.cursor().executemany(insert, enumerate(values.tolist()))
    return rounded(values, type_name)


def of_pair(db, expression):
    return one(db, f"SELECT {expression} FROM t a, t b WHERE a.id = 0 AND b.id = 1")


def floats(db, expression):
    return np.array(of_pair(db, f"({expression})::vector::real[]::float8[]"))


@pytest.mark.parametrize("type_name", TYPES)
def test_distances_and_norms(module_db, type_name):
    norm = "vector_norm" if type_name == "vector" else "l2_norm"
    for length in LENGTHS:
        a, b = store(module_db, type_name, length)
        for expression, expected in {
            "a.v <-> b.v": np.linalg.norm(a - b),
            "a.v <#> b.v": -a @ b,
            "a.v <=> b.v": 1 - a @ b / np.linalg.norm(a) / np.linalg.norm(b),
            "a.v <+> b.v": abs(a - b).sum(),
            "inner_product(a.v, b.v)": a @ b,
            f"{type_name}_l2_squared_distance(a.v, b.v)": (a - b) @ (a - b),
            f"{norm}(a.v)": np.linalg.norm(a),
        }.items():
            assert of_pair(module_db, expression) == pytest.approx(expected, 1e-5, 1e-6)
        unit = rounded(a / np.linalg.norm(a), type_name)
        assert np.array_equal(floats(module_db, "l2_normalize(a.v)"), unit)


@pytest.mark.parametrize("type_name", DENSE)
def test_arithmetic_and_slices(module_db, type_name):
    for length in LENGTHS:
        a, b = store(module_db, type_name, length)
        for expression, expected in {
            "a.v + b.v": a + b,
            "a.v - b.v": a - b,
            "a.v * b.v": a * b,
            "subvector(a.v, -1, 7) || subvector(b.v, 1, 9000)": [*a[:5], *b[:9000]],
            f"subvector(a.v, {length}, 2147483647)": a[-1:],
        }.items():
            assert np.array_equal(floats(module_db, expression), rounded(expected, type_name))
        assert of_pair(module_db, "vector_dims(a.v)") == length
        signs = "".join(str(int(value > 0)) for value in a)
        assert of_pair(module_db, "binary_quantize(a.v)") == signs


@pytest.mark.parametrize("source", TYPES)
def test_casts_among_the_types(module_db, source):
    for length, target in itertools.product(LENGTHS, TYPES):
        a, _ = store(module_db, source, length)
        assert np.array_equal(floats(module_db, f"a.v::{target}({length})"), rounded(a, target))
        with pytest.raises(psycopg.DataError, match=f"expected 2 dimensions, not {length}"):
            of_pair(module_db, f"a.v::{target}(2)")


@pytest.mark.parametrize("element", ["integer", "real", "float8", "numeric"])
def test_casts_from_stored_arrays(db, element):
    db.execute(f"CREATE TABLE t (odd bool, a {element}[])")
    for length in (3, 200, 5000):
        values = f"SELECT (n % 50 - 2) * 1.25 FROM generate_series(1, {length}) n"
        db.execute(f"INSERT INTO t VALUES (true, ARRAY({values}))")
    # An array keeps its bitmap of nulls after the last of them is replaced.
    db.execute("INSERT INTO t VALUES (false, '{1,NULL,3}'); UPDATE t SET a[2] = 2 WHERE NOT odd")
    for type_name in TYPES:
        assert one(db, f"SELECT bool_and(a::{type_name}::vector = a::real[]::text::vector) FROM t")


@pytest.mark.parametrize("type_name", TYPES)
def test_order_is_that_of_arrays(db, type_name):
    tails = [t for n in range(4) for t in itertools.product([-2.0, -0.0, 0.0, 1.0], repeat=n)]
    arrays = [head + list(tail) for head in ([0.0], [1.0] * 7, [1.0] * 8) for tail in tails]
    db.execute(f"CREATE TABLE t (a real[], v {type_name}); CREATE INDEX ON t (v)")
    db.cursor().executemany("INSERT INTO t VALUES (%(a)s, %(a)s)", ({"a": a} for a in arrays))
    for operator in ("<", "<=", "=", "<>", ">=", ">"):
        same = f"(x.v {operator} y.v) = (x.a {operator} y.a)"
        assert one(db, f"SELECT bool_and({same}) FROM t x, t y")
    db.execute("SET enable_sort = off")
    assert [a for (a,) in db.execute("SELECT a FROM t ORDER BY v")] == sorted(arrays)


@pytest.mark.parametrize("type_name", DENSE)
@pytest.mark.parametrize("length", [3, 1100])
def test_aggregates(db, type_name, length):
    values = store(db, type_name, length, rows=20)
    db.execute("INSERT INTO t VALUES (20, true, NULL)")

    def column(query):
        return np.array([a for (a,) in db.execute(f"SELECT v::real[] FROM ({query}) s (v)")])

    close = {"atol": 0.05 if type_name == "halfvec" else 1e-5}
    assert np.allclose(column("SELECT sum(v) FROM t"), values.sum(0), **close)
    running = values.cumsum(0) / np.arange(1, 21)[:, None]
    window = "SELECT avg(v) OVER (ORDER BY id) FROM t WHERE id < 20"
    assert np.allclose(column(window), running, **close)
    groups = "SELECT avg(v) FROM t GROUP BY id % 2 ORDER BY id % 2"
    assert np.allclose(column(groups), [values[::2].mean(0), values[1::2].mean(0)], **close)
    assert one(db, "SELECT avg(v) IS NULL AND sum(v) IS NULL FROM t WHERE id = 20")

    db.execute("SET parallel_setup_cost = 0; SET min_parallel_table_scan_size = 0")
    db.execute("SET parallel_tuple_cost = 0")
    assert "Partial Aggregate" in str(db.execute("EXPLAIN SELECT avg(v) FROM t").fetchall())
    assert np.allclose(column("SELECT avg(v) FROM t"), values.mean(0), **close)


def test_a_direct_call_leaves_the_state_alone(module_db):
    query = "SELECT vector_accum('{1,1}', ARRAY[n]::vector) FROM generate_series(1, 2) n"
    assert module_db.execute(query).fetchall() == [([2, 2],), ([2, 3],)]


def test_bit_distances(module_db):
    rng = np.random.default_rng(1)
    for length in (5, 64, 100, 1536, 64000):
        a, b = rng.integers(0, 2, (2, length))
        query = "SELECT a <~> b, a <%%> b FROM (SELECT %s::varbit, %s::varbit) s (a, b)"
        found = module_db.execute(query, ["".join(map(str, bits)) for bits in (a, b)]).fetchone()
        assert found == ((a ^ b).sum(), 1 - (a & b).sum() / (a | b).sum())


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("'[1,2]'::vector <=> '[0,0]'", "NaN"),
        ("'{}/2'::sparsevec <=> '{1:1}/2'", "NaN"),
        ("'[3e38]'::vector <=> '[3e38]'", "0"),
        ("('[1e-30]'::vector <-> '[0]')::real", "1e-30"),
        ("('{1:3e38}/1'::sparsevec <+> '{1:-3e38}/1') > 5e38", "true"),
        ("vector_spherical_distance('[1,0]', '[0,1]')", "0.5"),
        ("B'00' <%> B'00'", "1"),
        ("l2_normalize('[0,0]'::vector)", "[0,0]"),
        ("l2_normalize('{2:1e-37,5:3e38}/9'::sparsevec)", "{5:1}/9"),
        ("'[65519,1e-8]'::halfvec", "[65504,0]"),
        ("vector_combine('{1,2}', '{3,4}') || vector_combine('{0}', '{5,6}')", "{4,6,5,6}"),
    ],
)
def test_edges(module_db, expression, expected):
    assert one(module_db, f"SELECT ({expression})::text") == expected


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("'[1,2]'::vector <-> '[3]'", "different vector dimensions 2 and 1"),
        ("'[1,2]'::halfvec + '[3]'", "different halfvec dimensions 2 and 1"),
        ("'{}/2'::sparsevec <#> '{}/1'", "different sparsevec dimensions 2 and 1"),
        ("B'111' <~> B'00'", "different bit lengths 3 and 2"),
        ("'[3e38]'::vector + '[3e38]'", "overflow"),
        ("'[-65504]'::halfvec - '[16]'", "overflow"),
        ("'[1e-37]'::vector * '[1e-37]'", "underflow"),
        ("'[1e-4]'::halfvec * '[1e-4]'", "underflow"),
        ("array_fill(0, '{16000}')::vector || '[1]'", "more than 16000 dimensions"),
        ("subvector('[1,2]'::vector, 2147483647, 9)", "at least 1 dimension"),
        ("subvector('[1,2]'::vector, -2147483648, -9)", "at least 1 dimension"),
        ("'{}'::real[]::vector", "at least 1 dimension"),
        ("'{{1}}'::real[]::vector", "array must be 1-D"),
        ("'{1,NULL}'::numeric[]::sparsevec", "array must not contain nulls"),
        ("'{1,NaN}'::numeric[]::vector", "NaN not allowed in vector"),
        ("'{1e39}'::numeric[]::vector", "out of range for type real"),
        ("'{4e38}'::float8[]::sparsevec", "infinite value not allowed in sparsevec"),
        ("'[65520]'::vector::halfvec", '"65520" is out of range for type halfvec'),
        ("'{1:7e4}/1'::sparsevec::halfvec", '"70000" is out of range for type halfvec'),
        ("'{}/16001'::sparsevec::vector", "more than 16000 dimensions"),
        ("array_fill(1, '{16001}')::sparsevec", "more than 16000 non-zero elements"),
        ("avg(v) FROM unnest('{[1],\"[1,2]\"}'::vector[]) v", "expected 1 dimensions, not 2"),
        ("vector_avg('{NULL,1}')", "expected state array"),
        ("halfvec_avg('{1,1e5}')", "out of range for type halfvec"),
    ],
)
def test_errors(module_db, expression, message):
    with pytest.raises(psycopg.Error, match=re.escape(message)) as caught:
        module_db.execute(f"SELECT {expression}")
    assert caught.value.sqlstate[:2] in ("22", "54")


def test_an_out_of_line_operand_is_fetched_once(db):
    values = store(db, "vector", 1000, rows=30)
    found = db.execute("SELECT a.id, b.id, a.v <-> b.v, b.v <-> a.v FROM t a, t b").fetchall()
    for a, b, *both in found:
        assert both == pytest.approx([np.linalg.norm(values[a] - values[b])] * 2, 1e-5)

    toast = one(db, "SELECT reltoastrelid FROM pg_class WHERE relname = 't'")
    index = one(db, f"SELECT indexrelid FROM pg_index WHERE indrelid = {toast}")
    fetched = f"SELECT pg_stat_get_xact_numscans({index})"
    with db.transaction():
        before = one(db, fetched)
        db.execute("SELECT sum(v <-> (SELECT v FROM t WHERE id = 0)) FROM t")
        assert 30 <= one(db, fetched) - before <= 32


def test_works_in_any_schema_for_any_role(db):
    db.execute("""
        DROP EXTENSION vector_ann;
        CREATE SCHEMA "Odd place"; CREATE SCHEMA moved; GRANT USAGE ON SCHEMA moved TO PUBLIC;
        SET search_path = '';
        CREATE EXTENSION vector_ann SCHEMA "Odd place";
        ALTER EXTENSION vector_ann SET SCHEMA moved;
        SET ROLE pg_monitor""")
    query = """SELECT moved.avg(v)::moved.halfvec::moved.sparsevec OPERATOR(moved.<->) '{}/2'
        FROM (SELECT DISTINCT ARRAY[3, 4]::moved.vector(2)) s (v)"""
    assert one(db, query) == 5
