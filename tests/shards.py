"""The sharded table `items`, and `plain`: its copy on the coordinator, which has no index."""

import contextlib

import pytest
from asking import column
from neighbours import DIMENSIONS, clustered, literal, make_table

from scripts.fleet import HOST, Citus

SETTINGS = {"fsync": "off", "shared_buffers": "32MB", "statement_timeout": "5min"}
ROWS = 24_000
COLUMNS = f"id int, tenant int, title text, v vector({DIMENSIONS})"
QUERIES = [literal(vector) for vector in clustered(30, seed=3)]
Q = QUERIES[0]
SEARCH = f"SELECT id FROM items ORDER BY v <-> '{Q}' LIMIT 10"
JOIN = "SELECT * FROM knn_join('SELECT id, v FROM queries', 'SELECT id, v FROM items', 5)"
EXACT = "SET vector_ann.target_recall = 1"


def started(engine):
    if not engine.is_installed():
        pytest.skip(f"{engine.engine} is not installed")
    with contextlib.ExitStack() as stack:
        fleet = engine(stack, SETTINGS)
        with fleet.connect() as db:
            make_table(db, "plain", ROWS, seed=1)
            make_table(db, "queries", 200, seed=2)
        fleet.spread("items", COLUMNS, "plain", "USING ivfpq (v vector_l2_ops)")
        yield fleet
        logs = [server.log.read_text(errors="replace") for server in fleet.servers]
    assert not any("was terminated by signal" in log for log in logs), "a backend crashed"


@pytest.fixture
def db(fleet):
    """A connection to the coordinator. A file of shard tests takes it for its own `db`."""
    with contextlib.closing(fleet.connect()) as connection:
        yield connection


def sessions_of(fleet, pid, condition="true"):
    """How many connections each shard server has for this backend of the coordinator."""
    query = f"""
        SELECT count(*) FROM pg_stat_activity
        WHERE application_name ~ '(fdw |gpid=.*0){pid}$' AND {condition}"""
    counts = []
    for shard in fleet.shards:
        with shard.connect() as db:
            counts += column(db, query)
    return counts


def shard_table(db, table):
    """The name of `table`'s shard on the server of `db`."""
    query = "SELECT max(relname) FROM pg_class WHERE relname ~ %s"
    return column(db, query, rf"^{table}(_\d+)?$")[0]


def name_of(fleet, at):
    """What an error says of this shard."""
    if isinstance(fleet, Citus):
        return f"{HOST}:{fleet.shards[at].port}"
    return f'server_{at}|shard "items_{at}"'


@contextlib.contextmanager
def stalled(fleet, at):
    """Meanwhile, whoever reads `items` waits on this shard."""
    with fleet.connect(fleet.shards[at]) as shard, shard.transaction():
        shard.execute(f"LOCK {shard_table(shard, 'items')}")
        yield


def rows(db, query, arguments=None, **options):
    """As text, in which NaN equals NaN."""
    return [repr(row) for row in db.execute(query, arguments, **options)]


def agrees(db, query, arguments=None, table="items", oracle="plain", **options):
    """`query` calls its table `@`."""
    truth = rows(db, query.replace("@", oracle), arguments)
    assert rows(db, query.replace("@", table), arguments, **options) == truth
    return truth


def join(targets, more="k => 5", queries="SELECT id, v FROM queries"):
    return f"knn_join($q${queries}$q$, $t${targets}$t$, {more})"


def joins_alike(db, targets, more="k => 5", on_shards=True, **tables):
    """Ties may fall either way, so it compares each rank's distance, and the keys of the untied."""
    call = join(targets, more + ", recall => 1")
    untied = "CASE WHEN count(*) OVER (PARTITION BY query_id, distance) = 1 THEN target_id END"
    query = f"""
        SELECT query_id, rank, distance, {untied} FROM {call}
        WHERE query_id <> 8 ORDER BY 1, 2"""
    truth = agrees(db, query, **tables)
    told = call.replace("knn_join", "knn_join_explain").replace("@", tables.get("table", "items"))
    assert ("on shards" in column(db, f"SELECT plan FROM {told}")[0]) == on_shards
    return truth
