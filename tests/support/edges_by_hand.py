"""Edge patching by hooks on a Llama or a GPT-2: in float64, one head at a time, and with each
receiver's input as the true residual stream, less what the patched edges would have changed.
"""

from contextlib import ExitStack

import torch

START = "<|endoftext|>"


class EdgesByHand:
    def __init__(self, folder):
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self.model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        self.model.double().requires_grad_(False)
        self.encode = AutoTokenizer.from_pretrained(folder).encode
        self.is_gpt2 = self.model.config.model_type == "gpt2"

    def outputs(self, text):
        return self.run(text, lambda *edge: 1, None)[1]

    def score(self, text, other, kept):
        """The logit of " sat" less that of " on". `kept(sender, receiver, port)` is from 0 to 1."""
        return self.run(text, kept, self.outputs(other))[0]

    def run(self, text, kept, theirs, forced=None):
        """`forced` has outputs to put in the place of some parts' own."""
        stack, ids = self.model.base_model, torch.tensor([self.encode(START + text)])
        positions = torch.arange(ids.shape[1])[None]
        stream = stack.get_input_embeddings()(ids) + (stack.wpe(positions) if self.is_gpt2 else 0)
        ours = {}

        def send(name, output):
            ours[name] = (forced or {}).get(name, output)
            return ours[name]

        def read(receiver, port=None):
            if theirs is None:
                return stream
            return stream + sum(
                (1 - kept(name, receiver, port)) * (theirs[name] - ours[name])
                for name in ours
                if not (port and name.startswith(receiver.split(".")[0] + "."))
            )

        stream = send("input", stream)
        for n, layer in enumerate(stack.h if self.is_gpt2 else stack.layers):
            projection = layer.attn.c_proj if self.is_gpt2 else layer.self_attn.o_proj
            bias, added = projection(torch.zeros_like(stream)), 0
            for head in range(4):
                inputs = [read(f"{n}.{head}", port) for port in "qkv"]
                added += send(f"{n}.{head}", self._head(layer, head, inputs, positions) - bias)
            stream = stream + added + bias
            norm = layer.ln_2 if self.is_gpt2 else layer.post_attention_layernorm
            stream = stream + send(f"mlp {n}", layer.mlp(norm(read(f"mlp {n}"))))
        last_norm = stack.ln_f if self.is_gpt2 else stack.norm
        logits = self.model.lm_head(last_norm(read("logits")))[0, -1]
        return (logits[self.encode(" sat")] - logits[self.encode(" on")]).item(), ours

    def _head(self, layer, head, inputs, positions):
        """The layer's attention on these inputs, with the other heads silenced."""
        inputs = [*map(layer.ln_1 if self.is_gpt2 else layer.input_layernorm, inputs)]
        alone = (torch.arange(24) // 6 == head).double()
        mask = torch.full((positions.numel(),) * 2, -torch.inf).triu(1)[None, None].double()
        with ExitStack() as hooks:
            if self.is_gpt2:
                attention, more = layer.attn, {}
                thirds = [attention.c_attn(x).chunk(3, -1)[n] for n, x in enumerate(inputs)]
                hook = attention.c_attn.register_forward_hook(lambda *_: torch.cat(thirds, -1))
                hooks.enter_context(hook)
            else:
                attention = layer.self_attn
                more = {"position_embeddings": self.model.model.rotary_emb(inputs[0], positions)}
                for port, own in zip("qkv", inputs, strict=True):
                    linear = getattr(attention, f"{port}_proj")
                    hooks.enter_context(linear.register_forward_pre_hook(lambda *_, x=own: x))
            projection = attention.c_proj if self.is_gpt2 else attention.o_proj
            hooks.enter_context(projection.register_forward_pre_hook(lambda _, x: x[0] * alone))
            return attention(inputs[0], attention_mask=mask, **more)[0]
