"""Slow, obvious versions of the mathematics, which share no code with attnflow."""

import itertools

import numpy as np
from scipy import sparse
from scipy.optimize import linprog, milp

TIGHT = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}


def _programme(capacities, targets):
    """Conservation, the row that sums the value, and the bounds, with capacities scaled to 1."""
    n_layers, n_tokens, _ = capacities.shape
    layer, tail, head = np.indices(capacities.shape).reshape(3, -1)
    edge = np.arange(capacities.size)
    shape = ((n_layers + 1) * n_tokens, capacities.size)
    ones = np.ones(capacities.size)
    into = sparse.csr_array((ones, ((layer + 1) * n_tokens + head, edge)), shape)
    out_of = sparse.csr_array((ones, (layer * n_tokens + tail, edge)), shape)
    scale = float(capacities.max()) or 1.0
    upper = capacities.astype(float) / scale
    if targets is not None:
        upper[-1][:, ~targets] = 0
    bounds = np.stack([0 * ones, upper.ravel()], axis=1)
    return (into - out_of)[n_tokens:-n_tokens], (layer == 0) * 1.0, bounds, scale


def _minimise(cost, conservation, bounds, **more):
    zeros = np.zeros(conservation.shape[0])
    options = {**TIGHT, "presolve": False}
    result = linprog(cost, A_eq=conservation, b_eq=zeros, bounds=bounds, options=options, **more)
    assert result.status == 0, result.message
    return result.fun


def lp_value(capacities, targets=None):
    conservation, value, bounds, scale = _programme(capacities, targets)
    return -_minimise(-value, conservation, bounds) * scale


def closeness_gap(capacities, edges, targets=None):
    """How much any flow of the same value could lower sum((c - f)^2 / c), at most.

    The objective is convex, so its tangent at `edges` lies below it: a linear programme over
    the tangent bounds the gain, and is zero only at the closest flow.
    """
    conservation, value, bounds, scale = _programme(capacities, targets)
    flow, limit = edges.ravel() / scale, capacities.ravel().astype(float) / scale
    slope = 2 * (np.divide(flow, limit, out=np.ones_like(flow), where=limit > 0) - 1)
    least = min(value @ flow, lp_value(capacities, targets) / scale) * (1 - 1e-8)
    best = _minimise(slope, conservation, bounds, A_ub=-value[None], b_ub=[-least])
    return (slope @ flow - best) * scale


def cut_by_layer(capacities, source_side):
    crossing = source_side[:-1, :, None] & ~source_side[1:, None, :]
    return (capacities.astype(float) * crossing).sum((1, 2))


def smallest_minimum_cut(capacities):
    """By trying every cut. The minimum cuts' source sides all contain the smallest."""
    n_layers, n_tokens, _ = capacities.shape
    sides = [
        np.array([True] * n_tokens + list(inner) + [False] * n_tokens).reshape(-1, n_tokens)
        for inner in itertools.product([False, True], repeat=(n_layers - 1) * n_tokens)
    ]
    return min(sides, key=lambda side: (cut_by_layer(capacities, side).sum(), side.sum()))


def plain_attention(folder, text, pair=None):
    """(layer, head, query, key), straight from transformers, for one unpadded sentence."""
    import torch
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)
    inputs = AutoTokenizer.from_pretrained(folder)(text, pair, return_tensors="pt")
    if model.config.is_encoder_decoder:
        model = model.get_encoder()
    with torch.no_grad():
        return torch.cat(model(**inputs, output_attentions=True).attentions).double().numpy()


def attention_of(model, tokenizer, text):
    """(head, layer, query, key), from a loaded model's own call."""
    import torch

    with torch.no_grad():
        ids = tokenizer(text, return_tensors="pt").input_ids
        layers = model.eval()(input_ids=ids, output_attentions=True, use_cache=False).attentions
    return torch.cat(layers).transpose(0, 1).double().numpy()


def signed_weights_of(model, tokenizer, text):
    """(head, layer, query, key): attention times its slope, for the last row of logits."""
    import torch

    ids = tokenizer(text, return_tensors="pt").input_ids
    model.eval().requires_grad_()
    outputs = model(input_ids=ids, output_attentions=True, use_cache=False)
    chance = outputs.logits.flatten(0, -2)[-1].double().softmax(-1).max()
    slopes = torch.autograd.grad((chance / (1 - chance)).log(), outputs.attentions)
    return (torch.cat(outputs.attentions) * torch.cat(slopes)).detach().transpose(0, 1).numpy()


def entropy(weights):
    shares = weights[weights > 0] / weights.sum()
    return -(shares * np.log(shares)).sum()


def has_cut(capacities, targets, by_layer, tolerance):
    """Whether some cut has this capacity in each layer, by an integer programme.

    The unknowns are a flag for each node on the source side, then one for each edge that leaves it.
    """
    n_layers, n_tokens, _ = capacities.shape
    weights = capacities.astype(float)
    weights[-1][:, ~targets] = 0
    layer, tail, head = np.nonzero(weights)
    n_nodes, edge = (n_layers + 1) * n_tokens, np.arange(len(layer))

    def picking(columns):
        return sparse.csr_array((np.ones(len(edge)), (edge, columns)), (len(edge), size))

    size = n_nodes + len(edge)
    tails, heads = picking(layer * n_tokens + tail), picking((layer + 1) * n_tokens + head)
    leaves = picking(n_nodes + edge)
    amounts = sparse.csr_array((weights[layer, tail, head], (layer, n_nodes + edge)))
    amounts.resize(n_layers, size)
    low, high = np.zeros(size), np.ones(size)
    low[:n_tokens], high[n_nodes - n_tokens : n_nodes] = 1, 0
    constraints = [
        (leaves - tails, -1, 0),
        (leaves + heads, 0, 1),
        (leaves - tails + heads, 0, 2),
        (amounts, by_layer - tolerance, by_layer + tolerance),
    ]
    whole = np.arange(size) < n_nodes
    cost = amounts.sum(0)
    return milp(cost, constraints=constraints, integrality=whole, bounds=(low, high)).success
