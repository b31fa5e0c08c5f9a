"""One long text through a deep decoder with `--heads mean`, beside transformers' eager pass."""

import torch
import transformers

from attnflow.attention.prepared import prepared
from attnflow.core.records import Record
from attnflow.core.settings import MEAN_HEAD
from benchmarks.common import long_texts, race, report
from benchmarks.processes import attnflow_command, scratch
from support.corpora import write_corpus

_MODEL, _TOKENS = "HuggingFaceTB/SmolLM2-135M", 2048


def main(lines: list[str]) -> None:
    (text,) = long_texts(lines, _TOKENS, 1)
    seconds = _passes(text)
    rows = [[name, taken, None] for name, taken in seconds.items()]
    options = ["--model", _MODEL, "--heads", "mean", "--max-tokens", _TOKENS, "--device", "cpu"]
    with scratch() as folder:
        # The first also compiles the solver, and so is given twice.
        for name, each in [("", "Hi"), ("run on one word", "Hi"), ("run", text)]:
            file = write_corpus(folder / "corpus.txt", [each])
            done = attnflow_command("run", file, "--db", folder / f"{len(name)}.db", *options)
            rows += [[name, done.seconds, done.peak_mib / 1024]] * bool(name)
    report(
        f"{_TOKENS:,} tokens through {_MODEL}; commands include their start-up",
        ["work", "seconds", "peak GiB", "eager passes"],
        [[*row, row[1] / seconds["eager pass"]] for row in rows],
    )


def _passes(text: str) -> dict[str, float]:
    """The eager pass keeps no attention, and computes no logits."""
    plain = transformers.AutoModel.from_pretrained(
        _MODEL, attn_implementation="eager", dtype=torch.float32
    )
    with prepared(_MODEL, None, "cpu", {"max_tokens": _TOKENS}) as (tokenizer, model):
        (pieces,) = tokenizer.tokenize([Record(text)])
        ids, layout = torch.tensor([pieces.encoding["id"].tolist()]), model.info.layout
        ways = {
            "eager pass": torch.inference_mode()(lambda: plain(ids, use_cache=False)),
            "attention stage": lambda: model.attend([pieces.encoding], [MEAN_HEAD], layout),
        }
        return race(ways, rounds=2)
