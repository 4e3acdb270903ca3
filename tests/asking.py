"""Short ways to ask a server."""

import time


def one(db, query, *parameters):
    return db.execute(query, parameters or None).fetchone()[0]


def column(db, query, *parameters):
    return [row[0] for row in db.execute(query, parameters or None)]


def plan(db, query, options="VERBOSE"):
    return "\n".join(column(db, f"EXPLAIN ({options}) {query}"))


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
