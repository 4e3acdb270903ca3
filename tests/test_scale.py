"""Builds of 1,000,000 and 10,000,000 rows, for `make soak`. With `-s` it prints the figures."""

import time

import numpy as np
import pytest
from asking import one
from workload import METHODS, Load, amount, cpu_seconds, load, status

MEGABYTES = 256
TEMPORARY = "SELECT coalesce(sum(size), 0)::bigint >> 20 FROM pg_ls_tmpdir()"


def measure_build(connect, method):
    db, peaks = connect(), {"memory MB": 0, "temporary MB": 0}

    def watch(watcher, _):
        peaks["memory MB"] = max(peaks["memory MB"], status(db, "RssAnon") >> 10)
        peaks["temporary MB"] = max(peaks["temporary MB"], one(watcher, TEMPORARY))
        time.sleep(0.05)

    db.execute(f"SET maintenance_work_mem = '{MEGABYTES}MB'; SET statement_timeout = 0")
    start = time.monotonic()
    with Load([(connect, watch)]):
        db.execute(f"CREATE INDEX i ON t USING {method} (v vector_l2_ops)")
    figures = {"seconds": round(time.monotonic() - start, 1), "CPU seconds": cpu_seconds(db)}
    figures["index MB"] = one(db, "SELECT pg_relation_size('i') >> 20")
    figures["recall"] = one(db, "SELECT recall FROM vector_ann_recall('i', queries => 20)")
    db.execute("DROP INDEX i")
    return figures | peaks


@pytest.mark.skipif(not amount(0, 100), reason="for make soak")
def test_builds_scale(db, connect):
    rng, rows = np.random.default_rng(3), 0
    axes = rng.normal(size=(16, 128))
    db.execute("CREATE UNLOGGED TABLE t (n int, v vector(128)) WITH (autovacuum_enabled = off)")
    for wanted in (amount(0, 1_000_000), amount(0, 10_000_000)):
        while rows < wanted:
            load(db, rng.normal(size=(10_000, 16)) @ axes + 0.3 * rng.normal(size=(10_000, 128)))
            rows += 10_000
        for method in METHODS:
            figures = measure_build(connect, method)
            print(f"{method}, {rows:,} rows: {figures}", flush=True)
            assert figures["memory MB"] < 1.25 * MEGABYTES
            assert figures["recall"] > 0.85
