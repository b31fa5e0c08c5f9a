"""A corpus under `--preset explain`, beside the same corpus under `--preset gradient`."""

import tempfile
from functools import partial
from pathlib import Path

import attnflow
from benchmarks.common import race, report

_MODELS = {
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": 600,
    "openai-community/gpt2": 300,
    "HuggingFaceTB/SmolLM2-135M": 200,
}


def main(lines: list[str]) -> None:
    rows = []
    for model, count in _MODELS.items():
        sample = lines[:: len(lines) // count][:count]
        runs = {preset: partial(_run, sample, model, preset) for preset in ("gradient", "explain")}
        gradient, explain = race(runs, rounds=2).values()
        rows.append([model, count, gradient, explain, explain / gradient])
    columns = ["model", "sentences", "gradient, s", "explain, s", "explain / gradient"]
    report("A corpus into SQLite, with the model's loading", columns, rows)


def _run(lines: list[str], model: str, preset: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run = attnflow.run(lines, Path(folder, "a.db"), model=model, preset=preset, device="cpu")
        assert run.status().done == len(lines)
