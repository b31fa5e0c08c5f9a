"""What a sentence-transformers model's own files say: how it reads, pools and compares texts."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from attnflow.attention.checkpoints.hub import (
    MODULES_FILE,
    PROMPTS_FILE,
    READING_FILE,
    Pin,
    module_config,
)
from attnflow.core.text.similarities import SIMILARITIES
from attnflow.errors import ModelError

_MODES = {"mean_tokens": "mean", "cls_token": "cls", "lasttoken": "lasttoken"}
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")


class Embedder(NamedTuple):
    pooling: str  # mean, cls or lasttoken
    similarity: str = "cosine"  # One of `SIMILARITIES`.
    normalised: bool = False
    width: int | None = None  # Only the embedding's first dimensions count.
    longest: int | None = None  # Where it cuts each text, in tokens.
    lower_case: bool = False
    query_prompt: str = ""  # Put before a pair's first text.
    document_prompt: str = ""  # Put before its second.
    pools_prompt: bool = True
    other_modules: tuple[str, ...] = ()  # Such as a dense layer.

    @property
    def supported(self) -> bool:
        known = self.pooling in _MODES.values() and self.similarity in SIMILARITIES
        return known and not self.other_modules


def read_embedder(pin: Pin) -> Embedder | None:
    """None for a model that pools no embedding."""
    modules = {}
    with suppress(OSError):  # A cached language model has no such file, and must work offline.
        modules = {each["type"].rpartition(".")[2]: each for each in _read(pin, MODULES_FILE)}
    if "Pooling" not in modules:
        return None
    pooling = _read(pin, module_config(modules["Pooling"]))
    reading = _read(pin, READING_FILE)
    try:
        whole = _read(pin, PROMPTS_FILE)
    except OSError as error:
        raise ModelError(
            f"{pin.model} is cached without its {PROMPTS_FILE}, which says how it reads a text; "
            "open it once where the Hub can be reached."
        ) from error
    prompts = whole.get("prompts") or {}
    default_prompt = prompts.get(whole.get("default_prompt_name")) or ""
    document_prompts = (prompts[name] for name in _DOCUMENT_PROMPTS if prompts.get(name))
    return Embedder(
        pooling=_mode(pooling),
        similarity=whole.get("similarity_fn_name") or "cosine",
        normalised="Normalize" in modules,
        width=whole.get("truncate_dim"),
        longest=reading.get("max_seq_length"),
        lower_case=bool(reading.get("do_lower_case")),
        query_prompt=prompts.get("query") or default_prompt,
        document_prompt=next(document_prompts, default_prompt),
        pools_prompt=pooling.get("include_prompt", True),
        other_modules=tuple(modules.keys() - {"Transformer", "Pooling", "Normalize"}),
    )


def _mode(saved: dict[str, Any]) -> str:
    """Newer files name the mode, and older ones have a switch for each. Several are joined by +."""
    named = saved.get("pooling_mode") or [
        key.removeprefix("pooling_mode_")
        for key, chosen in saved.items()
        if key.startswith("pooling_mode_") and chosen
    ]
    modes = [named] if isinstance(named, str) else named
    return "+".join(_MODES.get(mode, mode) for mode in modes)


def _read(pin: Pin, name: str) -> Any:
    return json.loads(file.read_bytes()) if (file := pin.file(name)) else {}
