"""Fixtures: real servers of the installation that $PG_CONFIG names."""

import contextlib
import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

import shards
from scripts.cluster import Cluster
from scripts.fleet import Citus, Foreign
from scripts.installation import Installation
from scripts.manual import ROOT

SETTINGS = {"fsync": "off", "shared_buffers": "256MB", "statement_timeout": "5min"}
database_numbers = itertools.count()


@pytest.fixture(scope="session")
def cluster():
    """The server that all tests share. Do not stop or reconfigure it: use `own_cluster`."""
    with Cluster(SETTINGS) as shared:
        shared.create_database("with_extension", "vector_ann")
        yield shared


@contextlib.contextmanager
def fresh_database(cluster, template="with_extension"):
    """Yields the name of a new database. A failed test shows what the server logged meanwhile."""
    name, logged = f"test_{next(database_numbers)}", cluster.log.stat().st_size
    with cluster.connect() as admin:
        admin.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
    yield name
    log = cluster.log.read_bytes()[logged:].decode(errors="replace")
    print(log[-4000:])
    cluster.wait_until_ready()
    with cluster.connect() as admin:
        admin.execute(f"DROP DATABASE {name} WITH (FORCE)")
    assert "was terminated by signal" not in log, "a backend crashed"


@pytest.fixture
def database(cluster):
    """The name of this test's database, which has the extension."""
    with fresh_database(cluster) as name:
        yield name


@pytest.fixture
def connect(cluster, database):
    """Opens one more connection to this test's database: `connect()`, `connect(user="ann")`."""
    with contextlib.ExitStack() as opened:
        yield lambda **options: opened.enter_context(
            contextlib.closing(cluster.connect(database, **options))
        )


@pytest.fixture
def db(connect):
    """An autocommit connection to a fresh database with the extension."""
    return connect()


@pytest.fixture(scope="module")
def module_db(cluster):
    """Like `db`, shared by a file's tests: for tables and indexes that are dear to build."""
    with fresh_database(cluster) as name, cluster.connect(name) as connection:
        yield connection


@pytest.fixture
def own_cluster():
    """A server for this test alone, with the extension in the database that `.connect()` opens.

    `.restart("immediate")` crashes it and recovers. `.settings` apply at the next start.
    """
    with Cluster(SETTINGS) as own:
        with own.connect() as db:
            db.execute("CREATE EXTENSION vector_ann")
        yield own
        print(own.log.read_text(errors="replace")[-4000:])


@pytest.fixture(scope="session")
def as_vector(tmp_path_factory):
    """A copy of the installation in which `CREATE EXTENSION vector` creates vector_ann."""
    original, built = Installation(), tmp_path_factory.mktemp("built")
    for file in (ROOT / "scripts/install", ROOT / "sql/renumber.sql"):
        shutil.copy(file, built)
    with tempfile.TemporaryDirectory() as folder:
        copy = original.copy(Path(folder))
        for name, pattern in (("pkglibdir", "vector"), ("sharedir", "extension/vector")):
            for file in original.folder(name).glob(f"{pattern}_ann*"):
                shutil.copy(file, built)
            for file in copy.folder(name).glob(f"{pattern}*"):
                file.unlink()
        folders = {name.upper(): copy.folder(name) for name in ("pkglibdir", "sharedir")}
        env = {**os.environ, **folders, "DESTDIR": ""}
        subprocess.run([built / "install", "--as-vector"], env=env, check=True)
        yield copy


@pytest.fixture(scope="session")
def foreign():
    """A coordinator and three shard servers, joined by postgres_fdw."""
    yield from shards.started(Foreign)


@pytest.fixture(scope="session")
def citus():
    """The same under Citus, where that is installed."""
    yield from shards.started(Citus)


@pytest.fixture(params=["foreign", "citus"])
def fleet(request):
    return request.getfixturevalue(request.param)
