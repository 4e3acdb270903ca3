"""pgvector's clients, unchanged. `make test-clients` installs them and runs this file."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from conftest import SETTINGS, fresh_database

from scripts.cluster import PORT, Cluster
from scripts.manual import ROOT

pytestmark = pytest.mark.clients

ROWS, QUERIES, K = 4000, 20, 10
FRAMEWORKS = ROOT / "build/frameworks/bin/python"
CLIENTS = {
    "psycopg": [sys.executable, "with_psycopg.py"],
    "asyncpg": [sys.executable, "with_asyncpg.py"],
    "SQLAlchemy": [sys.executable, "with_sqlalchemy.py"],
    "Django": [sys.executable, "with_django.py"],
    "LangChain PGVector": [FRAMEWORKS, "with_langchain.py", "PGVector"],
    "LangChain PGVectorStore": [FRAMEWORKS, "with_langchain.py", "PGVectorStore"],
    "LlamaIndex": [FRAMEWORKS, "with_llama_index.py"],
    "Node": ["node", "node/main.js"],
    "Rust": ["cargo", "run", "-q", "--locked", "--manifest-path", "rust/Cargo.toml"],
}
# The log gets the plan of every statement that a client really sends.
LOG_PLANS = {
    "session_preload_libraries": "auto_explain",
    "auto_explain.log_min_duration": 0,
    "auto_explain.log_analyze": "on",
}


@pytest.fixture(scope="module")
def server(as_vector):
    with Cluster({**SETTINGS, **LOG_PLANS}, as_vector) as cluster:
        yield cluster


@pytest.mark.parametrize("client", CLIENTS)
def test_a_filtered_search_uses_the_index_and_finds_the_nearest(server, client):
    random = np.random.default_rng(0)
    vectors = random.normal(size=(ROWS + QUERIES, 8)) @ random.normal(size=(8, 64))
    # Of length one, so that every metric gives the same order.
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
    rows, queries = vectors[:ROWS], vectors[ROWS:]

    with fresh_database(server, "template1") as name:
        env = {key: value for key, value in os.environ.items() if not key.startswith("PG")}
        env.update(PGHOST=str(server.folder), PGPORT=str(PORT), PGUSER="postgres", PGDATABASE=name)
        env.update(CARGO_TARGET_DIR=str(ROOT / "build/rust-client"))
        logged = server.log.stat().st_size
        output = subprocess.check_output(
            CLIENTS[client],
            input=json.dumps([rows.tolist(), queries.tolist()]).encode(),
            cwd=ROOT / "tests/clients",
            env=env,
        )
        plans = server.log.read_bytes()[logged:].decode()

    assert plans.count("Custom Scan (Vector Search)") == QUERIES
    assert "Strategy: index" in plans, "in so small a table, only some searches may turn exact"
    found = np.array(json.loads(output))
    assert found.shape == (QUERIES, K)
    assert (found % 4 == 1).all()
    distances = 1 - queries @ rows.T
    reported = np.take_along_axis(distances, found, axis=1)
    assert (np.diff(reported) > -1e-3).all(), "in order, to the precision of a halfvec"
    truth = 1 + 4 * np.argsort(distances[:, 1::4])[:, :K]
    hits = [len(set(ids) & set(true)) for ids, true in zip(found, truth, strict=True)]
    assert np.mean(hits) >= 0.9 * K
