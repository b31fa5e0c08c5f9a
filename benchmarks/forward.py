"""The default model's forward pass, with nothing around it."""

from concurrent.futures import ThreadPoolExecutor

import torch

from attnflow.attention.sources import open_model
from attnflow.core.arrays import Floats
from attnflow.core.network.layout import Layout
from attnflow.core.options.values import DEFAULT_MODEL
from attnflow.core.text.records import Encoding, Record
from attnflow.db.queue.grouping import LOCAL_BATCH_TOKENS, Limits, group_by_length
from attnflow.helpers.machine import usable_cores
from benchmarks.common import race


def attention_of(lines: list[str]) -> tuple[list[Encoding], list[Floats]]:
    """Each line's tokens, and its attention (head, L, query, key)."""
    with open_model(DEFAULT_MODEL, None, "cpu", {}) as (tokenizer, model):
        encodings = [pieces.encoding for pieces in tokenizer.tokenize(list(map(Record, lines)))]
        attention = {}
        for batch in _batches(encodings):
            together = [encodings[n] for n in batch]
            tensors = model.attend(together, tokenizer.heads)
            matrices = Layout(model.info.n_layers).sentences(tensors, together)
            attention |= dict(zip(batch, matrices, strict=True))
    return encodings, [attention[n] for n in range(len(lines))]


def fastest_forward_pass(lines: list[str]) -> float:
    """Seconds, with the cores sharing each batch or taking one each, whichever is quicker."""
    with open_model(DEFAULT_MODEL, None, "cpu", {}) as (tokenizer, model):
        encodings = [pieces.encoding for pieces in tokenizer.tokenize(list(map(Record, lines)))]
        batches = [[encodings[n] for n in batch] for batch in _batches(encodings)]

        def attend(at_once: int) -> None:
            torch.set_num_threads(usable_cores() // at_once)
            with ThreadPoolExecutor(at_once) as pool:
                list(pool.map(lambda batch: model.attend(batch, tokenizer.heads).size, batches))

        ways = {"one each": lambda: attend(usable_cores()), "shared": lambda: attend(1)}
        return min(race(ways, rounds=1).values())


def _batches(encodings: list[Encoding]) -> list[list[int]]:
    limits = Limits(LOCAL_BATCH_TOKENS, pairs=1 << 19)
    return list(group_by_length(dict(enumerate(map(len, encodings))), limits))
