"""How a sentence-transformers model pools its tokens into one embedding."""

import json
from contextlib import suppress
from typing import Any

from attnflow.attention.checkpoints.hub import Pin

_MODES = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "lasttoken"}


def read_pooling(pin: Pin) -> tuple[str, int | None] | None:
    """The pooling and the longest text. None unless its only modules are a transformer, a pooling
    by the mean, the first or the last token, and a normalisation.
    """
    with suppress(Exception):  # As for any model without such files, which must work offline.
        modules = {each["type"].rpartition(".")[2]: each for each in _read(pin, "modules.json")}
        saved = _read(pin, f"{modules['Pooling']['path']}/config.json")
        chosen = [key.removeprefix("pooling_mode_") for key in saved if saved[key] is True]
        modes = [_MODES.get(name, name) for name in chosen if name != "include_prompt"]
        (mode,) = modes or [saved["pooling_mode"]]
        if mode in _MODES.values() and modules.keys() <= {"Transformer", "Pooling", "Normalize"}:
            return mode, _read(pin, "sentence_bert_config.json").get("max_seq_length")
    return None


def _read(pin: Pin, name: str) -> Any:
    return json.loads(file.read_bytes()) if (file := pin.file(name)) else {}
