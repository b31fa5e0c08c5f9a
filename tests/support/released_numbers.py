"""Analyses whose every number a release wrote down, with `tests/release/write_numbers.py`."""

import json

import numpy as np

import attnflow
from support.releases import FOLDER, MODELS

FILE = FOLDER / "numbers.npz"
_MASKED, _PLAIN = "The [MASK] sat.", "The cat sat."
_LONG = "Dogs bark! The cat sat. Birds sing."
_FIRST = [
    *(("bert", {"preset": name}) for name in ("heads", "paper", "abnar", "gradient", "signed")),
    *(("gpt2", {"target": name}) for name in ("all", "first", "last", 1)),
    *(("bert", {"drop": name}) for name in ("special", "first")),
    ("bert", {"solver": "dinic", "direction": "query-to-key", "heads": "each"}),
    ("bert", {"scores": "leave-one-out,solo,pair-flow", "target": "mask", "heads": "0,1"}),
    ("gpt2", {"preset": "abnar", "scores": "pair-flow-corrected,rollout-corrected"}),
    ("bert", {"preset": "gradient", "scores": "gradient-rollout"}),
    ("bert", {"preset": "abnar", "scores": "none"}),
]
_SECOND = [
    ("bert", {"preset": "explain"}),
    ("bert", {"preset": "explain", "heads": "joint", "label": 0, "versus": 1, "pair": "Hi"}),
    ("bert", {"heads": "joint", "drop": "special", "residual": 0.25}),
    ("bert", {"preset": "abnar", "word": "cat", "special_tokens": False}),
    ("gpt2", {"preset": "explain", "label": "Dogs bark", "versus": "mat"}),
    ("gpt2", {"preset": "explain", "answer": "Birds sing.", "drop": "first"}),
    ("gpt2", {"preset": "signed", "generate": 3}),
    ("chat", {"preset": "explain", "chat": True, "generate": 3}),
    ("chat", {"preset": "abnar", "chat": True, "answer": "Hi"}),
    ("t5", {"preset": "explain", "answer": "Dogs bark!"}),
    ("t5", {"preset": "abnar", "generate": 2}),
]
_THIRD = [
    ("bert", {"preset": "explain", "heads": "each"}),
    ("bert", {"preset": "explain", "heads": "joint", "spans": {"subject": "cat"}}),
    ("bert", {"nodes": "spans", "heads": "mean"}),
    ("gpt2", {"start_token": True, "drop": "first"}),
    ("gpt2", {"start_token": True, "preset": "explain", "spans": "sentences", "label": "mat"}),
    ("gpt2", {"start_token": True, "preset": "cite", "answer": "Birds sing. Dogs bark!"}),
    ("chat", {"preset": "cite", "chat": True, "generate": 3}),
]
CHOICES = [
    (text, model, options)
    for text, choices in [(_MASKED, _FIRST), (_PLAIN, _SECOND), (_LONG, _THIRD)]
    for model, options in choices
]


def name_of(text, model, options):
    return f"{model} {json.dumps(options)} on {text!r}"


def numbers_of(text, model, options):
    """Each array of the analysis that the manual shows, by its name."""
    found = attnflow.analyze(text, str(MODELS / model), **options)
    arrays = {"max_flow": found.max_flow, "attention": found.attention}
    if options.get("solver") != "dinic":  # Its choice among the maximum flows is arbitrary.
        arrays["edge_flows"] = found.edge_flows
    for name in ("explained_score", "signed_weights", "layer_head_relevance", "layer_head_scores"):
        arrays[name] = getattr(found, name)
    if shared := found.layer_head_flows:
        arrays |= {"head attention": shared.attention, "head flow": shared.flow}
    arrays |= {f"scores {method}": each.values for method, each in found.scores.items()}
    for name in ("word", "answer", "answer_word", "span", "answer_span"):
        by_method = getattr(found, f"{name}_scores")
        arrays |= {f"{name}_scores {method}": each for method, each in by_method.items()}
    return {name: np.float32(each) for name, each in arrays.items() if each is not None}
