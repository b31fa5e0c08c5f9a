"""The stored formats that no migration describes."""

import numpy as np

from attnflow.core import series
from attnflow.core.text import records
from attnflow.core.text.records import TOKEN, Record, stored_encoding

RELEASED = ["id", "segment", "special", "mask", "kept", "target"]
BYTES = bytes.fromhex("04030201 07 01 00 00 00  05000000 00 00 01 00 00  06000000 00 00 00 01 00")
TOKENS = [(0x01020304, 7, 1, 0, 0, 0), (5, 0, 0, 1, 0, 0), (6, 0, 0, 0, 1, 0)]


def test_a_token_keeps_the_bytes_of_the_first_release():
    assert stored_encoding(BYTES, 3)[RELEASED].tolist() == TOKENS
    assert [TOKEN.fields[name][1] for name in RELEASED] == [0, 4, 5, 6, 7, 8]


def test_a_field_added_later_is_zero_in_older_tokens(monkeypatch):
    monkeypatch.setattr(records, "TOKEN", wider := np.dtype([*TOKEN.descr, ("later", "<i2")]))
    older = stored_encoding(BYTES, 3)
    assert (older[RELEASED].tolist(), older["later"].tolist()) == (TOKENS, [0, 0, 0])
    (newer := np.array(older, wider))["later"] = 300
    assert stored_encoding(newer.tobytes(), 3).tolist() == newer.tolist()


def test_a_series_keeps_its_released_columns_in_their_places():
    assert series.LAYERS[:6] == (
        *("cut_share", "flow_entropy", "attention_entropy"),
        *("flow_special_share", "attention_special_share", "attention_total"),
    )


def test_a_record_keeps_the_fingerprint_that_a_stored_run_knows_it_by():
    assert (
        Record("Dogs bark!", external_id="7", target=(0, 4)).fingerprint.hex() == "9ccfab9e715747a1"
    )
