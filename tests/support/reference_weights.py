"""A sentence's tokens and edge weights, straight from transformers and the manual.

It shares no code with attnflow. It runs one sentence at a time, in float64, and gets relevance by
rewriting named modules, where attnflow goes by operation.
"""

import re
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from unittest import mock

import numpy as np
import torch
import transformers
from torch.nn import functional


class Unusable(Exception):
    """The manual says that this sentence fails."""


@dataclass
class Sentence:
    ids: list
    special: list
    words: list  # Each token's word, or None.
    n_source: int | None = None  # In an encoder-decoder.
    n_answer: int = 0

    def __len__(self):
        return len(self.ids)

    def before_step(self, step):
        """What is read to predict that token of the answer, and the token."""
        n = len(self) - self.n_answer + step
        read = replace(self, ids=self.ids[:n], special=self.special[:n], n_answer=step)
        return read, self.ids[n]


@cache
def load(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    kind = getattr(transformers, config.architectures[0])
    model = kind.from_pretrained(
        folder, attn_implementation="eager", experts_implementation="eager"
    )
    return model.double(), transformers.AutoTokenizer.from_pretrained(folder)


def is_decoder(model):
    return type(model).__name__.endswith(("CausalLM", "LMHeadModel"))


def tokenize(model, tokenizer, text, options):
    read, special_tokens = text, options.get("special_tokens", True)
    if options.get("chat"):
        messages, special_tokens = [{"role": "user", "content": text}], False
        read = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    shift, lead = read.index(text), [tokenizer.bos_token_id] * _needs_start(options)
    limit = options.get("max_tokens")
    tokenizer.truncation_side = "right"
    cut = {"truncation": True, "max_length": limit - len(lead)} if limit else {}
    (pieces,) = tokenizer([read], add_special_tokens=special_tokens, **cut).encodings
    if pieces.overflowing and options["weights"] != "attention":
        raise Unusable  # The model could have read it all.
    words = [match.span() for match in re.finditer(r"\w+|\S", text)]
    found = Sentence(lead + pieces.ids, [True] * len(lead), [None] * len(lead))
    for start, end in pieces.offsets:
        start, end = start - shift, end - shift
        overlaps = [min(end, b) - max(start, a) for a, b in words]
        found.special.append(not (start < end and end > 0 and start < len(text)))
        found.words.append(int(np.argmax(overlaps)) if max(overlaps) > 0 else None)
    if options.get("generate") or options.get("answer"):
        _add_answer(model, tokenizer, found, read, options)
    return found


def _needs_start(options):
    return bool(options.get("start_token") and not options.get("chat"))


def _add_answer(model, tokenizer, found, read, options):
    if model.config.is_encoder_decoder:
        found.n_source = len(found)
        opening = [model.config.decoder_start_token_id, tokenizer(text_target="a").input_ids[0]]
        found.ids += opening
        found.special += [True] * 2
    if given := options.get("answer"):
        gap = "" if found.n_source or read[-1].isspace() else " "
        answer = tokenizer(gap + given, add_special_tokens=False).input_ids
    else:
        answer = []
        while len(answer) < options["generate"] and tokenizer.eos_token_id not in answer:
            so_far = replace(found, ids=found.ids + answer)
            answer.append(int(forward(model, so_far).logits[0, -1].argmax()))
        answer = answer[:-1] if answer[-1] == tokenizer.eos_token_id and answer[1:] else answer
    found.ids += answer
    found.special += [False] * len(answer)
    found.words += [None] * (len(found) - len(found.words))
    found.n_answer = len(answer)


def forward(model, sentence):
    ids, n = torch.tensor([sentence.ids]), sentence.n_source
    wanted = {"output_attentions": True, "output_hidden_states": True, "use_cache": False}
    if n:
        return model(input_ids=ids[:, :n], decoder_input_ids=ids[:, n:], **wanted)
    return (model.get_encoder() if model.config.is_encoder_decoder else model)(ids, **wanted)


def _layers(model, found, sentence):
    """Each layer's attention, the positions of its queries and keys, and the state after it."""
    if n := sentence.n_source:
        source, target = slice(n), slice(n, None)
        states = found.encoder_hidden_states[1:]
        layers = [
            (a, source, source, x) for a, x in zip(found.encoder_attentions, states, strict=True)
        ]
        blocks = found.decoder_attentions, found.cross_attentions, found.decoder_hidden_states[1:]
        for own, cross, state in zip(*blocks, strict=True):
            layers += [(own, target, target, None), (cross, target, source, state)]
        return layers
    kinds = getattr(model.config, "layer_types", None) or [""] * len(found.attentions)
    states = [x for x, kind in zip(found.hidden_states[1:], kinds, strict=True) if kind != "conv"]
    return [(a, slice(None), slice(None), x) for a, x in zip(found.attentions, states, strict=True)]


def _over_all_positions(layers, values, length):
    spread = np.zeros((len(layers), values[0].shape[1], length, length))
    for out, (_, queries, keys, _), each in zip(spread, layers, values, strict=True):
        out[:, queries, keys] = each[0].detach()
    return spread


def attention(model, sentence):
    """(layer, head, query, key)"""
    layers = _layers(model, forward(model, sentence), sentence)
    return _over_all_positions(layers, [layer[0] for layer in layers], len(sentence))


def weighted(model, sentence, score_of, *, linear):
    """The score; attention times its gradient; and the residual stream's (layer, position)."""
    embedded = []
    with ExitStack() as stack:
        tables = {model.get_input_embeddings()}
        if sentence.n_source:
            tables = {model.get_encoder().embed_tokens, model.get_decoder().embed_tokens}
        for table in tables:
            stack.enter_context(table.register_forward_hook(lambda *io: embedded.append(io[2])))
        if linear:
            _linearise(model, stack)
        found = forward(model, sentence)
    layers, score = _layers(model, found, sentence), score_of(found.logits[0])

    def parts(tensors):
        slopes = torch.autograd.grad(score, tensors, retain_graph=True)
        return [(a * b).detach() for a, b in zip(tensors, slopes, strict=True)]

    edges = _over_all_positions(layers, parts([layer[0] for layer in layers]), len(sentence))
    own = torch.cat(parts(embedded), 1)[0].sum(-1).numpy()
    residuals = np.zeros((len(layers), len(sentence)))
    for n, (_, queries, _, state) in reversed(list(enumerate(layers))):
        if n == 0 or layers[n - 1][1] != queries:  # The first layer to read these tokens.
            residuals[n] = own - edges[n].sum((0, 1))
            continue
        above = residuals[n + 1, queries] if state is None else parts([state])[0][0].sum(-1).numpy()
        residuals[n, queries] = above - edges[n].sum((0, 2))[queries]
    return score.item(), edges, residuals, own


def _linearise(model, stack):
    """Hold attention, deviations and activations' ratios, and halve each product's factors."""
    softmax, silu = functional.softmax, functional.silu

    def by_ratio(x, y):
        return x * (y / x).nan_to_num().detach()

    def shared(x, part):
        return x * part + x.detach() * (1 - part)

    def norm(module, inputs, output):
        x, centred = inputs[0], isinstance(module, torch.nn.LayerNorm)
        x = x - x.mean(-1, keepdim=True) * centred
        eps = module.eps if centred else module.variance_epsilon
        deviation = (x.square().mean(-1, keepdim=True) + eps).sqrt().detach()
        return module.weight * x / deviation + (module.bias if centred else 0)

    held = {"softmax": lambda *a, **k: softmax(*a, **k).detach().requires_grad_()}
    held["silu"] = lambda x, **k: by_ratio(x, silu(x))
    stack.enter_context(mock.patch.multiple(functional, **held))
    for name, module in model.named_modules():
        kind, after = type(module).__name__, None
        if kind.endswith("Norm"):
            after = norm
        elif kind.endswith(("Activation", "Tanh")):
            after = lambda module, inputs, output: by_ratio(inputs[0], output)  # noqa: E731
        elif name.endswith("conv.in_proj"):  # LFM2 computes C * conv(B * x) from B, C and x.
            parts = torch.tensor([0.25, 0.5, 0.25]).repeat_interleave(module.out_features // 3)
            after = lambda module, inputs, output, parts=parts: shared(output, parts)  # noqa: E731
        elif name.endswith(("down_proj", "w2")):
            stack.enter_context(module.register_forward_pre_hook(lambda _, x: shared(x[0], 0.5)))
        if after:
            stack.enter_context(module.register_forward_hook(after))
