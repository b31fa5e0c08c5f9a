"""What the views should hold for one sentence, built slowly from the manual's definitions.

Of attnflow it uses only the general solver, which other tests check against linear programmes.
"""

import itertools
import math
from dataclasses import replace

import numpy as np
import torch

from attnflow import max_flow, max_flow_value
from support import oracles
from support import reference_weights as model_side
from support.reference_weights import Unusable

EXACT_SHAPLEY = 12


def expected(folder, text, options):
    """By name, an array with NaN where a view has no number. All `options` are spelled out, but
    `start_token` and `drop` may be None.
    """
    model, tokenizer = model_side.load(folder)
    options = with_defaults(options, model_side.is_decoder(model))
    sentence = model_side.tokenize(model, tokenizer, text, options)
    return expected_in(Case(model, tokenizer, options), sentence)


def expected_in(case, sentence):
    model = case.model
    if not sentence.n_answer:
        return _with_words(case.of_a_text(sentence), sentence)
    first = len(sentence) - sentence.n_answer - 1
    steps = list(range(first, len(sentence) - 1))
    found = case.solve(sentence, steps, steps, [(1, sentence.ids[first + 1 :], False)])
    by_step = [sentence.before_step(step) for step in range(sentence.n_answer)]
    found["probability"] = np.array(
        [model_side.forward(model, read).logits[0, -1].softmax(-1)[n].item() for read, n in by_step]
    )
    alone = [
        case.solve(read, [len(read) - 1], [len(read) - 1], [(1, [id_], False)], first)
        for read, id_ in by_step
        if case.explains
    ]
    for name in [name for name in found if name.startswith("score ")]:
        scores = np.full((len(found[name]), len(steps), len(sentence)), np.nan)
        for step, position in enumerate(steps):
            values = (alone[step] if alone else found)[name]
            values = values[..., position] if values.ndim == 3 else values
            scores[:, step, : position + 1] = values[:, : position + 1]
        if alone or found[name].ndim == 3:
            found[f"step {name}"] = scores
        if found[name].ndim == 3:
            found[name] = found[name][..., steps].mean(-1)
    return _with_words(found, sentence)


def with_defaults(options, decoder):
    """The tiny decoders' tokenizers add no token, and their chat template opens with one."""
    options, chat = dict(options), options["chat"]
    if options["start_token"] is None:
        options["start_token"] = decoder and options["special_tokens"] and not chat
    if options["drop"] is None:
        has_sink = decoder and (chat or options["start_token"])
        plain = options["weights"] == "attention" and options.get("target") != "first"
        options["drop"] = "first" if has_sink and plain else "none"
    return options


def _with_words(found, sentence):
    owners = np.array([-1 if word is None else word for word in sentence.words])
    for name in [name for name in found if name.startswith("score ")]:
        sums = [found[name][:, owners == word].sum(1) for word in sorted({*owners} - {-1})]
        found[f"word {name}"] = np.stack(sums, 1) if sums else np.zeros(0)
    return found


class Case:
    def __init__(self, model, tokenizer, options):
        self.model, self.tokenizer, self.options = model, tokenizer, options
        self.weights, self.decoder = options["weights"], model_side.is_decoder(model)
        self.explains = self.weights != "attention"

    def of_a_text(self, sentence):
        target, last = self.options["target"], len(sentence) - 1
        place = {"first": 0, "last": last}.get(target, target)
        targets = list(range(len(sentence))) if target == "all" else [place]
        if targets[-1] > last:
            raise Unusable
        if not self.decoder:
            labels = [(1, self.options.get("label")), (-1, self.options.get("versus"))]
            return self.solve(sentence, targets, [0], [(s, [n], False) for s, n in labels])
        gap = "" if sentence.special[targets[-1]] else " "  # A text's first word has no space.
        sides = [
            (sign, self._ids(gap, word) if word else [None], True)
            for sign, word in [(1, self.options.get("label")), (-1, self.options.get("versus"))]
        ]
        return self.solve(sentence, targets, targets[-1:], sides)

    def _ids(self, gap, label):
        """A set of words of one token each has one place, with a list of their ids."""
        if self.options.get("label_ids"):
            return [label]
        if isinstance(label, list):
            return [[id_ for word in label for id_ in self.tokenizer(gap + word).input_ids]]
        return self.tokenizer(gap + label).input_ids

    def solve(self, sentence, targets, predicting, sides, first_step=None):
        kept = np.ones(len(sentence), bool)
        kept[np.array(sentence.special) & (self.options["drop"] == "special")] = False
        kept[0] &= self.options["drop"] != "first"
        kept[sentence.n_source or len(sentence) :] = True
        if sentence.n_answer or first_step is not None:
            kept[predicting[0] if first_step is None else first_step] = True
        targets = np.isin(range(len(sentence)), targets) & kept
        if not targets.any() or (self.explains and not kept[predicting].any()):
            raise Unusable
        found, residuals = {}, None
        if self.explains:
            score, edges, residuals = self._weigh(sentence, predicting, sides)
            found["explained_score"] = np.array(score)
        else:
            edges = self._attention(sentence)
        heads = self.options["heads"]
        groups = {"each": [[head] for head in range(edges.shape[1])]}.get(heads, [slice(None)])
        groups = [[int(head)] for head in heads.split(",")] if heads[0].isdigit() else groups
        networks = [
            _Network(self, sentence, edges[:, group], residuals, kept, targets, predicting).views()
            for group in groups
        ]
        return found | {name: np.array([each[name] for each in networks]) for name in networks[0]}

    def _attention(self, sentence):
        return model_side.attention(self.model, sentence)

    def _weigh(self, sentence, predicting, sides):
        """A side is a sign, the label's ids, and whether those are inserted after the position."""
        sides = [side for side in sides if side[0] > 0 or side[1] != [None]]
        if sides[0][1] == [None]:
            logits = model_side.forward(self.model, sentence).logits[0].clone()
            logits = logits[predicting[0]] if self.decoder else logits
            for _, ids, _ in sides[1:]:
                logits[ids[0]] = -math.inf if len(ids) == 1 else logits[ids[0]]
            sides[0] = (1, [int(logits.argmax())], sides[0][2])
        each = [self._weigh_side(sentence, predicting, *side, len(sides) > 1) for side in sides]
        score, edges, residuals, own = (sum(parts) for parts in zip(*each, strict=True))
        edges[abs(edges) < 1e-4 * sum(abs(side[1]) for side in each)] = 0  # The two sides cancel.
        if not sentence.n_source:
            residuals[0] = own - edges[0].sum((0, 1))
        return score, edges, residuals

    def _weigh_side(self, sentence, predicting, sign, ids, inserted, contrast):
        """A long word's further tokens count as the position that predicts it, and as no key."""
        at, added = predicting[0] + 1, ids[:-1] if inserted else []
        longer = replace(sentence, ids=sentence.ids[:at] + added + sentence.ids[at:])
        places = np.arange(at - 1, at - 1 + len(ids)) - (sentence.n_source or 0)

        def score_of(logits):
            logits = logits[places] if logits.ndim == 2 else logits[None]
            members = torch.tensor(ids).reshape(len(ids), -1)
            chosen = logits.gather(1, members).logsumexp(-1)
            if sentence.n_source:
                return (chosen - logits.mean(-1)).sum()
            others = logits if contrast else logits.scatter(1, members, -math.inf)
            return sign * (chosen - others.logsumexp(-1)).sum()

        linear = self.weights == "relevance"
        score, edges, residuals, own = model_side.weighted(
            self.model, longer, score_of, linear=linear
        )
        real = np.r_[:at, at + len(added) : len(longer)]
        fold = np.eye(len(sentence))[
            np.r_[:at, [at - 1] * len(added), at : len(sentence)].astype(int)
        ]
        # What a query reads from an added token has no edge, so it counts as its residual.
        residuals = residuals + np.delete(edges, real, -1).sum((1, 3))
        return score, fold.T @ edges[..., real], residuals @ fold, own[real]


class _Network:
    """`parts` (layer, head, query, key) are the weights of the real heads that it is made of."""

    def __init__(self, case, sentence, parts, residuals, kept, targets, predicting):
        self.case, self.options, self.sentence = case, case.options, sentence
        self.kept, self.targets, self.predicting, self.parts = kept, targets, predicting, parts
        self.keys_first = self.options["direction"] == "key-to-query"
        self.length, self.depth = len(sentence), len(parts)
        self.eye, self.idle = np.eye(self.length), np.zeros((self.depth, self.length), bool)
        self.crossing = np.zeros(self.depth, bool)
        if n := sentence.n_source:
            self.encoder_layers = first = case.model.config.num_layers
            self.idle[:first, n:] = self.idle[first:, :n] = self.crossing[first + 1 :: 2] = True
        self.parts = parts.clip(0) if case.weights == "gradient" else parts
        merge = np.sum if case.weights == "relevance" else np.mean
        self.raw, self.raw_residuals = merge(self.parts, 1), residuals
        joint = self.options["heads"] == "joint"
        sides = [
            merge((s * self.parts).clip(0), 1) if joint else (s * self.raw).clip(0) for s in (1, -1)
        ]
        if case.weights == "gradient":
            sides[0] = _ratio(sides[0] * self.length, sides[0].sum((1, 2), keepdims=True))
        if case.weights == "signed":
            sides = [_ratio(side * self.depth * self.length, np.sum(sides)) for side in sides]
        self.edges, self.capacities = zip(*map(self._capacities, sides, (1, -1)), strict=True)
        self.solved = [max_flow(self._turned(each), targets) for each in self.capacities]
        self.flows = [self._turned(each.edges) for each in self.solved]

    def _turned(self, edges):
        return edges.swapaxes(-1, -2) if self.keys_first else edges

    def _capacities(self, edges, sign):
        """Those of the attention edges alone, and with the residual."""
        edges, undropped = edges * self.kept * self.kept[:, None], edges
        if self.case.weights == "relevance":
            residuals = (sign * self.raw_residuals).clip(0) * self.kept
        else:
            if self.options["drop"] != "none":
                edges = _ratio(edges, edges.sum(-1, keepdims=True))
            shares = np.maximum(self.options["residual"], 0.5 * self.crossing)[:, None]
            edges, residuals = edges * (1 - shares[..., None]), shares * self.kept
        last = (undropped if self.case.weights == "relevance" else edges)[-1]
        ample = 10 * (last.sum() + residuals[-1][~self.idle[-1]].sum())
        return edges, edges + np.where(self.idle, ample * self.kept, residuals)[
            ..., None
        ] * self.eye

    def views(self):
        real = ~(self.idle[..., None] * self.eye).astype(bool)
        capacities, flows = self.capacities[0] * real, self.flows[0] * real
        flows[flows.sum((1, 2)) < 1e-6 * self.solved[0].value] = 0
        keyed, unkeyed = capacities.sum(1), np.full((1, self.length), np.nan)
        special = np.array(self.sentence.special)
        found = {
            "max_flow": oracles.lp_value(self._turned(self.capacities[0]), self.targets),
            "flow": self.solved[0].nodes,
            "attention": np.concatenate([keyed, unkeyed][:: 1 if self.keys_first else -1]),
            "edge_attention": self.capacities[0],
            "edge_flow": self.flows[0],
            "attention_entropy": [oracles.entropy(x) if x.any() else np.nan for x in capacities],
            "flow_entropy": [oracles.entropy(x) if x.any() else np.nan for x in flows],
            "flow_special_share": _ratio(flows.sum(1) @ special, flows.sum((1, 2)), np.nan),
        }
        if self.options["heads"] == "joint":
            helping = self.parts.clip(0)
            shares = _ratio(helping, helping.sum(1, keepdims=True))
            found["real_head_flow"] = (self._attended(0)[:, None] * shares).sum((2, 3))
        for method in self.options["scores"]:
            found[f"score {method}"] = getattr(self, method.replace("-", "_"))()
        return found

    def _attended(self, side):
        return self.flows[side] * _ratio(self.edges[side], self.capacities[side])

    def _values(self, fed, targets, capacities=None):
        """The maximum flows when only the inputs in each row of `fed` are fed."""
        capacities = self._turned(self.capacities[0] if capacities is None else capacities)
        networks = np.repeat(capacities[None], len(fed), 0)
        networks[:, 0] *= np.array(fed)[..., None]
        return max_flow_value(networks, targets)

    def _by_target(self, values, targets=None):
        return np.where(self.targets if targets is None else targets, values, np.nan)

    def solo(self):
        return self._values(self.eye, self.targets)

    def leave_one_out(self):
        return self.solved[0].value - self._values(1 - self.eye, self.targets)

    def shapley(self):
        n = self.length
        if n > EXACT_SHAPLEY:
            return np.full(n, np.inf)  # It is sampled.
        sets = np.array(list(itertools.product([0, 1], repeat=n)))
        values, sizes = self._values(sets, self.targets), sets.sum(1)
        weights = np.array([1 / (n * math.comb(n - 1, size)) for size in range(n)])
        return np.array(
            [(values[has] - values[~has]) @ weights[sizes[~has]] for has in sets.T.astype(bool)]
        )

    def _pair_flows(self, capacities=None):
        return np.array([self._values(self.eye, to > 0, capacities) for to in self.eye]).T

    def _rollout(self, layers):
        return np.linalg.multi_dot([self.eye, *layers.swapaxes(1, 2)])

    def _even(self):
        allowed, residual = (
            np.tri(self.length) * self.kept * self.kept[:, None],
            self.options["residual"],
        )
        even = _ratio(allowed, allowed.sum(-1, keepdims=True))
        return np.array([(1 - residual) * even + residual * np.diag(self.kept)] * self.depth)

    def _shares(self, values):
        return self._by_target(_ratio(values, values.sum(0), np.nan))

    def pair_flow(self):
        return self._shares(self._pair_flows())

    def pair_flow_corrected(self):
        return self._shares(_ratio(self._pair_flows(), self._pair_flows(self._even())))

    def rollout(self):
        ample = (self.idle[..., None] * self.eye).astype(bool)
        return self._by_target(self._rollout(np.where(ample, 1, self.capacities[0])))

    def rollout_corrected(self):
        return self._shares(_ratio(self._rollout(self.capacities[0]), self._rollout(self._even())))

    def gradient_flow(self):
        return self.solved[0].nodes[:-1].sum(0)

    def gradient_rollout(self):
        predicting = np.isin(range(self.length), self.predicting)
        return self._by_target(self._rollout(self.raw + self.eye), predicting)

    def net_flow(self):
        return (self.solved[0].nodes - self.solved[1].nodes)[:-1].sum(0)

    def net_attention(self):
        return self.raw.sum((0, 1))

    @property
    def _one_head(self):
        return self.options["heads"] not in ("mean", "joint")

    def relevance(self):
        read = (self.raw * self.kept[:, None]).sum(1)
        leaving = read + self.raw_residuals * (not self._one_head)
        if n := self.sentence.n_source:
            values = (leaving[self.encoder_layers] + read.sum(0)) / 2
            values[:n] = read[self.encoder_layers :, :n].sum(0)
            return values * self.kept
        values = (leaving[0] + read.sum(0)) / 2
        if self.case.decoder:
            values[0] = read[0, 0]
        else:
            values[1:] = leaving.mean(0)[1:]
        return values * self.kept

    def relevance_flow(self):
        sides = []
        for side, solved in enumerate(self.solved):
            fed = solved.nodes[0].copy()
            if self._one_head:
                staying = np.einsum("lii->li", self.flows[side] - self._attended(side))
                fed *= 1 - _ratio(staying, solved.nodes[:-1]).prod(0)
            if self.case.decoder:
                fed[0] = self._attended(side)[0, :, 0].sum()
            sides.append(fed)
        return sides[0] - sides[1]


def _ratio(part, whole, otherwise=0.0):
    part, whole = np.broadcast_arrays(part, whole)
    return np.divide(part, whole, out=np.full(part.shape, otherwise), where=whole > 0)
