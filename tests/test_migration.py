"""Moving between pgvector and vector_ann under the name `vector`."""

import os
import shutil
import subprocess
import time

import numpy as np
import psycopg
import pytest
from conftest import SETTINGS, fresh_database

from scripts.cluster import Cluster
from scripts.installation import Installation
from scripts.manual import blocks

ROWS, DIMENSIONS = 300, 24
# Each has the name of its type.
COLUMNS = ("vector", "halfvec", "sparsevec", "bit")
CLASSES = """
    SELECT amname, opcname, typname, oprname FROM pg_opclass
    JOIN pg_am ON pg_am.oid = opcmethod JOIN pg_type ON pg_type.oid = opcintype
    JOIN pg_amop ON amopfamily = opcfamily JOIN pg_operator ON pg_operator.oid = amopopr
    WHERE amname IN ('hnsw', 'ivfflat')"""
EXPRESSIONS = {
    "halved": ("vector::halfvec(24)", "halfvec_cosine_ops", "<=>"),
    "quantized": ("binary_quantize(vector)::bit(24)", "bit_hamming_ops", "<~>"),
    "shortened": ("subvector(vector, 1, 8)::vector(8)", "vector_l2_ops", "<->"),
}
OPTIONS = {"hnsw": "m = 8, ef_construction = 32", "ivfflat": "lists = 4"}


@pytest.fixture(scope="module")
def ours(as_vector):
    with Cluster(SETTINGS, as_vector) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def theirs():
    if not Installation().has_pgvector:
        pytest.skip("this PostgreSQL has no pgvector")
    with Cluster({**SETTINGS, "wal_level": "logical"}) as cluster:
        yield cluster


@pytest.fixture
def new(ours):
    """An empty database on a server with vector_ann."""
    with fresh_database(ours, "template1") as name, ours.connect(name) as db:
        yield db


@pytest.fixture
def old(theirs):
    """An empty database on a server with pgvector."""
    with fresh_database(theirs, "template1") as name, theirs.connect(name) as db:
        yield db


def add_items(db, ids):
    db.execute("SELECT setseed(0)")
    db.execute(
        """INSERT INTO items SELECT id, v, v, v, binary_quantize(v) FROM unnest(%s) id, LATERAL (
            SELECT array_agg(random() - 0.5)::vector FROM generate_series(1, %s) WHERE id >= 0
        ) made (v)""",
        [list(ids), DIMENSIONS],
    )


def create_items(db):
    columns = ", ".join(f'"{name}" {name}({DIMENSIONS})' for name in COLUMNS)
    db.execute(f"CREATE TABLE items (id int PRIMARY KEY, {columns})")
    add_items(db, range(ROWS))
    db.execute("INSERT INTO items VALUES (-1)")


def create_indexes(db):
    """One of every operator class, and some on expressions. Returns their keys and operators."""
    indexes = [(m, name, f'"{kind}"', name, op) for m, name, kind, op in db.execute(CLASSES)]
    indexes += [(m, name, *index) for name, index in EXPRESSIONS.items() for m in OPTIONS]
    for method, name, key, operator_class, _ in indexes:
        db.execute(
            f"CREATE INDEX {method}_{name} ON items USING {method} (({key}) {operator_class}) "
            f"WITH ({OPTIONS[method]})"
        )
    return {f"{method}_{name}": (key, operator) for method, name, key, _, operator in indexes}


def create_extremes(db):
    """Every finite 16-bit float, and 32-bit floats of every size."""
    db.execute("CREATE TABLE extremes (id int PRIMARY KEY, v vector, h halfvec, s sparsevec)")
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    singles = np.random.default_rng(0).integers(2**32, size=2**16, dtype=np.uint32)
    singles[:5] = 0, 1, 0x007F_FFFF, 0x7F7F_FFFF, 0x8000_0000
    pieces = (np.array_split(a[np.isfinite(a)], 8) for a in (singles.view(np.float32), halves))
    for at, (v, h) in enumerate(zip(*pieces, strict=True)):
        row = at, str(v.tolist()), str(h.tolist()), str(v.tolist())
        db.execute("INSERT INTO extremes VALUES (%s, %s, %s, %s::vector)", row)


def contents(db):
    """The stored bytes of every value."""
    cursor = db.cursor(binary=True)
    return [
        cursor.execute(f"TABLE {name} ORDER BY id").fetchall() for name in ("items", "extremes")
    ]


def assert_index_answers(db, index, key, operator):
    """With the table's other vector indexes out of the way."""
    distance = f"({key}) {operator} (SELECT {key} FROM items WHERE id = 7)"
    query = f"SELECT {distance} FROM items ORDER BY 1 LIMIT 5"
    truth = sorted(d for (d,) in db.execute(f"SELECT {distance} FROM items") if d is not None)
    others = "SELECT indexname FROM pg_indexes WHERE indexdef ~ 'hnsw|ivfflat' AND indexname <> %s"
    with db.transaction(force_rollback=True):
        for (other,) in db.execute(others, [index]).fetchall():
            db.execute(f"DROP INDEX {other}")
        db.execute("SET LOCAL enable_seqscan = off; SET LOCAL enable_sort = off")
        db.execute("SET LOCAL hnsw.ef_search = 200; SET LOCAL ivfflat.probes = 4")
        assert index in str(db.execute(f"EXPLAIN {query}").fetchall())
        assert [d for (d,) in db.execute(query)] == truth[:5], index


def dump(cluster, db, *options):
    return cluster.run("pg_dump", "-d", cluster.dsn(db.info.dbname), *options)


def restore(cluster, db, script):
    cluster.run("psql", "-Xq", "-v", "ON_ERROR_STOP=1", cluster.dsn(db.info.dbname), stdin=script)


def wait_until_equal(old, new):
    deadline = time.monotonic() + 60
    while contents(new) != contents(old):
        assert time.monotonic() < deadline, "the subscriber did not catch up"
        time.sleep(0.05)


@pytest.mark.parametrize("commands", blocks("docs/migration.md", "sh")[1:], ids=["dump", "live"])
def test_the_manuals_commands_move_the_data(old, ours, new, commands):
    old.execute("CREATE EXTENSION vector")
    create_items(old)
    create_extremes(old)
    env = {"PATH": f"{ours.bindir}:{os.defpath}"}
    for name, info in (("OLD", old.info), ("NEW", new.info)):
        env[name] = f"host={info.host} port={info.port} user={info.user} dbname={info.dbname}"
    try:
        subprocess.run(["bash", "-eo", "pipefail", "-c", commands], env=env, check=True)
        wait_until_equal(old, new)
    finally:
        new.execute("DROP SUBSCRIPTION IF EXISTS move")


def test_every_object_and_setting_of_pgvector_is_here(old, new):
    def surface(db):
        db.execute("CREATE EXTENSION vector; SELECT '[1]'::vector")
        return set(
            db.execute(
                """WITH member AS (
                    SELECT classid, objid FROM pg_depend JOIN pg_extension e ON e.oid = refobjid
                    WHERE deptype = 'e' AND extname = 'vector')
                SELECT pg_describe_object(classid, objid, 0), concat_ws(' ', prorettype::regtype,
                    provolatile, proisstrict, proparallel, castcontext, oprcode, opcdefault,
                    typstorage, typalign)
                FROM member
                LEFT JOIN pg_proc p ON p.oid = objid LEFT JOIN pg_type t ON t.oid = objid
                LEFT JOIN pg_operator o ON o.oid = objid LEFT JOIN pg_opclass k ON k.oid = objid
                LEFT JOIN pg_cast c ON c.oid = objid
                WHERE prorettype IS DISTINCT FROM 'internal'::regtype
                UNION SELECT name, unnest(coalesce(enumvals, ARRAY[vartype])) FROM pg_settings
                WHERE name ~ '^(hnsw|ivfflat)'"""
            )
        )

    wanted = surface(old)
    assert len(wanted) > 200
    assert wanted - surface(new) == set()
    limits = "SELECT name, unnest(ARRAY[min_val, max_val]) FROM pg_settings WHERE name ~ %s"
    for name, limit in old.execute(limits + " AND min_val <> ''", ["^(hnsw|ivfflat)"]):
        new.execute("SELECT set_config(%s, %s, false)", [name, limit])


@pytest.mark.parametrize("to_pgvector", [False, True], ids=["from pgvector", "to pgvector"])
def test_a_dump_restores_bit_identical_with_every_index(theirs, old, ours, new, to_pgvector):
    ends = [(theirs, old), (ours, new)]
    (source, before), (target, after) = reversed(ends) if to_pgvector else ends
    before.execute("CREATE SCHEMA extensions; CREATE EXTENSION vector SCHEMA extensions")
    for db in (before, after):
        db.execute("SET search_path = public, extensions")
    create_items(before)
    create_extremes(before)
    indexes = create_indexes(before)
    before.execute(
        """CREATE INDEX ON items (vector);
        CREATE TABLE notes (
            v vector(2) DEFAULT '[3,4]' CHECK (vector_norm(v) > 0), several halfvec(2)[],
            unit vector(2) GENERATED ALWAYS AS (l2_normalize(v)) STORED);
        INSERT INTO notes (several) VALUES ('{"[1,2]","[3,4]"}');
        CREATE MATERIALIZED VIEW centre AS SELECT avg(v) AS v, sum(v + unit) FROM notes;
        CREATE VIEW nearest AS SELECT * FROM notes ORDER BY v <=> '[1,0]' LIMIT 1"""
    )

    restore(target, after, dump(source, before))

    assert contents(after) == contents(before)
    definitions = "SELECT indexdef FROM pg_indexes WHERE tablename = 'items' ORDER BY 1"
    for query in (definitions, "TABLE centre", "TABLE nearest"):
        assert after.execute(query).fetchall() == before.execute(query).fetchall()
    assert len(indexes) == 27
    for index, (key, operator) in indexes.items():
        assert_index_answers(after, index, key, operator)


@pytest.mark.parametrize("binary", [False, True], ids=["text", "binary"])
def test_logical_replication_follows_a_pgvector_primary(theirs, old, ours, new, binary):
    old.execute("CREATE EXTENSION vector")
    create_items(old)
    create_extremes(old)
    old.execute("CREATE INDEX graph ON items USING hnsw (vector vector_cosine_ops)")
    old.execute("CREATE INDEX lists ON items USING ivfflat (halfvec halfvec_l2_ops)")
    restore(ours, new, dump(theirs, old, "--schema-only"))
    old.execute("CREATE PUBLICATION move FOR ALL TABLES")
    primary = psycopg.sql.quote(theirs.dsn(old.info.dbname))
    new.execute(f"CREATE SUBSCRIPTION move CONNECTION {primary} PUBLICATION move WITH ({binary=})")
    try:
        wait_until_equal(old, new)
        add_items(old, range(ROWS, ROWS + 50))
        old.execute("UPDATE items SET vector = vector * vector, halfvec = vector WHERE id % 3 = 1")
        old.execute("DELETE FROM items WHERE id % 5 = 0")
        wait_until_equal(old, new)
    finally:
        new.execute("DROP SUBSCRIPTION move")
    assert_index_answers(new, "graph", "vector", "<=>")
    assert_index_answers(new, "lists", "halfvec", "<->")


@pytest.mark.parametrize(("method", "how"), [("hnsw", ""), ("ivfflat", "CONCURRENTLY")])
def test_pgvectors_index_pages_ask_for_a_reindex(theirs, old, ours, new, method, how):
    files = []
    for cluster, db in ((theirs, old), (ours, new)):
        db.execute("CREATE EXTENSION vector")
        create_items(db)
        db.execute(f"CREATE INDEX kept ON items USING {method} (vector vector_l2_ops)")
        db.execute("CHECKPOINT")
        files += [
            cluster.data / path for (path,) in db.execute("SELECT pg_relation_filepath('kept')")
        ]
    ours.stop()
    shutil.copyfile(*files)
    ours.start()

    with ours.connect(new.info.dbname) as db:
        db.execute("DELETE FROM items WHERE id = 1")
        for use in (
            lambda: assert_index_answers(db, "kept", "vector", "<->"),
            lambda: add_items(db, [ROWS]),
            lambda: db.execute("VACUUM (INDEX_CLEANUP on) items"),
        ):
            with pytest.raises(psycopg.errors.IndexCorrupted, match="not made by") as refused:
                use()
            assert "REINDEX" in refused.value.diag.message_hint
        db.execute(f"REINDEX INDEX {how} kept")
        add_items(db, [ROWS])
        assert_index_answers(db, "kept", "vector", "<->")


def test_an_ordinary_role_works_with_another_schema_and_no_search_path(ours, new):
    new.execute(f"CREATE ROLE app LOGIN; ALTER DATABASE {new.info.dbname} OWNER TO app")
    with ours.connect(new.info.dbname, user="app") as app:
        # As with pgvector.
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            app.execute("CREATE EXTENSION vector")
        new.execute('CREATE EXTENSION vector; CREATE SCHEMA "My Types"')
        new.execute('ALTER EXTENSION vector SET SCHEMA "My Types"')
        new.execute('GRANT USAGE ON SCHEMA "My Types" TO app')
        app.execute("CREATE EXTENSION IF NOT EXISTS vector")

        app.execute("SET search_path = ''; SET enable_seqscan = off")
        app.execute('CREATE TABLE public.points (id int, v "My Types".vector(2))')
        app.execute(
            "INSERT INTO public.points SELECT n, ARRAY[n, 0] FROM generate_series(1, 500) n"
        )
        distance = """v OPERATOR("My Types".<->) '[4.1,0]'"""
        query = f"SELECT id FROM public.points WHERE id <> 5 ORDER BY {distance} LIMIT 3"
        for method in ("hnsw", "ivfflat", "ivfpq"):
            app.execute(
                f'CREATE INDEX i ON public.points USING {method} (v "My Types".vector_l2_ops)'
            )
            assert "Index Name: i" in str(app.execute(f"EXPLAIN {query}").fetchall())
            assert app.execute(query).fetchall() == [(4,), (3,), (6,)]
            app.execute("DROP INDEX public.i")
        sides = "SELECT id, v FROM public.points WHERE id = 1", "SELECT id, v FROM public.points"
        joined = app.execute('SELECT target_id FROM "My Types".knn_join(%s, %s, 2)', sides)
        assert sorted(joined) == [(1,), (2,)]


def test_applications_may_name_a_version_and_update(new):
    def version():
        return new.execute(
            "SELECT extversion FROM pg_extension WHERE extname = 'vector'"
        ).fetchone()

    new.execute("CREATE EXTENSION vector; ALTER EXTENSION vector UPDATE")
    latest = version()
    for earlier in ("0.5.1", "0.7.4", "0.8.0"):
        new.execute(f"DROP EXTENSION vector; CREATE EXTENSION vector WITH VERSION '{earlier}'")
        assert version() == (earlier,)
        new.execute("ALTER EXTENSION vector UPDATE TO '0.8.1'")
        assert version() == ("0.8.1",)
        new.execute("ALTER EXTENSION vector UPDATE")
        assert version() == latest
    create_items(new)


def test_an_update_does_not_pass_pgvectors_objects_off_as_ours(new):
    """What is left in a database whose pgvector was uninstalled under it."""
    new.execute("CREATE EXTENSION vector VERSION '0.8.1'")
    new.execute("UPDATE pg_proc SET probin = '$libdir/vector' WHERE probin = '$libdir/vector_ann'")
    with pytest.raises(psycopg.errors.FeatureNotSupported, match="has pgvector") as refused:
        new.execute("ALTER EXTENSION vector UPDATE")
    assert "pg_dump" in refused.value.diag.message_hint


@pytest.mark.parametrize("method", OPTIONS)
@pytest.mark.parametrize(
    ("key", "operator_class", "operator"),
    [
        ("v::halfvec(3072)", "halfvec_cosine_ops", "<=>"),
        ("binary_quantize(v)::bit(3072)", "bit_hamming_ops", "<~>"),
        ("repeat(binary_quantize(v)::text, 21)::bit(64000)", "bit_hamming_ops", "<~>"),
    ],
)
def test_expressions_index_wide_vectors(db, method, key, operator_class, operator):
    db.execute("CREATE TABLE items (id int, v vector(3072)); SELECT setseed(0)")
    add = """INSERT INTO items SELECT id, (
        SELECT array_agg(random() - 0.5) FROM generate_series(1, 3072) WHERE id >= 0
    ) FROM generate_series(%s::int, %s::int) id"""
    db.execute(add, [0, 30])
    db.execute(f"CREATE INDEX wide ON items USING {method} (({key}) {operator_class})")
    db.execute(add, [31, 40])
    assert_index_answers(db, "wide", key, operator)


def test_probes_raise_the_recall_of_ivfflat_on_bits(db):
    """In a smaller table the least effort misses nothing."""
    db.execute(
        """SELECT setseed(0);
        CREATE TABLE codes AS SELECT (random() * 2 ^ 52)::bigint::bit(52) AS v
            FROM generate_series(1, 16000);
        CREATE INDEX ON codes USING ivfflat (v bit_hamming_ops) WITH (lists = 50)"""
    )

    def recall(probes):
        db.execute(f"SET ivfflat.probes = {probes}")
        hits = 0
        for query in np.random.default_rng(0).integers(2**52, size=40):
            distances = f"SELECT v <~> {query}::bigint::bit(52) AS d FROM codes"
            truth = db.execute(f"SELECT * FROM ({distances} OFFSET 0) s ORDER BY d LIMIT 10")
            farthest = truth.fetchall()[-1]
            hits += sum(row <= farthest for row in db.execute(f"{distances} ORDER BY d LIMIT 10"))
        return hits / 400

    db.execute("SET vector_ann.target_recall = 0.7")
    assert 0.65 < recall(1) < recall(30) <= recall(50) == 1
