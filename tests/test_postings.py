"""hnsw on sparse vectors that share few dimensions, which it serves with posting lists."""

import numpy as np
import pytest
from asking import one, wait_for
from test_hnsw import OPERATORS, create, load, recall
from workload import Load, amount

from scripts.cluster import Cluster


def documents(seed, count, words=40):
    """Zipf's law on 30 topics, with heavier weights for rarer words, and some negative."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        ranks = np.unique((5000 ** random.random(random.integers(1, words + 1))).astype(int))
        weights = np.log1p(ranks) * (random.random(len(ranks)) - 0.1)
        indices = np.where(ranks < 10, ranks, ranks + 1000 * random.integers(30))
        yield f"{{{','.join(map('{}:{:.3f}'.format, indices, weights))}}}/1000000000"


def assert_sound(db):
    assert db.execute("SELECT * FROM vector_ann_check('t_v')").fetchall() == []
    assert (
        dict(db.execute("SELECT * FROM vector_ann_info('t_v')").fetchall())["method"] == "postings"
    )


@pytest.mark.parametrize("metric", ["l2", "cosine", "ip", "l1"])
def test_every_operator_class_is_built_written_and_vacuumed(db, metric):
    create(db, "sparsevec")
    longest = f"{{{','.join(f'{at}:0.01' for at in range(1, 16_001))}}}/1000000000"
    load(db, [*documents(1, 2000), None, "{}/1000000000", longest])
    db.execute(f"CREATE INDEX t_v ON t USING hnsw (v sparsevec_{metric}_ops)")
    load(db, [*documents(2, 1500), longest])
    db.execute("DELETE FROM t WHERE id % 4 = 0")
    db.execute("VACUUM ANALYZE t")
    load(db, documents(3, 100))
    assert_sound(db)
    db.execute("SET enable_seqscan = off")
    queries, operator = list(documents(4, 12)), OPERATORS[metric]
    assert recall(db, queries, operator) >= 0.95
    assert recall(db, queries, operator, "id % 10 = 1") >= 0.95
    db.execute("SET enable_sort = off")
    everything = db.execute(f"SELECT id FROM t ORDER BY v {operator} '{queries[0]}'").fetchall()
    assert len(set(everything)) == len(everything) == one(db, "SELECT count(*) FROM t")


def test_every_row_that_ties_with_the_last_is_returned(db):
    create(db, "sparsevec")
    load(db, [*documents(5, 6000, words=5), *["{99999:1}/1000000000"] * 3])
    db.execute("CREATE INDEX t_v ON t USING hnsw (v sparsevec_ip_ops); SET enable_seqscan = off")
    search = "SELECT id FROM t ORDER BY v <#> '{99999:1}/1000000000' FETCH FIRST %s ROWS WITH TIES"
    assert [len(db.execute(search % k).fetchall()) for k in (1, 4)] == [3, 6003]


def test_merges_under_readers_on_a_standby_and_through_a_crash(own_cluster):
    rows, queries = list(documents(6, 300, words=300)), list(documents(7, 5))

    def write(db, _):
        load(db, rows)

    def vacuum(db, _):
        db.execute("DELETE FROM t WHERE id > 300 AND random() < 0.2")
        db.execute("VACUUM t")

    def read(db, _):
        db.execute("SET enable_seqscan = off")
        with db.transaction():
            db.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            assert recall(db, queries, "<=>") >= 0.9

    settings = own_cluster.settings | {"max_standby_streaming_delay": -1}
    with own_cluster.connect() as db:
        create(db, "sparsevec")
        db.execute("CREATE INDEX t_v ON t USING hnsw (v sparsevec_cosine_ops)")
        load(db, rows)
        db.execute("SELECT pg_create_physical_replication_slot('keep_wal', true)")
        with Cluster(settings, standby_of=own_cluster) as standby, standby.connect() as copy:
            jobs = [(own_cluster.connect, each) for each in (write, write, vacuum, read)]
            with Load([*jobs, (standby.connect, read)]) as running:
                running.run_for(amount(1, 60), rounds=3)
            end = one(db, "SELECT pg_current_wal_flush_lsn()")
            wait_for(lambda: one(copy, "SELECT pg_last_wal_replay_lsn() >= %s", end))
            assert_sound(copy)
        load(db, rows)
    own_cluster.restart("immediate")
    with own_cluster.connect() as db:
        assert_sound(db)
        read(db, None)
