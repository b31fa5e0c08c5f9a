"""One long text through a deep decoder with `--heads mean`, beside transformers' eager pass."""

from attnflow.attention.sources import open_model
from attnflow.core.options.values import MEAN_HEAD
from attnflow.core.text.records import Record
from benchmarks.common import long_texts, race, report
from benchmarks.processes import attnflow_command, python, scratch
from support.corpora import write_corpus

_MODEL, _TOKENS = "HuggingFaceTB/SmolLM2-135M", 2048
_OPTIONS = ("--model", _MODEL, "--heads", "mean", "--max-tokens", _TOKENS, "--device", "cpu")


def main(lines: list[str]) -> None:
    (text,) = long_texts(lines, _TOKENS, 1)
    with scratch() as folder:
        word, long = (write_corpus(folder / f"{len(t)}.txt", [t]) for t in ("Hi", text))
        _, start_up, whole = (  # The first may have to compile the solver.
            attnflow_command("run", file, "--db", folder / f"{n}.db", *_OPTIONS)
            for n, file in enumerate((word, word, long))
        )
        eager = python("benchmarks.eager", _MODEL, long, _TOKENS)
    one_pass = float(eager.output)
    rows = [
        ["an eager pass", one_pass, eager.peak_mib / 1024],
        ["run, start-up included", whole.seconds, whole.peak_mib / 1024],
        ["its start-up", start_up.seconds, start_up.peak_mib / 1024],
        ["its attention stage", _attention_stage(text), None],
    ]
    report(
        f"{_TOKENS:,} tokens through {_MODEL}, with --heads mean",
        ["work", "seconds", "peak GiB", "eager passes"],
        [[*row, row[1] / one_pass] for row in rows],
    )


def _attention_stage(text: str) -> float:
    with open_model(_MODEL, None, "cpu", {"max_tokens": _TOKENS}) as (tokenizer, model):
        (pieces,) = tokenizer.tokenize([Record(text)])
        ways = {"": lambda: model.attend([pieces.encoding], [MEAN_HEAD], model.info.layout)}
        return race(ways, rounds=1)[""]
