"""Throwaway PostgreSQL clusters, reachable only through a Unix socket in a private folder."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

import psycopg
from psycopg import sql
from psycopg.conninfo import make_conninfo

from scripts.installation import Installation

Connection = psycopg.Connection[tuple[Any, ...]]
Settings = Mapping[str, object]

PORT = 5432  # only names the socket
START_SECONDS = 120


def connect(dsn: str, **options: Any) -> Connection:
    """Autocommit, and no statement is prepared unless the caller asks for it."""
    return psycopg.connect(dsn, **{"autocommit": True, "prepare_threshold": None, **options})


def _server_account() -> dict[str, Any]:
    """Arguments for subprocess: PostgreSQL refuses to run as root."""
    if os.geteuid() != 0:
        return {}
    accounts = {account.pw_name: account for account in pwd.getpwall()}
    account = accounts.get("postgres") or accounts["nobody"]
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}


class Cluster:
    """`with Cluster() as cluster:` starts a new server, and removes it afterwards.

    The installation defaults to that of $PG_CONFIG. With `standby_of`, the server is a streaming
    replica of that cluster.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        installation: Installation | None = None,
        standby_of: "Cluster | None" = None,
    ) -> None:
        self.settings = dict(settings or {})
        self.port = self.settings.get("port", PORT)
        self.bindir = (installation or Installation()).folder("bindir")
        self._primary = standby_of
        self._account = _server_account()
        self._server: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.folder = Path(tempfile.mkdtemp(prefix="vector_ann-"))
        self.data, self.log = self.folder / "data", self.folder / "log"
        try:
            if self._account:
                os.chown(self.folder, self._account["user"], self._account["group"])
            if self._primary:
                source = self._primary.dsn()
                self.run("pg_basebackup", "-D", self.data, "-d", source, "-NR", "-c", "fast")
            else:
                locale = ("--encoding=UTF8", "--locale=C")
                self.run("initdb", "-D", self.data, "-U", "postgres", "-A", "trust", "-Nk", *locale)
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop("immediate")
        shutil.rmtree(self.folder)

    def run(self, program: str, *arguments: str | Path, stdin: str = "") -> str:
        """Runs one of PostgreSQL's programs as the server's user, and returns its output."""
        command = [self.bindir / program, *arguments]
        done: subprocess.CompletedProcess[str] = subprocess.run(
            command, input=stdin, capture_output=True, text=True, cwd=self.folder, **self._account
        )
        if done.returncode:
            raise RuntimeError(f"{program} failed:\n{done.stderr or done.stdout}")
        return done.stdout

    def start(self) -> None:
        """Starts the server with `self.settings`, and waits for any recovery."""
        address = {"listen_addresses": "", "unix_socket_directories": self.folder, "port": PORT}
        options = [f"--{name}={value}" for name, value in {**address, **self.settings}.items()]
        with self.log.open("ab") as log:
            self._server = subprocess.Popen(
                [self.bindir / "postgres", "-D", self.data, *options],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                **self._account,
            )
        self.wait_until_ready()

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while psycopg.pq.PGconn.ping(self.dsn().encode()) != psycopg.pq.Ping.OK:
            if not self._server or self._server.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server is not up:\n{self.log.read_text()[-4000:]}")
            time.sleep(0.02)

    def stop(self, mode: Literal["fast", "immediate"] = "fast") -> None:
        """An immediate stop is a crash: no checkpoint, so the next start replays the WAL."""
        if self._server:
            self._server.send_signal(signal.SIGINT if mode == "fast" else signal.SIGQUIT)
            self._server.wait()
            self._server = None

    def restart(self, mode: Literal["fast", "immediate"] = "fast") -> None:
        self.stop(mode)
        self.start()

    def dsn(self, database: str = "postgres") -> str:
        # The empty hostaddr outranks $PGHOSTADDR, which would lead to another server.
        address = {"host": str(self.folder), "hostaddr": "", "port": str(self.port)}
        return make_conninfo(user="postgres", dbname=database, **address)

    def connect(self, database: str = "postgres", **options: Any) -> Connection:
        return connect(self.dsn(database), **options)

    def create_database(self, name: str, extension: str | None = None) -> str:
        """Returns the new database's DSN."""
        with self.connect() as admin:
            admin.execute(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(name)))
        if extension:
            with self.connect(name) as db:
                db.execute(sql.SQL("CREATE EXTENSION {}").format(sql.Identifier(extension)))
        return self.dsn(name)
