"""hnsw on a real server: every operator class, options, settings, and writers side by side."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psycopg
import pytest

DIMENSIONS = 48
OPERATORS = {
    "l2": "<->",
    "cosine": "<=>",
    "ip": "<#>",
    "l1": "<+>",
    "hamming": "<~>",
    "jaccard": "<%>",
}
CLASSES = [
    *(
        (kind, metric)
        for kind in ("vector", "halfvec", "sparsevec")
        for metric in list(OPERATORS)[:4]
    ),
    ("bit", "hamming"),
    ("bit", "jaccard"),
]


def texts(seed, count, kind="vector"):
    """Points near a few-dimensional sheet, as embeddings are, in the type's text form."""
    random, sheet = (
        np.random.default_rng(seed),
        np.random.default_rng(0).normal(size=(10, DIMENSIONS)),
    )
    points = random.normal(size=(count, 10)) @ sheet + random.normal(size=(count, DIMENSIONS))
    for point in points.round(2).tolist():
        if kind == "bit":
            yield "".join("01"[value > 0] for value in point)
        elif kind == "sparsevec":
            entries = (
                f"{1 + at * 20_000_000}:{value}" for at, value in enumerate(point) if value > 1
            )
            yield f"{{{','.join(entries)}}}/1000000000"
        else:
            yield str(point)


def load(db, values):
    with db.cursor().copy("COPY t (v) FROM STDIN") as copy:
        for value in values:
            copy.write_row([value])


def create(db, kind="vector"):
    column = f"bit({DIMENSIONS})" if kind == "bit" else kind
    db.execute(f"CREATE TABLE t (id serial, tag int, v {column}) WITH (autovacuum_enabled = off)")


def recall(db, queries, operator="<->", where="true", k=10):
    """Also checks that each answer uses the index, and is full and in order."""
    hits = 0
    for query in queries:
        distances = f"SELECT v {operator} '{query}' AS d FROM t WHERE {where}"
        search = f"{distances} ORDER BY d LIMIT {k}"
        found = [row[0] for row in db.execute(search)]
        truth = [
            row[0]
            for row in db.execute(f"SELECT d FROM ({distances} OFFSET 0) s ORDER BY d LIMIT {k}")
        ]
        assert len(found) == k
        assert found == sorted(found)
        hits += sum(distance <= truth[-1] for distance in found)
    assert "t_v" in str(db.execute(f"EXPLAIN {search}").fetchall())
    return hits / k / len(queries)


def assert_whole(db):
    """Without a LIMIT the index returns every row once."""
    db.execute("SET enable_seqscan = off; SET enable_sort = off")
    query = next(texts(0, 1))
    indexed = db.execute(f"SELECT id FROM t ORDER BY v <-> '{query}'").fetchall()
    db.execute("RESET enable_seqscan; RESET enable_sort")
    assert sorted(indexed) == db.execute("SELECT id FROM t ORDER BY id").fetchall()


@pytest.mark.parametrize(("kind", "metric"), CLASSES)
def test_every_operator_class_is_built_written_and_vacuumed(db, kind, metric):
    create(db, kind)
    load(db, [*texts(1, 3500, kind), None])
    db.execute(f"CREATE INDEX t_v ON t USING hnsw (v {kind}_{metric}_ops)")
    load(db, texts(2, 300, kind))
    db.execute("DELETE FROM t WHERE id % 5 = 0")
    db.execute("VACUUM ANALYZE t")
    db.execute("SET enable_seqscan = off")
    queries, operator = list(texts(3, 30, kind)), OPERATORS[metric]
    assert recall(db, queries, operator) >= 0.9
    assert recall(db, queries, operator, "id % 10 = 1") >= 0.9
    assert db.execute("SELECT recall FROM vector_ann_recall('t_v', 10, 50)").fetchone()[0] >= 0.9
    # The executor fails if the plain scan's bounds are not true ones.
    db.execute("SET enable_sort = off")
    everything = db.execute(f"SELECT id FROM t ORDER BY v {operator} '{queries[0]}'").fetchall()
    assert len(set(everything)) == len(everything) == 3041
    db.execute("RESET enable_sort; SET vector_ann.target_recall = 1")
    assert recall(db, queries[:10], operator) == 1


def test_ef_search_takes_over_and_no_setting_shortens_an_answer(db):
    create(db)
    load(db, texts(4, 10_000))
    db.execute(
        "CREATE INDEX t_v ON t USING hnsw (v vector_l2_ops) WITH (m = 8, ef_construction = 32)"
    )
    db.execute("SET hnsw.iterative_scan = off; SET hnsw.max_scan_tuples = 1")
    db.execute("SET enable_seqscan = off; SET vector_ann.target_recall = 1; SET hnsw.ef_search = 1")
    queries = list(texts(5, 40))
    assert recall(db, queries, k=100) > 0.7
    hasty = recall(db, queries)
    db.execute("SET hnsw.ef_search = 200")
    assert hasty < 0.98 < recall(db, queries)


@pytest.mark.parametrize(
    "option", ["m = 1", "m = 101", "ef_construction = 3", "ef_construction = 1001", "lists = 5"]
)
def test_options_out_of_range_are_refused(db, option):
    create(db)
    with pytest.raises(psycopg.errors.InvalidParameterValue):
        db.execute(f"CREATE INDEX ON t USING hnsw (v vector_l2_ops) WITH ({option})")


@pytest.mark.parametrize(
    ("kind", "operator_class", "first", "other"),
    [
        ("varbit", "bit_hamming_ops", "101", "1011"),
        ("sparsevec", "sparsevec_l2_ops", "{1:1}/3", "{1:1}/4"),
    ],
)
def test_a_value_of_other_dimensions_is_refused(db, kind, operator_class, first, other):
    create(db, kind)
    db.execute(f"CREATE INDEX ON t USING hnsw (v {operator_class})")
    load(db, [first])
    with pytest.raises(psycopg.errors.DataException, match="dimensions 3 and 4"):
        load(db, [other])


def test_an_update_of_another_column_adds_no_node(db):
    create(db)
    load(db, texts(6, 2000))
    db.execute("CREATE INDEX t_v ON t USING hnsw (v vector_l2_ops); CREATE INDEX ON t (tag)")
    size = "SELECT pg_relation_size('t_v')"
    before = db.execute(size).fetchone()[0]
    db.execute("UPDATE t SET tag = 1")
    assert db.execute(size).fetchone()[0] <= 1.02 * before
    assert_whole(db)


def test_writers_readers_and_vacuum_side_by_side_from_an_empty_table(db, connect):
    create(db)
    db.execute("CREATE INDEX t_v ON t USING hnsw (v vector_l2_ops)")
    load(db, texts(7, 20))

    def write(seed):
        own = connect()
        for batch in range(10):
            # The last few rows of a batch are the same in every batch.
            load(own, [*texts(100 * seed + batch, 150), *texts(8, 10)])

    with ThreadPoolExecutor() as pool:
        writers, query = [pool.submit(write, seed) for seed in (1, 2, 3)], next(texts(9, 1))
        while not all(writer.done() for writer in writers):
            db.execute("DELETE FROM t WHERE id > 20 AND id % 4 = 0")
            db.execute("VACUUM t")
            found = db.execute(f"SELECT id FROM t ORDER BY v <-> '{query}' LIMIT 20").fetchall()
            assert len(set(found)) == 20
        for writer in writers:
            writer.result()
    assert_whole(db)
    db.execute("SET enable_seqscan = off")
    assert recall(db, list(texts(10, 40))) >= 0.92


def test_a_build_in_little_memory_survives_a_crash(own_cluster):
    with own_cluster.connect() as db:
        create(db)
        load(db, texts(11, 12_000))
        db.execute("SET maintenance_work_mem = '1MB'")
        db.execute("CREATE INDEX t_v ON t USING hnsw (v vector_l2_ops)")
        db.execute("DELETE FROM t WHERE id % 3 = 0")
        db.execute("VACUUM t")
        load(db, texts(12, 300))
    own_cluster.restart("immediate")
    with own_cluster.connect() as db:
        assert_whole(db)
        db.execute("SET enable_seqscan = off")
        assert recall(db, list(texts(13, 40))) >= 0.92


def test_a_graph_that_cannot_reach_the_recall_leaves_it_to_the_sweep(db):
    """Linked by angle, it has no way to the long vectors that have the highest products."""
    create(db, "sparsevec")
    db.execute("CREATE INDEX t_v ON t USING hnsw (v sparsevec_ip_ops)")
    points = np.random.default_rng(0).random((2, 10_030, 3)).prod(axis=0)
    values = [f"{{1:{x},2:{y},3:{z}}}/3" for x, y, z in points]
    load(db, values[30:])
    assert recall(db, values[:30], "<#>", k=20) >= 0.95


def test_a_hamming_search_does_not_compute_the_indexed_expression_again(db):
    create(db)
    load(db, texts(14, 3000))
    db.execute(f"""CREATE FUNCTION signs(v vector) RETURNS bit({DIMENSIONS}) IMMUTABLE AS $$ BEGIN
        ASSERT current_setting('application_name') <> 'searching';
        RETURN public.binary_quantize(v); END $$ LANGUAGE plpgsql""")
    db.execute("CREATE INDEX t_v ON t USING hnsw (signs(v) bit_hamming_ops)")
    db.execute("ANALYZE t; SET application_name = searching; SET enable_seqscan = off")
    for query in texts(15, 5, "bit"):
        distances = f"signs(v) <~> '{query}' AS d, binary_quantize(v) <~> '{query}'"
        found = db.execute(f"SELECT {distances} FROM t WHERE id % 2 = 0 ORDER BY d LIMIT 10")
        assert [known == computed for known, computed in found] == [True] * 10


def test_plain_links_give_the_same_answers_while_buffers_are_reused(own_cluster):
    def answers():
        with own_cluster.connect() as db:
            db.execute("SET enable_seqscan = off; SET hnsw.ef_search = 10")
            search = "SELECT id FROM t ORDER BY v <+> %s::vector LIMIT 10"
            return [db.execute(search, [query]).fetchall() for query in texts(17, 100)]

    with own_cluster.connect() as db:
        create(db)
        load(db, texts(16, 6000))
        db.execute("CREATE INDEX t_v ON t USING hnsw (v vector_l1_ops)")
    all_cached = answers()
    own_cluster.settings["shared_buffers"] = "1MB"
    own_cluster.restart()
    assert answers() == all_cached


def test_a_shortlist_gives_the_stored_vectors_for_reranking(db):
    stored = np.random.default_rng(18).normal(size=(1500, 600)).astype(np.float32)
    db.execute("CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY (MINVALUE 0), v vector(600))")
    db.cursor().executemany("INSERT INTO t (v) VALUES (%s::real[])", [[v.tolist()] for v in stored])
    db.execute("CREATE INDEX ON t USING hnsw ((binary_quantize(v)::bit(600)) bit_hamming_ops)")
    db.execute("INSERT INTO t (v) VALUES (NULL); ANALYZE t")
    order = "binary_quantize(v)::bit(600) <~> binary_quantize(%(query)s::real[]::vector)"
    query = {"query": stored[0].tolist()}
    shortlist = f"SELECT id, v FROM t ORDER BY {order} NULLS FIRST LIMIT 50"
    search = f"SELECT id, v::real[] FROM ({shortlist}) s ORDER BY v <-> %(query)s::real[]::vector"
    assert "Vector Search" in str(db.execute(f"EXPLAIN {search}", query).fetchall())
    *found, last = db.execute(search, query).fetchall()
    ids = [id for id, _ in found]
    assert (ids[0], len(ids), last) == (0, 49, (1500, None))
    assert np.array_equal(np.array([v for _, v in found], np.float32), stored[ids])
    assert np.all(np.diff(np.linalg.norm(stored[ids] - stored[0], axis=1)) > 0)
