"""Seeded random networks, of the kinds that trouble solvers."""

import numpy as np


def softmax(rng, n_layers, n_tokens, sharpness=1.0, allowed=True):
    logits = np.where(allowed, rng.normal(size=(n_layers, n_tokens, n_tokens)) * sharpness, -np.inf)
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True)).astype(np.float32)


def _distance(n_tokens):
    return np.subtract.outer(np.arange(n_tokens), np.arange(n_tokens))


def _tiny_weights(rng, n_layers, n_tokens):
    weights = softmax(rng, n_layers, n_tokens).astype(float)
    return np.where((rng.random(weights.shape) < 0.5) & (_distance(n_tokens) != 0), 1e-40, weights)


KINDS = {
    "ordinary": softmax,
    "one token": lambda rng, layers, tokens: rng.random((layers, 1, 1)),
    "one layer": lambda rng, layers, tokens: softmax(rng, 1, tokens),
    "all zero": lambda rng, layers, tokens: np.zeros((layers, tokens, tokens)),
    "zeros": lambda rng, layers, tokens: (
        rng.random((layers, tokens, tokens)) * (rng.random((layers, tokens, tokens)) < 0.3)
    ),
    "uniform": lambda rng, layers, tokens: np.full((layers, tokens, tokens), 1 / tokens),
    "ties": lambda rng, layers, tokens: rng.integers(0, 3, (layers, tokens, tokens)) / 3,
    "weights of 1e-40": _tiny_weights,
    "causal": lambda rng, layers, tokens: softmax(rng, layers, tokens, 3, _distance(tokens) >= 0),
    "banded": lambda rng, layers, tokens: softmax(
        rng, layers, tokens, 2, abs(_distance(tokens)) <= 1
    ),
    "peaked": lambda rng, layers, tokens: softmax(rng, layers, tokens, 20),
    "32 layers": lambda rng, layers, tokens: softmax(rng, 32, tokens, 2),
    "32 causal peaked layers": lambda rng, layers, tokens: softmax(
        rng, 32, tokens, 6, _distance(tokens) >= 0
    ),
    "wider than a word": lambda rng, layers, tokens: softmax(rng, 3, 60 + tokens, 4),
    "scaled by 1e-9": lambda rng, layers, tokens: softmax(rng, layers, tokens, 3) * 1e-9,
    "scaled by 1e9": lambda rng, layers, tokens: softmax(rng, layers, tokens, 3) * 1e9,
}


def random_network(kind, seed):
    """Odd seeds are transposed, as key-to-query networks are."""
    rng = np.random.default_rng([list(KINDS).index(kind), seed])
    network = KINDS[kind](rng, rng.integers(2, 9), rng.integers(2, 14))
    return network.swapaxes(1, 2) if seed % 2 else network
