"""The sharding page's SQL runs as it is written, but for its addresses."""

import contextlib
import re

from asking import column, wait_for

from scripts.cluster import Cluster
from scripts.fleet import HOST, free_ports
from scripts.manual import blocks

EXAMPLE = re.compile(r"-- (postgres_fdw|Citus|Either), on (.*?)\n(.*)", re.DOTALL)
ADDRESS = re.compile(r"'(\w+)\.example'(, (?:SET )?(?:port ')?)5432")


def test_the_examples_shard_a_table_and_read_it_from_replicas(fleet):
    coordinator, *shards = fleet.servers[:3]
    servers = {"coordinator": coordinator, "shard1": shards[0], "shard2": shards[1]}
    for server in servers.values():
        with fleet.connect(server) as db:
            db.execute("CREATE DATABASE films")

    def on_loopback(address):
        return f"'{HOST}'{address[2]}{servers[address[1]].port}"

    results = []
    with contextlib.ExitStack() as stack:
        db = stack.enter_context(coordinator.connect("films"))
        for example in blocks("docs/sharding.md"):
            engine, place, block = EXAMPLE.match(example).groups()
            if engine.lower() not in ("either", fleet.engine):
                continue
            if "replica1" in block:
                for name, shard, port in zip(("1", "2"), shards, free_ports(2), strict=True):
                    replica = Cluster({**shard.settings, "port": port}, standby_of=shard)
                    servers[f"replica{name}"] = stack.enter_context(replica)
            block = ADDRESS.sub(on_loopback, block).replace("user 'app'", "user 'postgres'")
            assert ".example" not in block
            others = {
                "the coordinator": [],
                "each shard": shards,
                "every server": fleet.servers[:3],
            }
            for server in others[place]:
                with server.connect("films") as other:
                    other.execute(block)
            for statement in block.split(";\n")[:-1] if not others[place] else []:
                cursor = db.execute(statement)
                results.append(cursor.fetchall() if cursor.description else None)
        *_, nearest, joined = (rows for rows in results if rows and len(rows) > 1)
        assert nearest == [(1,), (2,)]
        assert [row[:2] for row in joined] == [(1, 1), (1, 2), (3, 2), (3, 1)]

        secondaries = "--citus.use_secondary_nodes=always"
        db = stack.enter_context(coordinator.connect("films", options=secondaries))
        scans = "SELECT sum(seq_scan + idx_scan) FROM pg_stat_user_tables WHERE relname ~ '^movies'"
        assert column(db, "SELECT id FROM movies ORDER BY embedding <=> '[0,1,0]' LIMIT 2") == [
            3,
            2,
        ]
        pairs = "knn_join($$SELECT 0, '[0,1,0]'::vector$$, 'SELECT id, embedding FROM movies', 1)"
        assert column(db, f"SELECT target_id FROM {pairs}") == [3]
        db.close()
        for name in ("replica1", "replica2"):
            with servers[name].connect("films") as replica:
                replica.execute("SET citus.override_table_visibility = off")
                wait_for(lambda replica=replica: column(replica, scans)[0])
