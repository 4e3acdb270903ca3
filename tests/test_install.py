"""`make install-as-vector` and `make package`, on copies of the installation."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest
from test_docs import assert_runs_the_readme

from scripts.cluster import Cluster
from scripts.installation import Installation
from scripts.manual import ROOT, VERSION


@pytest.fixture
def target():
    """An installation with neither vector_ann nor pgvector."""
    with tempfile.TemporaryDirectory() as folder:
        copy = Installation().copy(Path(folder))
        for file in vector_files(copy):
            file.unlink()
        yield copy


@pytest.fixture
def make(target, tmp_path):
    """Runs make for `target`, with the library under test in place of a new build."""
    library = tmp_path / "built/vector_ann.so"
    library.parent.mkdir()
    shutil.copy(Installation().folder("pkglibdir") / library.name, library)
    command = ["make", "-o", library, f"out={library.parent}", f"PG_CONFIG={target.pg_config}"]
    env = {**os.environ, "MAKEFLAGS": "", "DESTDIR": ""}
    return lambda *arguments: subprocess.run(
        [*command, *arguments], cwd=ROOT, env=env, stderr=subprocess.PIPE, text=True
    )


def vector_files(installation):
    folders = installation.folder("pkglibdir"), installation.folder("sharedir") / "extension"
    return {file: file.read_bytes() for folder in folders for file in folder.glob("vector*")}


def imitate_pgvector(installation):
    """What an installation of pgvector looks like from outside."""
    extension = installation.folder("sharedir") / "extension"
    (extension / "vector.control").write_text("default_version = '0.8.1'\n")
    (extension / "vector--0.8.1.sql").write_text("CREATE TYPE vector AS (x real);\n")


def assert_searches(db):
    db.execute("CREATE TABLE items (id int, v vector(2))")
    db.execute("INSERT INTO items SELECT n, ARRAY[n, 0] FROM generate_series(1, 9) n")
    db.execute("CREATE INDEX ON items USING ivfpq (v vector_l2_ops); SET enable_seqscan = off")
    nearest = db.execute("SELECT id FROM items ORDER BY v <-> '[4.1,0]' LIMIT 3").fetchall()
    assert nearest == [(4,), (5,), (3,)]
    sides = "SELECT id, v FROM items WHERE id = 1", "SELECT id, v FROM items WHERE id > 5"
    assert db.execute("SELECT target_id FROM knn_join(%s, %s, 1)", sides).fetchall() == [(6,)]


def test_the_name_vector_reports_pgvectors_version_and_works(target, make):
    assert make("install-as-vector").returncode == 0
    assert make("install-as-vector").returncode == 0, "our own files may be replaced"
    assert [file.name for file in vector_files(target) if file.suffix == ".so"] == ["vector_ann.so"]
    with Cluster(installation=target) as cluster, cluster.connect() as db:
        db.execute("CREATE EXTENSION vector")
        [(version,)] = db.execute("SELECT extversion FROM pg_extension WHERE extname = 'vector'")
        assert version.startswith("0.8.")
        assert_searches(db)

        with pytest.raises(psycopg.errors.DuplicateObject, match="under its other name"):
            db.execute("CREATE EXTENSION vector_ann")
        db.execute("DROP EXTENSION vector CASCADE; CREATE EXTENSION vector_ann")
        with pytest.raises(psycopg.errors.DuplicateObject, match="under its other name"):
            db.execute("CREATE EXTENSION vector")


def test_pgvectors_files_are_never_overwritten(target, make):
    imitate_pgvector(target)
    before = vector_files(target)
    refused = make("install-as-vector")
    assert refused.returncode != 0
    assert "pgvector is installed here" in refused.stderr
    assert vector_files(target) == before

    assert make("install").returncode == 0
    assert before.items() < vector_files(target).items()


def test_a_database_with_pgvector_is_told_the_way_forward(target, make):
    imitate_pgvector(target)
    assert make("install").returncode == 0
    with Cluster(installation=target) as cluster, cluster.connect() as db:
        db.execute("CREATE EXTENSION vector")
        with pytest.raises(psycopg.errors.DuplicateObject, match="has pgvector") as refused:
            db.execute("CREATE EXTENSION vector_ann")
    assert "install-as-vector" in refused.value.diag.message_hint


def test_destdir_takes_every_file(target, make, tmp_path):
    assert make("install", f"DESTDIR={tmp_path}/stage").returncode == 0
    assert not vector_files(target)
    assert Path(f"{tmp_path}/stage{target.folder('pkglibdir')}/vector_ann.so").exists()


@pytest.mark.skipif(not shutil.which("dpkg-deb"), reason="packaging needs dpkg")
def test_both_packages_run_the_readme(target, make, tmp_path):
    assert make("package", f"PACKAGE_DIR={tmp_path}").returncode == 0
    assert not vector_files(target)

    [tarball] = tmp_path.glob("*.tar.gz")
    subprocess.run(["tar", "-xf", tarball], cwd=tmp_path, check=True)
    [script] = tmp_path.glob("vector_ann-*/install")
    subprocess.run(script, env={**os.environ, "PG_CONFIG": target.pg_config}, check=True)
    with Cluster(installation=target) as cluster, cluster.connect() as db:
        assert_runs_the_readme(db)
        major = db.info.server_version // 10000

    [deb] = tmp_path.glob(f"postgresql-{major}-vector-ann_*.deb")
    subprocess.run(["dpkg-deb", "-x", deb, tmp_path], check=True)
    for file, content in vector_files(target).items():
        folder = (
            "lib/postgresql/%d/lib" if file.suffix == ".so" else "share/postgresql/%d/extension"
        )
        assert (tmp_path / "usr" / (folder % major) / file.name).read_bytes() == content


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_a_clone_installs_with_its_upgrade_scripts(target, make, tmp_path):
    clone = tmp_path / "clone"
    subprocess.run(["git", "clone", "-q", "--depth=1", ROOT.as_uri(), clone], check=True)
    (clone / f"sql/vector_ann--{VERSION}--next.sql").write_text("CREATE VIEW added AS SELECT 7;")
    assert make("-C", clone, "install").returncode == 0
    shutil.rmtree(clone)
    with Cluster(installation=target) as cluster, cluster.connect() as db:
        assert_runs_the_readme(db)
        db.execute("ALTER EXTENSION vector_ann UPDATE TO next")
        assert db.execute("TABLE added").fetchall() == [(7,)]


def test_a_tarball_refuses_another_major_version(target, make, tmp_path):
    assert make("all").returncode == 0
    (tmp_path / "built/major").write_text("14\n")
    env = {**os.environ, "PG_CONFIG": target.pg_config}
    refused = subprocess.run(tmp_path / "built/install", env=env, capture_output=True, text=True)
    assert refused.returncode != 0
    assert "built for PostgreSQL 14" in refused.stderr
    assert not vector_files(target)
