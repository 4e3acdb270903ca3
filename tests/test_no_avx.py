"""A server on an emulated CPU without AVX reads, checks and rebuilds what this CPU wrote."""

import platform
import re
import shutil

import pytest
from asking import one
from workload import METHODS, amount, create_items, search_of

QEMU = shutil.which("qemu-x86_64")


@pytest.mark.skipif(not amount(0, 100), reason="for make soak")
@pytest.mark.skipif(not QEMU or platform.machine() != "x86_64", reason="needs qemu-user on x86-64")
def test_a_cpu_without_avx_gives_the_same_answers(own_cluster):
    spots = "SELECT n, spot(-n) FROM generate_series(1, 100) n"
    answers = []
    for method in METHODS:
        answers += [
            search_of(method, -1, 50),
            f"SELECT * FROM knn_join('{spots}', 'SELECT id, {method} FROM items', 5, recall => 1)",
            f"SELECT * FROM vector_ann_check('{method}')",
        ]
    digests = [
        f"SELECT md5(coalesce(string_agg(_::text, '' ORDER BY _), '')) digest FROM ({answer}) _"
        for answer in answers
    ]
    with own_cluster.connect() as db:
        create_items(db)
        expected = [one(db, digest) for digest in digests]
    own_cluster.stop()
    script = ["SELECT vector_ann_simd() digest", *digests, "REINDEX TABLE items", *digests]
    server = [own_cluster.bindir / "postgres", "--single", "-FD", own_cluster.data]
    # Under qemu 7.2 a timer's signal crashes PostgreSQL, with or without the extension.
    server += ["--log_startup_progress_interval=0", "postgres"]
    output = own_cluster.run(QEMU, "-cpu", "Nehalem", *server, stdin="\n".join(script) + "\n")
    assert re.findall(r'digest = "(\w+)"', output) == ["scalar", *expected, *expected]
