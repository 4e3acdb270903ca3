"""The text and binary formats."""

import json
import struct

import numpy as np
import psycopg
import pytest

DENSE = ("vector", "halfvec")


def read(db, text, type_name="vector"):
    return db.execute(f"SELECT %s::text::{type_name}::text", [text]).fetchone()[0]


def refusal(db, text, type_name="vector"):
    with pytest.raises(psycopg.Error) as caught:
        read(db, text, type_name)
    return caught.value.diag


def receive(db, type_name, data):
    """Sends `data` as a binary parameter."""
    oid = db.execute("SELECT %s::regtype::oid", [type_name]).fetchone()[0]
    result = db.pgconn.exec_params(b"SELECT $1", [data], [oid], [1])
    if result.ntuples:
        return result.get_value(0, 0).decode()
    return result.error_field(psycopg.pq.DiagnosticField.MESSAGE_PRIMARY).decode()


@pytest.mark.parametrize("type_name", DENSE)
def test_reads_what_people_paste(module_db, type_name):
    array = np.array([0.5, 20], dtype=np.float32)
    for text in [
        " [5E-1, 2e+1 ] ",
        "[+.5,20.]",
        "[0x1p-1, +0X1.4P4]",
        "[ 0.5\n 20. ]",
        "[0.5\t20]",
        "{0.5,20}",
        '{"0.5","20"}',
        "\ufeff[0.5,\u00a020]\r\n",
        json.dumps([0.5, 20], indent=2).replace("\n", "\r\n"),
        *map(str, (array, list(array), (0.5, 20), ["0.5", "20"])),
        *map(repr, (array, array.astype(float))),
    ]:
        assert read(module_db, text, type_name) == "[0.5,20]", text


@pytest.mark.parametrize(
    ("text", "detail", "hint"),
    [
        ("[0.1 0.2 ... 0.9]", "a number at character 10", "shortened for display"),
        (str(np.ones(2000)), "a number", "shortened for display"),
        ("[[1,2],[3,4]]", "a number at character 2", "one at a time"),
        ("[0,5 1,5]", 'a comma or "]" at character 6', "decimal points"),
        ("[1 0,5]", 'a space or "]" at character 5', "decimal points"),
        ("[0,5;1,5]", "a comma", "decimal points"),
        ("[1-2]", "a comma", ""),
        ("[1.5.2]", "a comma", ""),
        ("[1e]", "a comma", ""),
        ("[0x]", "a comma", ""),
        ("[2x3]", "a comma", ""),
        ("[1,,2]", "a number", ""),
        ("[1,]", "a number", ""),
        ("[1,2", "a comma", ""),
        ("[1,2}", "a comma", ""),
        ('["1,2]', "at character 4", ""),
        ("[1,null]", "a number", ""),
        ("{1:1}/3", "a comma", ""),
        ("[1] [2]", "Junk", "one at a time"),
        ("1,2", 'must start with "["', ""),
        ("a big cat", 'must start with "["', "embedding model"),
        ("", 'must start with "["', ""),
    ],
)
def test_refuses_what_it_would_have_to_guess(module_db, text, detail, hint):
    error = refusal(module_db, text)
    assert error.sqlstate == "22P02"
    assert error.message_primary == f'invalid input syntax for type vector: "{text}"'
    assert detail in error.message_detail
    assert hint in error.message_hint


@pytest.mark.parametrize(
    ("type_name", "text", "sqlstate", "message"),
    [
        ("vector", "[]", "22000", "vector must have at least 1 dimension"),
        ("vector", "[1,NaN]", "22000", "NaN not allowed in vector"),
        ("vector", "[-inf]", "22000", "infinite value not allowed in vector"),
        ("vector", "[4e38]", "22003", '"4e38" is out of range for type vector'),
        ("vector", "[0xep200]", "22003", '"0xep200" is out of range for type vector'),
        ("vector(2)", "[1,2,3]", "22000", "expected 2 dimensions, not 3"),
        ("vector(0)", "[1]", "22023", "dimensions for type vector must be at least 1"),
        ("vector(1,2)", "[1]", "22023", "invalid type modifier"),
        ("halfvec(16001)", "[1]", "22023", "dimensions for type halfvec cannot exceed 16000"),
        ("halfvec", "[65520]", "22003", '"65520" is out of range for type halfvec'),
        ("sparsevec", "{}/0", "22000", "sparsevec must have at least 1 dimension"),
        ("sparsevec", "{0:1}/2", "22000", "sparsevec index out of bounds"),
        ("sparsevec", "{3:1}/2", "22000", "sparsevec index out of bounds"),
        ("sparsevec", "{4294967297:1}/2", "22000", "sparsevec index out of bounds"),
        ("sparsevec", "{1:1,2:1,1:2}/2", "22000", "sparsevec indices must not contain duplicates"),
        ("sparsevec", "{1:1e-46}/1", "22003", '"1e-46" is out of range for type sparsevec'),
        ("sparsevec", "{1:1}", "22P02", 'invalid input syntax for type sparsevec: "{1:1}"'),
        ("sparsevec(3)", "{}/4", "22000", "expected 3 dimensions, not 4"),
    ],
)
def test_bad_values(module_db, type_name, text, sqlstate, message):
    error = refusal(module_db, text, type_name)
    assert (error.sqlstate, error.message_primary) == (sqlstate, message)


def test_limits(module_db):
    def sparse(count):
        return "{" + ",".join(f"{n + 1}:1" for n in range(count)) + "}/1000000000"

    for type_name in DENSE:
        longest = "[" + ",".join(["-0.000100016594"] * 16000) + "]"
        assert read(module_db, longest, type_name) == longest
        assert refusal(module_db, str([1] * 16001), type_name).sqlstate == "54000"
    assert read(module_db, sparse(16000), "sparsevec") == sparse(16000)
    assert refusal(module_db, sparse(16001), "sparsevec").sqlstate == "54000"
    assert refusal(module_db, "{}/" + "9" * 30, "sparsevec").sqlstate == "54000"
    assert len(refusal(module_db, "[" + "é" * 100_000).message_primary) < 300


def test_sparse_text_is_sorted_and_drops_zeros(module_db):
    for text in [" { 3 : 2. , 2:0, 1:+.5 } / 5 ", json.dumps({1: 0.5, 3: 2}) + "/5"]:
        assert read(module_db, text, "sparsevec") == "{1:0.5,3:2}/5"


@pytest.mark.parametrize(("type_name", "width"), [("vector", 4), ("halfvec", 2)])
def test_any_bits_survive_both_formats(module_db, type_name, width):
    values = np.frombuffer(np.random.default_rng(1).bytes(16000 * width), f">f{width}")
    values = values[np.isfinite(values)]
    data = struct.pack(">hh", len(values), 0) + values.tobytes()
    text = receive(module_db, type_name, data)
    query = f"SELECT {type_name}_send(v), v::real[]::text FROM CAST(%s::text AS {type_name}) v"
    assert module_db.execute(query, [text]).fetchone() == (data, "{" + text[1:-1] + "}")


def test_sparse_binary_format(module_db):
    data = struct.pack(">5i2f", 5, 2, 0, 0, 4, 1.5, -2)
    assert receive(module_db, "sparsevec", data) == "{1:1.5,5:-2}/5"
    assert module_db.execute("SELECT sparsevec_send('{1:1.5,5:-2}/5')").fetchone() == (data,)


@pytest.mark.parametrize(
    ("type_name", "layout", "fields", "message"),
    [
        ("vector", "h", [1], "insufficient data"),
        ("vector", "2hf", [2, 0, 1], "insufficient data"),
        ("vector", "2h2f", [1, 0, 1, 1], "incorrect binary data format"),
        ("vector", "2h", [-1, 0], "at least 1 dimension"),
        ("vector", "2h", [16001, 0], "more than 16000"),
        ("vector", "2hf", [1, 7, 1], "expected unused to be 0, not 7"),
        ("vector", "2hf", [1, 0, np.nan], "NaN not allowed"),
        ("halfvec", "2he", [1, 0, np.nan], "NaN not allowed"),
        ("halfvec", "2he", [1, 0, -np.inf], "infinite value not allowed"),
        ("sparsevec", "3i", [5, -1, 0], "negative number"),
        ("sparsevec", "3i", [5, 6, 0], "more elements than dimensions"),
        ("sparsevec", "3i", [10**9, 10**9, 0], "more than 16000 non-zero"),
        ("sparsevec", "4i", [5, 1, 0, 1], "insufficient data"),
        ("sparsevec", "4if", [5, 1, 0, -1, 1], "out of bounds"),
        ("sparsevec", "4if", [5, 1, 0, 5, 1], "out of bounds"),
        ("sparsevec", "4if", [5, 1, 0, 1, 0], "zero values"),
        ("sparsevec", "4if", [5, 1, 0, 1, np.inf], "infinite value"),
        ("sparsevec", "5i2f", [5, 2, 0, 3, 1, 1, 1], "ascending order"),
    ],
)
def test_bad_binary_values(module_db, type_name, layout, fields, message):
    assert message in receive(module_db, type_name, struct.pack(">" + layout, *fields))


@pytest.mark.parametrize("form", ["text", "csv", "binary"])
def test_copy_round_trip_checks_dimensions(db, form):
    db.execute("""
        CREATE TABLE t (v vector(900), h halfvec(900), s sparsevec(900));
        CREATE TABLE copied (LIKE t);
        CREATE TABLE narrow (v vector(3), h halfvec, s sparsevec);
        INSERT INTO t SELECT a, a, a FROM generate_series(1, 5) n,
            LATERAL (SELECT array_agg(i % n * sin(i)) a FROM generate_series(1, 900) i) arrays;
        INSERT INTO t DEFAULT VALUES""")
    with db.cursor().copy(f"COPY t TO STDOUT (FORMAT {form})") as out:
        data = b"".join(out)

    def load(table):
        with db.cursor().copy(f"COPY {table} FROM STDIN (FORMAT {form})") as copy:
            copy.write(data)

    load("copied")
    assert db.execute("SELECT count(*) FROM (TABLE t INTERSECT TABLE copied) s").fetchone() == (6,)
    with pytest.raises(psycopg.DataError, match="expected 3 dimensions, not 900"):
        load("narrow")
