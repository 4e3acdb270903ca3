"""What the examples share: a connection, and a way to print rows."""

import textwrap
from collections.abc import Iterable
from typing import Any

import psycopg
from pgvector.psycopg import register_vector

Connection = psycopg.Connection[tuple[Any, ...]]


def connect(dsn: str = "") -> Connection:
    """Without a DSN, connects where psql would: $PGHOST, $PGDATABASE, $PGUSER and so on."""
    db = psycopg.connect(dsn, autocommit=True)
    register_vector(db)  # pgvector's own adapter, which sends NumPy's arrays in binary
    return db


def show(rows: Iterable[tuple[Any, ...]]) -> None:
    for score, word, text in rows:
        print(f"{score:.3f}  {word:26} {textwrap.shorten(text, 64, placeholder='...')}")
