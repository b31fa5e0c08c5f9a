"""python -m benchmarks.patching

Patching GPT-2, beside the published circuit for indirect objects and beside exact patching. Then
how well each ranking of real heads by a flow agrees with exact patching.
"""

import time
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import spearmanr

import attnflow
from attnflow.core.text.records import Record
from benchmarks.common import report
from benchmarks.processes import scratch
from examples.counterfactuals import agreement, ioi

_MODEL, _SENTENCES, _TOP = "openai-community/gpt2", 16, 10
_EXPLAINED = {"preset": "explain", "label_field": "label", "versus_field": "versus"}
# Wang et al. (2022)
_CIRCUIT = (
    "9.9 10.0 9.6 10.10 10.6 10.2 10.1 11.2 9.7 9.0 11.9 10.7 11.10 7.3 7.9 8.6 8.10 5.5 5.8 5.9 "
    "6.9 0.1 0.10 3.0 2.2 4.11"
)
_SIGNS = {"10.7": -1, "11.10": -1, "9.9": 1, "7.9": 1, "8.6": 1, "8.10": 1}
_HEADS = [(layer, head) for layer in range(12) for head in range(12)]
_NAMES = np.array([f"{layer}.{head}" for layer, head in _HEADS])


def main() -> None:
    tasks = {
        "indirect objects, new names": ([*ioi(_SENTENCES)], "new_names"),
        "indirect objects, the other name repeated": ([*ioi(_SENTENCES)], "swapped"),
        "agreement": ([*agreement(_SENTENCES)], "swapped"),
    }
    for title, (records, field) in tasks.items():
        with scratch() as folder:
            _compare(title, records, field, folder / "flows.db")


def _compare(title: str, records: list[dict[str, Any]], field: str, db: Path) -> None:
    options: dict[str, Any] = {"model": _MODEL, "heads": "joint"}
    run = attnflow.run(records, db, **options, **_EXPLAINED)
    plain = attnflow.run(records, db, **options, residual=0.5, target="last")
    run.patch(field, exact=0, sample=1)  # Loads the model.
    began = time.perf_counter()
    run.patch(field, exact=0, replace=True)
    quick, estimates = time.perf_counter() - began, _by_head(run, "patches", "estimate")
    began = time.perf_counter()
    exact = np.array([_each_head(run.analyze(n), each[field]) for n, each in enumerate(records)])
    slow = time.perf_counter() - began
    run.patch(field, steps=5, exact=0, replace=True)
    integrated = _by_head(run, "patches", "estimate")
    rankings = {
        "attention's flow": _by_head(plain, "layer_head_flows", "flow"),
        "attention's cut share": _by_head(plain, "layer_head_flows", "cut_share"),
        "relevance's flow": _by_head(run, "layer_head_flows", "flow"),
        "relevance's cut share": _by_head(run, "layer_head_flows", "cut_share"),
        "signed relevance": _by_head(run, "layer_head_flows", "relevance"),
        "estimate": estimates,
        "estimate, 5 steps": integrated,
        "exact": exact,
    }
    rows = [
        [name, *_agreement(np.nanmean(each, 0), exact.mean(0))] for name, each in rankings.items()
    ]
    columns = ["Pearson", "Spearman of sizes", f"of the top {_TOP}", "of the circuit", "signs"]
    report(f"{title}: {slow / quick:.0f} times as fast as each head in turn", ["", *columns], rows)
    means, largest = exact.mean(0), np.argsort(-abs(estimates.mean(0)))
    wrong = means * estimates.mean(0) < 0
    print(f"Wrong signs: {wrong.sum()}; the largest fall among them: {abs(means[wrong]).max():.2f}")
    missed = largest[15:][abs(means[largest[15:]]).argmax()]
    print(
        f"The largest fall outside the 15 largest estimates: {_NAMES[missed]} {means[missed]:.2f}"
    )
    print(
        f"Sentence by sentence, Pearson: {np.corrcoef(estimates.ravel(), exact.ravel())[0, 1]:.3f}"
    )


def _each_head(found: attnflow.Analysis, other: str) -> list[float]:
    """One pass for each head, batched, with the counterfactual's outputs computed once."""
    from attnflow.attention.explaining.patching import Contrast, patched

    (pieces,) = found.origin.tokenizer(found.settings).tokenize([Record(other)])
    objective = found.objective._replace(counterfactual=(*pieces.encoding["id"].tolist(),))
    with found.origin.open(found.settings) as model:
        contrast = Contrast.of(model, found.encoding, objective, found.settings)
        after, _ = patched(model, contrast, [[(*head, -1)] for head in _HEADS])
    return [found.explained_score - each.explained_score for each in after]


def _by_head(run: attnflow.Run, view: str, column: str) -> Any:
    rows = run.to_pandas(view).dropna(subset="head").sort_values(["sentence", "layer", "head"])
    return rows[column].to_numpy(float).reshape(-1, len(_HEADS))


def _agreement(means: Any, exact: Any) -> list[Any]:
    ours, theirs = (_NAMES[np.argsort(-abs(each))] for each in (means, exact))
    signs = sum(np.sign(means[name == _NAMES][0]) == sign for name, sign in _SIGNS.items())
    return [
        float(np.corrcoef(means, exact)[0, 1]),
        float(spearmanr(abs(means), abs(exact))[0]),
        len({*ours[:_TOP]} & {*theirs[:_TOP]}),
        len({*ours[:26]} & {*_CIRCUIT.split()}),
        f"{signs} of {len(_SIGNS)}",
    ]


if __name__ == "__main__":
    main()
