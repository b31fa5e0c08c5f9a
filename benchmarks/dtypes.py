"""How far half precision moves the flows of real models from those in float32."""

import numpy as np

import attnflow
from attnflow.core.arrays import Floats
from attnflow.core.options.values import DEFAULT_MODEL
from benchmarks.common import report

_CASES = (
    (DEFAULT_MODEL, {}),
    ("openai-community/gpt2", {}),
    ("HuggingFaceTB/SmolLM2-135M", {}),
    ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", {"preset": "gradient"}),
)
_SENTENCES = 50


def main(lines: list[str]) -> None:
    texts = [line for line in lines if 8 <= len(line.split()) <= 25]
    texts, rows = texts[:: max(len(texts) // _SENTENCES, 1)][:_SENTENCES], []
    for model, options in _CASES:
        values, shares, layers = _flows(texts, model, options)
        for dtype in ("bfloat16", "float16"):
            try:
                found = _flows(texts, model, options | {"dtype": dtype})
            except attnflow.SettingsError:  # float16, where a token is dropped.
                continue
            moved = [abs(a - b).sum() / 2 for a, b in zip(found[1], shares, strict=True)]
            errors = (abs(found[0] / values - 1), moved)
            percents = (100 * float(f(each)) for each in errors for f in (np.median, np.max))
            rows.append([model, dtype, *percents, 100 * float(np.mean(found[2] != layers))])
    columns = ["max_flow, median", "worst", "input flow moved, median", "worst", "other bottleneck"]
    report(f"Percent, in the heads of {len(texts)} sentences", ["model", "dtype", *columns], rows)


def _flows(texts: list[str], model: str, options: dict) -> tuple[Floats, list[Floats], Floats]:
    """For each sentence and head: the value, each input token's share, and the bottleneck."""
    flows = [attnflow.analyze(text, model, **options).flow for text in texts]
    return (
        np.concatenate([flow.value for flow in flows]),
        [nodes / nodes.sum() for flow in flows for nodes in flow.nodes[:, 0]],
        np.concatenate([flow.bottleneck_layer for flow in flows]),
    )
