"""This build opens the columns and indexes that each release stored. `make formats` saves them."""

import tarfile
from pathlib import Path

import pytest
from conftest import SETTINGS

from scripts.cluster import Cluster
from scripts.formats import stored_files
from scripts.manual import VERSION

FOLDER = Path(__file__).parent / "formats"
INDEXES = """
    SELECT indexrelid::regclass::text, pg_get_indexdef(indexrelid, 1, true), oprname,
        coalesce(pg_get_expr(indpred, indrelid), 'true')
    FROM pg_index JOIN pg_opclass ON pg_opclass.oid = indclass[0]
    JOIN pg_amop ON amopfamily = opcfamily JOIN pg_operator ON pg_operator.oid = amopopr
    WHERE indrelid = 'stored'::regclass"""


@pytest.fixture(params=sorted(FOLDER.glob("*.tar.xz")), ids=lambda archive: archive.name)
def restored(request):
    """A server whose table `stored` has a release's files, and `written` the same rows as text."""
    with tarfile.open(request.param) as tar:
        files = {member.name: tar.extractfile(member).read() for member in tar}
    with Cluster(SETTINGS) as cluster:
        with cluster.connect() as db:
            db.execute("CREATE EXTENSION vector_ann")
            db.execute(files["schema.sql"])
            paths = stored_files(db)
            db.execute("CREATE TABLE written (LIKE stored)")
            with db.cursor().copy("COPY written FROM STDIN") as copy:
                copy.write(files["rows.tsv"])
        cluster.stop()
        for name, path in paths.items():
            (cluster.data / path).write_bytes(files[name])
        cluster.start()
        with cluster.connect() as db:
            yield db


def assert_sound(db):
    values = "SELECT t::text FROM {} t ORDER BY id"
    stored = db.execute(values.format("stored")).fetchall()
    assert stored == db.execute(values.format("written")).fetchall() and len(stored) > 1000
    indexes = db.execute(INDEXES).fetchall()
    assert len(indexes) >= 13
    for index, key, operator, predicate in indexes:
        assert db.execute("SELECT * FROM vector_ann_check(%s)", [index]).fetchall() == [], index
        with db.transaction(force_rollback=True):
            for other, *_ in indexes:
                if other != index:
                    db.execute(f"DROP INDEX {other}")
            assert_searches(db, index, key, operator, predicate)


def assert_searches(db, index, key, operator, predicate):
    db.execute("SET LOCAL enable_seqscan = off; SET LOCAL vector_ann.filter_strategy = index")
    # Far queries, as well as near ones: every other one is from outside the predicate.
    queries = f"SELECT {key} AS query FROM written WHERE id % 61 = 3 AND id < 3000 ORDER BY id"
    nearest = f"""SELECT ARRAY(
        SELECT ({key}) {operator} query FROM {{table}} WHERE {predicate} ORDER BY 1 LIMIT 10
    ) FROM ({queries}) queries WHERE query IS NOT NULL"""

    def distances(table):
        return [found for (found,) in db.execute(nearest.replace("{table}", table))]

    plan = db.execute("EXPLAIN " + nearest.replace("{table}", "stored")).fetchall()
    assert f"Index Name: {index}" in str(plan)
    truth, found = distances("written"), distances("stored")
    assert list(map(len, found)) == list(map(len, truth))
    hits = [d <= true[-1] for each, true in zip(found, truth, strict=True) for d in each]
    assert sum(hits) >= 0.85 * len(hits) > 0, index
    db.execute("SET LOCAL vector_ann.target_recall = 1")
    assert distances("stored") == truth, index


def test_stored_files_can_be_read_searched_changed_and_vacuumed(restored):
    assert_sound(restored)
    for table in ("stored", "written"):
        restored.execute(f"""
            INSERT INTO {table}
            SELECT id + 10000, vector + vector, halfvec + halfvec, sparsevec, ~bit
            FROM {table} WHERE id % 7 = 0;
            DELETE FROM {table} WHERE id % 9 = 2""")
    restored.execute("VACUUM (INDEX_CLEANUP on) stored")
    assert_sound(restored)


def test_this_version_has_its_files():
    assert (FOLDER / f"{VERSION}.tar.xz").exists(), "run `make formats`"
