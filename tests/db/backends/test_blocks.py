import json

import numpy as np
import pytest

from attnflow.db.backends.sqlite import as_json
from attnflow.db.database import Database, encode_blocks
from attnflow.db.schema import tables
from support.results import select


def by_name(values):
    """Backwards, since the order must not matter."""
    names = ["run_id", "sentence", "head", "bottleneck_layer", "max_flow", "layers", "nodes"]
    return dict(reversed(list(zip(names, values, strict=True))))


@pytest.mark.parametrize("with_nodes", [True, False])
def test_a_block_is_stored_as_its_rows_would_be_whatever_they_lack(db, with_nodes):
    rng = np.random.default_rng(0)
    layers, nodes = rng.normal(size=(2, 40, 2, 3)).astype(np.float32)
    layers[rng.random(layers.shape) < 0.1] = layers[7] = nodes[:, 1, 2] = np.nan
    indices = np.array([*range(39), tables.MOST_SENTENCES - 1])
    numbers = (indices, -1, rng.integers(-1, 3, 40), rng.random(40))
    block = (*numbers, layers, nodes if with_nodes else None)
    rows = [
        (
            2,
            int(indices[n]),
            -1,
            int(block[2][n]),
            block[3][n].item(),
            layers[n],
            nodes[n] if with_nodes else None,
        )
        for n in range(40)
    ]
    with Database(db) as database, database.create().write() as connection:
        encoded = encode_blocks(database.encoder, tables.heads, [by_name((1, *block))])
        database.insert_encoded(connection, encoded)
        database.insert(connection, tables.heads, list(map(by_name, rows)))
    columns = "sentence, head, bottleneck_layer, max_flow, layers, nodes"
    by_block, by_row = (
        select(db, f"SELECT {columns} FROM attnflow_heads WHERE run_id = {run} ORDER BY sentence")
        for run in (1, 2)
    )
    assert by_block == by_row
    assert [row[:4] for row in by_block] == [row[1:5] for row in rows]
    stored = [row[4] if "://" in db else np.transpose(json.loads(row[4])) for row in by_block]
    np.testing.assert_array_equal(np.array(stored, np.float32), layers)


def test_columns_are_stored_as_their_rows_would_be(db):
    texts = ["plain", "", "猫 🐈", 'a\n\\.\n"b"', "NULL"]
    rows = [
        {"position": n * 256, "char_start": n or None, "is_special": n == 1, "token": text}
        | {"sentence": tables.MOST_SENTENCES - 1, "role": [None, "user", ""][n % 3]}
        for n, text in enumerate(texts)
    ]
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    columns |= {name: np.array(columns[name]) for name in ("sentence", "position", "is_special")}
    columns |= {
        "run_id": np.full(5, 1),
        "char_start": np.ma.masked_equal(range(5), 0),
        "span": None,
    }
    with Database(db) as database, database.create().write() as connection:
        database.insert_encoded(connection, database.encode_columns(tables.tokens, columns))
        database.insert(connection, tables.tokens, [row | {"run_id": 2} for row in rows])
    stored = select(db, "SELECT * FROM attnflow_tokens ORDER BY run_id, position")
    assert len(stored) == 10
    assert [row[1:] for row in stored[:5]] == [row[1:] for row in stored[5:]]


def test_any_float32_survives_sqlites_json_as_a_real_number():
    rng = np.random.default_rng(0)
    any_bits = rng.integers(0, 2**32, 60_000, np.uint32).view(np.float32)
    tens = np.float32(10.0 ** np.arange(-45, 39))
    edges = [np.nextafter(tens, np.float32(side)) for side in (0, np.inf)]
    numbers = np.hstack([any_bits, tens, *edges, np.float32([0, 3, 2**24, np.inf, -np.inf, 0.5])])
    series = numbers.reshape(-1, 2, 3)
    read = [json.loads(text) for text in as_json(series)]
    assert {type(x) for row in read for pair in row for x in pair} == {float, type(None)}
    expected = np.where(np.isfinite(series), series, np.nan)
    np.testing.assert_array_equal(np.array(read, np.float32).mT, expected)


def test_sqlites_json_has_no_needless_digit():
    numbers = np.exp(np.random.default_rng(0).normal(-2, 3, 5000)).astype(np.float32)
    (text,) = as_json(numbers[None, None])
    assert np.ravel(json.loads(text)).tolist() == [float(str(each)) for each in numbers]
    assert as_json(np.zeros((2, 3, 0), np.float32)) == ["[]", "[]"]
    assert as_json(np.float32([[[12, 4096, 0.25]]])) == ["[[12.0],[4096.0],[0.25]]"]
