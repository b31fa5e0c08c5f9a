"""Randomly initialised models, saved as real checkpoints are. They need no network."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tokenizers
import torch
import transformers

from attnflow.attention.checkpoints.hub import Pin, loading, pin
from attnflow.core.arrays import Floats
from attnflow.core.text.records import TOKEN, Encoding

_WORDS = 1000


class Shape(NamedTuple):
    model_type: str
    task: str  # The end of its AutoModelFor class's name.
    layers: int
    heads: int
    width: int
    inner_width: int
    more: dict[str, Any] = {}  # noqa: RUF012 (never changed)


def save_random_model(shape: Shape, folder: Path) -> Pin:
    sizes = {
        "vocab_size": _WORDS,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "hidden_size": shape.width,
        "intermediate_size": shape.inner_width,
        "max_position_embeddings": 2048,
        "initializer_range": shape.width**-0.5,  # The usual 0.02 leaves attention almost even.
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
    }
    with loading(shape.model_type), torch.random.fork_rng([]):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(shape.model_type, **sizes, **shape.more)
        kind = getattr(transformers, f"AutoModelFor{shape.task}")
        kind.from_config(config).save_pretrained(folder)
        vocabulary = {str(n): n for n in range(_WORDS)}
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "0"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        backend: Any = transformers.PreTrainedTokenizerFast
        backend(tokenizer_object=words).save_pretrained(folder)
    return pin(str(folder), None)


def random_sentences(lengths: list[int]) -> list[Encoding]:
    rng, sentences = np.random.default_rng(0), [np.zeros(length, TOKEN) for length in lengths]
    for tokens in sentences:
        tokens["id"] = rng.integers(1, _WORDS, len(tokens))
        tokens["kept"] = tokens["target"] = True
    return sentences


def plain_attention(model: Pin, sentences: list[Encoding]) -> list[Floats]:
    """Each sentence's (head, layer, query, key), alone, from transformers itself on the CPU."""
    with loading(model.model), torch.no_grad():
        network = transformers.AutoModel.from_pretrained(model.model, attn_implementation="eager")
        rows = (torch.tensor([tokens["id"].tolist()]) for tokens in sentences)
        passes = (network(input_ids=ids, output_attentions=True).attentions for ids in rows)
        return [torch.cat(layers).transpose(0, 1).numpy() for layers in passes]
