"""A BERT classifier and a Llama, written out layer by layer. They share no code with attnflow."""

from typing import NamedTuple

import torch
import transformers


class Pass(NamedTuple):
    logits: torch.Tensor
    embedded: torch.Tensor
    attention: list  # (head, query, key) for each layer
    states: list  # after each layer
    parts: list  # (query, key, width) for each layer, and what its attention block gives


def load(folder, task):
    model = getattr(transformers, task).from_pretrained(folder, attn_implementation="eager")
    return model.double(), transformers.AutoTokenizer.from_pretrained(folder)


def forward(model, ids, *, linear=False, keep=None):
    """`keep` (layer, head, query, key) multiplies the attention. `linear` holds what LRP holds."""
    hold = torch.Tensor.detach if linear else lambda value: value
    bert = model.config.model_type == "bert"
    body, length = model.base_model, len(ids)

    def ratio(function, x):
        return x * hold(function(x) / x)

    def norm(module, x, whole=None):
        whole = x if whole is None else whole
        if bert:
            x, whole = x - x.mean(-1, keepdim=True), whole - whole.mean(-1, keepdim=True)
        eps = module.eps if bert else module.variance_epsilon
        return module.weight * x / hold((whole.square().mean(-1, keepdim=True) + eps).sqrt())

    def heads(x):
        split = x.view(length, -1, 6).transpose(0, 1)
        return split.repeat_interleave(4 // len(split), 0)

    def attend(number, queries, keys, values, out):
        scores = queries @ keys.mT / 6**0.5
        if not bert:
            scores = scores + torch.full((length, length), -torch.inf).triu(1)
        weights = hold(scores.softmax(-1)).requires_grad_()
        attention.append(weights)
        weights = weights if keep is None else weights * torch.as_tensor(keep[number])
        return torch.einsum("hqk,hkw,dhw->qkd", weights, values, out.weight.view(24, 4, 6))

    embedded = model.get_input_embeddings()(torch.tensor(ids)).detach().requires_grad_()
    attention, states, parts, x = [], [], [], embedded
    if bert:
        first = body.embeddings
        x = x + first.position_embeddings.weight[:length] + first.token_type_embeddings.weight[0]
        x = norm(first.LayerNorm, x) + first.LayerNorm.bias
        for number, layer in enumerate(body.encoder.layer):
            own, out = layer.attention.self, layer.attention.output
            projected = (heads(each(x)) for each in (own.query, own.key, own.value))
            by_key = attend(number, *projected, out.dense) + torch.eye(length)[..., None] * x
            whole = by_key.sum(1) + out.dense.bias
            x = norm(out.LayerNorm, whole) + out.LayerNorm.bias
            parts.append((norm(out.LayerNorm, by_key, whole[:, None]), x))
            inner = ratio(torch.nn.functional.gelu, layer.intermediate.dense(x))
            last = layer.output.LayerNorm
            states.append(x := norm(last, x + layer.output.dense(inner)) + last.bias)
        logits = model.classifier(ratio(torch.tanh, body.pooler.dense(x[:1])))
        return Pass(logits, embedded, attention, states, parts)
    cos, sin = (each[0] for each in body.rotary_emb(x, torch.arange(length)[None]))
    for number, layer in enumerate(body.layers):
        own, normed = layer.self_attn, norm(layer.input_layernorm, x)
        queries, keys, values = (heads(p(normed)) for p in (own.q_proj, own.k_proj, own.v_proj))
        turned = (y * cos + torch.cat([-y[..., 3:], y[..., :3]], -1) * sin for y in (queries, keys))
        by_key = attend(number, *turned, values, own.o_proj) + torch.eye(length)[..., None] * x
        parts.append((by_key, x := by_key.sum(1)))
        normed = norm(layer.post_attention_layernorm, x)
        gate = ratio(torch.nn.functional.silu, layer.mlp.gate_proj(normed))
        product = gate * layer.mlp.up_proj(normed)
        states.append(x := x + layer.mlp.down_proj((product + hold(product)) / 2))
    return Pass(model.lm_head(norm(body.norm, x)), embedded, attention, states, parts)


def split(found, score):
    """The relevance of each token, of each edge (layer, head, query, key), and of each state."""
    values = [found.embedded, *found.attention, *found.states]
    slopes = torch.autograd.grad(score, values)
    tokens, *rest = ((a * b).detach() for a, b in zip(values, slopes, strict=True))
    edges, nodes = torch.stack(rest[:3]), torch.stack(rest[3:]).sum(-1)
    return tokens.sum(-1).numpy(), edges.numpy(), nodes.numpy()
