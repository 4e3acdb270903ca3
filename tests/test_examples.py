"""The commands of examples/README.md, as an ordinary role, on real text and a real model."""

import os
import shlex
import subprocess
import sys

import numpy as np
import pytest

from scripts.manual import ROOT, blocks

pytestmark = pytest.mark.examples
COMMANDS = [shlex.split(line)[2:] for line in blocks("examples/README.md", "sh")[1].splitlines()]


@pytest.fixture(scope="module")
def run(module_db):
    info = module_db.info
    module_db.execute("CREATE ROLE reader LOGIN; GRANT CREATE ON SCHEMA public TO reader")
    server = {"PGHOST": info.host, "PGHOSTADDR": "", "PGPORT": str(info.port)}
    env = {**os.environ, **server, "PGUSER": "reader", "PGDATABASE": info.dbname}

    def lines(*command):
        python = [sys.executable, "-m", *command]
        return subprocess.check_output(python, cwd=ROOT, env=env, text=True).splitlines()

    return lines


@pytest.fixture(scope="module")
def printed(run):
    """The lines that each command printed."""
    names = ["load", "search", "kind", "containing", "hybrid", "duplicates"]
    return {name: run(*command) for name, command in zip(names, COMMANDS, strict=True)}


def words(lines):
    return [line[7:33].strip() for line in lines]


def words_where(db, condition):
    return {word for (word,) in db.execute(f"SELECT word FROM nouns WHERE {condition}")}


def test_the_index_reaches_its_recall(module_db, printed):
    [(rows,)] = module_db.execute("SELECT count(*) FROM nouns")
    assert printed["load"] == [f"Loaded {rows:,} nouns."] and rows > 10_000
    measure = "SELECT recall FROM vector_ann_recall('nouns_embedding_idx', 10, 300)"
    assert module_db.execute(measure).fetchone()[0] >= 0.92


def test_searches_find_the_meaning_and_fill_their_limit(module_db, printed):
    assert [len(printed[name]) for name in ("search", "kind", "containing")] == [5, 5, 5]
    assert all("cat" in line or "feline" in line for line in printed["search"][:3])
    assert set(words(printed["kind"])) <= words_where(module_db, "kind = 'food'")
    australian = words_where(module_db, "definition ~ 'Australia'")
    assert set(words(printed["containing"])) <= australian
    assert sum("snake" in line for line in printed["containing"]) >= 3


def test_hybrid_search_puts_first_what_both_searches_find(module_db, printed):
    assert words(printed["hybrid"])[0] in words_where(module_db, "definition ~ 'Siberia'")
    assert float(printed["hybrid"][0][:5]) > 1 / 61, "more than either search can give alone"


def test_duplicates_are_those_of_brute_force(module_db, printed):
    stored = module_db.cursor(binary=True).execute("SELECT embedding FROM nouns")
    vectors = np.array([np.frombuffer(sent, ">f4")[1:] for (sent,) in stored], np.float32)
    products = vectors @ vectors.T
    surely, maybe = (((products > s).sum() - len(vectors)) / 2 for s in (0.95001, 0.94999))
    by_meaning, by_wording = (int(n.split()[0]) for n in printed["duplicates"] if "pairs by" in n)
    assert 0 < surely <= by_meaning <= maybe
    [(copies,)] = module_db.execute("""
        SELECT count(*) FROM nouns a JOIN nouns b USING (definition)
        WHERE a.id < b.id AND length(definition) >= 50""")
    assert by_wording > copies


def test_a_question_is_only_ever_text(run, printed):
    question = "What's a “crème brûlée”? 100% (sweet) & $1 \\ '; DROP TABLE nouns; --"
    assert "creme brulee" in words(run("examples.hybrid", question))
