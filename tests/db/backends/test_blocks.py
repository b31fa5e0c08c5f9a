import json

import numpy as np
import pytest

from attnflow.db.database import Database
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
        database.insert_blocks(connection, tables.heads, [by_name((1, *block))])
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
