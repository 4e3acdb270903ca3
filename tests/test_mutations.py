"""Feeds the text and binary parsers seeded mutations of good values.

Each gives a data error, or a value that survives a round trip through both formats.
"""

import random

import psycopg
import pytest
from workload import amount

SEEDS = {
    "vector": ["[1,2.5,-3e-7]", " [ 1e38 , -0.0 ] ", "[0.1 0.2\n0.3]", "{1,2}"],
    "halfvec": ["[1,2.5,-3e-7]", "[65504,6e-8]"],
    "sparsevec": ["{1:1.5,7:-2e3}/9", "{}/1", "{3:1,1:2}/1000000000"],
}
TEXT = [*"[]{}(),:/.-+eE0159 \n\t'é", "nan", "inf", "1e999", "9" * 30, "0" * 400, "..."]
BYTES = [b"\0", b"\x01", b"\x7f", b"\x80", b"\xff", b"\x7f\x80\0\0", b"\x7c\0", b"\xff" * 4]


def mutate(rng, value, pieces):
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(len(value) + 1)
        piece = rng.choice(
            [value[:0], value[rng.randint(0, start) : start], *rng.sample(pieces, 3)]
        )
        value = value[:start] + piece + value[start + rng.choice([0, 1, len(piece)]) :]
    return value


@pytest.mark.parametrize("type_name", SEEDS)
@pytest.mark.parametrize("is_binary", [False, True])
def test_mutations(module_db, type_name, is_binary):
    def parse(data, is_binary):
        """Returns the value in both formats, or None if it is refused."""
        query = f"SELECT v::text, {type_name}_send(v) FROM (SELECT $1::{type_name} v) _".encode()
        result = module_db.pgconn.exec_params(query, [data], None, [int(is_binary)], 1)
        if result.status == psycopg.pq.ExecStatus.TUPLES_OK:
            return result.get_value(0, 0), result.get_value(0, 1)
        sqlstate = result.error_field(psycopg.pq.DiagnosticField.SQLSTATE) or b""
        assert sqlstate.startswith((b"22", b"54", b"08P01")), (data, result.error_message)

    rng, accepted, rounds = random.Random(1), 0, amount(600, 200_000)
    good = [parse(text.encode(), False) for text in SEEDS[type_name]]
    for _ in range(rounds):
        if is_binary:
            value = parse(mutate(rng, rng.choice(good)[1], BYTES), True)
        else:
            value = parse(mutate(rng, rng.choice(SEEDS[type_name]), TEXT).encode(), False)
        if value:
            accepted += 1
            assert parse(value[0], False) == parse(value[1], True) == value
    assert 0 < accepted < rounds
