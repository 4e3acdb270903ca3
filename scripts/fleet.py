"""A throwaway coordinator and three shard servers on loopback, under postgres_fdw or Citus."""

import contextlib
import socket
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

from scripts.cluster import Cluster, Connection, Settings
from scripts.installation import Installation

HOST, SHARDS = "127.0.0.1", 3


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        probes = [held.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [probe.getsockname()[1] for probe in probes]


class Fleet(ABC):
    """The servers last until `stack` is closed. Table and role names are taken as SQL."""

    engine: ClassVar[str]
    settings: ClassVar[Settings]

    def __init__(self, stack: contextlib.ExitStack, settings: Settings) -> None:
        self.servers = [
            Cluster({**settings, **self.settings, "listen_addresses": HOST, "port": port})
            for port in free_ports(1 + SHARDS)
        ]
        with ThreadPoolExecutor() as threads:
            list(threads.map(stack.enter_context, self.servers))
        self.coordinator, *self.shards = self.servers
        self.link()

    @classmethod
    def is_installed(cls) -> bool:
        return (Installation().folder("sharedir") / f"extension/{cls.engine}.control").exists()

    def connect(self, server: Cluster | None = None, **options: Any) -> Connection:
        return (server or self.coordinator).connect(**options)

    def run(self, statement: str, servers: Sequence[Cluster] = ()) -> None:
        for server in servers or [self.coordinator]:
            with self.connect(server) as db:
                db.execute(statement)

    @abstractmethod
    def link(self) -> None:
        """Creates the extensions, and tells the coordinator of the others."""

    @abstractmethod
    def spread(self, table: str, columns: str, source: str, index: str | None = None) -> None:
        """Makes a table that is sharded by `id`, with the rows of `source` on the coordinator."""

    @abstractmethod
    def add_reader(self, role: str, table: str) -> None:
        """Makes a role that may read the table."""


class Foreign(Fleet):
    engine = "postgres_fdw"
    settings: ClassVar[Settings] = {"postgres_fdw.application_name": "fdw %p"}

    def link(self) -> None:
        self.run("CREATE EXTENSION vector_ann", self.servers)
        self.run("CREATE EXTENSION postgres_fdw")
        for at, shard in enumerate(self.shards):
            self.run(f"""
                CREATE SERVER server_{at} FOREIGN DATA WRAPPER postgres_fdw OPTIONS (
                    host '{HOST}', port '{shard.port}', dbname 'postgres',
                    extensions 'vector_ann', batch_size '1000', parallel_commit 'on');
                CREATE USER MAPPING FOR postgres SERVER server_{at} OPTIONS (user 'postgres')""")

    def spread(self, table: str, columns: str, source: str, index: str | None = None) -> None:
        self.run(f"CREATE TABLE {table} ({columns})", self.shards)
        self.run(f"CREATE TABLE {table} ({columns}) PARTITION BY HASH (id)")
        for at in range(SHARDS):
            self.run(f"""
                CREATE FOREIGN TABLE {table}_{at} PARTITION OF {table}
                FOR VALUES WITH (MODULUS {SHARDS}, REMAINDER {at})
                SERVER server_{at} OPTIONS (table_name '{table}')""")
        self.run(f"INSERT INTO {table} SELECT * FROM {source}")
        self.run(f"VACUUM ANALYZE {table}", self.shards)
        if index:
            self.run(f"CREATE INDEX ON {table} {index}", self.shards)

    def add_reader(self, role: str, table: str) -> None:
        self.run(f"CREATE ROLE {role} LOGIN; GRANT SELECT ON {table} TO {role}", self.servers)
        for at in range(SHARDS):
            self.run(f"""
                CREATE USER MAPPING FOR {role} SERVER server_{at}
                OPTIONS (user '{role}', password_required 'false')""")


class Citus(Fleet):
    engine = "citus"
    settings: ClassVar[Settings] = {
        "shared_preload_libraries": "citus",
        "citus.enable_statistics_collection": "off",
        "citus.node_conninfo": "sslmode=disable",
        "citus.local_hostname": HOST,
    }

    def connect(self, server: Cluster | None = None, **options: Any) -> Connection:
        """A session on a shard server sees its shards, and changes that server alone."""
        if server in self.shards:
            options["options"] = (
                "--citus.enable_ddl_propagation=off --citus.override_table_visibility=off"
                " --citus.enable_manual_changes_to_shards=on"
            )
        return super().connect(server, **options)

    def link(self) -> None:
        self.run("CREATE EXTENSION citus", self.servers)
        self.run(f"SELECT citus_set_coordinator_host('{HOST}', {self.coordinator.port})")
        for shard in self.shards:
            self.run(f"SELECT citus_add_node('{HOST}', {shard.port})")
        self.run("CREATE EXTENSION vector_ann")

    def spread(self, table: str, columns: str, source: str, index: str | None = None) -> None:
        self.run(f"CREATE TABLE {table} ({columns})")
        self.run(f"SELECT create_distributed_table('{table}', 'id', shard_count => {SHARDS})")
        self.run(f"INSERT INTO {table} SELECT * FROM {source}")
        self.run(f"VACUUM ANALYZE {table}")
        if index:
            self.run(f"CREATE INDEX ON {table} {index}")

    def add_reader(self, role: str, table: str) -> None:
        self.run(f"CREATE ROLE {role} LOGIN; GRANT SELECT ON {table} TO {role}")
