"""The reference for an image, read by the tiny ViT, or by the tiny LLaVA with a text.

Each model is wrapped with its image, so that the reference can run it as it runs a text model.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import torch
import transformers

from support import reference
from support import reference_weights as model_side

N_CELLS = 16
_TEMPLATE = "<turn>user\n<image>{{ messages[0].content }}<turn>assistant{{ '\n' }}"


def expected(image, options, text=None):
    """As `reference.expected`."""
    folder = options["model"]
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    pixels = processor(image, return_tensors="pt").pixel_values.double()
    if text is None:
        return _of_patches(_Classifier(_load(folder), pixels), options)
    model = _PromptedCausalLM(_load(folder), pixels)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = _TEMPLATE
    sentence = model_side.tokenize(model, tokenizer, text, options | {"chat": True})
    place = sentence.ids.index(model.image_id)
    sentence.words = [None if word is None else word + 1 for word in sentence.words]
    sentence.special[place], sentence.words[place] = False, 0
    return reference.expected_in(_ImageAsOneNode(model, tokenizer, options), sentence)


@cache
def _load(folder):
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    return kind.from_pretrained(folder, attn_implementation="eager").double()


def _of_patches(model, options):
    special, words = [True] + [False] * N_CELLS, [None] + [0] * N_CELLS
    sentence = model_side.Sentence([0] * len(words), special, words)
    found = reference.expected_in(reference.Case(model, None, options), sentence)
    # The tiny model has no sinks. Minimum cuts may tie, so any shares count as right.
    maps = {"sink": np.zeros_like(found["flow"][:, 0])}
    maps["cut-share"] = np.full_like(maps["sink"], np.inf)
    if "solver" not in options:
        maps["saliency"] = found["flow"][:, :-1].mean(1) * np.logical_not(special)
    for method, values in maps.items():
        found[f"score {method}"] = values
        found[f"word score {method}"] = values[:, 1:].sum(1, keepdims=True)
    return found


class _Classifier(torch.nn.Module):
    def __init__(self, model, pixels):
        super().__init__()
        self.model, self.config, self.pixels = model, model.config, pixels

    def get_input_embeddings(self):
        return self.model.vit.embeddings

    def forward(self, ids, use_cache, **wanted):
        return self.model(self.pixels, **wanted)


class _PromptedCausalLM(torch.nn.Module):
    """Its ids have the image as one token, or as one for each cell."""

    def __init__(self, model, pixels):
        super().__init__()
        self.decoder, self.head = model.get_decoder(), model.lm_head
        self.config, self.image_id = model.config.text_config, model.config.image_token_id
        self.cells = model.model.get_image_features(pixels).pooler_output[0].detach()
        self.entrance = torch.nn.Identity()

    def get_input_embeddings(self):
        return self.entrance

    def forward(self, ids, **wanted):
        first, *_ = places = (ids[0] == self.image_id).nonzero()[:, 0]
        tokens = self.decoder.embed_tokens(ids[0])
        embedded = torch.cat([tokens[:first], self.cells, tokens[places[-1] + 1 :]])
        found = self.decoder(inputs_embeds=self.entrance(embedded[None]), **wanted)
        found.logits = self.head(found.last_hidden_state)
        return found


class _ImageAsOneNode(reference.Case):
    """Its edges are the sums of its cells'. As a query of plain attention, it is their mean."""

    def _unrolled(self, sentence):
        """With a token for each cell; and (token, node), which is 1 where the token belongs."""
        repeats = [N_CELLS if id_ == self.model.image_id else 1 for id_ in sentence.ids]
        unrolled = replace(sentence, ids=np.repeat(sentence.ids, repeats).tolist())
        return unrolled, np.repeat(np.eye(len(sentence)), repeats, 0)

    def _attention(self, sentence):
        unrolled, members = self._unrolled(sentence)
        return (members / members.sum(0)).T @ super()._attention(unrolled) @ members

    def _weigh(self, sentence, predicting, sides):
        unrolled, members = self._unrolled(sentence)
        shifted = [position + N_CELLS - 1 for position in predicting]
        score, edges, residuals = super()._weigh(unrolled, shifted, sides)
        return score, members.T @ edges @ members, residuals @ members
